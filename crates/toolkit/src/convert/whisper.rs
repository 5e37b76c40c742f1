//! Converts a Whisper checkpoint. One file holds the encoder and the decoder, with the tensor names and types that
//! whisper.cpp's files have.

use minnow_engine::{
    Result, arch, ensure,
    format::TensorType,
    gguf::{Header, TensorInfo, WhisperDimensions, WhisperStack},
    tokenizer::{Tokenizer, WhisperTokens},
};
use minnow_native::{Progress, files::AtomicFile};
use serde_json::Value;

use super::{
    checkpoint::{self, Checkpoint},
    config::size,
    describe_file, generation,
    tensors::write_in_order,
    tokenizer,
};

/// The parts of a tensor's name in the checkpoint, and in GGUF. They are replaced in this order.
const RENAMES: [(&str, &str); 17] = [
    ("embed_positions.weight", "positional_embedding"),
    ("embed_tokens", "token_embedding"),
    ("encoder.layer_norm", "encoder.ln_post"),
    ("decoder.layer_norm", "decoder.ln"),
    (".layers.", ".blocks."),
    ("self_attn", "attn"),
    ("encoder_attn", "cross_attn"),
    ("final_layer_norm", "mlp_ln"),
    ("_layer_norm", "_ln"),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("out_proj", "out"),
    ("fc1", "mlp.0"),
    ("fc2", "mlp.2"),
    ("model.encoder", "encoder"),
    ("model.decoder", "decoder"),
];

pub fn convert(
    checkpoint: &Checkpoint,
    config: &Value,
    kind: TensorType,
    output: AtomicFile,
    progress: Progress,
) -> Result<Header> {
    let mut metadata = dimensions(config)?.metadata();
    describe_file(checkpoint, kind, &mut metadata)?;
    tokenizer::describe(checkpoint, config, size(config, "vocab_size", None)?, &mut metadata, progress)?;
    generation::describe(&checkpoint.json("generation_config.json", progress)?, &mut metadata);
    WhisperTokens::find(&Tokenizer::new(&metadata)?)?;

    let files = checkpoint.weight_files(progress)?;
    let mut sources = checkpoint::tensors(&files, None)?;
    // It is a copy of the embeddings.
    sources.retain(|(name, _)| name != "proj_out.weight");
    let mut header = Header { metadata, tensors: Vec::new() };
    for (name, tensor) in &sources {
        let name = RENAMES.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to));
        let kind = match (kind, &tensor.shape[..]) {
            (_, [_]) => TensorType::F32,
            _ if name.ends_with("positional_embedding") => TensorType::F32,
            // This includes the convolutions, whose rows have 3 values.
            (_, [columns, ..]) if !columns.is_multiple_of(kind.block().0 as u64) => TensorType::F16,
            // It is also the LM head, whose errors reach the logits directly.
            (TensorType::Q4_0, _) if name == "decoder.token_embedding.weight" => TensorType::Q8_0,
            _ => kind,
        };
        header.tensors.push(TensorInfo::new(name, tensor.shape.clone(), kind)?);
    }
    arch::describe(&header)?;
    write_in_order(header, &sources, output, "Converting", progress)
}

fn dimensions(config: &Value) -> Result<WhisperDimensions> {
    let activation = &config["activation_function"];
    ensure!(
        activation.is_null() || activation == "gelu",
        UnsupportedModel,
        "the activation {activation} is not supported"
    );
    ensure!(
        config["tie_word_embeddings"] != false,
        UnsupportedModel,
        "a Whisper model whose output head is not tied to its embeddings is not supported"
    );
    ensure!(
        config["quantization_config"].is_null(),
        UnsupportedModel,
        "a quantised Whisper checkpoint is not supported; convert the one that it was made from"
    );
    let stack = |side: &str, positions: &str| {
        Result::Ok(WhisperStack {
            positions: size(config, positions, None)?,
            layers: size(config, &format!("{side}_layers"), None)?,
            heads: size(config, &format!("{side}_attention_heads"), None)?,
            intermediate_size: size(config, &format!("{side}_ffn_dim"), None)?,
        })
    };
    Ok(WhisperDimensions {
        hidden_size: size(config, "d_model", None)?,
        mel_bins: size(config, "num_mel_bins", None)?,
        encoder: stack("encoder", "max_source_positions")?,
        decoder: stack("decoder", "max_target_positions")?,
    })
}
