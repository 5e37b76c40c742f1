//! Turns a conversation's JSON into a template's values, marked as foreign to the template.

use minnow_engine::{Result, error};
use serde_json::{Map, Value as Json};

use super::jinja::{Budget, Shape, Text, Value, Writer};

/// Some templates spell a control token with the role, as in `'<|' + role + '|>'`.
const TRUSTED_ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// A content of `{ SPLICED: [text, markup, text, …] }` is one string, whose markup counts as the template's own.
pub const SPLICED: &str = "spliced";

#[derive(Default)]
pub struct Reader {
    /// Roughly the size of the JSON that has been read.
    pub bytes: usize,
}

impl Reader {
    pub fn messages(&mut self, messages: &[Json]) -> Result<Value> {
        let mut values = Vec::new();
        for message in messages {
            let fields =
                message.as_object().ok_or_else(|| error!(InvalidArgument, "a message must be an object"))?;
            let mut entries = Vec::new();
            for (key, value) in normalised(fields) {
                let role = value.as_str().filter(|role| key == "role" && TRUSTED_ROLES.contains(role));
                entries.push(self.text(key));
                entries.push(match (role, value[SPLICED].as_array().filter(|_| key == "content")) {
                    (Some(role), _) => Value::text(role, false),
                    (_, Some(pieces)) => self.spliced(pieces)?,
                    _ => self.value(value)?,
                });
            }
            values.push(group(Shape::Dict, entries)?);
        }
        group(Shape::List, values)
    }

    pub fn list(&mut self, items: &[Json]) -> Result<Value> {
        group(Shape::List, items.iter().map(|item| self.value(item)).collect::<Result<_>>()?)
    }

    fn spliced(&mut self, pieces: &[Json]) -> Result<Value> {
        let budget = Budget::new(usize::MAX);
        let mut writer = Writer::new(&budget);
        for (index, piece) in pieces.iter().filter_map(Json::as_str).enumerate() {
            self.bytes += piece.len();
            writer.whole(&Text::new(piece, index % 2 == 0))?;
        }
        writer.finish()
    }

    fn text(&mut self, text: &str) -> Value {
        self.bytes += text.len();
        Value::text(text, true)
    }

    fn value(&mut self, json: &Json) -> Result<Value> {
        self.bytes += 4;
        Ok(match json {
            Json::Null => Value::None,
            Json::Bool(flag) => Value::Bool(*flag),
            Json::Number(number) => {
                number.as_i64().map(Value::Int).or(number.as_f64().map(Value::Float)).unwrap_or(Value::None)
            }
            Json::String(text) => self.text(text),
            Json::Array(items) => self.list(items)?,
            Json::Object(fields) => {
                let mut entries = Vec::new();
                for (key, value) in fields {
                    entries.extend([self.text(key), self.value(value)?]);
                }
                group(Shape::Dict, entries)?
            }
        })
    }
}

/// As in transformers, a field that is null is left out, and reasoning has the names that templates know.
fn normalised(fields: &Map<String, Json>) -> Vec<(&str, &Json)> {
    let mut kept: Vec<_> =
        fields.iter().filter(|field| !field.1.is_null()).map(|(key, value)| (&key[..], value)).collect();
    let place = |kept: &[(&str, &Json)], name: &str| kept.iter().position(|field| field.0 == name);
    if let Some(index) =
        ["reasoning_content", "thinking", "reasoning"].iter().find_map(|name| place(&kept, name))
    {
        let reasoning = kept[index].1;
        let thinking = place(&kept, "thinking").map_or(("thinking", reasoning), |index| kept.remove(index));
        kept.insert(0, thinking);
        kept.extend(place(&kept, "reasoning_content").is_none().then_some(("reasoning_content", reasoning)));
    }
    kept
}

/// The input is the caller's, so the template does not pay for it.
fn group(shape: Shape, values: Vec<Value>) -> Result<Value> {
    Value::items(shape, values, &Budget::new(usize::MAX))
}
