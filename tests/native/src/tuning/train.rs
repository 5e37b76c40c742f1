//! LoRA fine-tuning and distillation: learning, merging, checkpoints and errors.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    time::Duration,
};

use minnow_engine::{ErrorCode::*, Result, format::TensorType};
use minnow_toolkit::{
    common::{corpus::CorpusFormat, linalg::Workers},
    merge::merge,
    train::Training,
};
use serde_json::{Value, json};

use super::{Folder, byte_model, byte_text, kl_divergence, quantize::with_edited_weights};
use crate::{
    architectures::file,
    serving::lora::adapter,
    support::{assert_refused, generate, load},
};

const PAIRS: [[&str; 2]; 3] = [["cat", "meow"], ["dog", "woof"], ["cow", "moo"]];

fn chat(question: &str, answer: &str) -> String {
    let messages =
        json!([{ "role": "user", "content": question }, { "role": "assistant", "content": answer }]);
    format!("{}\n", json!({ "messages": messages }))
}

fn chats() -> String {
    PAIRS.map(|[question, answer]| chat(question, answer)).concat().repeat(4)
}

fn settings(folder: &Folder, data: &str, steps: usize) -> Training {
    Training {
        data: folder.put("data", data),
        data_format: data.starts_with('{').then_some(CorpusFormat::Jsonl),
        teacher: None,
        rank: 8,
        alpha: 8.0,
        learning_rate: 0.02,
        weight_decay: 0.0,
        max_grad_norm: 1.0,
        epochs: 1,
        steps: Some(steps),
        batch_tokens: 180,
        context: 64,
        skips_long: false,
        validation: 0.05,
        seed: 0,
        kind: TensorType::F16,
        save_every: Duration::ZERO,
        restarts: false,
    }
}

fn base() -> Vec<u8> {
    byte_model(64, 96, TensorType::Q4_0)
}

fn train(folder: &Folder, base: &[u8], settings: &Training) -> Result<Value> {
    settings.run(&folder.model("base", base), &folder.path("adapter"), &Workers::spawn(1), &mut |_, _, _| ())
}

fn merged(folder: &Folder, base: &[u8], adapter: &[u8]) -> Result<Vec<u8>> {
    folder.put("adapter", adapter);
    let inputs = (&folder.model("base", base), &folder.files("adapter"));
    merge(inputs, &folder.path("merged"), None, &Workers::spawn(1), &mut |_, _, _| ())
        .map(|_| folder.get("merged"))
}

#[test]
fn an_adapter_learns_its_chats_on_a_quantised_base_and_merges() {
    let folder = Folder::new();
    let base = base();
    let result = train(&folder, &base, &settings(&folder, &chats(), 120)).unwrap();
    assert!(
        result["validationLoss"]["last"].as_f64() < result["validationLoss"]["first"].as_f64(),
        "{result}"
    );
    assert_eq!(folder.names(), ["adapter", "base", "data"]);
    let lora = folder.get("adapter");
    let mut adapted = load(&[&base, &lora], json!({ "adapters": ["sounds"] })).unwrap();
    let mut whole = load(&[&merged(&folder, &base, &lora).unwrap()], json!({})).unwrap();
    for [question, answer] in PAIRS {
        let ask = |model: &mut _, adapter: Option<&str>| {
            generate(model, json!(question), json!({ "temperature": 0, "maxTokens": 8, "adapter": adapter }))
                .unwrap()
                .text
        };
        assert_ne!(ask(&mut adapted, None), answer);
        assert_eq!([ask(&mut adapted, Some("sounds")), ask(&mut whole, None)], [answer; 2]);
    }
}

#[test]
fn distilling_brings_a_damaged_model_nearer_to_its_teacher() {
    let folder = Folder::new();
    let teacher = byte_model(64, 96, TensorType::F32);
    let student = with_edited_weights(&teacher, |name, values| {
        if name.contains("ffn_down") {
            values[..96 * 8].fill(0.0);
        }
    });
    let settings = Training {
        teacher: Some(folder.model("teacher", &teacher)),
        learning_rate: 0.005,
        ..settings(&folder, &byte_text(1), 60)
    };
    train(&folder, &student, &settings).unwrap();
    let [before, after] = [&[&student[..]][..], &[&student, &folder.get("adapter")]]
        .map(|files| kl_divergence(files, &[&teacher], &byte_text(2)));
    assert!(after < 0.5 * before, "{before} {after}");
}

#[test]
fn a_merge_computes_what_the_adapter_does() {
    for name in ["llama-3.2", "phi4-mini", "qwen35"] {
        let lora = adapter(name).unwrap();
        let text = super::ab_text(1);
        let whole = merged(&Folder::new(), file(name), &lora).unwrap();
        let [same, different] =
            [&whole[..], file(name)].map(|model| kl_divergence(&[model], &[file(name), &lora], &text));
        assert!(same < 1e-3 * different, "{name}: {same} {different}");
    }
    assert_refused(
        merged(&Folder::new(), file("qwen2"), &adapter("qwen35").unwrap()),
        InvalidArgument,
        "qwen35",
    );
}

/// Aborts a run after some steps, as a crash would.
fn interrupt(folder: &Folder, settings: &Training, after: u64) {
    let progress = &mut |_: &str, done, _| {
        if done == after {
            resume_unwind(Box::new(()))
        }
    };
    let base = folder.model("base", &base());
    let run = || settings.run(&base, &folder.path("adapter"), &Workers::spawn(1), progress);
    assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
}

#[test]
fn an_interrupted_run_resumes_to_the_same_bytes() {
    let whole = Folder::new();
    let broken = Folder::new();
    train(&whole, &base(), &settings(&whole, &chats(), 12)).unwrap();
    let settings = settings(&broken, &chats(), 12);
    interrupt(&broken, &settings, 7);
    assert_eq!(broken.names(), ["adapter.checkpoint", "base", "data"]);
    assert_eq!(train(&broken, &base(), &settings).unwrap()["resumedAt"], 6);
    assert!(broken.get("adapter") == whole.get("adapter"));
}

#[test]
fn a_checkpoint_that_is_damaged_or_from_another_run_is_refused_and_kept() {
    let folder = Folder::new();
    let usual = || settings(&folder, &chats(), 4);
    interrupt(&folder, &usual(), 2);
    let mut saved = folder.get("adapter.checkpoint");
    assert_refused(
        train(&folder, &base(), &Training { seed: 1, ..usual() }),
        InvalidArgument,
        "other settings",
    );
    assert!(folder.get("adapter.checkpoint") == saved);
    *saved.last_mut().unwrap() ^= 1;
    folder.put("adapter.checkpoint", saved);
    assert_refused(train(&folder, &base(), &usual()), Integrity, "--restart");
    assert_eq!(train(&folder, &base(), &Training { restarts: true, ..usual() }).unwrap()["resumedAt"], 0);
}

#[test]
fn a_diverging_run_stops_and_resumes_from_its_checkpoint() {
    let folder = Folder::new();
    // Train first: an untrained model's loss could not get worse.
    let scratch = Folder::new();
    train(&scratch, &base(), &settings(&scratch, &chats(), 20)).unwrap();
    let base = merged(&scratch, &base(), &scratch.get("adapter")).unwrap();
    for learning_rate in [10.0, 1e12, 3e38] {
        let diverging = Training { learning_rate, restarts: true, ..settings(&folder, &chats(), 20) };
        assert_refused(train(&folder, &base, &diverging), InvalidArgument, "keeps step 0");
        assert_eq!(folder.names(), ["adapter.checkpoint", "base", "data"]);
    }
    let result = train(&folder, &base, &settings(&folder, &chats(), 20)).unwrap();
    assert!(result["loss"]["last"].as_f64() < result["loss"]["first"].as_f64(), "{result}");
}

#[test]
fn bad_data_and_models_that_cannot_train_are_named_before_any_work() {
    let folder = Folder::new();
    let with = |line: &str| settings(&folder, &format!("{}\n{line}", chats()), 1);
    let long = chat(&"x".repeat(100), "y");
    for (line, code, cause) in [
        ("{\"messages\": [", InvalidArgument, "data, line 14: it is not JSON"),
        ("{\"prompt\": \"x\"}", InvalidArgument, "data, line 14: it needs either"),
        (
            r#"{"messages": [{"role": "user", "content": "x"}]}"#,
            InvalidArgument,
            "line 14: there is no assistant",
        ),
        (&long, ContextOverflow, "data, line 14: up to"),
    ] {
        assert_refused(train(&folder, &base(), &with(line)), code, cause);
    }
    for (name, cause) in
        [("qwen3moe", "experts"), ("lfm2", "convolutions"), ("qwen35", "recurrences"), ("bert", "no head")]
    {
        assert_refused(train(&folder, file(name), &with("")), UnsupportedModel, cause);
    }
    assert_eq!(folder.names(), ["base", "data"]);
    let other_vocabulary = Training { teacher: Some(folder.model("teacher", file("qwen2"))), ..with("") };
    assert_refused(train(&folder, &base(), &other_vocabulary), InvalidArgument, "different vocabulary");
    let result = train(&folder, &base(), &Training { skips_long: true, ..with(&long) }).unwrap();
    assert!(result["notes"][0].as_str().unwrap().contains("line 14"), "{result}");
}
