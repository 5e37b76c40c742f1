//! The parts of a model that can go, and the header of the model without them.

use std::{collections::BTreeMap, mem};

use minnow_engine::{
    Result, ensure,
    gguf::{Header, TensorInfo},
    spec::{Block, Body, Keys, Layer, Linear, ModelSpec},
    weights::WeightId,
};

use super::Kind;
use crate::quantize::layer_of;

/// llama.cpp takes these models' attention to be as wide as their residual stream.
const FIXED_HEADS: [&str; 3] = ["qwen2", "phi3", "bert"];

/// A block as some units, each of which has rows in the first matrices and columns in the last.
pub struct Units {
    pub kind: Kind,
    pub count: usize,
    /// With their biases, which have a value for each row.
    pub makers: Vec<WeightId>,
    pub taker: WeightId,
}

impl Units {
    pub fn of(block: &Block, spec: &ModelSpec) -> Option<Self> {
        let weights =
            |all: &[Linear]| all.iter().flat_map(|it| [it.weight].into_iter().chain(it.bias)).collect();
        match block.body {
            Body::Dense { gate, up, down, .. } => Some(Self {
                kind: Kind::Channels,
                count: spec.weights[up.weight].rows,
                makers: weights(&Vec::from_iter(gate.into_iter().chain([up]))),
                taker: down.weight,
            }),
            Body::Attention(attention) if attention.gate.is_none() => {
                let Keys::Own { key, value, .. } = attention.keys else { return None };
                let (count, taker) = (attention.cache.heads.key_value, attention.output.weight);
                Some(Self {
                    kind: Kind::Heads,
                    count,
                    makers: weights(&[attention.query, key, value]),
                    taker,
                })
            }
            _ => None,
        }
    }

    /// The rows of a maker, or the columns of the taker, that one unit has.
    pub fn size_in(&self, id: WeightId, spec: &ModelSpec) -> usize {
        let weight = spec.weights[id];
        (if weight.is_matrix && id != self.taker { weight.rows } else { weight.columns }) / self.count
    }

    pub fn parameters_each(&self, spec: &ModelSpec) -> u64 {
        let size = |&id: &WeightId| (spec.weights[id].rows * spec.weights[id].columns / self.count) as u64;
        self.makers.iter().chain([&self.taker]).map(size).sum()
    }
}

/// Every block's units of one kind.
pub fn all_units(spec: &ModelSpec, kind: Kind) -> Vec<Units> {
    let blocks = spec.layers.iter().flat_map(|layer| &layer.blocks);
    blocks.filter_map(|block| Units::of(block, spec)).filter(|units| units.kind == kind).collect()
}

/// GGUF, as llama.cpp reads it, has one width and one count of heads for all layers, and gives a layer its
/// settings by its number.
pub fn ensure_prunable(spec: &ModelSpec, kind: Kind) -> Result<()> {
    let is_even = |kind| {
        let all = all_units(spec, kind);
        let shape = |units: &Units| (units.count, units.parameters_each(spec));
        all.len() == spec.layers.len() && all.iter().all(|units| shape(units) == shape(&all[0]))
    };
    let settings = |layer: &Layer| {
        let bodies: Vec<_> = layer.blocks.iter().map(|block| mem::discriminant(&block.body)).collect();
        (bodies, layer.attention().map(|attention| (attention.rope, attention.cache, attention.scores)))
    };
    let (is_able, reason) = match kind {
        Kind::Channels => {
            (is_even(kind), "its layers do not all have a dense feed-forward block of one width")
        }
        Kind::Heads if FIXED_HEADS.contains(&spec.architecture) => {
            (false, "llama.cpp could not load the result")
        }
        Kind::Heads => (is_even(kind), "its layers do not all have plain attention of one shape"),
        Kind::Layers => (
            is_even(Kind::Heads)
                && spec.input.side.is_none()
                && spec.layers.iter().all(|layer| settings(layer) == settings(&spec.layers[0])),
            "its layers are not all alike",
        ),
    };
    ensure!(
        is_able,
        UnsupportedModel,
        "cannot prune the {} of this {} model: {reason}",
        kind.name(),
        spec.architecture
    );
    Ok(())
}

/// What goes.
#[derive(Clone, Debug, Default)]
pub struct Cut {
    pub layers: Vec<usize>,
    /// From each layer that stays.
    pub channels: usize,
    pub head_groups: usize,
}

impl Cut {
    pub fn units(&self, kind: Kind) -> usize {
        if kind == Kind::Heads { self.head_groups } else { self.channels }
    }

    pub fn keeps(&self, tensor: &str) -> bool {
        layer_of(tensor).is_none_or(|layer| !self.layers.contains(&layer))
    }

    pub fn apply(&self, header: &mut Header, spec: &ModelSpec) -> Result<()> {
        let mut set = |key: &str, value: usize| {
            header.metadata.set(&format!("{}.{key}", spec.architecture), value as u32)
        };
        set("block_count", spec.layers.len() - self.layers.len());
        if self.channels > 0 {
            set("feed_forward_length", all_units(spec, Kind::Channels)[0].count - self.channels);
        }
        if let (Some(attention), 1..) = (spec.layers[0].attention(), self.head_groups) {
            let (heads, groups) = (attention.cache.heads, attention.cache.heads.key_value - self.head_groups);
            set("attention.head_count", groups * heads.group());
            set("attention.head_count_kv", groups);
            // These no longer follow from the width.
            set("attention.key_length", heads.size);
            set("attention.value_length", heads.size);
        }
        // A tensor may join several matrices.
        let mut lost = BTreeMap::<&str, [u64; 2]>::new();
        for units in [Kind::Channels, Kind::Heads].into_iter().flat_map(|kind| all_units(spec, kind)) {
            for &id in units.makers.iter().chain([&units.taker]) {
                let axis = usize::from(spec.weights[id].is_matrix && id != units.taker);
                let count = self.units(units.kind) * units.size_in(id, spec);
                lost.entry(&spec.sources[id].tensor).or_default()[axis] += count as u64;
            }
        }
        header.tensors.retain(|tensor| self.keeps(&tensor.name));
        for tensor in &mut header.tensors {
            let (mut name, mut shape) = (tensor.name.clone(), tensor.shape.clone());
            shape
                .iter_mut()
                .zip(lost.get(&name[..]).into_iter().flatten())
                .for_each(|(side, lost)| *side -= lost);
            if let Some(layer) = layer_of(&name) {
                let new = layer - self.layers.iter().filter(|&&gone| gone < layer).count();
                name = name.replacen(&layer.to_string(), &new.to_string(), 1);
            }
            *tensor = TensorInfo::new(name, shape, tensor.kind)?;
        }
        Ok(())
    }
}

/// In all of a header's layers.
pub fn layer_parameters(header: &Header) -> u64 {
    header.tensors.iter().filter(|tensor| layer_of(&tensor.name).is_some()).map(TensorInfo::elements).sum()
}
