//! Byte-level BPE, which GGUF calls `gpt2`.

use minnow_engine::{Result, bail, ensure, error, gguf::Metadata, tokenizer::PreTokenizer};
use serde_json::Value;

use super::{merges, set_merges, steps};

pub fn describe(tokenizer: &Value, metadata: &mut Metadata) -> Result<()> {
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", pre_tokenizer(tokenizer)?.names[0]);
    set_merges(&merges(tokenizer)?, metadata);
    Ok(())
}

/// Whether a `Split` makes a word of each match and loses no text. Removing what does not match is the
/// same for the patterns that end in `\s+`, since each of the known ones matches everywhere.
fn keeps_matches(step: &Value, pattern: &str) -> bool {
    match step["invert"] == true {
        false => step["behavior"] == "Isolated",
        true => step["behavior"] == "Removed" && pattern.ends_with(r"|\s+"),
    }
}

/// Finds the pre-tokenizer by what it does, since checkpoints do not name it.
fn pre_tokenizer(tokenizer: &Value) -> Result<&'static PreTokenizer> {
    let steps = steps(&tokenizer["pre_tokenizer"], "pretokenizers");
    ensure!(
        steps.last().is_some_and(|step| step["type"] == "ByteLevel"),
        UnsupportedModel,
        "a BPE tokenizer must be byte-level or fall back to bytes"
    );
    // GGUF has no normalizer. NFC can be left out, since text is almost always in that form already.
    let is_ignorable = |step: &Value| step.is_null() || step["type"] == "NFC";
    ensure!(
        super::steps(&tokenizer["normalizer"], "normalizers").iter().all(is_ignorable),
        UnsupportedModel,
        "the tokenizer's normaliser is not supported"
    );
    let mut patterns = Vec::new();
    for step in steps {
        match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
            (Some("Digits"), _) if step["individual_digits"] == true => patterns.push(r"\p{N}"),
            (Some("Split"), Some(pattern)) if keeps_matches(step, pattern) => patterns.push(pattern),
            (Some("ByteLevel"), _) if step["add_prefix_space"] != true => {
                patterns.extend(
                    PreTokenizer::named("gpt-2")?.patterns().next().filter(|_| step["use_regex"] != false),
                );
            }
            _ => bail!(UnsupportedModel, "the pre-tokenizer step {step} is not supported"),
        }
    }
    let ignore_merges = tokenizer["model"]["ignore_merges"] == true;
    let matches = |known: &&PreTokenizer| {
        known.patterns().eq(patterns.iter().copied()) && known.ignore_merges == ignore_merges
    };
    PreTokenizer::ALL
        .iter()
        .find(matches)
        .ok_or_else(|| error!(UnsupportedModel, "the pre-tokenizer {patterns:?} is not supported"))
}
