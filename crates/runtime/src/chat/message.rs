//! A message of a conversation, as callers give it.

use minnow_engine::{Result, bail, ensure, random::Random};
use serde_json::{Value, json};

use super::{Image, content};
use crate::fields::Fields;

pub const ROLES: &[&str] = &["system", "developer", "user", "assistant", "tool"];

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

impl ToolCall {
    fn from_json(value: &Value) -> Result<Self> {
        let mut fields = Fields::new(value, "it", "field")?;
        let id = fields.text("id")?;
        let name = fields.text("name")?;
        let arguments =
            fields.read("arguments", "an object", |value| value.is_object().then(|| value.clone()))?;
        fields.finish()?;
        let (Some(id), Some(name)) = (id, name) else { bail!(InvalidArgument, "it needs an id and a name") };
        Ok(Self { id: id.into(), name: name.into(), arguments: arguments.unwrap_or(json!({})) })
    }

    pub fn to_json(&self) -> Value {
        json!({ "id": self.id, "name": self.name, "arguments": self.arguments })
    }
}

/// Nine letters and digits, the only form of id that Mistral's templates accept.
pub fn call_id(random: &mut Random) -> String {
    (0..9).filter_map(|_| char::from_digit(random.below(36) as u32, 36)).collect()
}

/// A tool call in OpenAI's format, which chat templates take too. The API has `arguments` as JSON text, and
/// templates have it as an object.
pub fn openai_tool_call(id: &str, name: &str, arguments: Value) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// In order. Only a user's message has any.
    pub images: Vec<Image>,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub tool_call_id: Option<String>,
    /// Assistant prefill: whether the reply continues this message, which is then the last.
    pub is_prefix: bool,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    pub fn from_json(value: &Value) -> Result<Self> {
        let mut fields = Fields::new(value, "it", "field")?;
        let role = fields.choice("role", ROLES)?;
        let content = fields.raw("content").map(content::read).transpose()?;
        let reasoning = fields.text("reasoning")?.map(str::to_owned);
        let tool_calls = fields.list("toolCalls", ToolCall::from_json)?;
        let tool_call_id = fields.text("toolCallId")?.map(str::to_owned);
        let is_prefix = fields.flag("prefix")?.unwrap_or(false);
        // These are the app's own. They are not kept, so no template can show them to the model.
        fields.raw("id");
        fields.raw("metadata");
        fields.finish()?;
        let content = content.or(tool_calls.first().map(|_| Default::default()));
        let (Some(role), Some((content, images))) = (role, content) else {
            bail!(InvalidArgument, "it needs a role and a content");
        };
        ensure!(role == "user" || images.is_empty(), InvalidArgument, "only a user's message has images");
        ensure!(
            role == "assistant" || (reasoning.is_none() && tool_calls.is_empty()),
            InvalidArgument,
            "only an assistant's message has reasoning or toolCalls"
        );
        ensure!(
            role == "tool" || tool_call_id.is_none(),
            InvalidArgument,
            "only a tool's message has a toolCallId"
        );
        ensure!(
            !is_prefix || (role == "assistant" && tool_calls.is_empty()),
            InvalidArgument,
            "only an assistant's message with no toolCalls can be a prefix"
        );
        Ok(Self { role: role.into(), content, images, reasoning, tool_calls, tool_call_id, is_prefix })
    }

    /// Puts `text` before all of the content.
    pub(super) fn prepend(&mut self, text: &str) {
        self.content.insert_str(0, text);
        self.images.iter_mut().for_each(|image| image.offset += text.len());
    }
}
