//! Writes the grammar that constrains a reply's tool calls.
//!
//! Plain strings, lists and objects use the format's own syntax. Any other value is written as JSON, whose rules
//! the grammar compiler adds. It also validates the finished arguments against the whole schema.

use minnow_engine::{Result, bail};
use serde_json::Value;

use super::{
    Tool, ToolCallFormat, ToolListing, Tools,
    format::{ArgumentSyntax, TAG_END, TAG_START},
    is_plain_name,
};
use crate::decode::constraint::lark::{LarkBuilder, literal};

/// The most calls in a reply, unless the request says. Without a bound, a model that repeats itself runs on to the
/// token limit.
const DEFAULT_MAX_CALLS: usize = 16;
/// A larger `maxToolCalls` is the same as none, since no context holds so many.
const UNLIMITED_CALLS: usize = 1 << 16;

const ANNOTATIONS: [&str; 8] =
    ["$schema", "$comment", "$defs", "definitions", "title", "description", "default", "examples"];
const OBJECT_KEYWORDS: &[&str] = &["type", "properties", "required", "additionalProperties"];

/// A keyword of `schema` that is neither an annotation nor `known`.
fn other_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a str> {
    schema
        .as_object()?
        .keys()
        .map(String::as_str)
        .find(|key| !known.contains(key) && !ANNOTATIONS.contains(key))
}

/// Whether a value is written as raw text, without JSON's quotes and escapes.
pub fn is_bare_text(schema: &Value) -> bool {
    let is_word = |choice: &Value| choice.as_str().is_some_and(|text| !text.contains('<'));
    let has_plain_choices = schema
        .get("enum")
        .is_none_or(|all| all.as_array().is_some_and(|all| !all.is_empty() && all.iter().all(is_word)));
    schema["type"] == "string" && has_plain_choices && other_keyword(schema, &["type", "enum"]).is_none()
}

/// Whether an object can be written as a fixed list of plain names, each with its value.
fn has_plain_members(schema: &Value) -> bool {
    let names = || schema["properties"].as_object().into_iter().flatten().map(|(name, _)| name);
    let is_listed = |required: &Value| names().any(|name| required == name);
    names().all(|name| is_plain_name(name))
        && schema["required"].as_array().into_iter().flatten().all(is_listed)
}

/// A subschema, and its JSON Pointer.
type Located<'a> = (&'a Value, &'a str);

struct ArgumentRules<'a> {
    lark: &'a mut LarkBuilder,
    syntax: ArgumentSyntax,
}

impl ArgumentRules<'_> {
    /// Bare text, and the `end` that closes it.
    fn text(&mut self, schema: &Value, end: &str) -> String {
        let Some(choices) = schema["enum"].as_array() else { return self.lark.up_to(end) };
        self.lark.alternatives(
            choices.iter().filter_map(Value::as_str).map(|choice| literal(&[choice, end].concat())),
        )
    }

    fn python(&mut self, (schema, pointer): Located) -> String {
        match schema["type"] == "boolean" && other_keyword(schema, &["type"]).is_none() {
            true => self.lark.alternatives(["True", "False", "true", "false"].map(literal)),
            false => self.lark.json(pointer),
        }
    }

    fn member(&mut self, name: &str, property @ (schema, _): Located) -> String {
        let (head, value) = match self.syntax {
            ArgumentSyntax::Tags if is_bare_text(schema) => {
                (format!("{TAG_START}{name}>\n"), self.text(schema, TAG_END))
            }
            ArgumentSyntax::Tags => {
                (format!("{TAG_START}{name}>\n"), format!("{} {}", self.python(property), literal(TAG_END)))
            }
            ArgumentSyntax::Gemma(quote) => (format!("{name}:"), self.gemma(property, quote)),
            ArgumentSyntax::Python | ArgumentSyntax::Json => (format!("{name}="), self.python(property)),
        };
        format!("{} {value}", literal(&head))
    }

    /// A rule for the properties in order, where optional ones may be left out.
    fn members(&mut self, (schema, pointer): Located, separator: &str) -> String {
        let mut properties: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
        if matches!(self.syntax, ArgumentSyntax::Gemma(_)) {
            properties.sort_by_key(|(name, _)| name.to_ascii_lowercase());
        }
        // Built from the last property backwards: the rule for the remaining properties if none has been
        // written yet (`first`), and if one has, so that a separator is needed (`later`).
        let mut first = literal("");
        let mut later = literal("");
        for (name, property) in properties.into_iter().rev() {
            let is_optional =
                schema["required"].as_array().is_none_or(|all| all.iter().all(|other| other != name));
            let member =
                format!("{} {later}", self.member(name, (property, &format!("{pointer}/properties/{name}"))));
            later = self.lark.alternatives(
                [format!("{} {member}", literal(separator))].into_iter().chain(is_optional.then_some(later)),
            );
            first = self.lark.alternatives([member].into_iter().chain(is_optional.then_some(first)));
        }
        first
    }

    fn gemma(&mut self, located @ (schema, pointer): Located, quote: &str) -> String {
        if is_bare_text(schema) {
            format!("{} {}", literal(quote), self.text(schema, quote))
        } else if schema["type"] == "object"
            && schema["properties"].is_object()
            && has_plain_members(schema)
            && other_keyword(schema, OBJECT_KEYWORDS).is_none()
        {
            format!("\"{{\" {} \"}}\"", self.members(located, ","))
        } else if schema["type"] == "array"
            && schema["items"].is_object()
            && other_keyword(schema, &["type", "items"]).is_none()
        {
            let item = self.gemma((&schema["items"], &format!("{pointer}/items")), quote);
            let item = self.lark.alternatives([item]);
            format!("\"[\" ({item} (\",\" {item})*)? \"]\"")
        } else {
            self.lark.json(pointer)
        }
    }
}

impl ToolCallFormat {
    fn arguments(&self, lark: &mut LarkBuilder, tool: &Tool) -> Result<String> {
        lark.add_schema(&tool.parameters, Some(&tool.name));
        let located @ (schema, _) = tool.arguments_schema();
        let lists_arguments =
            schema["properties"].is_object() || other_keyword(schema, OBJECT_KEYWORDS).is_none();
        let mut arguments = ArgumentRules { lark, syntax: self.syntax };
        Ok(match self.syntax {
            ArgumentSyntax::Json => lark.json(""),
            ArgumentSyntax::Gemma(quote) => arguments.gemma(located, quote),
            _ if !(lists_arguments && has_plain_members(schema)) => bail!(
                Schema,
                "the tool {}: this model's format needs every argument in the top level's \"properties\", with \
                 a name of letters, digits, dots, hyphens and underscores",
                tool.name
            ),
            ArgumentSyntax::Python => arguments.members(located, ", "),
            ArgumentSyntax::Tags => arguments.members(located, ""),
        })
    }

    /// Adds each callable tool's schema, and rules for everything after the opener. Returns the name of the top
    /// rule.
    pub fn rules(&self, lark: &mut LarkBuilder, tools: &Tools) -> Result<String> {
        let mut calls = Vec::new();
        for tool in tools.callable() {
            let arguments = self.arguments(lark, tool)?;
            let head = literal(&[self.before_name, &tool.name, self.after_name].concat());
            calls.push(format!("{head} {arguments} {}", literal(self.after_arguments)));
        }
        let call = lark.alternatives(calls);
        // A model that was never trained to call tools wants to go on in prose after a call. Its line break is
        // all that the grammar allows, and that commits it to another call.
        let default = if self.listing == ToolListing::ByInstructions { 1 } else { DEFAULT_MAX_CALLS };
        let more = match (self.between, tools.max_calls.unwrap_or(default)) {
            (None, _) | (_, 1) => String::new(),
            (Some(between), UNLIMITED_CALLS..) => format!("({} {call})*", literal(between)),
            (Some(between), most) => format!("({} {call}){{0,{}}}", literal(between), most - 1),
        };
        Ok(lark.alternatives([format!("{} {call} {more} {}", literal(self.start), literal(self.end))]))
    }
}
