//! Writes the grammar that constrains a reply's tool calls.
//!
//! Plain strings, lists and objects use the format's own syntax. Any other value is written as JSON, for
//! which the grammar compiler either enforces the whole schema or names the keyword that it cannot enforce.

use minnow_engine::{Result, bail, ensure};
use serde_json::{Value, json};

use super::{
    Tool, ToolCallFormat, Tools,
    format::{ArgumentSyntax, GEMMA_QUOTE, TAG_END, TAG_START},
    is_plain_name,
};
use crate::decode::constraint::lark::{LarkBuilder, literal};

const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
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

/// The keyword, if any, that prevents writing an object as a fixed list of names and values.
fn unsupported_keyword(schema: &Value) -> Option<&str> {
    let names = || schema["properties"].as_object().into_iter().flatten().map(|(name, _)| name);
    let is_listed = |required: &Value| names().any(|name| required == name);
    if !schema.get("required").is_none_or(|all| all.as_array().is_some_and(|all| all.iter().all(is_listed))) {
        return Some("required");
    }
    other_keyword(schema, OBJECT_KEYWORDS)
        .or((!names().all(|name| is_plain_name(name))).then_some("properties"))
}

/// Whether every `$ref` in `schema` keeps its meaning when the schema and its definitions are moved to the
/// root.
fn is_relocatable(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().all(is_relocatable),
        Value::Object(fields) => fields.iter().all(|(key, value)| match value.as_str() {
            Some(target) if key == "$ref" => {
                DEFINITIONS.iter().any(|name| target.starts_with(&format!("#/{name}/")))
            }
            _ => is_relocatable(value),
        }),
        _ => true,
    }
}

struct ArgumentRules<'a> {
    lark: &'a mut LarkBuilder,
    syntax: ArgumentSyntax,
    root: &'a Value,
}

impl ArgumentRules<'_> {
    fn json(&mut self, schema: &Value) -> Result<String> {
        let mut moved = json!({ "allOf": [schema] });
        for name in DEFINITIONS.into_iter().filter(|name| self.root.get(name).is_some()) {
            moved[name] = self.root[name].clone();
        }
        ensure!(
            is_relocatable(&moved),
            Schema,
            "in this model's format, $ref can only name one of the $defs"
        );
        self.lark.json(&moved)
    }

    /// Bare text, and the `end` that closes it.
    fn text(&mut self, schema: &Value, end: &str) -> String {
        let Some(choices) = schema["enum"].as_array() else { return self.lark.up_to(end) };
        self.lark.alternatives(
            choices.iter().filter_map(Value::as_str).map(|choice| literal(&[choice, end].concat())),
        )
    }

    fn python(&mut self, schema: &Value) -> Result<String> {
        match schema["type"] == "boolean" && other_keyword(schema, &["type"]).is_none() {
            true => Ok(self.lark.alternatives(["True", "False", "true", "false"].map(literal))),
            false => self.json(schema),
        }
    }

    fn member(&mut self, name: &str, schema: &Value) -> Result<String> {
        let (head, value) = match self.syntax {
            ArgumentSyntax::Tags if is_bare_text(schema) => {
                (format!("{TAG_START}{name}>\n"), self.text(schema, TAG_END))
            }
            ArgumentSyntax::Tags => {
                (format!("{TAG_START}{name}>\n"), format!("{} {}", self.python(schema)?, literal(TAG_END)))
            }
            ArgumentSyntax::Gemma => (format!("{name}:"), self.gemma(schema)?),
            ArgumentSyntax::Python | ArgumentSyntax::Json => (format!("{name}="), self.python(schema)?),
        };
        Ok(format!("{} {value}", literal(&head)))
    }

    /// A rule for the properties in order, where optional ones may be left out.
    fn members(&mut self, schema: &Value, separator: &str) -> Result<String> {
        let mut properties: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
        if self.syntax == ArgumentSyntax::Gemma {
            properties.sort_by_key(|(name, _)| name.to_ascii_lowercase());
        }
        // Built from the last property backwards: the rule for the remaining properties if none has been
        // written yet (`first`), and if one has, so that a separator is needed (`later`).
        let mut first = literal("");
        let mut later = literal("");
        for (name, property) in properties.into_iter().rev() {
            let is_optional =
                schema["required"].as_array().is_none_or(|all| all.iter().all(|other| other != name));
            let member = format!("{} {later}", self.member(name, property)?);
            later = self.lark.alternatives(
                [format!("{} {member}", literal(separator))].into_iter().chain(is_optional.then_some(later)),
            );
            first = self.lark.alternatives([member].into_iter().chain(is_optional.then_some(first)));
        }
        Ok(first)
    }

    fn gemma(&mut self, schema: &Value) -> Result<String> {
        if is_bare_text(schema) {
            Ok(format!("{} {}", literal(GEMMA_QUOTE), self.text(schema, GEMMA_QUOTE)))
        } else if schema["type"] == "object"
            && schema["properties"].is_object()
            && unsupported_keyword(schema).is_none()
        {
            Ok(format!("\"{{\" {} \"}}\"", self.members(schema, ",")?))
        } else if schema["type"] == "array"
            && schema["items"].is_object()
            && other_keyword(schema, &["type", "items"]).is_none()
        {
            let item = self.gemma(&schema["items"])?;
            let item = self.lark.alternatives([item]);
            Ok(format!("\"[\" ({item} (\",\" {item})*)? \"]\""))
        } else {
            self.json(schema)
        }
    }
}

impl ToolCallFormat {
    fn arguments(&self, lark: &mut LarkBuilder, schema: &Value) -> Result<String> {
        let mut arguments = ArgumentRules { lark, syntax: self.syntax, root: schema };
        match (self.syntax, unsupported_keyword(schema)) {
            (ArgumentSyntax::Gemma, None) if schema["properties"].is_object() => arguments.gemma(schema),
            (ArgumentSyntax::Json | ArgumentSyntax::Gemma, _) => {
                // A model that may add arguments of its own often never stops.
                let mut closed = schema.clone();
                if unsupported_keyword(schema).is_none()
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
            (ArgumentSyntax::Python, None) => arguments.members(schema, ", "),
            (ArgumentSyntax::Tags, None) => arguments.members(schema, ""),
        }
    }

    /// Adds rules for everything after the opener, and returns the name of the top one.
    pub fn rules(&self, lark: &mut LarkBuilder, tools: &Tools) -> Result<String> {
        let mut calls = Vec::new();
        for Tool { name, parameters, .. } in tools.callable() {
            let arguments = self
                .arguments(lark, parameters)
                .map_err(|error| error.within(&format!("the tool {name}")))?;
            let head = literal(&[self.before_name, name, self.after_name].concat());
            calls.push(format!("{head} {arguments} {}", literal(self.after_arguments)));
        }
        let call = lark.alternatives(calls);
        let more = self
            .between
            .filter(|_| !tools.is_named)
            .map_or(String::new(), |between| format!("({} {call})*", literal(between)));
        Ok(lark.alternatives([format!("{} {call} {more} {}", literal(self.start), literal(self.end))]))
    }
}
