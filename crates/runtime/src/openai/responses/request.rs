//! Translates a request for a response into the input and the options of a [`Request`](crate::Request).

use minnow_engine::{Result, bail, ensure};
use serde_json::{Value, json};

use super::REASONING_PREFIX;
use crate::{
    Fields, Message,
    decode::request::MAX_TOP_LOGPROBS,
    fields::{invalid_value, one_or_more},
    openai::options::{
        self, Names, content_text, content_with_images, format_schema, read_options, read_prefill,
        read_thinking, tool_call,
    },
};

const MAX_TOKENS: &[&str] = &["max_output_tokens"];
const TEXT_PARTS: &[&str] = &["input_text", "output_text"];
const MESSAGE_PARTS: &[&str] = &["input_text", "output_text", "input_image"];
const LOGPROBS: &str = "message.output_text.logprobs";

/// Fields that need a server to keep something, each with what to do instead.
const STATEFUL_FIELDS: [(&str, &str); 4] = [
    ("previous_response_id", "send the earlier input and output items in input"),
    ("conversation", "send the conversation's items in input"),
    ("prompt", "send the prompt's text in instructions or input"),
    ("background", "wait for the response, or stream it"),
];

pub fn names(body: &Value) -> Names {
    options::names(body, MAX_TOKENS, "text.format")
}

/// An input item, as the message that it is part of. Reasoning is an assistant's message with no content.
fn item(item: &Value) -> Result<Option<Value>> {
    let mut fields = Fields::new(item, "it", "field")?;
    let id = fields.text("id")?;
    // Clients send output items back whole, with any fields that they added to them.
    for name in ["status", "phase", "parsed_arguments", "encrypted_content"] {
        fields.raw(name);
    }
    let types = ["message", "function_call", "function_call_output", "reasoning", "item_reference"];
    let implied = if id.is_some() && item["role"].is_null() { "item_reference" } else { "message" };
    let mut text = |name, types| content_text(fields.raw(name).unwrap_or(&Value::Null), types);
    let message = match item["type"].as_str().unwrap_or(implied) {
        "message" => {
            let content = content_with_images(fields.raw("content").unwrap_or(&Value::Null), MESSAGE_PARTS)?;
            let prefix = fields.flag("prefix")?.filter(|&is_prefix| is_prefix);
            json!({ "role": fields.raw("role"), "content": content, "prefix": prefix })
        }
        "function_call" => {
            let is_named = fields.text("call_id")?.and(fields.text("name")?).is_some();
            ensure!(is_named, InvalidArgument, "a function_call needs a call_id and a name");
            fields.raw("arguments");
            json!({ "role": "assistant", "content": "", "toolCalls": [tool_call(&item["call_id"], item)?] })
        }
        "function_call_output" => {
            let output = text("output", TEXT_PARTS)?;
            let call_id = fields.text("call_id")?;
            ensure!(
                output.is_string() && call_id.is_some(),
                InvalidArgument,
                "a function_call_output needs a call_id, and text as its output"
            );
            json!({ "role": "tool", "content": output, "toolCallId": call_id })
        }
        "reasoning" => {
            let texts = [text("content", &["reasoning_text"])?, text("summary", &["summary_text"])?];
            let reasoning = texts.iter().filter_map(Value::as_str).find(|text| !text.is_empty());
            if reasoning.is_none() {
                return Ok(None);
            }
            json!({ "role": "assistant", "content": "", "reasoning": reasoning })
        }
        // A conversation is whole without its earlier reasoning, which most templates leave out anyway.
        "item_reference" if id.is_some_and(|id| id.starts_with(REASONING_PREFIX)) => return Ok(None),
        "item_reference" => bail!(
            InvalidArgument,
            "an item_reference needs a stored item, and nothing is stored; send the item itself, as the AI SDK does \
             with providerOptions: {{ openai: {{ store: false }} }}"
        ),
        _ => Value::Null,
    };
    fields.choice("type", &types)?;
    fields.finish()?;
    Message::from_json(&message).map(|_| Some(message))
}

/// One turn of the assistant arrives as several items: its reasoning, its text and each of its calls. Adds `next` to
/// `turn` if it can be the next of those.
fn extend_turn(turn: &mut Value, next: &Value) -> bool {
    if turn["role"] != "assistant" || next["role"] != "assistant" || turn["prefix"] == true {
        return false;
    }
    match (next["toolCalls"].get(0), turn.get_mut("toolCalls").and_then(Value::as_array_mut)) {
        (Some(call), Some(calls)) => calls.push(call.clone()),
        (Some(call), None) => turn["toolCalls"] = json!([call]),
        (None, _) => {
            if turn["content"] != "" || !next["reasoning"].is_null() {
                return false;
            }
            turn["content"] = next["content"].clone();
            turn["prefix"] = next["prefix"].clone();
        }
    }
    true
}

fn read_messages(fields: &mut Fields) -> Result<Vec<Value>> {
    let instructions = fields.text("instructions")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| json!({ "role": "system", "content": text })));
    match fields.raw("input") {
        Some(Value::String(text)) => messages.push(json!({ "role": "user", "content": text })),
        Some(Value::Array(_)) => {
            for next in fields.list("input", item)?.into_iter().flatten() {
                if !messages.last_mut().is_some_and(|turn| extend_turn(turn, &next)) {
                    messages.push(next);
                }
            }
        }
        Some(other) => return Err(invalid_value("input", "a string, or a list of items", other)),
        None => {}
    }
    ensure!(!messages.is_empty(), InvalidArgument, "input is missing or empty");
    read_prefill(fields, &mut messages)?;
    Ok(messages)
}

/// The tool in the form that a chat completion has.
fn tool(tool: &Value) -> Result<Value> {
    let mut function = tool.as_object().ok_or_else(|| invalid_value("it", "an object", tool))?.clone();
    if function.shift_remove("type").is_none_or(|kind| kind != "function") {
        return Err(invalid_value("type", "\"function\", since no tool is built in", &tool["type"]));
    }
    Ok(json!({ "type": "function", "function": function }))
}

fn read_format(text: &Value) -> Result<Option<Value>> {
    let mut fields = Fields::new(text, "it", "field")?;
    fields.read("verbosity", "\"medium\"", |level| (*level == "medium").then_some(()))?;
    let expected = "of the type \"text\", \"json_object\", or \"json_schema\" with a schema";
    let schema = fields.read("format", expected, |format| format_schema(format, format))?;
    fields.finish().map(|()| schema)
}

fn read_effort(reasoning: &Value) -> Result<Option<&str>> {
    let mut fields = Fields::new(reasoning, "it", "field")?;
    // The whole reasoning is always returned.
    fields.text("summary")?;
    let effort = fields.text("effort")?;
    fields.finish().map(|()| effort)
}

pub fn read(fields: &mut Fields) -> Result<(Value, Value)> {
    for (name, advice) in STATEFUL_FIELDS {
        let is_used = fields.raw(name).is_some_and(|value| *value != false);
        ensure!(!is_used, InvalidArgument, "{name} needs stored state, and nothing is stored; {advice}");
    }
    let mut options = read_options(fields, MAX_TOKENS)?;
    options["tools"] = Fields::of_options(&options)?.list("tools", tool)?.into();
    let schema = fields.raw("text").map_or(Ok(None), read_format);
    options["schema"] = schema.map_err(|error| error.within("text"))?.into();
    let effort = fields.raw("reasoning").map_or(Ok(None), read_effort);
    options["thinking"] = read_thinking(fields, effort.map_err(|error| error.within("reasoning"))?)?.into();
    // The other things that can be included belong to built-in tools and to hidden reasoning, so there are none.
    let included =
        fields.read("include", "a list of strings", |all| one_or_more(all, |name| Some(name == LOGPROBS)))?;
    let top = fields.whole("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.filter(|&count| count > 0);
    options["logprobs"] = top.or(included.is_some_and(|all| all.contains(&true)).then_some(0)).into();
    if fields.choice("truncation", &["auto", "disabled"])? == Some("auto") {
        options["overflow"] = "drop-oldest".into();
    }
    Ok((read_messages(fields)?.into(), options))
}
