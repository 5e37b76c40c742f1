//! Speculative decoding, LoRA and saved KV caches, on the GPU and split between the CPU and the GPU.

use minnow_engine::format::TensorType;
use minnow_gpu::Features;
use minnow_native::devices::gpu_factory;
use serde_json::json;

use super::{open, translation::translate_all};
use crate::architectures::{converted, file};
use crate::serving::{self, ask, assert_same, churn::churn, kv_store::check_turns, lora::check_against_peft};

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn speculative_decoding_lora_and_saved_kv_caches_change_no_reply() {
    let device = open(Features::ALL);
    let make = || gpu_factory(device.clone());
    let cases = [
        ("llama-3.2", json!({ "draft": "lookup", "contextLength": 176 })),
        ("mistral", json!({ "draft": "model", "contextLength": 176 })),
        ("qwen35", json!({ "draft": "model", "contextLength": 256 })),
        ("mamba2", json!({ "draft": "lookup", "contextLength": 256 })),
        ("lfm2", json!({ "draft": "lookup", "contextLength": 256, "gpuLayers": 2 })),
    ];
    for (name, options) in cases {
        // A request is seldom alone for long, so one seed may not have accepted and rejected draft tokens.
        let covers_all = |seed| !churn(Some(&make), name, &options, 16, seed).contains(&0);
        assert!((1..8).any(covers_all), "{name}");
        check_turns(Some(&make), name, &json!({ "contextLength": 256, "gpuLayers": options["gpuLayers"] }));
    }
    check_turns(Some(&make), "llama-3.2", &json!({ "contextLength": 256, "kvCache": "q8_0" }));
    check_against_peft(Some(&make), "llama-3.2", json!({ "gpuLayers": 1 }));
    check_against_peft(Some(&make), "qwen35", json!({}));
    translate_all(&device.shaders());
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_recurrent_draft_model_on_the_gpu_follows_its_target() {
    let device = open(Features::ALL);
    let make = || gpu_factory(device.clone());
    let target = file("qwen35");
    let settings = json!({ "maxTokens": 40, "temperature": 0, "ignoreEos": true });
    let expected =
        ask(&mut serving::open(None, &[target], &json!({}), None).unwrap(), &[9, 40, 21], &settings);
    let [same, quantised] =
        [target, &converted("qwen35", TensorType::Q4_0, |_, _| ()).unwrap()].map(|draft| {
            let mut model =
                serving::open(Some(&make), &[target], &json!({ "draft": "model" }), Some(draft)).unwrap();
            let reply = ask(&mut model, &[9, 40, 21], &settings);
            assert_same(&reply, &expected, Some(&make), "with a draft model");
            reply.speculation.unwrap()
        });
    assert!(same.accepted == same.drafted && same.drafted > 20, "{same:?}");
    assert!((1..quantised.drafted).contains(&quantised.accepted), "{quantised:?}");
}
