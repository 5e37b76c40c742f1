//! Llama and its many relatives, such as SmolLM2 and TinyLlama.

use alloc::vec::Vec;

use super::{Architecture, Keys, Role};
use crate::{
    Result, bail, ensure,
    rope::Rope,
    spec::{Attention, FeedForward, Heads, Layer, ModelSpec, Norm},
    weights::Claims,
};

pub const LLAMA: Architecture =
    Architecture { name: "llama", checkpoint_types: &["llama"], interleaves_rotary_rows: true, describe };

fn describe(keys: &Keys, mut claims: Claims) -> Result<ModelSpec> {
    ensure!(
        keys.int("expert_count")?.unwrap_or(0) == 0,
        UnsupportedModel,
        "mixtures of experts are not supported"
    );
    let width = keys.size("embedding_length", None)?;
    let hidden = keys.size("feed_forward_length", None)?;
    let epsilon = keys.positive("attention.layer_norm_rms_epsilon", None)?;
    let heads = heads(keys, width)?;
    let rope = rope(keys, heads, &mut claims)?;
    let (queries, keys_and_values) =
        (heads.query.saturating_mul(heads.size), heads.key_value.saturating_mul(heads.size));
    let norm = |claims: &mut Claims, role: Role, layer| {
        claims.vector(&role.name(layer), width).map(|weight| Norm { weight, epsilon })
    };

    let mut layers = Vec::new();
    for layer in 0..keys.size("block_count", None)? {
        let attention = Attention {
            norm: norm(&mut claims, Role::AttentionNorm, layer)?,
            query: claims.matrix(&Role::Query.name(layer), width, queries)?,
            key: claims.matrix(&Role::Key.name(layer), width, keys_and_values)?,
            value: claims.matrix(&Role::Value.name(layer), width, keys_and_values)?,
            output: claims.matrix(&Role::AttentionOutput.name(layer), queries, width)?,
            heads,
            rope,
        };
        let feed_forward = FeedForward {
            norm: norm(&mut claims, Role::FeedForwardNorm, layer)?,
            gate: claims.matrix(&Role::Gate.name(layer), width, hidden)?,
            up: claims.matrix(&Role::Up.name(layer), width, hidden)?,
            down: claims.matrix(&Role::Down.name(layer), hidden, width)?,
        };
        layers.push(Layer { attention, feed_forward });
    }

    let vocabulary = claims.rows(&Role::Embedding.name(0))?;
    let output = if claims.has(&Role::Output.name(0)) { Role::Output } else { Role::Embedding };
    // Up to its window's length, windowed attention is full attention.
    let window = keys.int("attention.sliding_window")?.filter(|&window| window > 0).unwrap_or(usize::MAX);
    Ok(ModelSpec {
        architecture: LLAMA.name,
        context_length: keys.size("context_length", None)?.min(window),
        vocabulary,
        width,
        embedding: claims.matrix(&Role::Embedding.name(0), width, vocabulary)?,
        layers,
        output_norm: norm(&mut claims, Role::OutputNorm, 0)?,
        output: claims.matrix(&output.name(0), width, vocabulary)?,
        weights: claims.finish()?,
    })
}

fn heads(keys: &Keys, width: usize) -> Result<Heads> {
    let query = keys.size("attention.head_count", None)?;
    let key_value = keys.size("attention.head_count_kv", Some(query))?;
    let size = keys.size("attention.key_length", Some(width / query))?;
    ensure!(
        query.is_multiple_of(key_value),
        CorruptModel,
        "{query} query heads cannot share {key_value} key heads"
    );
    ensure!(
        keys.size("attention.value_length", Some(size))? == size,
        UnsupportedModel,
        "keys and values of different sizes are not supported"
    );
    Ok(Heads { query, key_value, size })
}

fn rope(keys: &Keys, heads: Heads, claims: &mut Claims) -> Result<Rope> {
    let dimensions = keys.size("rope.dimension_count", Some(heads.size))?;
    ensure!(
        dimensions.is_multiple_of(2) && dimensions <= heads.size,
        CorruptModel,
        "cannot rotate {dimensions} dimensions of a head of {}",
        heads.size
    );
    let stretch = match keys.string("rope.scaling.type")? {
        Some("none") => 1.0,
        Some("linear") | None => {
            keys.positive("rope.scaling.factor", Some(keys.positive("rope.scale_linear", Some(1.0))?))?
        }
        Some(other) => bail!(UnsupportedModel, "\"{other}\" rope scaling is not supported"),
    };
    let divisors = Role::RopeDivisors.name(0);
    Ok(Rope {
        dimensions,
        base: keys.positive("rope.freq_base", Some(10_000.0))?,
        stretch,
        divisors: claims.has(&divisors).then(|| claims.vector(&divisors, dimensions / 2)).transpose()?,
    })
}
