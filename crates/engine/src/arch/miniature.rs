//! Shrinks a real model to a tiny plan that needs the same kernels, for a quick self-test of a back end.

use alloc::{format, vec::Vec};
use core::mem::discriminant;

use super::{TensorLookup, named};
use crate::{
    Result,
    gguf::{Array, Header, Metadata, Value},
    kv_type::KvCacheType,
    plan::{Op, Plan},
    spec::{ModelSpec, ScoreParams},
};

/// Two layers cover a file with mixed tensor types, or a hybrid model's two kinds of mixer. More would
/// amplify rounding errors.
const MAX_LAYERS: usize = 2;
const MIN_DIMENSION: usize = 64;
/// Long enough to exercise every kernel. A model with learned positions needs this many of them.
const CONTEXT: usize = 96;

const DIMENSION_KEYS: [&str; 4] = [
    "embedding_length",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
];
const HEAD_COUNT_KEYS: [&str; 4] =
    ["attention.head_count", "attention.head_count_kv", "ssm.group_count", "ssm.time_step_rank"];

/// `spec` must be that of `header`. The result keeps its tensor types and head shapes.
pub fn miniature(header: &Header, spec: &ModelSpec) -> Result<Plan> {
    let architecture = named(spec.architecture)?;
    let key = |key: &str| format!("{}.{key}", architecture.name);
    let mut metadata = Metadata::default();
    for (name, value) in header.metadata.0.iter().filter(|(name, _)| name.starts_with(architecture.name)) {
        metadata.set(name, value.clone());
    }
    let dimension = spec.weights.iter().map(|weight| weight.kind.block().0).fold(MIN_DIMENSION, usize::max);
    DIMENSION_KEYS.iter().for_each(|name| metadata.set(&key(name), dimension as u32));
    // With every expert active, rounding cannot change the MoE routing.
    ["expert_count", "expert_used_count"]
        .iter()
        .for_each(|name| update_count(&mut metadata, &key(name), |count| count.min(2)));
    if let (None, Some(attention)) =
        (metadata.0.get(&key("attention.key_length")), spec.layers.iter().find_map(|layer| layer.attention()))
    {
        metadata.set(&key("attention.key_length"), attention.kv_cache.heads.size as u32);
    }
    if spec.input.positions.is_some() {
        metadata.set(&key("context_length"), CONTEXT as u32);
    }

    let with_fewer_heads = |divisor: u32| {
        let mut fewer = metadata.clone();
        let mut divides = true;
        for name in HEAD_COUNT_KEYS {
            update_count(&mut fewer, &key(name), |count| {
                divides &= count.is_multiple_of(divisor);
                count / divisor
            });
        }
        divides.then(|| architecture.build(&fewer, TensorLookup::new(&header.tensors, true)?))
    };
    // Uses the fewest heads whose widths are still multiples of the tensor types' block sizes.
    let mut small = match (2..=64).rev().find_map(|divisor| with_fewer_heads(divisor)?.ok()) {
        Some(small) => small,
        None => architecture.build(&metadata, TensorLookup::new(&header.tensors, true)?)?,
    };
    keep_differing_layers(&mut small);
    // A Q4_0 KV cache would amplify rounding errors, and it uses the same shaders as Q8_0.
    small.cache_type = if spec.cache_type == KvCacheType::F16 { KvCacheType::F16 } else { KvCacheType::Q8_0 };
    let mut plan = Plan::new(&small);
    for op in &mut plan.ops {
        // Random weights would otherwise give scores so far apart that rounding decides between them.
        if let Op::Attention { cache, scores, .. } = op {
            scores.scale = ScoreParams::for_head_size(plan.kv_caches[*cache].heads.size).scale;
        }
    }
    Ok(plan)
}

/// Changes a count, or each entry of a per-layer array of counts, if the key is present.
fn update_count(metadata: &mut Metadata, key: &str, mut change: impl FnMut(u32) -> u32) {
    let mut changed =
        |value: &Value| if let Value::Int(count, _) = value { change(*count as u32) } else { 0 };
    match metadata.0.get_mut(key) {
        Some(Value::Array(list)) => *list = Array::of_i32(list.values().map(|count| changed(&count) as i32)),
        Some(count) => *count = changed(count).into(),
        None => {}
    }
}

/// Keeps the last layer, and one that has a different mixer or, failing that, different tensor types.
fn keep_differing_layers(spec: &mut ModelSpec) {
    let mixer = |index: usize| {
        let layer = &spec.layers[index];
        (discriminant(&layer.blocks[0].sublayer), layer.attention().map(|attention| attention.kv_cache))
    };
    let kinds = |index: usize| {
        let prefix = format!("blk.{index}.");
        let own =
            spec.sources.iter().zip(&spec.weights).filter(|(source, _)| source.tensor.starts_with(&prefix));
        own.map(|(_, weight)| weight.kind).collect::<Vec<_>>()
    };
    let candidates =
        (0..spec.layers.len()).rev().filter(|&index| spec.layers[index].kv_shared_from().is_none());
    let mut kept: Vec<usize> = Vec::new();
    for (index, by_mixer) in
        [true, false].into_iter().flat_map(|by| candidates.clone().map(move |index| (index, by)))
    {
        let differs = |&other: &usize| {
            if by_mixer { mixer(other) != mixer(index) } else { kinds(other) != kinds(index) }
        };
        if kept.len() < MAX_LAYERS && kept.iter().all(differs) {
            kept.push(index);
        }
    }
    spec.layers = kept.iter().map(|&index| spec.layers[index].clone()).collect();
}
