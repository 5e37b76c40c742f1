//! Guesses, adapters and saved caches on the GPU and on a split.

use minnow_gpu::Features;
use minnow_toolkit::devices::on_gpu;
use serde_json::json;

use super::{open, translation::translate_all};
use crate::serving::{adapters::check_against_peft, churn::churn, saved::check_turns};

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn guesses_adapters_and_saved_caches_change_no_reply() {
    let device = open(Features::ALL);
    let make = || on_gpu(device.clone());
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
