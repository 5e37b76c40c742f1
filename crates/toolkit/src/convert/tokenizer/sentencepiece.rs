//! SentencePiece-style BPE with byte fallback, which GGUF calls `llama`, or with its merges listed, `gemma4`.

use std::collections::{HashMap, HashSet};

use minnow_engine::{
    Result, bail, ensure,
    gguf::{Array, Metadata},
    tokenizer::TokenKind,
};
use serde_json::Value;

use super::{Entry, merges, set_merges, steps};

pub const SPACE: &str = "\u{2581}";

/// Gemma 4 writes these around its reasoning and tool calls. Published files keep them in the reply's text.
const GEMMA4_VISIBLE: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

pub fn describe(tokenizer: &Value, entries: &mut [Entry], metadata: &mut Metadata) -> Result<()> {
    let adds_prefix = adds_space_prefix(tokenizer)?;
    let merges = merges(tokenizer)?;
    // Its normalizer and pre-tokenizer are those of earlier Gemmas, so only its turn marker identifies it.
    let is_gemma4 = entries.iter().any(|entry| entry.0 == "<|turn>");
    for (text, kind) in entries.iter_mut() {
        let digits = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        if digits.is_some_and(|digits| digits.len() == 2 && u8::from_str_radix(digits, 16).is_ok()) {
            *kind = TokenKind::Byte;
        } else if is_gemma4 && GEMMA4_VISIBLE.contains(&text.as_str()) {
            *kind = TokenKind::UserDefined;
        } else if *kind == TokenKind::UserDefined && text.trim_start_matches(SPACE).is_empty() {
            // Gemma adds its runs of spaces as tokens, but real spaces reach them only by merging.
            *kind = TokenKind::Normal;
        }
    }
    metadata.set("tokenizer.ggml.add_space_prefix", adds_prefix);
    if is_gemma4 {
        let crosses_lines = |(left, right): &(&str, &str)| left.ends_with('\n') != right.starts_with('\n');
        ensure!(
            !adds_prefix && !merges.iter().any(crosses_lines),
            UnsupportedModel,
            "Gemma 4's tokenizer may neither add a space nor join newlines to other characters"
        );
        metadata.set("tokenizer.ggml.model", "gemma4");
        set_merges(&merges, metadata);
    } else {
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.pre", "default");
        metadata.set("tokenizer.ggml.scores", scores(entries, &merges)?);
    }
    Ok(())
}

/// Also checks that the only other normalization is to replace spaces with U+2581.
fn adds_space_prefix(tokenizer: &Value) -> Result<bool> {
    let mut adds_prefix = false;
    let mut escapes_spaces = false;
    let [normalisers, splitters] = [("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")]
        .map(|(key, list)| steps(&tokenizer[key], list));
    for step in normalisers.iter().chain(splitters).filter(|step| !step.is_null()) {
        match step["type"].as_str() {
            Some("Prepend") if step["prepend"] == SPACE => adds_prefix = true,
            Some("Replace") if step["pattern"]["String"] == " " && step["content"] == SPACE => {
                escapes_spaces = true
            }
            // No space is left to split at.
            Some("Split") if step["pattern"]["String"] == " " && step["invert"] != true && escapes_spaces => {
            }
            Some("Metaspace") if step["replacement"] == SPACE && step["split"] == false => {
                escapes_spaces = true;
                adds_prefix |= step["prepend_scheme"] != "never" && step["add_prefix_space"] != false;
            }
            _ => bail!(UnsupportedModel, "the tokenizer's step {step} is not supported"),
        }
    }
    ensure!(escapes_spaces, UnsupportedModel, "the tokenizer does not spell spaces as SentencePiece does");
    Ok(adds_prefix)
}

/// Recovers the order of SentencePiece's scores from the merges that were made from them.
fn scores(entries: &[Entry], merges: &[(&str, &str)]) -> Result<Array> {
    let mut ranks = HashMap::new();
    for (rank, (left, right)) in merges.iter().enumerate() {
        ranks.entry(format!("{left}{right}")).or_insert(rank);
    }
    // With scores, any two tokens that make a third are merged, so a list that omits such a pair cannot be
    // expressed.
    let listed: HashSet<_> = merges.iter().copied().collect();
    let ordinary = entries.iter().filter(|entry| entry.1 == TokenKind::Normal).map(|entry| entry.0.as_str());
    let texts: HashSet<_> = ordinary.clone().collect();
    for text in ordinary {
        for pair @ (left, right) in text.char_indices().map(|(at, _)| text.split_at(at)) {
            ensure!(
                !(texts.contains(left) && texts.contains(right)) || listed.contains(&pair),
                UnsupportedModel,
                "the tokenizer was not made by SentencePiece: it has {text:?} but does not merge {pair:?}"
            );
        }
    }
    Ok(Array::of_f32(
        entries.iter().map(|(text, _)| -(ranks.get(text).copied().unwrap_or(merges.len()) as f32)),
    ))
}
