//! A tiny model with the same kinds of work as a real one, for checking a back end in an instant.

use alloc::vec::Vec;

use crate::{
    rope::Rope,
    spec::{Attention, FeedForward, Heads, Layer, ModelSpec, Norm},
    weights::{Weight, WeightId},
};

/// Mixed files have two kinds of layer. More would only amplify rounding.
const MAX_LAYERS: usize = 2;
const LEAST_SIDE: usize = 64;

impl ModelSpec {
    /// It keeps the tensor types and head shapes of the last layers that differ in their types.
    #[must_use]
    pub fn miniature(&self) -> Self {
        let side = self.weights.iter().map(|weight| weight.kind.block().0).fold(LEAST_SIDE, usize::max);
        let kinds = |Layer { attention: a, feed_forward: f }: &Layer| {
            [a.query, a.key, a.value, a.output, f.gate, f.up, f.down].map(|id| self.weights[id].kind)
        };
        let mut weights = Vec::new();
        let mut like = |id: WeightId, columns, rows| {
            weights.push(Weight { columns, rows, ..self.weights[id] });
            weights.len() - 1
        };
        let norm = Norm { weight: like(self.output_norm.weight, side, 1), ..self.output_norm };
        let (mut layers, mut seen) = (Vec::new(), Vec::new());
        for layer @ Layer { attention: a, feed_forward: f } in self.layers.iter().rev() {
            if layers.len() == MAX_LAYERS || seen.contains(&kinds(layer)) {
                continue;
            }
            seen.push(kinds(layer));
            let (size, group, block) = (a.heads.size, a.heads.group(), self.weights[a.output].kind.block().0);
            let key_value =
                (1..block).find(|heads| (heads * group * size).is_multiple_of(block)).unwrap_or(block);
            let (keys, queries) = (key_value * size, key_value * group * size);
            layers.push(Layer {
                attention: Attention {
                    norm,
                    query: like(a.query, side, queries),
                    key: like(a.key, side, keys),
                    value: like(a.value, side, keys),
                    output: like(a.output, queries, side),
                    heads: Heads { query: key_value * group, key_value, size },
                    rope: Rope { divisors: None, ..a.rope },
                },
                feed_forward: FeedForward {
                    norm,
                    gate: like(f.gate, side, side),
                    up: like(f.up, side, side),
                    down: like(f.down, side, side),
                },
            });
        }
        let (embedding, output) =
            (like(self.embedding, side, LEAST_SIDE), like(self.output, side, LEAST_SIDE));
        Self {
            vocabulary: LEAST_SIDE,
            width: side,
            embedding,
            layers,
            output_norm: norm,
            output,
            weights,
            ..*self
        }
    }
}
