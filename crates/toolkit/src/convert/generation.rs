//! Carries a checkpoint's `generation_config.json` over, under the keys that llama.cpp's converter writes.

use minnow_engine::gguf::{self, Array, Metadata, ValueType};
use serde_json::Value;

const FLOATS: [(&str, &str); 4] = [
    ("temperature", "temp"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
];

pub fn describe(settings: &Value, metadata: &mut Metadata) {
    for (from, to) in FLOATS {
        if let Some(number) = settings[from].as_f64() {
            metadata.set(&format!("general.sampling.{to}"), number as f32);
        }
    }
    let to_i32 = |value: &Value| i32::try_from(value.as_i64()?).ok();
    if let Some(count) = to_i32(&settings["top_k"]) {
        metadata.set("general.sampling.top_k", gguf::Value::Int(count.into(), ValueType::I32));
    }
    if let Some(tokens) = settings["suppress_tokens"].as_array().filter(|tokens| !tokens.is_empty()) {
        metadata.set("tokenizer.ggml.suppress_tokens", Array::of_i32(tokens.iter().filter_map(to_i32)));
    }
}
