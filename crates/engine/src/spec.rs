//! A model as data. Architectures fill it in; the plan is made from it alone.

use alloc::vec::Vec;

use crate::{
    activation::Activation,
    adapter::Adaptation,
    cache::CacheType,
    rope::Rope,
    weights::{Source, Weight, WeightId},
};

#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub architecture: &'static str,
    /// The longest context that the model was trained for.
    pub context_length: usize,
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub width: usize,
    pub input: Input,
    pub layers: Vec<Layer>,
    pub output_norm: Option<Norm>,
    pub head: Head,
    /// Divisors that replace each rope's in a context longer than the number.
    pub long_rope: Option<(usize, WeightId)>,
    pub weights: Vec<Weight>,
    /// One for each weight.
    pub sources: Vec<Source>,
    /// These two are chosen at load.
    pub adaptations: Vec<Adaptation>,
    pub cache_type: CacheType,
}

#[derive(Clone, Copy, Debug)]
pub struct Input {
    pub tokens: WeightId,
    pub scale: f32,
    /// Tables whose rows are added: that of the position, and the first segment's.
    pub positions: Option<WeightId>,
    pub segments: Option<WeightId>,
    pub norm: Option<Norm>,
    pub side: Option<SideInput>,
}

/// A second embedding, of which each layer takes some columns: `norm(projection(x)) + table[token]`, scaled.
#[derive(Clone, Copy, Debug)]
pub struct SideInput {
    pub table: WeightId,
    pub projection: WeightId,
    pub norm: Norm,
}

#[derive(Clone, Copy, Debug)]
pub enum Head {
    Logits { weight: WeightId, scale: f32, cap: Option<f32> },
    Embedding(Pooling),
}

/// Which rows make a text's embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Mean,
    First,
    Last,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub blocks: Vec<Block>,
    /// One number, which multiplies the residual stream at the end.
    pub scale: Option<WeightId>,
}

/// `x = of_sum(x + factor × after(body(before(x))))`.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub before: Option<Norm>,
    pub body: Body,
    pub after: Option<Norm>,
    pub factor: f32,
    pub of_sum: Option<Norm>,
}

impl Block {
    pub fn bare(body: Body) -> Self {
        Self { before: None, body, after: None, factor: 1.0, of_sum: None }
    }
}

#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has about a hundred")]
pub enum Body {
    Attention(Attention),
    /// `output(second_gate × convolution(first_gate × value))`, where those three are products of the input.
    Convolution {
        first_gate: WeightId,
        second_gate: WeightId,
        value: WeightId,
        taps: WeightId,
        output: WeightId,
    },
    Recurrence(Recurrence),
    /// `down(activation(gate(x)) × up(x))`. With no gate, the activation is that of `up`.
    Dense {
        gate: Option<Linear>,
        up: Linear,
        down: Linear,
        activation: Activation,
    },
    Experts {
        router: WeightId,
        experts: Experts,
    },
    /// A dense block, with columns of the [`SideInput`] in place of `up`.
    Side {
        gate: WeightId,
        first_column: usize,
        down: WeightId,
        activation: Activation,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
}

impl From<WeightId> for Linear {
    fn from(weight: WeightId) -> Self {
        Self { weight, bias: None }
    }
}

/// Divides each run of `size` values by its root mean square.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Norm {
    pub size: usize,
    pub epsilon: f32,
    /// Whether the run's mean is taken off first.
    pub is_centred: bool,
    pub gains: Option<WeightId>,
    pub bias: Option<WeightId>,
}

impl Norm {
    pub const fn bare(size: usize, epsilon: f32) -> Self {
        Self { size, epsilon, is_centred: false, gains: None, bias: None }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub query: Linear,
    pub query_norm: Option<Norm>,
    pub keys: Keys,
    pub cache: CacheShape,
    pub rope: Option<Rope>,
    pub scores: Scores,
    /// The sigmoid of this product multiplies the heads' outputs.
    pub gate: Option<WeightId>,
    pub output: Linear,
}

#[derive(Clone, Copy, Debug)]
pub enum Keys {
    Own {
        key: Linear,
        value: Linear,
        key_norm: Option<Norm>,
        value_norm: Option<Norm>,
    },
    /// It reads the cache of this earlier layer.
    Shared {
        layer: usize,
    },
}

impl Keys {
    pub fn plain(key: Linear, value: Linear) -> Self {
        Self::Own { key, value, key_norm: None, value_norm: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Scores {
    pub scale: f32,
    /// See [`Activation::Cap`].
    pub cap: Option<f32>,
}

impl Scores {
    pub fn usual(head_size: usize) -> Self {
        Self { scale: libm::sqrtf(head_size as f32).recip(), cap: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct CacheShape {
    pub heads: Heads,
    pub reach: Reach,
}

/// The positions that a row attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Reach {
    /// Its own, and all before.
    Past,
    /// This many, ending with its own.
    Window(usize),
    /// All of its sequence, which comes in one batch.
    Whole,
}

impl Reach {
    pub fn window(self) -> Option<usize> {
        if let Self::Window(size) = self { Some(size) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub size: usize,
}

impl Heads {
    /// How many query heads share each key and value head.
    pub fn group(&self) -> usize {
        self.query / self.key_value
    }

    pub fn query_width(&self) -> usize {
        self.query.saturating_mul(self.size)
    }

    pub fn key_width(&self) -> usize {
        self.key_value.saturating_mul(self.size)
    }
}

/// The most inputs that a convolution spans.
pub const MAX_TAPS: usize = 4;

/// `output(silu(gate(x)) × norm(rule(silu(convolution(mixed(x))), decay(x), strength(x))))`.
#[derive(Clone, Copy, Debug)]
pub struct Recurrence {
    pub mixed: WeightId,
    pub taps: WeightId,
    pub decay: Linear,
    pub strength: WeightId,
    pub rule: DeltaRule,
    pub norm: Norm,
    pub gate: WeightId,
    pub output: WeightId,
}

/// The gated delta rule. Each value head has a square state, and reads key head `head % key_heads`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct DeltaRule {
    pub key_heads: usize,
    pub value_heads: usize,
    /// A multiple of [`Self::GRAIN`].
    pub size: usize,
    /// How fast each value head forgets. Files store these as negative numbers.
    pub rates: WeightId,
}

impl DeltaRule {
    pub const GRAIN: usize = 16;
    /// Added to the squared length of a query or a key, before it is made a unit vector.
    pub const EPSILON: f32 = 1e-6;

    /// The columns of a value head's query, key and value in a row that has all queries, keys and values.
    pub fn columns(&self, head: usize) -> [usize; 3] {
        let key_head = head % self.key_heads;
        [key_head, self.key_heads + key_head, 2 * self.key_heads + head].map(|head| head * self.size)
    }

    /// The share of its state that a head keeps.
    pub fn kept(rate: f32, decay: f32) -> f32 {
        let softplus = decay.max(0.0) + libm::logf(1.0 + libm::expf(-decay.abs()));
        libm::expf(-rate.abs() * softplus)
    }
}

/// Dense blocks whose matrices are stacked. A row takes the `used` that score highest.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Experts {
    pub count: usize,
    pub used: usize,
    pub gate: WeightId,
    pub up: WeightId,
    pub down: WeightId,
    pub activation: Activation,
}

impl Experts {
    pub const MAX_USED: usize = 64;

    /// The chosen experts, each with its share of the softmax of their scores.
    pub fn route(&self, scores: &[f32]) -> Vec<(usize, f32)> {
        let mut chosen: Vec<(usize, f32)> = Vec::new();
        while chosen.len() < self.used {
            let left = (0..self.count).filter(|expert| chosen.iter().all(|other| other.0 != *expert));
            let best = left.reduce(|best, next| if scores[next] > scores[best] { next } else { best });
            chosen.extend(best.map(|expert| (expert, scores[expert])));
        }
        let highest = chosen[0].1;
        chosen.iter_mut().for_each(|(_, share)| *share = libm::expf(*share - highest));
        let total: f32 = chosen.iter().map(|(_, share)| share).sum();
        chosen.iter_mut().for_each(|(_, share)| *share /= total);
        chosen
    }
}

impl Layer {
    pub fn attention(&self) -> Option<&Attention> {
        self.blocks
            .iter()
            .find_map(|block| if let Body::Attention(it) = &block.body { Some(it) } else { None })
    }

    /// The layer whose cache it reads, if that is another.
    pub fn borrows_from(&self) -> Option<usize> {
        if let Keys::Shared { layer } = self.attention()?.keys { Some(layer) } else { None }
    }
}

impl ModelSpec {
    /// Whether the layers from `first` on can run on a back end of their own.
    pub fn can_cut_at(&self, first: usize) -> bool {
        self.layers[first..].iter().filter_map(Layer::borrows_from).all(|lender| lender >= first)
    }

    pub fn pooling(&self) -> Option<Pooling> {
        if let Head::Embedding(pooling) = self.head { Some(pooling) } else { None }
    }

    /// Takes the settings that depend on the context's length. Cached keys rule out changing them later.
    pub fn fit_context(&mut self, context_length: usize) {
        let Some((_, divisors)) = self.long_rope.filter(|long| context_length > long.0) else { return };
        for block in self.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
            if let Body::Attention(Attention { rope: Some(rope), .. }) = &mut block.body {
                rope.divisors = Some(divisors);
            }
        }
    }
}
