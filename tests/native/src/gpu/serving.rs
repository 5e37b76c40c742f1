//! Speculative decoding, LoRA and saved KV caches, on the GPU and split between the CPU and the GPU.

use minnow_gpu::Features;
use minnow_native::devices::gpu_factory;
use serde_json::json;

use super::{open, translation::translate_all};
use crate::serving::{churn::churn, kv_store::check_turns, lora::check_against_peft};

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn speculative_decoding_lora_and_saved_kv_caches_change_no_reply() {
    let device = open(Features::ALL);
    let make = || gpu_factory(device.clone());
    let cases = [
        ("llama-3.2", json!({ "draft": "lookup", "contextLength": 176 })),
        ("mistral", json!({ "draft": "model", "contextLength": 176 })),
        ("qwen35", json!({ "draft": "model", "contextLength": 256 })),
        ("lfm2", json!({ "draft": "lookup", "contextLength": 256, "gpuLayers": 2 })),
    ];
    for (name, options) in cases {
        let counts = churn(Some(&make), name, &options, 16, 1);
        assert!(!counts.contains(&0), "{name}: {counts:?}");
        check_turns(Some(&make), name, &json!({ "contextLength": 256, "gpuLayers": options["gpuLayers"] }));
    }
    check_turns(Some(&make), "llama-3.2", &json!({ "contextLength": 256, "kvCache": "q8_0" }));
    check_against_peft(Some(&make), "llama-3.2", json!({ "gpuLayers": 1 }));
    check_against_peft(Some(&make), "qwen35", json!({}));
    translate_all(&device.shaders());
}
