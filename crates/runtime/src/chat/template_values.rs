//! Converts a conversation's JSON to Jinja values, with its strings marked as input so that they cannot
//! become control tokens.

use minnow_engine::{Result, error};
use minnow_jinja::{self as jinja, Budget, Collection, Text, TextBuilder, Value};
use serde_json::{Map, Value as Json};

use super::{message::ROLES, template::template_error};

/// Content of the form `{ SPLICED: [text, markup, text, …] }` becomes one string, in which only the text is
/// marked as input. So does the text of a content's only part.
pub const SPLICED: &str = "spliced";

#[derive(Default)]
pub struct ValueConverter {
    /// Roughly the size of the JSON that has been read.
    pub bytes: usize,
}

impl ValueConverter {
    pub fn messages(&mut self, messages: &[Json]) -> Result<Value> {
        let mut values = Vec::new();
        for message in messages {
            let fields =
                message.as_object().ok_or_else(|| error!(InvalidArgument, "a message must be an object"))?;
            values.push(self.message(fields).map_err(template_error)?);
        }
        collection(Collection::List, values).map_err(template_error)
    }

    fn message(&mut self, fields: &Map<String, Json>) -> jinja::Result<Value> {
        let mut entries = Vec::new();
        for (key, value) in normalised(fields) {
            // A standard role is not marked as input, because some templates build a control token from it, as in
            // `'<|' + role + '|>'`.
            let role = value.as_str().filter(|role| key == "role" && ROLES.contains(role));
            entries.push(self.text(key));
            entries.push(match (role, value[SPLICED].as_array().filter(|_| key == "content")) {
                (Some(role), _) => Value::text(role, false),
                (_, Some(pieces)) => self.spliced(pieces)?,
                _ if key == "content" && value[0]["text"][SPLICED].is_array() => {
                    let pieces = value[0]["text"][SPLICED].as_array().map_or(&[][..], Vec::as_slice);
                    let part =
                        vec![self.text("type"), self.text("text"), self.text("text"), self.spliced(pieces)?];
                    collection(Collection::List, vec![collection(Collection::Dict, part)?])?
                }
                _ => self.value(value)?,
            });
        }
        collection(Collection::Dict, entries)
    }

    pub fn list(&mut self, items: &[Json]) -> jinja::Result<Value> {
        collection(Collection::List, items.iter().map(|item| self.value(item)).collect::<jinja::Result<_>>()?)
    }

    fn spliced(&mut self, pieces: &[Json]) -> jinja::Result<Value> {
        let budget = Budget::new(usize::MAX);
        let mut builder = TextBuilder::new(&budget);
        for (index, piece) in pieces.iter().filter_map(Json::as_str).enumerate() {
            self.bytes += piece.len();
            builder.push_text(&Text::new(piece, index % 2 == 0))?;
        }
        builder.finish()
    }

    fn text(&mut self, text: &str) -> Value {
        self.bytes += text.len();
        Value::text(text, true)
    }

    fn value(&mut self, json: &Json) -> jinja::Result<Value> {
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
                collection(Collection::Dict, entries)?
            }
        })
    }
}

/// Leaves out null fields, as transformers does, and offers reasoning under each name that templates look
/// for.
fn normalised(fields: &Map<String, Json>) -> Vec<(&str, &Json)> {
    let mut kept: Vec<_> =
        fields.iter().filter(|field| !field.1.is_null()).map(|(key, value)| (&key[..], value)).collect();
    let position_of = |kept: &[(&str, &Json)], name: &str| kept.iter().position(|field| field.0 == name);
    if let Some(index) =
        ["reasoning_content", "thinking", "reasoning"].iter().find_map(|name| position_of(&kept, name))
    {
        let reasoning = kept[index].1;
        let thinking =
            position_of(&kept, "thinking").map_or(("thinking", reasoning), |index| kept.remove(index));
        kept.insert(0, thinking);
        kept.extend(
            position_of(&kept, "reasoning_content").is_none().then_some(("reasoning_content", reasoning)),
        );
    }
    kept
}

/// The input is not charged to the template's budget.
fn collection(kind: Collection, values: Vec<Value>) -> jinja::Result<Value> {
    Value::items(kind, values, &Budget::new(usize::MAX))
}
