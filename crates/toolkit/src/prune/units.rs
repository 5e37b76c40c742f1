//! The units that structured pruning can remove (FFN channels and GQA head groups), and the GGUF header of the
//! model without them.

use std::{collections::BTreeMap, mem};

use minnow_engine::{
    Result, ensure,
    gguf::{Header, TensorInfo},
    spec::{KvSource, Layer, Linear, ModelSpec, ResidualBlock, Sublayer},
    weights::WeightId,
};

use super::Kind;
use crate::common::quant_types::layer_of;

/// llama.cpp takes these models' attention to be as wide as their residual stream.
const FIXED_HEADS: [&str; 3] = ["qwen2", "phi3", "bert"];

/// The prunable units of an FFN or attention block. Each owns rows of the producers and columns of the consumer.
pub struct Units {
    pub kind: Kind,
    pub count: usize,
    /// The gate and up projections, or Q, K and V, with their biases.
    pub producers: Vec<WeightId>,
    /// The down projection, or attention's output projection.
    pub consumer: WeightId,
}

impl Units {
    pub fn of(block: &ResidualBlock, spec: &ModelSpec) -> Option<Self> {
        let weights =
            |all: &[Linear]| all.iter().flat_map(|it| [it.weight].into_iter().chain(it.bias)).collect();
        match block.sublayer {
            Sublayer::FeedForward { gate, up, down, .. } => Some(Self {
                kind: Kind::Channels,
                count: spec.weights[up.weight].rows,
                producers: weights(&Vec::from_iter(gate.into_iter().chain([up]))),
                consumer: down.weight,
            }),
            Sublayer::Attention(attention) if attention.gate.is_none() => {
                let KvSource::Own { key, value, .. } = attention.kv else { return None };
                let count = attention.kv_cache.heads.key_value;
                let consumer = attention.output.weight;
                Some(Self {
                    kind: Kind::Heads,
                    count,
                    producers: weights(&[attention.query, key, value]),
                    consumer,
                })
            }
            _ => None,
        }
    }

    /// The rows of a producer, or the columns of the consumer, that one unit owns.
    pub fn size_in(&self, id: WeightId, spec: &ModelSpec) -> usize {
        let weight = spec.weights[id];
        (if weight.is_matrix && id != self.consumer { weight.rows } else { weight.columns }) / self.count
    }

    pub fn parameters_per_unit(&self, spec: &ModelSpec) -> u64 {
        let size = |&id: &WeightId| (spec.weights[id].rows * spec.weights[id].columns / self.count) as u64;
        self.producers.iter().chain([&self.consumer]).map(size).sum()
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
    let is_uniform = |kind| {
        let all = all_units(spec, kind);
        let shape = |units: &Units| (units.count, units.parameters_per_unit(spec));
        all.len() == spec.layers.len() && all.iter().all(|units| shape(units) == shape(&all[0]))
    };
    let settings = |layer: &Layer| {
        let bodies: Vec<_> = layer.blocks.iter().map(|block| mem::discriminant(&block.sublayer)).collect();
        (bodies, layer.attention().map(|attention| (attention.rope, attention.kv_cache, attention.scores)))
    };
    let (is_supported, reason) = match kind {
        Kind::Channels => {
            (is_uniform(kind), "its layers do not all have a dense feed-forward block of one width")
        }
        Kind::Heads if FIXED_HEADS.contains(&spec.architecture) => {
            (false, "llama.cpp could not load the result")
        }
        Kind::Heads => (is_uniform(kind), "its layers do not all have plain attention of one shape"),
        Kind::Layers => (
            is_uniform(Kind::Heads)
                && spec.input.per_layer.is_none()
                && spec.layers.iter().all(|layer| settings(layer) == settings(&spec.layers[0])),
            "its layers are not all alike",
        ),
    };
    ensure!(
        is_supported,
        UnsupportedModel,
        "cannot prune the {} of this {} model: {reason}",
        kind.name(),
        spec.architecture
    );
    Ok(())
}

/// What to remove.
#[derive(Clone, Debug, Default)]
pub struct PruningPlan {
    pub layers: Vec<usize>,
    /// These two are counts, for each layer that stays.
    pub channels: usize,
    pub head_groups: usize,
}

impl PruningPlan {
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
            let heads = attention.kv_cache.heads;
            let groups = attention.kv_cache.heads.key_value - self.head_groups;
            set("attention.head_count", groups * heads.group_size());
            set("attention.head_count_kv", groups);
            // The head size no longer follows from the hidden size.
            set("attention.key_length", heads.size);
            set("attention.value_length", heads.size);
        }
        // A fused tensor holds several matrices.
        let mut lost = BTreeMap::<&str, [u64; 2]>::new();
        for units in [Kind::Channels, Kind::Heads].into_iter().flat_map(|kind| all_units(spec, kind)) {
            for &id in units.producers.iter().chain([&units.consumer]) {
                let axis = usize::from(spec.weights[id].is_matrix && id != units.consumer);
                let count = self.units(units.kind) * units.size_in(id, spec);
                lost.entry(&spec.sources[id].tensor).or_default()[axis] += count as u64;
            }
        }
        header.tensors.retain(|tensor| self.keeps(&tensor.name));
        for tensor in &mut header.tensors {
            let mut name = tensor.name.clone();
            let mut shape = tensor.shape.clone();
            shape
                .iter_mut()
                .zip(lost.get(&name[..]).into_iter().flatten())
                .for_each(|(side, lost)| *side -= lost);
            if let Some(layer) = layer_of(&name) {
                let new = layer - self.layers.iter().filter(|&&removed| removed < layer).count();
                name = name.replacen(&layer.to_string(), &new.to_string(), 1);
            }
            *tensor = TensorInfo::new(name, shape, tensor.kind)?;
        }
        Ok(())
    }
}

/// The parameters in all the layers, without the embeddings and the LM head.
pub fn layer_parameters(header: &Header) -> u64 {
    header.tensors.iter().filter(|tensor| layer_of(&tensor.name).is_some()).map(TensorInfo::elements).sum()
}
