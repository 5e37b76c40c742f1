//! What an app can do with a prompt besides answer it: prefill the reply, send any history, complete text in
//! an editor, and score continuations.

mod editors;
mod histories;
mod prefill;
mod scoring;

use std::fs;

use minnow_engine::Result;
use minnow_runtime::{LoadOptions, Model, Request};
use serde_json::{Value, json};

use crate::{
    chat::NOW,
    support::{data, load_weights, tiny_file},
};

/// A model with a token for each byte, whose clock stands at the time of the recorded results.
fn with_template(source: &str) -> Model {
    let options = LoadOptions::from_json(&json!({ "chatTemplate": source })).unwrap();
    Model::new(load_weights(&[&tiny_file()], &options).unwrap(), &options, || NOW)
}

fn with_published(name: &str) -> Model {
    with_template(&fs::read_to_string(data(&format!("templates/{name}"))).unwrap())
}

fn render(model: &Model, input: &Value, options: &Value) -> Result<String> {
    model.render_prompt(&Request::from_json(input, options, 0)?)
}

fn say(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

fn prefix(content: &str) -> Value {
    json!({ "role": "assistant", "content": content, "prefix": true })
}
