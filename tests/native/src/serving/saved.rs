use std::{cell::RefCell, rc::Rc};

use minnow_engine::{ErrorCode, Result, ensure, format::TensorType, generation::Random};
use minnow_runtime::{Model, Storage};
use minnow_toolkit::session::finish_copy;
use serde_json::{Value, json};

use super::{Gpus, adapters::adapter, ask, assert_same, open, request, tokens};
use crate::{
    architectures::{converted, file},
    support::assert_refused,
};

#[derive(Default)]
struct Disk {
    bytes: Vec<u8>,
    written: usize,
    limit: Option<usize>,
}

#[derive(Clone, Default)]
struct File(Rc<RefCell<Disk>>);

impl Storage for File {
    fn size(&mut self) -> Result<u64> {
        Ok(self.0.borrow().bytes.len() as u64)
    }

    fn read(&mut self, at: u64, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.0.borrow().bytes[at as usize..][..bytes.len()]);
        Ok(())
    }

    fn write(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        let disk = &mut *self.0.borrow_mut();
        assert_eq!(at as usize, disk.bytes.len());
        ensure!(disk.limit.is_none_or(|limit| disk.bytes.len() + bytes.len() <= limit), Quota, "full");
        disk.bytes.extend(bytes);
        disk.written += bytes.len();
        Ok(())
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        self.0.borrow_mut().bytes.truncate(size as usize);
        Ok(())
    }
}

impl File {
    fn save(&self, model: &mut Model, prompt: &[u32], options: &Value) -> Result<usize> {
        model.start_saving(0, &request(prompt, options), Box::new(self.clone()))?;
        finish_copy(model)
    }

    fn restore(&self, model: &mut Model) -> usize {
        model.start_restoring(0, Box::new(self.clone()));
        let tokens = finish_copy(model).unwrap();
        assert_eq!(model.stats()["cachePages"]["used"], 0);
        tokens
    }

    fn of(bytes: Vec<u8>) -> Self {
        Self(Rc::new(Disk { bytes, ..Disk::default() }.into()))
    }
}

fn greedy() -> Value {
    json!({ "maxTokens": 6, "temperature": 0, "ignoreEos": true, "logprobs": 0 })
}

/// Each turn of a conversation runs in a new model, which has only the file.
pub fn check_turns(gpus: Gpus, name: &str, options: &Value) {
    let fresh = || open(gpus, &[file(name)], options, None).unwrap();
    let (mut random, saved, mut cold) = (Random::new(3), File::default(), fresh());
    let (mut prompt, mut kept) = (tokens(90, &mut random), 0);
    for turn in 0..3 {
        let mut model = fresh();
        // So that the pages have other numbers than when they were saved.
        ask(&mut model, &tokens(20 * turn + 1, &mut random), &greedy());
        assert_eq!(saved.restore(&mut model), kept);
        let reply = ask(&mut model, &prompt, &greedy());
        let expected = ask(
            &mut cold,
            &prompt,
            &json!({ "maxTokens": 6, "temperature": 0, "ignoreEos": true, "logprobs": 0, "cachePrompt": false }),
        );
        assert_same(&reply, &expected, gpus, &format!("{name}, {options}, turn {turn}"));
        assert_eq!(reply.cached_tokens, kept);
        prompt.extend(reply.tokens);
        kept = saved.save(&mut model, &prompt, &greedy()).unwrap();
        assert!(prompt.len() - kept < 32, "{name} saved {kept} of {}", prompt.len());
        prompt.extend(tokens(25, &mut random));
    }
}

#[test]
fn a_restored_cache_gives_a_cold_runs_bits() {
    for name in ["llama-3.2", "mistral", "gemma3", "gemma4", "lfm2", "qwen35"] {
        ["f16", "q8_0", "q4_0"].iter().for_each(|kind| check_turns(None, name, &json!({ "kvCache": kind })));
    }
}

#[test]
fn a_quantised_cache_is_smaller() {
    let [half, byte, nibble] = ["f16", "q8_0", "q4_0"].map(|kind| {
        let mut model = open(None, &[file("qwen3")], &json!({ "kvCache": kind }), None).unwrap();
        assert_eq!(model.parts.backend.cache_bytes(), 0);
        ask(&mut model, &[9; 200], &greedy());
        model.parts.backend.cache_bytes()
    });
    assert_eq!([byte, nibble].map(|bytes| 64 * bytes / half), [34, 18]);
}

fn saved_llama(prompt: &[u32]) -> (Model, File) {
    let (mut model, saved) = (open(None, &[file("llama-3.2")], &Value::Null, None).unwrap(), File::default());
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
fn a_cache_from_anything_else_is_not_restored() {
    let (base, lora, prompt) = (file("llama-3.2"), adapter("llama-3.2").unwrap(), [9; 50]);
    let restore = |saved: &File, files: &[&[u8]], options: Value| {
        saved.restore(&mut open(None, files, &options, None).unwrap())
    };
    let (saved, mut tuned) = (saved_llama(&prompt).1, base.to_vec());
    tuned[base.len() - 100] ^= 1;
    let rounded = converted("llama-3.2", TensorType::Q8_0, |_, _| ()).unwrap();
    assert_eq!([&tuned, &rounded].map(|other| restore(&saved, &[other], Value::Null)), [0, 0]);
    assert_eq!(restore(&saved, &[base], json!({ "kvCache": "q8_0" })), 0);
    assert_eq!(restore(&saved, &[base], json!({ "contextLength": 32 })), 0);
    assert_eq!(restore(&saved, &[base, &lora], json!({ "adapters": ["a"], "contextLength": 64 })), 48);

    let (mut adapted, with_it) = (
        open(None, &[base, &lora], &json!({ "adapters": ["a"] }), None).unwrap(),
        json!({ "adapter": "a", "maxTokens": 1 }),
    );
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
fn a_damaged_cache_is_computed_again_and_then_saved_whole() {
    let (prompt, mut random) = ([9; 50], Random::new(5));
    let (mut first, saved) = saved_llama(&prompt);
    let (whole, expected) = (saved.0.borrow().bytes.clone(), ask(&mut first, &prompt, &greedy()));
    for turn in 0..120 {
        // Half of the time in the index.
        let (mut bytes, at) = (whole.clone(), whole.len() - 1 - random.below([whole.len(), 480][turn % 2]));
        if turn % 3 == 0 {
            bytes.truncate(at)
        } else {
            bytes[at] ^= 1 << random.below(8)
        }
        let (damaged, mut model) =
            (File::of(bytes), open(None, &[file("llama-3.2")], &Value::Null, None).unwrap());
        assert_eq!(damaged.restore(&mut model), 0, "at {at}");
        assert_same(&ask(&mut model, &prompt, &greedy()), &expected, None, "damaged");
        damaged.save(&mut model, &prompt, &greedy()).unwrap();
        assert!(damaged.0.borrow().bytes == whole);
    }

    let full = File::default();
    full.0.borrow_mut().limit = Some(whole.len() / 2);
    assert_refused(full.save(&mut first, &prompt, &greedy()), ErrorCode::Quota, "full");
    assert!(full.0.borrow().bytes.is_empty());
}
