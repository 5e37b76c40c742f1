//! Turns a checkpoint's byte-level BPE tokenizer and chat template into GGUF metadata.

use minnow_engine::{
    Result, bail, ensure, error,
    gguf::{Array, Metadata},
    tokenizer::{PreTokenizer, TokenKind},
};
use serde_json::Value;

use super::{checkpoint::Checkpoint, config::Config};
use crate::Progress;

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The steps of a `Sequence`, or the one step.
fn steps<'a>(value: &'a Value, key: &str) -> &'a [Value] {
    if value["type"] == "Sequence" { items(&value[key]) } else { std::slice::from_ref(value) }
}

pub fn describe(
    checkpoint: &Checkpoint,
    config: &Config,
    metadata: &mut Metadata,
    progress: Progress,
) -> Result<()> {
    let tokenizer = checkpoint.required_json("tokenizer.json", progress)?;
    let settings = checkpoint.json("tokenizer_config.json", progress)?;
    let pre_tokenizer = pre_tokenizer(&tokenizer)?;
    let entries = entries(&tokenizer, config.dimensions.vocabulary as usize)?;
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", pre_tokenizer.names[0]);
    metadata.set("tokenizer.ggml.tokens", Array::of_strings(entries.iter().map(|(text, _)| text)));
    metadata.set("tokenizer.ggml.token_type", Array::of_i32(entries.iter().map(|&(_, kind)| kind as i32)));
    metadata.set("tokenizer.ggml.merges", Array::of_strings(merges(&tokenizer)?));

    let mut ids = Vec::new();
    for (key, name) in [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")] {
        let setting = &settings[format!("{name}_token")];
        let by_text = setting
            .as_str()
            .or(setting["content"].as_str())
            .and_then(|text| entries.iter().position(|entry| entry.0 == text));
        let by_number = &config.json[format!("{name}_token_id")];
        let id = by_text
            .map(|id| id as u64)
            .or(by_number.as_u64())
            .or(by_number[0].as_u64())
            .filter(|&id| id < entries.len() as u64);
        if let Some(id) = id {
            metadata.set(&format!("tokenizer.ggml.{key}_token_id"), id as u32);
            ids.push(id);
        }
    }
    // A chat model may end a turn with one token and a text with another.
    let generation = checkpoint.json("generation_config.json", progress)?;
    let other_ends = items(&generation["eos_token_id"]).iter().filter_map(Value::as_u64);
    for (key, id) in ["eot", "eom"]
        .into_iter()
        .zip(other_ends.filter(|id| !ids.contains(id) && *id < entries.len() as u64))
    {
        metadata.set(&format!("tokenizer.ggml.{key}_token_id"), id as u32);
    }
    let adds_bos = steps(&tokenizer["post_processor"], "processors")
        .iter()
        .any(|step| step["single"][0]["SpecialToken"].is_object());
    metadata.set("tokenizer.ggml.add_bos_token", adds_bos);

    let named = items(&settings["chat_template"]).iter().find(|entry| entry["name"] == "default");
    let inline = named.map_or(&settings["chat_template"], |entry| &entry["template"]).as_str();
    if let Some(template) = checkpoint.text("chat_template.jinja", progress)?.as_deref().or(inline) {
        metadata.set("tokenizer.chat_template", template);
    }
    Ok(())
}

/// Finds the pre-tokenizer by what it does, since checkpoints do not name it.
fn pre_tokenizer(tokenizer: &Value) -> Result<&'static PreTokenizer> {
    let steps = steps(&tokenizer["pre_tokenizer"], "pretokenizers");
    ensure!(
        tokenizer["model"]["type"] == "BPE" && steps.last().is_some_and(|step| step["type"] == "ByteLevel"),
        UnsupportedModel,
        "only checkpoints with a byte-level BPE tokenizer can be converted"
    );
    // GGUF has no normaliser. Text is almost always in this form already.
    let normaliser = &tokenizer["normalizer"];
    ensure!(
        normaliser.is_null() || normaliser["type"] == "NFC",
        UnsupportedModel,
        "the tokenizer's normaliser is not supported"
    );
    let mut patterns = Vec::new();
    for step in steps {
        match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
            (Some("Digits"), _) if step["individual_digits"] == true => patterns.push(r"\p{N}"),
            (Some("Split"), Some(pattern)) if step["behavior"] == "Isolated" && step["invert"] != true => {
                patterns.push(pattern)
            }
            (Some("ByteLevel"), _) if step["add_prefix_space"] != true => {
                patterns.extend(
                    PreTokenizer::named("gpt-2")?.patterns().next().filter(|_| step["use_regex"] != false),
                );
            }
            _ => bail!(UnsupportedModel, "the pre-tokenizer step {step} is not supported"),
        }
    }
    let prefers_whole_words = tokenizer["model"]["ignore_merges"] == true;
    let matches = |known: &&PreTokenizer| {
        known.patterns().eq(patterns.iter().copied()) && known.prefers_whole_words == prefers_whole_words
    };
    PreTokenizer::ALL
        .iter()
        .find(matches)
        .ok_or_else(|| error!(UnsupportedModel, "the pre-tokenizer {patterns:?} is not supported"))
}

/// One entry for each row of the embeddings. Rows that have no token get a filler.
fn entries(tokenizer: &Value, rows: usize) -> Result<Vec<(String, TokenKind)>> {
    let mut entries: Vec<_> = (0..rows).map(|id| (format!("[PAD{id}]"), TokenKind::Unused)).collect();
    let vocabulary = tokenizer["model"]["vocab"]
        .as_object()
        .ok_or_else(|| error!(CorruptModel, "tokenizer.json has no vocabulary"))?;
    let ordinary = vocabulary.iter().map(|(text, id)| (Some(text.as_str()), id, TokenKind::Normal));
    let added = items(&tokenizer["added_tokens"]).iter().map(|token| {
        (
            token["content"].as_str(),
            &token["id"],
            if token["special"] == true { TokenKind::Control } else { TokenKind::UserDefined },
        )
    });
    for (text, id, kind) in ordinary.chain(added) {
        match (text, id.as_u64().and_then(|id| entries.get_mut(id as usize))) {
            (Some(text), Some(entry)) => *entry = (text.to_owned(), kind),
            _ => {
                bail!(CorruptModel, "tokenizer.json has a token {id}, which is not one of the model's {rows}")
            }
        }
    }
    Ok(entries)
}

fn merges(tokenizer: &Value) -> Result<Vec<String>> {
    let joined = |merge: &Value| {
        merge
            .as_str()
            .map(str::to_owned)
            .or_else(|| Some(format!("{} {}", merge[0].as_str()?, merge[1].as_str()?)))
    };
    let merges = items(&tokenizer["model"]["merges"]).iter().map(joined).collect::<Option<_>>();
    merges.ok_or_else(|| error!(CorruptModel, "tokenizer.json has a merge that is not a pair of tokens"))
}
