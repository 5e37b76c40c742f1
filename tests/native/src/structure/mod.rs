//! Schemas, tool calls and reasoning, on a model that tries to say what it is told to.

mod reasoning;
mod schemas;
mod tools;

use std::task::{Poll, Waker};

use minnow_engine::{
    Result, Token,
    backend::{Backend, Batch},
    generation::FinishReason,
};
use minnow_runtime::{Event, Model, Reply, Request};
use minnow_toolkit::grammars::LocalCompiler;
use serde_json::{Value, json};

use crate::support::{load, tiny_file};

/// Its logits favour each token of a script in turn, and then the end token.
struct Actor {
    script: std::vec::IntoIter<Token>,
    end: Token,
    logits: Vec<f32>,
}

impl Backend for Actor {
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

/// It has a token for each byte.
fn stage(template: Option<&str>) -> Model {
    let mut model =
        load(&[&tiny_file()], json!({ "chatTemplate": template, "contextLength": 8192 })).unwrap();
    model.compiler = Some(Box::<LocalCompiler>::default());
    model
}

/// Gives no reply if the script was not allowed. It also checks that the pieces add up to the reply.
fn perform_tokens(
    model: &mut Model,
    script: Vec<Token>,
    input: &Value,
    options: &Value,
) -> Result<Option<Reply>> {
    let (tokenizer, mut options) = (&model.parts.tokenizer, options.clone());
    let (end, logits) = (tokenizer.end_tokens()[0], vec![0.0; tokenizer.len()]);
    model.parts.backend = Box::new(Actor { script: script.clone().into_iter(), end, logits });
    options["temperature"] = 0.into();
    let is_cut = !options["maxTokens"].is_null();
    options["maxTokens"] = options["maxTokens"].as_u64().unwrap_or(script.len() as u64 + 1).into();
    let (mut text, mut reasoning, mut calls) = (String::new(), String::new(), Vec::new());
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
    let is_as_told = is_cut || (reply.tokens == script && reply.finish_reason == FinishReason::End);
    Ok(is_as_told.then_some(reply))
}

fn perform(model: &mut Model, script: &str, options: &Value) -> Result<Option<Reply>> {
    perform_tokens(model, script.bytes().map(|byte| 3 + Token::from(byte)).collect(), &json!("Hi"), options)
}
