//! The grammar of a reply's tool calls.
//!
//! A dialect's own syntax is used for plain strings, lists and objects. Any other value is written as JSON, where the
//! compiler enforces its whole schema or names the keyword that it cannot.

use minnow_engine::{Result, bail, ensure};
use serde_json::{Value, json};

use super::{
    Format, Tool, Tools,
    format::{Dialect, GEMMA_QUOTE, TAG_END, TAG_START},
    is_plain_name,
};
use crate::lark::{Lark, literal};

const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
const NOTES: [&str; 8] =
    ["$schema", "$comment", "$defs", "definitions", "title", "description", "default", "examples"];
const OF_OBJECTS: &[&str] = &["type", "properties", "required", "additionalProperties"];

/// A keyword of `schema` that is neither a note nor one of these.
fn other_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a str> {
    schema.as_object()?.keys().map(String::as_str).find(|key| !known.contains(key) && !NOTES.contains(key))
}

/// Whether a value is written as text with no quotes of JSON's.
pub fn is_bare_text(schema: &Value) -> bool {
    let is_word = |choice: &Value| choice.as_str().is_some_and(|text| !text.contains('<'));
    let choices_suit = schema
        .get("enum")
        .is_none_or(|all| all.as_array().is_some_and(|all| !all.is_empty() && all.iter().all(is_word)));
    schema["type"] == "string" && choices_suit && other_keyword(schema, &["type", "enum"]).is_none()
}

/// Why an object cannot be written as a list of known names and values.
fn obstacle(schema: &Value) -> Option<&str> {
    let names = || schema["properties"].as_object().into_iter().flatten().map(|(name, _)| name);
    let is_listed = |required: &Value| names().any(|name| required == name);
    if !schema.get("required").is_none_or(|all| all.as_array().is_some_and(|all| all.iter().all(is_listed))) {
        return Some("required");
    }
    other_keyword(schema, OF_OBJECTS).or((!names().all(|name| is_plain_name(name))).then_some("properties"))
}

/// Whether every reference in `schema` still means the same when it is moved, with the definitions, to the root.
fn can_move(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().all(can_move),
        Value::Object(fields) => fields.iter().all(|(key, value)| match value.as_str() {
            Some(target) if key == "$ref" => {
                DEFINITIONS.iter().any(|name| target.starts_with(&format!("#/{name}/")))
            }
            _ => can_move(value),
        }),
        _ => true,
    }
}

struct Arguments<'a> {
    lark: &'a mut Lark,
    dialect: Dialect,
    root: &'a Value,
}

impl Arguments<'_> {
    fn json(&mut self, schema: &Value) -> Result<String> {
        let mut moved = json!({ "allOf": [schema] });
        for name in DEFINITIONS.into_iter().filter(|name| self.root.get(name).is_some()) {
            moved[name] = self.root[name].clone();
        }
        ensure!(can_move(&moved), Schema, "in this model's format, $ref can only name one of the $defs");
        self.lark.json(&moved)
    }

    /// Bare text, and the `end` that closes it.
    fn text(&mut self, schema: &Value, end: &str) -> String {
        let Some(choices) = schema["enum"].as_array() else { return self.lark.up_to(end) };
        self.lark.any(choices.iter().filter_map(Value::as_str).map(|choice| literal(&[choice, end].concat())))
    }

    fn python(&mut self, schema: &Value) -> Result<String> {
        match schema["type"] == "boolean" && other_keyword(schema, &["type"]).is_none() {
            true => Ok(self.lark.any(["True", "False", "true", "false"].map(literal))),
            false => self.json(schema),
        }
    }

    fn member(&mut self, name: &str, schema: &Value) -> Result<String> {
        let (head, value) = match self.dialect {
            Dialect::Tags if is_bare_text(schema) => {
                (format!("{TAG_START}{name}>\n"), self.text(schema, TAG_END))
            }
            Dialect::Tags => {
                (format!("{TAG_START}{name}>\n"), format!("{} {}", self.python(schema)?, literal(TAG_END)))
            }
            Dialect::Gemma => (format!("{name}:"), self.gemma(schema)?),
            Dialect::Python | Dialect::Json => (format!("{name}="), self.python(schema)?),
        };
        Ok(format!("{} {value}", literal(&head)))
    }

    /// The properties in order, of which those that are not required may be left out.
    fn members(&mut self, schema: &Value, separator: &str) -> Result<String> {
        let mut properties: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
        if self.dialect == Dialect::Gemma {
            properties.sort_by_key(|(name, _)| name.to_ascii_lowercase());
        }
        // What may come from some property on: if none came before it, and if one did.
        let (mut first, mut later) = (literal(""), literal(""));
        for (name, property) in properties.into_iter().rev() {
            let is_optional =
                schema["required"].as_array().is_none_or(|all| all.iter().all(|other| other != name));
            let member = format!("{} {later}", self.member(name, property)?);
            later = self.lark.any(
                [format!("{} {member}", literal(separator))].into_iter().chain(is_optional.then_some(later)),
            );
            first = self.lark.any([member].into_iter().chain(is_optional.then_some(first)));
        }
        Ok(first)
    }

    fn gemma(&mut self, schema: &Value) -> Result<String> {
        if is_bare_text(schema) {
            Ok(format!("{} {}", literal(GEMMA_QUOTE), self.text(schema, GEMMA_QUOTE)))
        } else if schema["type"] == "object" && schema["properties"].is_object() && obstacle(schema).is_none()
        {
            Ok(format!("\"{{\" {} \"}}\"", self.members(schema, ",")?))
        } else if schema["type"] == "array"
            && schema["items"].is_object()
            && other_keyword(schema, &["type", "items"]).is_none()
        {
            let item = self.gemma(&schema["items"])?;
            let item = self.lark.any([item]);
            Ok(format!("\"[\" ({item} (\",\" {item})*)? \"]\""))
        } else {
            self.json(schema)
        }
    }
}

impl Format {
    fn arguments(&self, lark: &mut Lark, schema: &Value) -> Result<String> {
        let mut arguments = Arguments { lark, dialect: self.dialect, root: schema };
        match (self.dialect, obstacle(schema)) {
            (Dialect::Gemma, None) if schema["properties"].is_object() => arguments.gemma(schema),
            (Dialect::Json | Dialect::Gemma, _) => {
                // A model that may add arguments of its own often never stops.
                let mut closed = schema.clone();
                if obstacle(schema).is_none()
                    && schema["properties"].is_object()
                    && schema["additionalProperties"].is_null()
                {
                    closed["additionalProperties"] = false.into();
                }
                lark.json(&closed)
            }
            (_, Some(keyword)) => {
                bail!(Schema, "this model's format for arguments cannot enforce their {keyword}")
            }
            (Dialect::Python, None) => arguments.members(schema, ", "),
            (Dialect::Tags, None) => arguments.members(schema, ""),
        }
    }

    /// Adds rules for all that follows the opener, and gives the name of the whole.
    pub fn rules(&self, lark: &mut Lark, tools: &Tools) -> Result<String> {
        let mut calls = Vec::new();
        for Tool { name, parameters, .. } in tools.callable() {
            let arguments = self
                .arguments(lark, parameters)
                .map_err(|error| error.within(&format!("the tool {name}")))?;
            let head = literal(&[self.before_name, name, self.after_name].concat());
            calls.push(format!("{head} {arguments} {}", literal(self.after_arguments)));
        }
        let call = lark.any(calls);
        let more = self
            .between
            .filter(|_| !tools.is_named)
            .map_or(String::new(), |between| format!("({} {call})*", literal(between)));
        Ok(lark.any([format!("{} {call} {more} {}", literal(self.start), literal(self.end))]))
    }
}
