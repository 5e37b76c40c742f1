//! Constrained decoding (JSON Schema, regular expressions, grammars), tool calls and reasoning. A mock back
//! end tries to emit a given script, so a test can tell exactly which outputs a constraint allows.

mod reasoning;
mod schemas;
mod tools;

use std::task::{Poll, Waker};

use minnow_engine::{Result, Token, backend::Backend, batch::Batch, generation::FinishReason};
use minnow_native::grammars::LocalCompiler;
use minnow_runtime::{Event, Model, Reply, Request};
use serde_json::{Value, json};

use crate::support::{load, tiny_file};

/// Its logits favour each token of a script in turn, and then the end token.
struct ScriptedBackend {
    script: std::vec::IntoIter<Token>,
    end: Token,
    logits: Vec<f32>,
}

impl Backend for ScriptedBackend {
    fn load(&mut self, _: usize, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn submit(&mut self, _: Batch) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, _: usize) -> &mut [f32] {
        self.logits.fill(0.0);
        self.logits[self.script.next().unwrap_or(self.end) as usize] = 1.0;
        &mut self.logits
    }

    fn cache_bytes(&self) -> u64 {
        0
    }
}

/// A model with a token for each byte, and a grammar compiler.
pub fn scripted_model(template: Option<&str>) -> Model {
    let mut model =
        load(&[&tiny_file()], json!({ "chatTemplate": template, "contextLength": 8192 })).unwrap();
    model.compiler = Some(Box::<LocalCompiler>::default());
    model
}

/// Returns `None` if the constraint did not allow the script. Also checks that the streamed pieces add up to
/// the reply.
pub fn run_token_script(
    model: &mut Model,
    script: Vec<Token>,
    input: &Value,
    options: &Value,
) -> Result<Option<Reply>> {
    let tokenizer = &model.loaded.tokenizer;
    let mut options = options.clone();
    let end = tokenizer.end_tokens()[0];
    let logits = vec![0.0; tokenizer.len()];
    model.loaded.backend = Box::new(ScriptedBackend { script: script.clone().into_iter(), end, logits });
    options["temperature"] = 0.into();
    let is_truncated = !options["maxTokens"].is_null();
    options["maxTokens"] = options["maxTokens"].as_u64().unwrap_or(script.len() as u64 + 1).into();
    let mut text = String::new();
    let mut reasoning = String::new();
    let mut calls = Vec::new();
    let reply = model.generate_with(0, Request::from_json(input, &options, 0)?, |event| {
        match event {
            Event::Token(_, piece) => text += piece,
            Event::Reasoning(_, piece) => reasoning += piece,
            Event::ToolCall { index, call_id, name, arguments, .. } => {
                calls.extend((*index == calls.len()).then(|| (call_id.clone(), name.clone(), String::new())));
                calls[*index].2 += arguments;
            }
            other => panic!("{other:?}"),
        }
        Ok(())
    })?;
    assert_eq!((&text[..], &reasoning[..]), (&reply.text[..], reply.reasoning.as_deref().unwrap_or("")));
    assert!(calls.len() >= reply.tool_calls.len());
    for ((id, name, arguments), call) in calls.iter().zip(&reply.tool_calls) {
        assert_eq!((id, name, &arguments.parse::<Value>().unwrap()), (&call.id, &call.name, &call.arguments));
    }
    let followed_script =
        is_truncated || (reply.tokens == script && reply.finish_reason == FinishReason::End);
    Ok(followed_script.then_some(reply))
}

fn run_script(model: &mut Model, script: &str, options: &Value) -> Result<Option<Reply>> {
    run_token_script(model, script.bytes().map(|byte| 3 + Token::from(byte)).collect(), &json!("Hi"), options)
}
