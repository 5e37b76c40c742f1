//! SentencePiece's Unigram model, which GGUF calls `t5`.

use base64::{Engine, prelude::BASE64_STANDARD};
use minnow_engine::{
    Result, bail, ensure, error,
    gguf::{Array, Metadata},
    tokenizer::{CHARSMAP_KEY, TokenKind},
};
use serde_json::Value;

use super::{Entry, items, sentencepiece::SPACE, steps};

/// What llama.cpp's converter gives the rows that have no token.
const PADDING_SCORE: f32 = -10000.0;

pub fn describe(
    tokenizer: &Value,
    config: &Value,
    entries: &mut [Entry],
    metadata: &mut Metadata,
) -> Result<()> {
    let model = &tokenizer["model"];
    ensure!(
        model["byte_fallback"] != true,
        UnsupportedModel,
        "a Unigram tokenizer may not fall back to bytes"
    );
    let mut scores = vec![PADDING_SCORE; entries.len()];
    for (score, entry) in scores.iter_mut().zip(items(&model["vocab"])) {
        let missing = || error!(CorruptModel, "tokenizer.json has a token with no score, {entry}");
        *score = entry[1].as_f64().ok_or_else(missing)? as f32;
    }
    let unknown = model["unk_id"].as_u64().filter(|&id| id < entries.len() as u64);
    let unknown = unknown.ok_or_else(|| error!(UnsupportedModel, "the tokenizer has no unknown token"))?;
    entries[unknown as usize].1 = TokenKind::Unknown;
    metadata.set("tokenizer.ggml.model", "t5");
    metadata.set("tokenizer.ggml.pre", "default");
    metadata.set("tokenizer.ggml.scores", Array::of_f32(scores));
    metadata.set("tokenizer.ggml.unknown_token_id", unknown as u32);
    metadata.set("tokenizer.ggml.token_type_count", config["type_vocab_size"].as_u64().unwrap_or(1) as u32);
    describe_normalizer(tokenizer, metadata)
}

/// Finds SentencePiece's settings in the steps that transformers, in its several versions, made from them.
fn describe_normalizer(tokenizer: &Value, metadata: &mut Metadata) -> Result<()> {
    let mut adds_prefix = None;
    let mut removes_extra_spaces = false;
    let [normalisers, splitters] = [("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")]
        .map(|(key, list)| steps(&tokenizer[key], list));
    for step in normalisers.iter().chain(splitters).filter(|step| !step.is_null()) {
        match step["type"].as_str() {
            Some("Precompiled") => {
                let bytes = BASE64_STANDARD
                    .decode(step["precompiled_charsmap"].as_str().unwrap_or_default())
                    .map_err(|cause| {
                        error!(CorruptModel, "the tokenizer's charsmap is not base64: {cause}")
                    })?;
                if !bytes.is_empty() {
                    metadata.set(CHARSMAP_KEY, Array::of_bytes(bytes));
                }
            }
            Some("WhitespaceSplit" | "Strip") => removes_extra_spaces = true,
            Some("Replace")
                if step["pattern"]["Regex"] == " {2,}"
                    && (step["content"] == " " || step["content"] == SPACE) =>
            {
                removes_extra_spaces = true
            }
            Some("Metaspace") if step["replacement"] == SPACE => {
                adds_prefix = Some(step["prepend_scheme"] != "never" && step["add_prefix_space"] != false)
            }
            _ => bail!(UnsupportedModel, "the tokenizer's step {step} is not supported"),
        }
    }
    let Some(adds_prefix) = adds_prefix.filter(|&adds_prefix| adds_prefix || !removes_extra_spaces) else {
        bail!(UnsupportedModel, "the tokenizer does not spell spaces as SentencePiece does");
    };
    metadata.set("tokenizer.ggml.add_space_prefix", adds_prefix);
    metadata.set("tokenizer.ggml.remove_extra_whitespaces", removes_extra_spaces);
    Ok(())
}
