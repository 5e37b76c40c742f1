//! Translates an OpenAI completion request into a [`Request`]. An unsupported field is an error that names
//! it.

use minnow_engine::{Error, Result, bail, ensure, error};
use serde_json::{Value, json};

use super::{Completion, ignore_bookkeeping};
use crate::{
    Fields, Request,
    decode::request::MAX_TOP_LOGPROBS,
    fields::{UNBOUNDED, invalid_value},
};

/// OpenAI's name and Minnow's, for fields that differ only in name. Those after `seed` are extensions to
/// OpenAI's API.
const OPTION_NAMES: [(&str, &str); 17] = [
    ("max_completion_tokens", "maxTokens"),
    ("max_tokens", "maxTokens"),
    ("temperature", "temperature"),
    ("top_p", "topP"),
    ("presence_penalty", "presencePenalty"),
    ("frequency_penalty", "frequencyPenalty"),
    ("logit_bias", "logitBias"),
    ("stop", "stop"),
    ("tools", "tools"),
    ("tool_choice", "toolChoice"),
    ("seed", "seed"),
    ("top_k", "topK"),
    ("min_p", "minP"),
    ("repeat_penalty", "repeatPenalty"),
    ("repetition_penalty", "repeatPenalty"),
    ("ignore_eos", "ignoreEos"),
    ("adapter", "adapter"),
];

/// Rewrites an error so that it names the field as the caller spelt it.
fn with_openai_name(error: Error, body: &Value) -> Error {
    let given = OPTION_NAMES.iter().filter(|(openai_name, _)| !body[openai_name].is_null());
    let renamed = |(openai_name, option_name): &(&str, &str)| {
        Some(format!("{openai_name}{}", error.message.strip_prefix(option_name)?))
    };
    Error { message: given.filter_map(renamed).next().unwrap_or(error.message), ..error }
}

/// A message's content as one string. It may be a string, or a list of text parts.
fn content_text(content: &Value) -> Result<Value> {
    let Some(parts) = content.as_array() else { return Ok(content.clone()) };
    let text = |part| match part {
        _ if Value::get(part, "type").is_some_and(|kind| kind == "text") => {
            part["text"].as_str().ok_or_else(|| invalid_value("a part's text", "a string", &part["text"]))
        }
        _ => Err(invalid_value("a part's type", "\"text\"", &part["type"])),
    };
    Ok(parts.iter().map(text).collect::<Result<Vec<_>>>()?.join("\n").into())
}

fn call(call: &Value) -> Result<Value> {
    let arguments = match &call["function"]["arguments"] {
        Value::String(text) if text.is_empty() => Value::Null,
        whole @ Value::String(text) => {
            serde_json::from_str(text).map_err(|_| invalid_value("arguments", "JSON text", whole))?
        }
        other => other.clone(),
    };
    Ok(json!({ "id": call["id"], "name": call["function"]["name"], "arguments": arguments }))
}

fn message(message: &Value) -> Result<Value> {
    let mut fields = Fields::new(message, "it", "field")?;
    // Clients send a reply's message back whole, with any fields that they added to it.
    for name in ["role", "content", "tool_call_id", "name", "refusal", "annotations", "parsed"] {
        fields.raw(name);
    }
    let reasoning = fields.text("reasoning_content")?;
    let calls = fields.list("tool_calls", call)?;
    fields.finish()?;
    let has_no_content = message["role"] == "assistant" && message["content"].is_null();
    Ok(json!({
        "role": message["role"],
        "content": if has_no_content { "".into() } else { content_text(&message["content"])? },
        "reasoning": reasoning,
        "toolCalls": calls,
        "toolCallId": message["tool_call_id"],
    }))
}

fn prompt(prompt: &Value) -> Option<Value> {
    match prompt {
        Value::String(_) => Some(json!({ "prompt": prompt })),
        Value::Array(ids) if ids.iter().all(Value::is_number) => Some(json!({ "tokens": prompt })),
        Value::Array(prompts) if prompts.len() == 1 => self::prompt(&prompts[0]),
        _ => None,
    }
}

fn schema(format: &Value) -> Option<Value> {
    match format["type"].as_str()? {
        "text" => Some(Value::Null),
        "json_object" => Some(json!({ "type": "object" })),
        "json_schema" => Some(format["json_schema"]["schema"].clone()).filter(|schema| !schema.is_null()),
        _ => None,
    }
}

fn thinking(fields: &mut Fields) -> Result<Option<bool>> {
    let effort = fields.text("reasoning_effort")?.map(|effort| effort != "none");
    let Some(given) = fields.raw("chat_template_kwargs") else { return Ok(effort) };
    let mut arguments = Fields::new(given, "chat_template_kwargs", "template argument")?;
    let thinking = arguments.flag("enable_thinking")?;
    arguments.finish().map(|()| thinking.or(effort))
}

impl Completion {
    /// `random` seeds the reply unless the body does, and makes its id. `created` is in seconds since 1970.
    pub fn read(
        is_chat: bool,
        body: &Value,
        name: &str,
        random: u64,
        created: u64,
    ) -> Result<(Self, Request)> {
        let mut fields = Fields::new(body, "the request", "field")?;
        let mut options = json!({});
        for (openai_name, option_name) in OPTION_NAMES.into_iter().rev() {
            fields.raw(openai_name).into_iter().for_each(|value| options[option_name] = value.clone());
        }
        ignore_bookkeeping(&mut fields);
        ensure!(fields.whole("n", 1..=UNBOUNDED)?.unwrap_or(1) == 1, InvalidArgument, "n must be 1");
        let expected = "of the type \"text\", \"json_object\", or \"json_schema\" with a json_schema.schema";
        options["schema"] = fields.read("response_format", expected, schema)?.into();
        let input = if is_chat {
            let wants = fields.flag("logprobs")?;
            let top = fields.whole("top_logprobs", 0..=MAX_TOP_LOGPROBS)?;
            options["logprobs"] = match (wants, top) {
                (Some(true), top) => top.unwrap_or(0).into(),
                (_, Some(1..)) => bail!(InvalidArgument, "top_logprobs needs logprobs: true"),
                _ => Value::Null,
            };
            options["thinking"] = thinking(&mut fields)?.into();
            fields.list("messages", message)?.into()
        } else {
            options["logprobs"] = fields.raw("logprobs").cloned().into();
            fields.read("echo", "false", |echo| (*echo == false).then_some(()))?;
            fields.whole("best_of", 1..=1)?;
            let prompt = fields.read("prompt", "one string, or one list of token ids", prompt)?;
            prompt.ok_or_else(|| error!(InvalidArgument, "prompt is missing"))?
        };
        let completion = Self {
            is_chat,
            id: format!("{}cmpl-{random:016x}", if is_chat { "chat" } else { "" }),
            model: fields.text("model")?.unwrap_or(name).into(),
            created,
            is_streamed: fields.flag("stream")?.unwrap_or(false),
            streams_usage: fields.raw("stream_options").is_some_and(|given| given["include_usage"] == true),
            max_calls: if fields.flag("parallel_tool_calls")? == Some(false) { 1 } else { usize::MAX },
            begun_calls: 0,
            has_begun: false,
        };
        fields.finish()?;
        Ok((
            completion,
            Request::from_json(&input, &options, random).map_err(|error| with_openai_name(error, body))?,
        ))
    }
}
