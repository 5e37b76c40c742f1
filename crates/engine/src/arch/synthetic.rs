//! Models with random weights, so that benchmarks and tests need no download.

use alloc::{format, string::String, vec, vec::Vec};

use super::{Dimensions, TensorRole, llama::LLAMA};
use crate::{
    Result,
    format::TensorType,
    gguf::{ALIGNMENT, Array, Header, TensorInfo, write_header},
    random::Random,
    tokenizer::TokenKind,
};

pub const fn shape(
    layers: u32,
    hidden_size: u32,
    intermediate_size: u32,
    heads: [u32; 2],
    head_size: u32,
    vocab_size: u32,
) -> Dimensions {
    let [heads, key_value_heads] = heads;
    Dimensions {
        layers,
        hidden_size,
        intermediate_size,
        heads,
        key_value_heads,
        head_size,
        vocab_size,
        context: 16_384,
        rope_base: 100_000.0,
        epsilon: 1e-5,
    }
}

/// The sizes of some published models.
pub const SHAPES: &[(&str, Dimensions)] = &[
    ("smollm2-135m", shape(30, 576, 1536, [9, 3], 64, 49_152)),
    ("smollm2-360m", shape(32, 960, 2560, [15, 5], 64, 49_152)),
    ("smollm2-1.7b", shape(24, 2048, 8192, [32, 32], 64, 49_152)),
    ("qwen3-0.6b", shape(28, 1024, 3072, [16, 8], 128, 151_936)),
    ("gemma-3-1b", shape(26, 1152, 6912, [4, 1], 256, 262_144)),
    ("llama-3.2-1b", shape(16, 2048, 8192, [32, 8], 64, 128_256)),
    ("llama-3.2-3b", shape(28, 3072, 8192, [24, 8], 128, 128_256)),
    ("llama-3.1-8b", shape(32, 4096, 14_336, [32, 8], 128, 128_256)),
];

const CONTROL: [&str; 3] = ["<unk>", "<s>", "</s>"];

/// A Llama model with tied embeddings. Its vocabulary is three control tokens, the 256 bytes, and then
/// fillers, so it needs at least 259 tokens. A matrix whose rows are not whole blocks of `kind` falls back to
/// Q8_0 or F32.
pub fn header(dimensions: &Dimensions, kind: TensorType) -> Result<Header> {
    let mut metadata = dimensions.metadata(&LLAMA);
    let entry = |token: u32| match token {
        0..3 => (String::from(CONTROL[token as usize]), TokenKind::Control),
        3..259 => (format!("<0x{:02X}>", token - 3), TokenKind::Byte),
        _ => (format!("▁w{token}"), TokenKind::Normal),
    };
    let entries = (0..dimensions.vocab_size).map(entry);
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.tokens", Array::of_strings(entries.clone().map(|(text, _)| text)));
    metadata.set("tokenizer.ggml.token_type", Array::of_i32(entries.clone().map(|(_, kind)| kind as i32)));
    metadata.set("tokenizer.ggml.scores", Array::of_f32(entries.map(|_| 0.0)));

    let Dimensions { hidden_size, intermediate_size, head_size, .. } = *dimensions;
    let queries = dimensions.heads * head_size;
    let keys = dimensions.key_value_heads * head_size;
    let mut shapes = vec![
        (TensorRole::Embedding.name(0), vec![hidden_size, dimensions.vocab_size]),
        (TensorRole::OutputNorm.name(0), vec![hidden_size]),
    ];
    for layer in 0..dimensions.layers as usize {
        let roles = [
            (TensorRole::AttentionNorm, vec![hidden_size]),
            (TensorRole::Query, vec![hidden_size, queries]),
            (TensorRole::Key, vec![hidden_size, keys]),
            (TensorRole::Value, vec![hidden_size, keys]),
            (TensorRole::AttentionOutput, vec![queries, hidden_size]),
            (TensorRole::FeedForwardNorm, vec![hidden_size]),
            (TensorRole::Gate, vec![hidden_size, intermediate_size]),
            (TensorRole::Up, vec![hidden_size, intermediate_size]),
            (TensorRole::Down, vec![intermediate_size, hidden_size]),
        ];
        shapes.extend(roles.map(|(role, shape)| (role.name(layer), shape)));
    }
    let tensor = |(name, shape): (String, Vec<u32>)| {
        let fits = |kind: &TensorType| shape.len() == 2 && (shape[0] as usize).is_multiple_of(kind.block().0);
        let kind = [kind, TensorType::Q8_0].into_iter().find(fits).unwrap_or(TensorType::F32);
        TensorInfo::new(name, shape.into_iter().map(u64::from).collect(), kind)
    };
    Ok(Header { metadata, tensors: shapes.into_iter().map(tensor).collect::<Result<_>>()? })
}

/// Writes a file for `header`, in pieces. The weights keep activations near 1.
pub fn write(mut header: Header, seed: u64, mut out: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    out(&write_header(&mut header))?;
    let mut random = Random::new(seed);
    for tensor in &header.tensors {
        let columns = tensor.shape[0] as usize;
        if tensor.shape.len() == 1 {
            out(&(0..columns)
                .flat_map(|_| (0.5 + random.uniform() as f32).to_le_bytes())
                .collect::<Vec<_>>())?;
        }
        for _ in 0..tensor.shape.get(1).copied().unwrap_or(0) {
            out(&tensor.kind.random(columns, libm::sqrtf(columns as f32).recip(), &mut random))?;
        }
        out(&[0; ALIGNMENT as usize][..(tensor.bytes.next_multiple_of(ALIGNMENT) - tensor.bytes) as usize])?;
    }
    Ok(())
}

/// A whole file in memory.
pub fn file(header: Header, seed: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    write(header, seed, |piece| {
        bytes.extend_from_slice(piece);
        Ok(())
    })?;
    Ok(bytes)
}
