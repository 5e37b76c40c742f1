//! LoRA adapters: conversion from PEFT, and batches that mix adapters, against recorded logits.

use std::fs;

use minnow_engine::{ErrorCode::*, Result, format::TensorType};
use minnow_toolkit::convert::convert_with_base;
use serde_json::{Value, json};

use super::{Gpus, ask, open, request};
use crate::{
    architectures::{checkpoint, config, file, tensors},
    requests::drain,
    support::{assert_close, assert_refused, generate, recorded},
};

fn converted(name: &str, change: impl FnOnce(&mut Value, &mut Vec<String>)) -> Option<Result<Vec<u8>>> {
    let mut record = recorded("adapters.json")["adapters"].get(name)?.clone();
    let (mut names, values) = tensors(&record["tensors"]);
    change(&mut record["settings"], &mut names);
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    fs::create_dir(path("base")).unwrap();
    fs::write(path("base/config.json"), config(name).to_string()).unwrap();
    fs::write(path("adapter_config.json"), record["settings"].to_string()).unwrap();
    fs::write(path("adapter_model.safetensors"), checkpoint(&names, &values)).unwrap();
    let source = folder.path().to_str().unwrap();
    let target = path("adapter.gguf");
    let written =
        convert_with_base(source, path("base").to_str(), &target, TensorType::F32, &mut |_, _, _| ());
    Some(written.map(|_| fs::read(target).unwrap()))
}

/// The LoRA adapter of a tiny model, as GGUF. Only some of the models have one.
pub fn adapter(name: &str) -> Option<Vec<u8>> {
    converted(name, |_, _| ()).map(Result::unwrap)
}

/// Checks the logits in batches that mix rows with PEFT's adapter, with another, and with none.
pub fn check_against_peft(gpus: Gpus, name: &str, mut options: Value) {
    let lora = adapter(name).unwrap();
    let other = converted(name, |settings, _| settings["lora_alpha"] = 1.into());
    options["adapters"] = json!(["other", "peft"]);
    options["contextLength"] = 256.into();
    let mut model = open(gpus, &[file(name), &other.unwrap().unwrap(), &lora], &options, None).unwrap();
    let adapted = &recorded("adapters.json")["adapters"][name];
    let plain = &recorded("architectures.json")["models"][name];
    for length in [1, 2, 17, 44] {
        for (id, adapter) in (0..).zip([Some("peft"), None, Some("other")]) {
            let settings = json!({ "maxTokens": 1, "logprobs": 64, "ignoreEos": true, "adapter": adapter });
            model.start(id, request(&(0..length).collect::<Vec<_>>(), &settings)).unwrap();
        }
        let replies = drain(&mut model, 3);
        let row = length as usize - 1;
        let error = |reply: usize, sample: &Value| {
            let top = &replies[reply].as_ref().unwrap().logprobs.as_ref().unwrap()[0].top;
            let expected = sample.as_str().unwrap().split(' ').skip(3 * row).take(3).enumerate();
            expected.fold(0f64, |worst, (column, wanted)| {
                let found =
                    top.iter().find(|(token, _)| *token as usize == (7 * row + 23 * column) % 64).unwrap().1;
                worst.max((f64::from(found) - wanted.parse::<f64>().unwrap() / 1000.0).abs())
            })
        };
        for (reply, sample) in
            [(0, &adapted["peft"]), (0, &adapted["llama.cpp"]), (1, &plain["transformers"])]
        {
            assert_close(error(reply, sample), 0.0, 0.02, (name, length, reply));
        }
        assert!(error(1, &adapted["peft"]) > 0.04 && error(2, &adapted["peft"]) > 0.04, "{name}, {length}");
    }
}

#[test]
fn an_adapter_gives_the_logits_of_peft_and_of_llama_cpp() {
    for name in recorded("adapters.json")["adapters"].as_object().unwrap().keys() {
        check_against_peft(None, name, json!({}));
    }
}

#[test]
fn an_adapter_shares_the_base_weights_but_not_the_prefix_cache() {
    let base = file("llama-3.2");
    let lora = adapter("llama-3.2").unwrap();
    let mut model = open(None, &[base, &lora], &json!({ "adapters": ["a"] }), None).unwrap();
    assert!(model.loaded.weight_bytes < (base.len() + lora.len()) as u64);
    let mut cached =
        |adapter| ask(&mut model, &[9; 40], &json!({ "maxTokens": 1, "adapter": adapter })).cached_tokens;
    assert_eq!([None, Some("a"), Some("a"), None].map(&mut cached), [0, 0, 32, 32]);
    assert_refused(
        generate(&mut model, json!({ "tokens": [1] }), json!({ "adapter": "b" })),
        InvalidArgument,
        "[\"a\"]",
    );
}

#[test]
fn adapters_that_do_not_fit_are_refused() {
    let lora = adapter("llama-3.2").unwrap();
    let load = |base: &str, lora: &[u8]| open(None, &[file(base), lora], &json!({ "adapters": ["a"] }), None);
    assert_refused(load("qwen2", &lora), InvalidArgument, "for a llama model");
    assert_refused(load("llama-3.2", file("llama-3.2")), InvalidArgument, "not a LoRA adapter");
    assert_refused(load("llama-3.2", &lora[..lora.len() / 2]), InvalidArgument, "the adapter \"a\"");
    assert_refused(open(None, &[&lora], &Value::Null, None), UnsupportedModel, "is an adapter");
    let renamed = |from: &str, to: &str| {
        converted("llama-3.2", |_, names| names.iter_mut().for_each(|name| *name = name.replace(from, to)))
            .unwrap()
    };
    assert_refused(load("llama-3.2", &renamed("layers.1", "layers.7").unwrap()), InvalidArgument, "blk.7");
    let swapped = converted("llama-3.2", |_, names| {
        names.iter_mut().for_each(|name| {
            *name = name.replace("up_proj", "x").replace("down_proj", "up_proj").replace(".x.", ".down_proj.")
        })
    });
    assert_refused(load("llama-3.2", &swapped.unwrap().unwrap()), InvalidArgument, "for another model");
    assert_refused(
        renamed("v_proj.lora_A", "v_proj.lora_magnitude_vector"),
        UnsupportedModel,
        "lora_magnitude_vector",
    );
    assert_refused(
        converted("llama-3.2", |settings, _| settings["use_dora"] = true.into()).unwrap(),
        UnsupportedModel,
        "use_dora",
    );
    assert_refused(
        converted("llama-3.2", |settings, _| settings["r"] = 5.into()).unwrap(),
        CorruptModel,
        "rank",
    );
}
