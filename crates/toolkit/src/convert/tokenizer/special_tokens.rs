//! Finds the special tokens (BOS, EOS, padding and so on), which a checkpoint may name in any of four files.

use minnow_engine::gguf::Metadata;
use serde_json::Value;

use super::{Entry, items, steps};

pub struct Sources<'a> {
    pub tokenizer: &'a Value,
    pub settings: &'a Value,
    pub config: &'a Value,
    pub generation: &'a Value,
}

impl Sources<'_> {
    pub fn describe(&self, entries: &[Entry], metadata: &mut Metadata) {
        let by_text = |text: &Value| {
            let text = text.as_str().or(text["content"].as_str())?;
            entries.iter().position(|entry| entry.0 == text).map(|id| id as u32)
        };
        let by_number = |id: &Value| id.as_u64().filter(|&id| id < entries.len() as u64).map(|id| id as u32);
        let find = |name: &str| {
            let numbers = &self.config[format!("{name}_token_id")];
            by_text(&self.settings[format!("{name}_token")]).or(by_number(numbers)).or(by_number(&numbers[0]))
        };
        let [first, last] = self.added_bos_and_eos().map(|token| token.and_then(by_text));
        let eos = last.or(find("eos"));
        // A chat model may have an end-of-turn token besides its EOS.
        let listed = [self.generation, self.config].map(|file| items(&file["eos_token_id"]));
        let listed = listed.into_iter().find(|ends| !ends.is_empty()).unwrap_or_default();
        let mut other_ends = listed.iter().filter_map(by_number).filter(|&id| Some(id) != eos);
        let model = &self.tokenizer["model"];
        // WordPiece or Unigram.
        let is_bert = model["max_input_chars_per_word"].is_number() || model["vocab"].is_array();
        let ids = [
            ("bos", first.or(find("bos"))),
            ("eos", eos),
            ("eot", other_ends.next()),
            ("eom", other_ends.next()),
            ("unknown", by_text(&model["unk_token"]).or(find("unk"))),
            ("padding", find("pad")),
            ("seperator", last.filter(|_| is_bert)),
            ("mask", find("mask").filter(|_| is_bert)),
        ];
        for (key, id) in ids {
            if let Some(id) = id {
                metadata.set(&format!("tokenizer.ggml.{key}_token_id"), id);
            }
        }
        metadata.set("tokenizer.ggml.add_bos_token", first.is_some());
        metadata.set("tokenizer.ggml.add_eos_token", last.is_some());
        if is_bert {
            metadata.set("tokenizer.ggml.add_sep_token", self.doubles_separator());
        }
    }

    /// Whether two tokens go between the texts of a pair, as in `<s> A </s> </s> B </s>`.
    fn doubles_separator(&self) -> bool {
        steps(&self.tokenizer["post_processor"], "processors").iter().any(|step| {
            let is_text = |part: &Value| part.get("Sequence").is_some();
            let between = items(&step["pair"]).split(is_text).nth(1);
            step["type"] == "RobertaProcessing" || between.is_some_and(|tokens| tokens.len() == 2)
        })
    }

    /// The texts of the tokens that the tokenizer puts before and after a text.
    fn added_bos_and_eos(&self) -> [Option<&Value>; 2] {
        let ends =
            steps(&self.tokenizer["post_processor"], "processors").iter().find_map(|step| {
                match items(&step["single"]) {
                    [] => step["cls"].get(0).map(|first| [Some(first), step["sep"].get(0)]),
                    parts => Some([parts.first(), parts.last()].map(|part| part?["SpecialToken"].get("id"))),
                }
            });
        ends.unwrap_or_default()
    }
}
