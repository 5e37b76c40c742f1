//! Builds a grammar in Lark's syntax, with llguidance's extensions, and bounds the cost of compiling it.

use minnow_engine::{Result, ensure, limits::MAX_GRAMMAR_BYTES};
use serde_json::{Map, Value, json};

/// The time to compile an object grows with the square of its properties, and faster still with its patterns.
const MAX_NAMES: [(&str, usize); 3] = [("properties", 1000), ("required", 1000), ("patternProperties", 64)];

fn ensure_size(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_GRAMMAR_BYTES,
        Schema,
        "the schema, regex, grammar or tools are over {} KiB",
        MAX_GRAMMAR_BYTES >> 10
    );
    Ok(())
}

/// How many names `keyword` lists, at any depth: `allOf` and `$ref` can gather them all in one object.
fn count_names(schema: &Value, keyword: &str) -> usize {
    match schema {
        Value::Array(items) => items.iter().map(|item| count_names(item, keyword)).sum(),
        Value::Object(fields) => {
            let own = schema[keyword].as_object().map(Map::len).or(schema[keyword].as_array().map(Vec::len));
            own.unwrap_or(0) + fields.values().map(|field| count_names(field, keyword)).sum::<usize>()
        }
        _ => 0,
    }
}

/// Rejects a schema, or a list of tools, that would be slow to compile. The check itself takes linear time.
pub fn ensure_within_limits(schema: &Value) -> Result<()> {
    for (keyword, limit) in MAX_NAMES {
        let count = count_names(schema, keyword);
        ensure!(
            count <= limit,
            Schema,
            "the schema or tools have {count} names in {keyword}, and the limit is {limit}"
        );
    }
    ensure_size(schema.to_string().len())
}

pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub struct LarkBuilder {
    text: String,
    rules: usize,
}

impl Default for LarkBuilder {
    fn default() -> Self {
        Self { text: "ANY: /(?s:.*)/\n".into(), rules: 0 }
    }
}

/// Rejects keywords that the compiler would accept but not fully enforce.
fn ensure_enforceable(schema: &Value, is_root: bool) -> Result<()> {
    if let Some(items) = schema.as_array() {
        return items.iter().try_for_each(|item| ensure_enforceable(item, false));
    }
    for (key, value) in schema.as_object().into_iter().flatten() {
        let is_enforceable = match &key[..] {
            // A reply may repeat a key, and that would count twice.
            "minProperties" => value.as_f64().is_none_or(|minimum| minimum < 2.0),
            // References are resolved against the root alone.
            "$id" => is_root || !value.is_string(),
            _ => true,
        };
        ensure!(is_enforceable, Schema, "the keyword {key} cannot be enforced here, with the value {value}");
        match (&key[..], value) {
            ("const" | "enum" | "default" | "examples", _) => {}
            // Their keys are names, and not keywords.
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values().try_for_each(|schema| ensure_enforceable(schema, false))?
            }
            _ => ensure_enforceable(value, false)?,
        }
    }
    Ok(())
}

impl LarkBuilder {
    /// Adds a line, and gives the name that it defines.
    fn define(&mut self, prefix: &str, attributes: &str, body: &str) -> String {
        self.rules += 1;
        let name = format!("{prefix}{}", self.rules);
        self.text += &format!("{name}{attributes}: {body}\n");
        name
    }

    /// A rule that matches any one of `choices`.
    pub fn alternatives(&mut self, choices: impl IntoIterator<Item = String>) -> String {
        self.define("r", "", &choices.into_iter().collect::<Vec<_>>().join(" | "))
    }

    /// A lazy lexeme, which ends at its first match.
    pub fn lazy(&mut self, body: &str) -> String {
        self.define("r", "[lazy]", body)
    }

    /// Any text, and then the first `end`.
    pub fn up_to(&mut self, end: &str) -> String {
        self.lazy(&format!("ANY {}", literal(end)))
    }

    /// A greedy lexeme, which takes the longest match.
    pub fn terminal(&mut self, body: &str) -> String {
        self.define("T", "", body)
    }

    pub fn json(&mut self, schema: &Value) -> Result<String> {
        // Some formats repeat a tool's definitions for each of its parameters.
        ensure_size(self.text.len())?;
        ensure_enforceable(schema, true)?;
        let mut schema = if schema.is_object() { schema.clone() } else { json!({ "allOf": [schema] }) };
        // With flexible white space, a small model can emit padding for ever. This also overwrites any
        // setting in the schema that would relax enforcement.
        schema["x-guidance"] =
            json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" });
        Ok(self.define("r", "", &format!("%json {schema}")))
    }

    pub fn finish(self, start: &str) -> String {
        format!("{}start: {start}\n", self.text)
    }
}
