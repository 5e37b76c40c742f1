//! A tiny model with the same kinds of work as a real one, for checking a back end in an instant.

use alloc::{format, vec::Vec};
use core::mem::discriminant;

use super::{Claims, named};
use crate::{
    Result,
    cache::CacheType,
    gguf::{Array, Header, Metadata, Value},
    plan::{Op, Plan},
    spec::{ModelSpec, Scores},
};

/// Mixed files have two kinds of layer, as do models with two kinds of mixer. More would amplify rounding.
const MAX_LAYERS: usize = 2;
const LEAST_SIDE: usize = 64;
/// Deep enough for every kernel, which a model with a table of positions must allow.
const CONTEXT: usize = 96;

const SIDES: [&str; 3] = ["embedding_length", "feed_forward_length", "expert_feed_forward_length"];
const HEAD_COUNTS: [&str; 4] =
    ["attention.head_count", "attention.head_count_kv", "ssm.group_count", "ssm.time_step_rank"];

/// `spec` is the header's. The result keeps its tensor types and the shapes of its heads.
pub fn miniature(header: &Header, spec: &ModelSpec) -> Result<Plan> {
    let architecture = named(spec.architecture)?;
    let key = |key: &str| format!("{}.{key}", architecture.name);
    let mut metadata = Metadata::default();
    for (name, value) in header.metadata.0.iter().filter(|(name, _)| name.starts_with(architecture.name)) {
        metadata.set(name, value.clone());
    }
    let side = spec.weights.iter().map(|weight| weight.kind.block().0).fold(LEAST_SIDE, usize::max);
    SIDES.iter().for_each(|name| metadata.set(&key(name), side as u32));
    // With every expert in use, rounding cannot change which are.
    ["expert_count", "expert_used_count"]
        .iter()
        .for_each(|name| set_if(&mut metadata, &key(name), |count| count.min(2)));
    if let (None, Some(attention)) =
        (metadata.0.get(&key("attention.key_length")), spec.layers.iter().find_map(|layer| layer.attention()))
    {
        metadata.set(&key("attention.key_length"), attention.cache.heads.size as u32);
    }
    if spec.input.positions.is_some() {
        metadata.set(&key("context_length"), CONTEXT as u32);
    }

    let with_fewer_heads = |divisor: u32| {
        let (mut fewer, mut divides) = (metadata.clone(), true);
        for name in HEAD_COUNTS {
            set_if(&mut fewer, &key(name), |count| {
                divides &= count.is_multiple_of(divisor);
                count / divisor
            });
        }
        divides.then(|| architecture.build(&fewer, Claims::new(&header.tensors, true)?))
    };
    // The fewest whose widths still fill the types' blocks.
    let mut small = match (2..=64).rev().find_map(|divisor| with_fewer_heads(divisor)?.ok()) {
        Some(small) => small,
        None => architecture.build(&metadata, Claims::new(&header.tensors, true)?)?,
    };
    keep_differing_layers(&mut small);
    // Four bits would amplify rounding, and they take the same shaders as eight.
    small.cache_type = if spec.cache_type == CacheType::F16 { CacheType::F16 } else { CacheType::Q8_0 };
    let mut plan = Plan::new(&small);
    for op in &mut plan.ops {
        // Random weights would otherwise give scores so far apart that rounding decides between them.
        if let Op::Attention { cache, scores, .. } = op {
            scores.scale = Scores::usual(plan.caches[*cache].heads.size).scale;
        }
    }
    Ok(plan)
}

/// Changes a count, or each of a list of them.
fn set_if(metadata: &mut Metadata, key: &str, mut change: impl FnMut(u32) -> u32) {
    let mut changed =
        |value: &Value| if let Value::Int(count, _) = value { change(*count as u32) } else { 0 };
    match metadata.0.get_mut(key) {
        Some(Value::Array(list)) => *list = Array::of_i32(list.values().map(|count| changed(&count) as i32)),
        Some(count) => *count = changed(count).into(),
        None => {}
    }
}

/// Keeps the last layer, one with another mixer, and then one with other types.
fn keep_differing_layers(spec: &mut ModelSpec) {
    let mixer = |index: usize| {
        let layer = &spec.layers[index];
        (discriminant(&layer.blocks[0].body), layer.attention().map(|attention| attention.cache))
    };
    let kinds = |index: usize| {
        let prefix = format!("blk.{index}.");
        let own =
            spec.sources.iter().zip(&spec.weights).filter(|(source, _)| source.tensor.starts_with(&prefix));
        own.map(|(_, weight)| weight.kind).collect::<Vec<_>>()
    };
    let candidates =
        (0..spec.layers.len()).rev().filter(|&index| spec.layers[index].borrows_from().is_none());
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
