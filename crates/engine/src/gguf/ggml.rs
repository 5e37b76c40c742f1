//! Reads whisper.cpp's `ggml-*.bin` files, whose format is older than GGUF, into the header that a GGUF file of the
//! same model would have.
//!
//! | Part | Its fields, which are little-endian and have no padding |
//! |---|---|
//! | Hyperparameters | [`MAGIC`], and eleven `u32`s |
//! | Mel filters | Their rows and columns, and that many `f32`s. They are the standard ones, and are not used |
//! | Vocabulary | A count, and each token's length and bytes. It has no merges, and may lack the special tokens |
//! | Each tensor | Its rank, its name's length, its type, its shape, its name, and then its data |
//!
//! Nothing lists the tensors, but the hyperparameters imply them all.

use alloc::{format, string::String, vec::Vec};

use super::{
    Array, Header, Metadata, TensorInfo, WhisperDimensions, WhisperStack,
    reader::{Cursor, Parsed},
};
use crate::{Result, bail, ensure, error, format::TensorType};

/// "ggml" as a little-endian number.
pub(super) const MAGIC: &[u8] = b"lmgg";

/// Enough for a tensor's description. Real names have up to 42 bytes.
pub(super) const DESCRIPTION_BYTES: u64 = 128;
const MAX_NAME_BYTES: u32 = 100;

/// Far above any real model's, and low enough that no size overflows.
const MAX_LAYERS: u32 = 256;
const MAX_SIZE: u32 = 1 << 20;

/// The frequencies of a 400-point FFT, which are the columns of the mel filters.
const FFT_BINS: u32 = 201;

/// The codes of the language tokens, in order. Only large-v3's vocabulary has the last.
const LANGUAGES: &str = "en zh de es ru ko fr ja pt tr pl ca nl ar sv it id hi fi vi he uk el ms cs ro da hu ta \
    no th ur hr bg lt la mi ml cy sk te fa lv bn sr az sl kn et mk br eu is hy ne mn bs kk sq sw gl mr pa si km sn \
    yo so af oc ka be tg sd gu am yi lo uz fo ht ps tk nn mt sa lb my bo tl mg as tt haw ln ha ba jw su yue";
const LARGE_V3_TOKENS: u32 = 51_866;

/// From 0 to 30 seconds, in steps of 0.02.
const TIMESTAMPS: u32 = 1501;

/// Reads all that comes before the first tensor. The header has the tensors that are implied, with offsets that
/// add up to the file's size, but in an order that the file need not have.
#[inline(never)]
pub(super) fn read_start(cursor: &mut Cursor) -> Parsed<Header> {
    cursor.take(MAGIC.len() as u64)?;
    let mut fields = [0; 13];
    for field in &mut fields {
        *field = cursor.u32()?;
    }
    let [tokens, .., file_type, _, _] = fields;
    let dimensions = dimensions(fields)?;
    let kind = matrix_type(file_type)?;
    cursor.take(u64::from(dimensions.mel_bins * FFT_BINS) * 4)?;

    let count = cursor.u32()?;
    cursor.check_room(count.into(), 4)?;
    let mut listed = Array::of_strings::<&[u8]>([]);
    for _ in 0..count {
        let bytes = cursor.u32()?;
        listed.push_string(cursor.take(bytes.into())?);
    }
    let mut metadata = dimensions.metadata();
    describe_vocabulary(&listed, tokens, &mut metadata)?;
    Ok(Header { metadata, tensors: implied_tensors(&dimensions, tokens, kind, cursor.at)? })
}

/// Reads a tensor's description, and moves past its data.
#[inline(never)]
pub(super) fn read_tensor(cursor: &mut Cursor) -> Parsed<TensorInfo> {
    let at = cursor.at;
    let [rank, name_bytes, kind] = [cursor.u32()?, cursor.u32()?, cursor.u32()?];
    if !(1..=3).contains(&rank) || !(1..=MAX_NAME_BYTES).contains(&name_bytes) {
        return Err(error!(CorruptModel, "the file is damaged: no tensor starts at byte {at}").into());
    }
    let mut shape = (0..rank).map(|_| cursor.u32().map(u64::from)).collect::<Parsed<Vec<_>>>()?;
    let name = String::from_utf8_lossy(cursor.take(name_bytes.into())?).into_owned();
    // A convolution's bias is stored as a column.
    if let [1, length] = shape[..] {
        shape = [length].into();
    }
    let kind = TensorType::from_id(kind).map_err(|error| error.within(&name))?;
    let tensor = TensorInfo { offset: cursor.at, ..TensorInfo::new(name, shape, kind)? };
    cursor.skip(tensor.bytes)?;
    Ok(tensor)
}

/// Other models were stored under the same magic number, with other fields. So the mel filters' shape, which
/// follows the hyperparameters, is what tells a Whisper model.
fn dimensions(fields: [u32; 13]) -> Result<WhisperDimensions> {
    let [_, audio_positions, audio_width, audio_heads, audio_layers, ..] = fields;
    let [.., text_positions, hidden_size, text_heads, text_layers, mel_bins, _, filters, fft_bins] = fields;
    ensure!(
        (filters, fft_bins) == (mel_bins, FFT_BINS),
        NotGguf,
        "this is not a GGUF file: it is in ggml's older format, of which only whisper.cpp's Whisper models are read"
    );
    ensure!(
        fields[..10].iter().all(|size| (1..=MAX_SIZE).contains(size))
            && audio_layers.max(text_layers) <= MAX_LAYERS
            && audio_width == hidden_size,
        CorruptModel,
        "the file is damaged: its hyperparameters are {:?}",
        &fields[..10]
    );
    let stack = |positions, layers, heads| WhisperStack {
        positions,
        layers,
        heads,
        intermediate_size: 4 * hidden_size,
    };
    Ok(WhisperDimensions {
        hidden_size,
        mel_bins,
        encoder: stack(audio_positions, audio_layers, audio_heads),
        decoder: stack(text_positions, text_layers, text_heads),
    })
}

/// The thousands of `file_type` are the version of ggml's block layouts. Version 1 changed the order of the codes,
/// and version 2 made the scales of Q4_0, Q4_1 and Q8_0 halves.
fn matrix_type(file_type: u32) -> Result<TensorType> {
    use TensorType::*;
    let (kind, oldest_version) = match file_type % 1000 {
        0 => (F32, 0),
        1 => (F16, 0),
        2 => (Q4_0, 2),
        3 => (Q4_1, 2),
        7 => (Q8_0, 2),
        8 => (Q5_0, 1),
        9 => (Q5_1, 1),
        // The K-quants have the same numbers as files and as tensors.
        id @ 10..=14 => (TensorType::from_id(id)?, 2),
        id => bail!(UnsupportedModel, "whisper.cpp's file type {id} is not supported"),
    };
    let version = file_type / 1000;
    ensure!(
        (oldest_version..=2).contains(&version),
        UnsupportedModel,
        "the file has {} in version {version} of ggml's layouts, which is not supported; quantise the model again",
        kind.name()
    );
    Ok(kind)
}

/// The special tokens take the last of the `count` ids, whether or not the file lists them.
fn describe_vocabulary(listed: &Array, count: u32, metadata: &mut Metadata) -> Result<()> {
    ensure!(
        count <= LARGE_V3_TOKENS,
        UnsupportedModel,
        "the model has {count} tokens, and the file does not say which are special; convert its checkpoint with \
         `minnow convert`"
    );
    let languages = LANGUAGES.split(' ').take(if count == LARGE_V3_TOKENS { 100 } else { 99 });
    let tasks = ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"];
    let names = ["endoftext", "startoftranscript"].into_iter().chain(languages).chain(tasks);
    let mut specials: Vec<_> = names.map(|name| format!("<|{name}|>")).collect();
    specials.extend((0..TIMESTAMPS).map(|step| format!("<|{}.{:02}|>", step / 50, step % 50 * 2)));
    let Some(ordinary) = (count as usize).checked_sub(specials.len()).filter(|&ids| ids <= listed.len())
    else {
        bail!(CorruptModel, "the model has {count} tokens, but the file lists {}", listed.len());
    };
    let texts = listed.items().take(ordinary).chain(specials.iter().map(String::as_bytes));
    // As `tokenizer::TokenKind` numbers them.
    let [normal, control] = [1, 3];
    let kinds = (0..count as usize).map(|id| if id < ordinary { normal } else { control });
    metadata.set("tokenizer.ggml.model", "tiktoken");
    metadata.set("tokenizer.ggml.pre", "gpt-2");
    metadata.set("tokenizer.ggml.tokens", Array::of_strings(texts));
    metadata.set("tokenizer.ggml.token_type", Array::of_i32(kinds));
    metadata.set("tokenizer.ggml.eos_token_id", ordinary as u32);
    Ok(())
}

/// The tensors that whisper.cpp expects, laid out from `offset` on. Matrices are of the given `kind`.
fn implied_tensors(
    dimensions: &WhisperDimensions,
    tokens: u32,
    kind: TensorType,
    mut offset: u64,
) -> Result<Vec<TensorInfo>> {
    use TensorType::{F16, F32};
    let WhisperDimensions { hidden_size: width, mel_bins, encoder, decoder } = *dimensions;
    let mut tensors = Vec::new();
    let mut add = |module: &str, suffix: &str, shape: &[u32], kind| {
        let name = format!("{module}{suffix}");
        let rank = shape.len() + usize::from(name.starts_with("encoder.conv") && suffix == ".bias");
        offset += (12 + 4 * rank + name.len()) as u64;
        let tensor = TensorInfo::new(name, shape.iter().map(|&size| size.into()).collect(), kind)?;
        tensors.push(TensorInfo { offset, ..tensor });
        offset += tensor.bytes;
        Result::Ok(())
    };
    add("encoder.positional_embedding", "", &[width, encoder.positions], F32)?;
    add("decoder.positional_embedding", "", &[width, decoder.positions], F32)?;
    add("decoder.token_embedding", ".weight", &[width, tokens], kind)?;
    let mut add_module = |module: &str, shape: &[u32]| {
        let kind = match shape.len() {
            2 => kind,
            3 if kind != F32 => F16,
            _ => F32,
        };
        add(module, ".weight", shape, kind)?;
        if module.ends_with(".key") { Ok(()) } else { add(module, ".bias", &shape[shape.len() - 1..], F32) }
    };
    add_module("encoder.conv1", &[3, mel_bins, width])?;
    add_module("encoder.conv2", &[3, width, width])?;
    add_module("encoder.ln_post", &[width])?;
    add_module("decoder.ln", &[width])?;
    for (side, stack, attentions) in
        [("encoder", encoder, &["attn"][..]), ("decoder", decoder, &["attn", "cross_attn"])]
    {
        for layer in 0..stack.layers {
            let block = format!("{side}.blocks.{layer}");
            for attention in attentions {
                add_module(&format!("{block}.{attention}_ln"), &[width])?;
                for projection in ["query", "key", "value", "out"] {
                    add_module(&format!("{block}.{attention}.{projection}"), &[width, width])?;
                }
            }
            add_module(&format!("{block}.mlp_ln"), &[width])?;
            add_module(&format!("{block}.mlp.0"), &[width, stack.intermediate_size])?;
            add_module(&format!("{block}.mlp.2"), &[stack.intermediate_size, width])?;
        }
    }
    Ok(tensors)
}
