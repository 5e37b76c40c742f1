//! Tool calling (function calling): the `tools` and `toolChoice` options, and each model family's format for
//! a call.

mod format;
mod grammar;
mod parser;

use minnow_engine::{Result, bail, ensure};
use serde_json::{Value, json};

pub use self::{
    format::{ToolCallFormat, ToolListing},
    parser::{PartialToolCall, split_at_marker},
};
use crate::{Fields, decode::constraint::ensure_within_limit, fields::UNBOUNDED};

/// Whether every format can write this name without escapes.
fn is_plain_name(name: &str) -> bool {
    (1..=128).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte))
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    description: String,
    /// The JSON Schema of the arguments, which are an object.
    parameters: Value,
}

impl Tool {
    /// Also accepts OpenAI's wrapper, `{ type: "function", function }`.
    fn from_json(value: &Value) -> Result<Self> {
        let mut fields =
            Fields::new(if value["type"] == "function" { &value["function"] } else { value }, "it", "field")?;
        let expected = "1 to 128 letters, digits, dots, hyphens and underscores";
        let name =
            fields.read("name", expected, |value| value.as_str().filter(|name| is_plain_name(name)))?;
        let description = fields.text("description")?.unwrap_or_default().into();
        let is_of_object =
            |schema: &Value| schema.is_object() && (schema["type"].is_null() || schema["type"] == "object");
        let parameters = fields
            .read("parameters", "the schema of an object", |it| is_of_object(it).then(|| it.clone()))?;
        // Accepted and ignored, since arguments are always constrained to the schema.
        fields.flag("strict")?;
        fields.finish()?;
        let Some(name) = name else { bail!(InvalidArgument, "it needs a name") };
        let mut parameters = parameters.unwrap_or(json!({ "type": "object", "properties": {} }));
        parameters["type"] = "object".into();
        Ok(Self { name: name.into(), description, parameters })
    }

    /// The schema that lists the arguments, and its JSON Pointer. For a recursive model, pydantic puts only a
    /// `$ref` at the root.
    fn arguments_schema(&self) -> (&Value, &str) {
        let root = &self.parameters;
        let pointer = root["$ref"].as_str().and_then(|target| target.strip_prefix('#'));
        let target =
            pointer.filter(|_| root["properties"].is_null()).and_then(|it| Some((root.pointer(it)?, it)));
        target.unwrap_or((root, ""))
    }

    pub fn to_json(&self) -> Value {
        json!({ "name": self.name, "description": self.description, "parameters": self.parameters })
    }
}

#[derive(Clone, Debug)]
pub struct Tools {
    /// The prompt lists every tool, whichever may be called, so that `toolChoice` does not invalidate the
    /// prefix cache.
    pub all: Vec<Tool>,
    callable: std::ops::Range<usize>,
    pub is_required: bool,
    /// The most calls in a reply, if the request says.
    max_calls: Option<usize>,
}

impl Tools {
    pub fn read(fields: &mut Fields) -> Result<Option<Self>> {
        let all = fields.list("tools", Tool::from_json)?;
        ensure_within_limit(&all.iter().map(Tool::to_json).collect())?;
        for (index, Tool { name, .. }) in all.iter().enumerate() {
            ensure!(
                all[..index].iter().all(|other| other.name != *name),
                InvalidArgument,
                "two tools are named {name}"
            );
        }
        let choice = |value: &Value| match value.as_str() {
            Some("auto") => Some((0..all.len(), false, false)),
            Some("none") => Some((0..0, false, false)),
            Some("required") if !all.is_empty() => Some((0..all.len(), true, false)),
            _ => {
                let name = value.get("function").unwrap_or(value)["name"].as_str()?;
                all.iter().position(|tool| tool.name == name).map(|index| (index..index + 1, true, true))
            }
        };
        let expected = "\"auto\", \"none\", or with tools \"required\" or the { name } of one";
        let (callable, is_required, is_named) =
            fields.read("toolChoice", expected, choice)?.unwrap_or((0..all.len(), false, false));
        let max_calls = fields.count("maxToolCalls", 1..=UNBOUNDED)?.or(is_named.then_some(1));
        Ok((!all.is_empty()).then_some(Self { all, callable, is_required, max_calls }))
    }

    pub fn callable(&self) -> &[Tool] {
        &self.all[self.callable.clone()]
    }
}
