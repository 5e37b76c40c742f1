//! Builds the grammar of a whole reply, in Lark's syntax with llguidance's extensions. The rules for JSON values
//! are only named here, and the grammar compiler writes them.

use serde_json::{Value, json};

pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub struct LarkBuilder {
    text: String,
    rules: usize,
    schemas: Vec<Value>,
}

impl Default for LarkBuilder {
    fn default() -> Self {
        Self { text: "ANY: /(?s:.*)/\n".into(), rules: 0, schemas: Vec::new() }
    }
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

    /// Adds the schema of a tool's arguments, or of the answer. Schemas are indexed in this order.
    pub fn add_schema(&mut self, schema: &Value, tool: Option<&str>) {
        self.schemas.push(json!({ "schema": schema, "tool": tool, "rules": {} }));
    }

    /// A rule for the JSON that fits a part of the last schema, which a JSON Pointer names.
    pub fn json(&mut self, pointer: &str) -> String {
        self.rules += 1;
        let name = format!("r{}", self.rules);
        if let Some(schema) = self.schemas.last_mut() {
            schema["rules"][&name] = pointer.into();
        }
        name
    }

    /// The grammar, as a [`GrammarCompiler`](crate::GrammarCompiler) takes it.
    pub fn finish(self, start: &str) -> Value {
        json!({ "frame": format!("{}start: {start}\n", self.text), "schemas": self.schemas })
    }
}
