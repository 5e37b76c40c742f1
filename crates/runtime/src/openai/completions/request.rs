//! Translates a completion request into the input and the options of a [`Request`](crate::Request).

use minnow_engine::{Result, bail, ensure, error};
use serde_json::{Value, json};

use crate::{
    Fields, Message,
    decode::request::MAX_TOP_LOGPROBS,
    fields::UNBOUNDED,
    openai::options::{
        self, Names, content_with_images, format_schema, read_options, read_prefill, read_thinking, tool_call,
    },
};

const MAX_TOKENS: &[&str] = &["max_completion_tokens", "max_tokens"];

pub fn names(body: &Value) -> Names {
    let mut names = options::names(body, MAX_TOKENS, "response_format");
    names.push(("has reasoning", "has reasoning_content"));
    names
}

fn message(message: &Value) -> Result<Value> {
    let mut fields = Fields::new(message, "it", "field")?;
    // Clients send a reply's message back whole, with any fields that they added to it.
    for name in ["role", "content", "name", "refusal", "annotations", "parsed"] {
        fields.raw(name);
    }
    let reasoning = fields.text("reasoning_content")?;
    let calls = fields.list("tool_calls", |call| tool_call(&call["id"], &call["function"]))?;
    // DeepSeek's and Mistral's way to ask for assistant prefill.
    let prefix = fields.flag("prefix")?.filter(|&is_prefix| is_prefix);
    let call_id = fields.text("tool_call_id")?;
    fields.finish()?;
    let has_no_content = message["role"] == "assistant" && message["content"].is_null();
    let converted = json!({
        "role": message["role"],
        "content": if has_no_content { "".into() } else { content_with_images(&message["content"], &["text", "image_url"])? },
        "reasoning": reasoning,
        "toolCalls": calls,
        "toolCallId": call_id,
        "prefix": prefix,
    });
    // Checked here too, so that an error gives the place in the API's terms.
    Message::from_json(&converted).map(|_| converted)
}

fn prompt(prompt: &Value) -> Option<Value> {
    match prompt {
        Value::String(_) => Some(json!({ "prompt": prompt })),
        Value::Array(ids) if ids.iter().all(Value::is_number) => Some(json!({ "tokens": prompt })),
        Value::Array(prompts) if prompts.len() == 1 => self::prompt(&prompts[0]),
        _ => None,
    }
}

fn read_common(fields: &mut Fields) -> Result<Value> {
    let mut options = read_options(fields, MAX_TOKENS)?;
    ensure!(fields.whole("n", 1..=UNBOUNDED)?.unwrap_or(1) == 1, InvalidArgument, "n must be 1");
    let expected = "of the type \"text\", \"json_object\", or \"json_schema\" with a json_schema.schema";
    options["schema"] = fields
        .read("response_format", expected, |format| format_schema(format, &format["json_schema"]))?
        .into();
    Ok(options)
}

pub fn read_chat(fields: &mut Fields) -> Result<(Value, Value)> {
    let mut options = read_common(fields)?;
    let wants = fields.flag("logprobs")?;
    let top = fields.whole("top_logprobs", 0..=MAX_TOP_LOGPROBS)?;
    options["logprobs"] = match (wants, top) {
        (Some(true), top) => top.unwrap_or(0).into(),
        (_, Some(1..)) => bail!(InvalidArgument, "top_logprobs needs logprobs: true"),
        _ => Value::Null,
    };
    let effort = fields.text("reasoning_effort")?;
    options["thinking"] = read_thinking(fields, effort)?.into();
    let mut messages = fields.list("messages", message)?;
    read_prefill(fields, &mut messages)?;
    Ok((messages.into(), options))
}

pub fn read_text(fields: &mut Fields) -> Result<(Value, Value)> {
    let mut options = read_common(fields)?;
    options["logprobs"] = fields.raw("logprobs").cloned().into();
    fields.read("echo", "false", |echo| (*echo == false).then_some(()))?;
    fields.whole("best_of", 1..=1)?;
    let input = fields.read("prompt", "one string, or one list of token ids", prompt)?;
    let mut input = input.ok_or_else(|| error!(InvalidArgument, "prompt is missing"))?;
    // Clients send an empty suffix for none, also to models that cannot fill in the middle.
    if let Some(suffix) = fields.text("suffix")?.filter(|suffix| !suffix.is_empty()) {
        ensure!(input["prompt"].is_string(), InvalidArgument, "suffix needs a prompt that is a string");
        input["suffix"] = suffix.into();
    }
    Ok((input, options))
}
