//! Saving a session's KV cache to a file and restoring it, and the size of a quantised KV cache.

use std::{cell::RefCell, rc::Rc};

use minnow_engine::{ErrorCode, Result, ensure, format::TensorType, random::Random};
use minnow_native::session::finish_kv_transfer;
use minnow_runtime::{Model, Storage};
use serde_json::{Value, json};

use super::{Gpus, ask, assert_same, lora::adapter, open, request, tokens};
use crate::{
    architectures::{converted, file, requests::WINDOWED_OR_RECURRENT},
    support::assert_refused,
};

#[derive(Default)]
struct Contents {
    bytes: Vec<u8>,
    written: usize,
    limit: Option<usize>,
}

#[derive(Clone, Default)]
pub struct MemoryFile(Rc<RefCell<Contents>>);

impl Storage for MemoryFile {
    fn size(&mut self) -> Result<u64> {
        Ok(self.0.borrow().bytes.len() as u64)
    }

    fn read(&mut self, at: u64, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.0.borrow().bytes[at as usize..][..bytes.len()]);
        Ok(())
    }

    fn write(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        let contents = &mut *self.0.borrow_mut();
        assert_eq!(at as usize, contents.bytes.len());
        ensure!(
            contents.limit.is_none_or(|limit| contents.bytes.len() + bytes.len() <= limit),
            Quota,
            "full"
        );
        contents.bytes.extend(bytes);
        contents.written += bytes.len();
        Ok(())
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        self.0.borrow_mut().bytes.truncate(size as usize);
        Ok(())
    }
}

impl MemoryFile {
    fn save(&self, model: &mut Model, prompt: &[u32], options: &Value) -> Result<usize> {
        model.start_saving(0, &request(prompt, options), Box::new(self.clone()))?;
        finish_kv_transfer(model)
    }

    pub fn restore(&self, model: &mut Model) -> usize {
        model.start_restoring(0, Box::new(self.clone()));
        let tokens = finish_kv_transfer(model).unwrap();
        assert_eq!(model.stats()["cachePages"]["used"], 0);
        tokens
    }

    fn of(bytes: Vec<u8>) -> Self {
        Self(Rc::new(Contents { bytes, ..Contents::default() }.into()))
    }
}

fn greedy() -> Value {
    json!({ "maxTokens": 6, "temperature": 0, "ignoreEos": true, "logprobs": 0 })
}

/// Runs each turn of a conversation in a newly loaded model, whose KV cache comes only from the file.
pub fn check_turns(gpus: Gpus, name: &str, options: &Value) {
    let fresh = || open(gpus, &[file(name)], options, None).unwrap();
    let mut random = Random::new(3);
    let saved = MemoryFile::default();
    let mut cold = fresh();
    let mut prompt = tokens(90, &mut random);
    let mut saved_tokens = 0;
    for turn in 0..3 {
        let mut model = fresh();
        // So that the pages have other numbers than when they were saved.
        ask(&mut model, &tokens(20 * turn + 1, &mut random), &greedy());
        assert_eq!(saved.restore(&mut model), saved_tokens);
        let reply = ask(&mut model, &prompt, &greedy());
        let expected = ask(
            &mut cold,
            &prompt,
            &json!({ "maxTokens": 6, "temperature": 0, "ignoreEos": true, "logprobs": 0, "cachePrompt": false }),
        );
        assert_same(&reply, &expected, gpus, &format!("{name}, {options}, turn {turn}"));
        assert_eq!(reply.cached_tokens, saved_tokens);
        prompt.extend(reply.tokens);
        saved_tokens = saved.save(&mut model, &prompt, &greedy()).unwrap();
        assert!(prompt.len() - saved_tokens < 32, "{name} saved {saved_tokens} of {}", prompt.len());
        prompt.extend(tokens(25, &mut random));
    }
}

#[test]
fn a_restored_kv_cache_is_bit_identical_to_a_cold_run() {
    for name in ["llama-3.2"].into_iter().chain(WINDOWED_OR_RECURRENT) {
        ["f16", "q8_0", "q4_0"].iter().for_each(|kind| check_turns(None, name, &json!({ "kvCache": kind })));
    }
}

#[test]
fn a_quantised_kv_cache_is_smaller() {
    let [f16, q8_0, q4_0] = ["f16", "q8_0", "q4_0"].map(|kind| {
        let mut model = open(None, &[file("qwen3")], &json!({ "kvCache": kind }), None).unwrap();
        assert_eq!(model.loaded.backend.cache_bytes(), 0);
        ask(&mut model, &[9; 200], &greedy());
        model.loaded.backend.cache_bytes()
    });
    assert_eq!([q8_0, q4_0].map(|bytes| 64 * bytes / f16), [34, 18]);
}

fn saved_llama(prompt: &[u32]) -> (Model, MemoryFile) {
    let mut model = open(None, &[file("llama-3.2")], &Value::Null, None).unwrap();
    let saved = MemoryFile::default();
    ask(&mut model, prompt, &greedy());
    assert_eq!(saved.save(&mut model, prompt, &greedy()), Ok(prompt.len() / 16 * 16));
    (model, saved)
}

#[test]
fn a_save_writes_only_what_is_new() {
    let mut prompt = tokens(800, &mut Random::new(4));
    let (mut model, saved) = saved_llama(&prompt);
    let whole = saved.0.borrow().written;
    // The end changes, as when a template rewrites the last reply.
    prompt.splice(790.., [9; 40]);
    ask(&mut model, &prompt, &greedy());
    assert_eq!(saved.save(&mut model, &prompt, &greedy()), Ok(816));
    assert!(saved.0.borrow().written - whole < whole / 10);
    let mut later = open(None, &[file("llama-3.2")], &Value::Null, None).unwrap();
    assert_eq!(saved.restore(&mut later), 816);
    assert_same(
        &ask(&mut later, &prompt, &greedy()),
        &ask(&mut model, &prompt, &greedy()),
        None,
        "rewritten",
    );
}

#[test]
fn a_kv_cache_from_other_weights_or_settings_is_not_restored() {
    let base = file("llama-3.2");
    let lora = adapter("llama-3.2").unwrap();
    let prompt = [9; 50];
    let restore = |saved: &MemoryFile, files: &[&[u8]], options: Value| {
        saved.restore(&mut open(None, files, &options, None).unwrap())
    };
    let saved = saved_llama(&prompt).1;
    let mut tuned = base.to_vec();
    tuned[base.len() - 100] ^= 1;
    let quantised = converted("llama-3.2", TensorType::Q8_0, |_, _| ()).unwrap();
    assert_eq!([&tuned, &quantised].map(|other| restore(&saved, &[other], Value::Null)), [0, 0]);
    assert_eq!(restore(&saved, &[base], json!({ "kvCache": "q8_0" })), 0);
    assert_eq!(restore(&saved, &[base], json!({ "contextLength": 32 })), 0);
    assert_eq!(restore(&saved, &[base, &lora], json!({ "adapters": ["a"], "contextLength": 64 })), 48);

    let mut adapted = open(None, &[base, &lora], &json!({ "adapters": ["a"] }), None).unwrap();
    let with_it = json!({ "adapter": "a", "maxTokens": 1 });
    ask(&mut adapted, &prompt, &with_it);
    assert_eq!(saved.save(&mut adapted, &prompt, &with_it), Ok(48));
    assert_eq!(restore(&saved, &[base], Value::Null), 0);
    let mut renamed = open(None, &[base, &lora], &json!({ "adapters": ["b"] }), None).unwrap();
    assert_eq!(saved.restore(&mut renamed), 48);
    let mut cached =
        |adapter| ask(&mut renamed, &prompt, &json!({ "adapter": adapter, "maxTokens": 1 })).cached_tokens;
    assert_eq!([None, Some("b")].map(&mut cached), [0, 48]);
}

#[test]
fn a_corrupt_kv_cache_is_recomputed_and_then_saved_whole() {
    let prompt = [9; 50];
    let mut random = Random::new(5);
    let (mut first, saved) = saved_llama(&prompt);
    let whole = saved.0.borrow().bytes.clone();
    let expected = ask(&mut first, &prompt, &greedy());
    for turn in 0..120 {
        // Half of the trials corrupt the index, at the end of the file.
        let mut bytes = whole.clone();
        let at = whole.len() - 1 - random.below([whole.len(), 480][turn % 2]);
        if turn % 3 == 0 {
            bytes.truncate(at)
        } else {
            bytes[at] ^= 1 << random.below(8)
        }
        let damaged = MemoryFile::of(bytes);
        let mut model = open(None, &[file("llama-3.2")], &Value::Null, None).unwrap();
        assert_eq!(damaged.restore(&mut model), 0, "at {at}");
        assert_same(&ask(&mut model, &prompt, &greedy()), &expected, None, "damaged");
        damaged.save(&mut model, &prompt, &greedy()).unwrap();
        assert!(damaged.0.borrow().bytes == whole);
    }

    let full = MemoryFile::default();
    full.0.borrow_mut().limit = Some(whole.len() / 2);
    assert_refused(full.save(&mut first, &prompt, &greedy()), ErrorCode::Quota, "full");
    assert!(full.0.borrow().bytes.is_empty());
}
