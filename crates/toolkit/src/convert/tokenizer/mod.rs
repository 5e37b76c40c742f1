//! Turns a checkpoint's tokenizer and chat template into GGUF metadata.

mod byte_level;
mod sentencepiece;
mod special_tokens;
mod unigram;
mod wordpiece;

use minnow_engine::{
    Result, bail, ensure, error,
    gguf::{Array, Metadata},
    tokenizer::{TRIM_KEYS, TokenKind},
};
use minnow_native::Progress;
use serde_json::Value;

use super::checkpoint::Checkpoint;

/// A token's text and kind.
type Entry = (String, TokenKind);

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The steps of a `Sequence`, or the one step.
fn steps<'a>(value: &'a Value, key: &str) -> &'a [Value] {
    if value["type"] == "Sequence" { items(&value[key]) } else { std::slice::from_ref(value) }
}

pub fn describe(
    checkpoint: &Checkpoint,
    config: &Value,
    vocab_size: u32,
    metadata: &mut Metadata,
    progress: Progress,
) -> Result<()> {
    let tokenizer = checkpoint.required_json("tokenizer.json", progress)?;
    let settings = checkpoint.json("tokenizer_config.json", progress)?;
    let generation = checkpoint.json("generation_config.json", progress)?;
    let mut entries = entries(&tokenizer, vocab_size as usize)?;
    let sources = special_tokens::Sources {
        tokenizer: &tokenizer,
        settings: &settings,
        config,
        generation: &generation,
    };
    sources.describe(&entries, metadata);
    describe_strip_flags(&tokenizer, entries.len(), metadata)?;

    let model = &tokenizer["model"];
    // Older files do not give the model's type.
    if model["max_input_chars_per_word"].is_number() {
        wordpiece::describe(&tokenizer, config, &mut entries, metadata)?;
    } else if model["vocab"].is_array() {
        unigram::describe(&tokenizer, config, &mut entries, metadata)?;
    } else if !model["merges"].is_array() {
        bail!(
            UnsupportedModel,
            "the tokenizer is {}; only BPE, Unigram and WordPiece can be converted",
            model["type"]
        );
    } else if model["byte_fallback"] == true {
        sentencepiece::describe(&tokenizer, &mut entries, metadata)?;
    } else {
        byte_level::describe(&tokenizer, metadata)?;
    }
    metadata.set("tokenizer.ggml.tokens", Array::of_strings(entries.iter().map(|(text, _)| text)));
    metadata.set("tokenizer.ggml.token_type", Array::of_i32(entries.iter().map(|&(_, kind)| kind as i32)));

    let named = items(&settings["chat_template"]).iter().find(|entry| entry["name"] == "default");
    let inline = named.map_or(&settings["chat_template"], |entry| &entry["template"]).as_str();
    if let Some(template) = checkpoint.text("chat_template.jinja", progress)?.as_deref().or(inline) {
        metadata.set("tokenizer.chat_template", template);
    }
    Ok(())
}

fn describe_strip_flags(tokenizer: &Value, rows: usize, metadata: &mut Metadata) -> Result<()> {
    let flagged = |flag| items(&tokenizer["added_tokens"]).iter().filter(move |token| token[flag] == true);
    if let Some(token) = flagged("single_word").next() {
        bail!(
            UnsupportedModel,
            "the token {} matches only as a whole word, which GGUF cannot say",
            token["content"]
        );
    }
    for (key, flag) in TRIM_KEYS.into_iter().zip(["lstrip", "rstrip"]) {
        let ids = flagged(flag).filter_map(|token| token["id"].as_u64()).filter(|&id| id < rows as u64);
        let ids = Array::of_i32(ids.map(|id| id as i32));
        if !ids.is_empty() {
            metadata.set(key, ids);
        }
    }
    Ok(())
}

/// One entry for each row of the embeddings. Rows that have no token get a padding token.
fn entries(tokenizer: &Value, rows: usize) -> Result<Vec<Entry>> {
    let mut entries: Vec<_> = (0..rows).map(|id| (format!("[PAD{id}]"), TokenKind::Unused)).collect();
    let vocabulary: Vec<_> = match &tokenizer["model"]["vocab"] {
        Value::Object(ids) => ids.iter().map(|(text, id)| (Some(text.as_str()), id.clone())).collect(),
        // Unigram lists each token with its score.
        Value::Array(list) => {
            list.iter().enumerate().map(|(id, entry)| (entry[0].as_str(), id.into())).collect()
        }
        _ => bail!(UnsupportedModel, "tokenizer.json has no vocabulary"),
    };
    let ordinary = vocabulary.iter().map(|(text, id)| (*text, id, TokenKind::Normal));
    let added = items(&tokenizer["added_tokens"]).iter().map(|token| {
        let text = token["content"].as_str();
        // Some checkpoints do not flag their turn markers as special, and a user must not be able to type one.
        let is_marker = |text: &str| {
            [("<|", "|>"), ("<｜", "｜>")]
                .iter()
                .any(|(open, close)| text.starts_with(open) && text.ends_with(close))
        };
        let is_control = token["special"] == true || text.is_some_and(is_marker);
        (text, &token["id"], if is_control { TokenKind::Control } else { TokenKind::UserDefined })
    });
    for (text, id, kind) in ordinary.chain(added) {
        match (text, id.as_u64().and_then(|id| entries.get_mut(id as usize))) {
            (Some(text), Some(entry)) => *entry = (text.to_owned(), kind),
            // Gemma 3's text models keep the image token, and have no row for it.
            (Some(_), None) if kind != TokenKind::Normal && id.is_u64() => {}
            _ => {
                bail!(CorruptModel, "tokenizer.json has a token {id}, which is not one of the model's {rows}")
            }
        }
    }
    Ok(entries)
}

/// The BPE merges, in order of rank.
fn merges(tokenizer: &Value) -> Result<Vec<(&str, &str)>> {
    let model = &tokenizer["model"];
    for key in ["continuing_subword_prefix", "end_of_word_suffix"] {
        ensure!(
            model[key].is_null() || model[key] == "",
            UnsupportedModel,
            "a BPE model's {key} is not supported"
        );
    }
    let pairs = items(&model["merges"]).iter().map(|merge| match merge.as_str() {
        Some(joined) => joined.split_once(' '),
        None => merge[0].as_str().zip(merge[1].as_str()),
    });
    let pairs = pairs.collect::<Option<_>>();
    pairs.ok_or_else(|| error!(CorruptModel, "tokenizer.json has a merge that is not a pair of tokens"))
}

fn set_merges(merges: &[(&str, &str)], metadata: &mut Metadata) {
    let joined = merges.iter().map(|(left, right)| format!("{left} {right}"));
    metadata.set("tokenizer.ggml.merges", Array::of_strings(joined));
}
