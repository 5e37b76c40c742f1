//! Reads the fields that the endpoints for text have in common, as the options of a [`Request`](crate::Request).

use minnow_engine::{Result, error};
use serde_json::{Value, json};

use crate::{Fields, fields::invalid_value};

/// Pairs of a name in the npm package and the API's name for it.
pub type Names = Vec<(&'static str, &'static str)>;

/// Fields that differ from an option only in name. Those that OpenAI lacks at an endpoint are extensions.
const OPTION_NAMES: [(&str, &str); 19] = [
    ("temperature", "temperature"),
    ("topP", "top_p"),
    ("presencePenalty", "presence_penalty"),
    ("frequencyPenalty", "frequency_penalty"),
    ("logitBias", "logit_bias"),
    ("stop", "stop"),
    ("tools", "tools"),
    ("toolChoice", "tool_choice"),
    ("maxToolCalls", "max_tool_calls"),
    ("seed", "seed"),
    ("topK", "top_k"),
    ("minP", "min_p"),
    ("repeatPenalty", "repeat_penalty"),
    ("repeatPenalty", "repetition_penalty"),
    ("ignoreEos", "ignore_eos"),
    ("showSchema", "show_schema"),
    ("tokenHealing", "token_healing"),
    ("imageTokens", "image_tokens"),
    ("adapter", "adapter"),
];

/// The names that errors use at an endpoint. `max_tokens` are its fields for `maxTokens`, and `format` is its field
/// for a schema. Where an option has several fields, one that the body has comes first.
pub fn names(body: &Value, max_tokens: &[&'static str], format: &'static str) -> Names {
    let limits = max_tokens.iter().map(|&field| ("maxTokens", field));
    let (given, others): (Names, Names) =
        limits.chain(OPTION_NAMES).partition(|(_, field)| !body[field].is_null());
    let phrases = [
        ("a schema, regex or grammar", format),
        ("a schema, regex, grammar", format),
        ("the schema, regex, grammar", format),
        ("pass thinking: true", "pass chat_template_kwargs: { enable_thinking: true }"),
        ("give it a plain { prompt }", "send a prompt to /v1/completions"),
        ("toolCalls", "tool_calls"),
        ("toolCallId", "tool_call_id"),
    ];
    [&given[..], &others, &phrases].concat()
}

/// Accepts the fields that describe the caller or the billing, which change no answer.
pub fn ignore_bookkeeping(fields: &mut Fields) {
    let caching = ["prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"];
    for name in ["user", "metadata", "store", "service_tier", "safety_identifier"].into_iter().chain(caching)
    {
        fields.raw(name);
    }
}

/// The runtime validates the values. Of two fields for one option, the first wins.
pub fn read_options(fields: &mut Fields, max_tokens: &[&'static str]) -> Result<Value> {
    let mut options = json!({});
    for (option, field) in max_tokens.iter().map(|&field| ("maxTokens", field)).chain(OPTION_NAMES) {
        if let Some(value) = fields.raw(field).filter(|_| options.get(option).is_none()) {
            options[option] = value.clone();
        }
    }
    if fields.flag("parallel_tool_calls")? == Some(false) {
        options["maxToolCalls"] = 1.into();
    }
    // Clients send a limit whether or not they have tools.
    if options["tools"].get(0).is_none() {
        options["maxToolCalls"] = Value::Null;
    }
    ignore_bookkeeping(fields);
    Ok(options)
}

/// The schema that a response format asks for, or null for plain text. `spec` is the object that holds `schema`.
pub fn format_schema(format: &Value, spec: &Value) -> Option<Value> {
    match format["type"].as_str()? {
        "text" => Some(Value::Null),
        "json_object" => Some(json!({ "type": "object" })),
        "json_schema" => {
            let mut schema = Some(spec["schema"].clone()).filter(|schema| !schema.is_null())?;
            // The description is meant for the model, which sees only the schema.
            if schema.is_object() && schema["description"].is_null() && spec["description"].is_string() {
                schema["description"] = spec["description"].clone();
            }
            Some(schema)
        }
        _ => None,
    }
}

/// Whether the model reasons, from a level of `effort` or from the template's own switch.
pub fn read_thinking(fields: &mut Fields, effort: Option<&str>) -> Result<Option<bool>> {
    let from_effort = effort.map(|effort| effort != "none");
    let Some(given) = fields.raw("chat_template_kwargs") else { return Ok(from_effort) };
    let mut arguments = Fields::new(given, "chat_template_kwargs", "template argument")?;
    let thinking = arguments.flag("enable_thinking")?.or(arguments.flag("thinking")?);
    arguments.finish().map(|()| thinking.or(from_effort))
}

/// Content as one string. It may be a string, or a list of parts whose type is one of `types`.
pub fn content_text(content: &Value, types: &[&str]) -> Result<Value> {
    let Some(parts) = content.as_array() else { return Ok(content.clone()) };
    let mut texts = Vec::new();
    for part in parts {
        if !types.iter().any(|kind| part["type"] == *kind) {
            return Err(invalid_value(
                "a part's type",
                &format!("\"{}\"", types.join("\" or \"")),
                &part["type"],
            ));
        }
        texts.push(
            part["text"].as_str().ok_or_else(|| invalid_value("a part's text", "a string", &part["text"]))?,
        );
    }
    Ok(texts.join("\n").into())
}

/// Like [`content_text`], but a part may also be an image, whose type is the last of `types`. Content that has one
/// stays a list of parts.
pub fn content_with_images(content: &Value, types: &[&str]) -> Result<Value> {
    let is_image = |part: &Value| part["type"].as_str() == types.last().copied();
    let Some(parts) = content.as_array().filter(|parts| parts.iter().any(is_image)) else {
        return content_text(content, types);
    };
    let mut converted = Vec::new();
    for part in parts {
        converted.push(if is_image(part) {
            // Chat completions wrap the URL in an object, and responses do not.
            let image = &part["image_url"];
            let url = image.get("url").unwrap_or(image);
            if !url.is_string() {
                return Err(invalid_value("an image's URL", "a data: URL", url));
            }
            json!({ "type": "image", "image": url })
        } else {
            json!({ "type": "text", "text": content_text(&json!([part]), types)? })
        });
    }
    Ok(converted.into())
}

/// A tool call as a message holds it. `function` has the name, and the arguments as JSON text.
pub fn tool_call(id: &Value, function: &Value) -> Result<Value> {
    let arguments = match &function["arguments"] {
        Value::String(text) if text.is_empty() => Value::Null,
        whole @ Value::String(text) => {
            serde_json::from_str(text).map_err(|_| invalid_value("arguments", "JSON text", whole))?
        }
        other => other.clone(),
    };
    Ok(json!({ "id": id, "name": function["name"], "arguments": arguments }))
}

/// Reads vLLM's and llama.cpp's way to ask for assistant prefill, as the `prefix` of the last message.
pub fn read_prefill(fields: &mut Fields, messages: &mut [Value]) -> Result<()> {
    let continues = fields.flag("continue_final_message")?.unwrap_or(false);
    let expected = if continues {
        "false with continue_final_message"
    } else {
        "true, unless continue_final_message is"
    };
    fields.read("add_generation_prompt", expected, |adds| (*adds == !continues).then_some(()))?;
    if continues {
        let last = messages.last_mut().filter(|last| last["role"] == "assistant").ok_or_else(|| {
            error!(InvalidArgument, "continue_final_message needs the last message to be the assistant's")
        })?;
        last["prefix"] = true.into();
    }
    Ok(())
}
