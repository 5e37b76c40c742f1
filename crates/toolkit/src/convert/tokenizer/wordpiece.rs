//! WordPiece, which GGUF calls `bert`.

use minnow_engine::{Result, ensure, gguf::Metadata, tokenizer::TokenKind};
use serde_json::Value;

use super::Entry;

pub fn describe(
    tokenizer: &Value,
    config: &Value,
    entries: &mut [Entry],
    metadata: &mut Metadata,
) -> Result<()> {
    let model = &tokenizer["model"];
    let normaliser = &tokenizer["normalizer"];
    ensure!(
        normaliser["type"] == "BertNormalizer"
            && normaliser["clean_text"] == true
            && normaliser["handle_chinese_chars"] == true
            && tokenizer["pre_tokenizer"]["type"] == "BertPreTokenizer"
            && model["continuing_subword_prefix"] == "##"
            && model["max_input_chars_per_word"] == 100,
        UnsupportedModel,
        "a WordPiece tokenizer must clean and split text as BERT's does"
    );
    let lowercases = normaliser["lowercase"] == true;
    metadata.set("tokenizer.ggml.model", "bert");
    metadata.set("tokenizer.ggml.normalizer.lowercase", lowercases);
    metadata.set(
        "tokenizer.ggml.normalizer.strip_accents",
        normaliser["strip_accents"].as_bool().unwrap_or(lowercases),
    );
    // These are the model's segment types, which llama.cpp keeps with the vocabulary.
    metadata.set("tokenizer.ggml.token_type_count", config["type_vocab_size"].as_u64().unwrap_or(2) as u32);
    for (text, _) in entries.iter_mut().filter(|entry| entry.1 == TokenKind::Normal) {
        *text = match text.strip_prefix("##").filter(|rest| !rest.is_empty()) {
            Some(rest) => rest.to_owned(),
            None => format!("\u{2581}{text}"),
        };
    }
    Ok(())
}
