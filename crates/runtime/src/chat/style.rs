//! How a model marks its reasoning and its tool calls, as far as its template shows, and how it is told of tools.

use minnow_engine::{Token, tokenizer::Tokenizer};
use serde_json::{Value, json};

use super::{Message, ToolCall, input::SPLICED};
use crate::tools::{Format, Listing, Tool};

const THINK: [&str; 2] = ["<think>", "</think>"];
const REASONING: [[&str; 2]; 3] = [["<|channel>thought", "<channel|>"], ["[THINK]", "[/THINK]"], THINK];

#[derive(Clone, Copy)]
pub struct Style {
    /// What opens reasoning, and what closes it.
    pub reasoning: [&'static str; 2],
    /// Whether the template knows of reasoning. Some models reason though theirs does not.
    pub reasons: bool,
    pub format: &'static Format,
    /// Whether the template writes out earlier calls itself.
    writes_calls: bool,
}

impl Style {
    pub fn of(template: &str) -> Self {
        let (reasoning, format) =
            (REASONING.into_iter().find(|marks| template.contains(marks[1])), Format::of(template));
        let writes_calls = format.listing == Listing::ByTemplate && template.contains("tool_calls");
        Self { reasoning: reasoning.unwrap_or(THINK), reasons: reasoning.is_some(), format, writes_calls }
    }

    /// The control tokens that a reply is read by: those of reasoning, and perhaps those of calls.
    pub fn markers(&self, tokenizer: &Tokenizer, with_calls: bool) -> Vec<Token> {
        let texts = self.reasoning.into_iter().chain(self.format.markup().into_iter().filter(|_| with_calls));
        let is_marker =
            |token: &Token| tokenizer.is_control(*token) && !tokenizer.end_tokens().contains(token);
        texts.flat_map(|text| tokenizer.encode(text, true)).filter(is_marker).collect()
    }

    /// The messages and the tools, in the shapes that the template takes.
    pub fn arrange(&self, messages: &[Message], tools: &[Tool]) -> (Vec<Value>, Option<Vec<Value>>) {
        let mut messages = messages.to_vec();
        let listed = |tool: &Tool| tool.to_json().to_string();
        match self.format.listing {
            _ if tools.is_empty() => {}
            Listing::ByTemplate => {}
            Listing::InSystemMessage if messages[0].is_system() => {}
            Listing::InSystemMessage => {
                messages.insert(0, Message::new("system", "You are a helpful assistant with some tools."))
            }
            // In the first message whatever its role, since some templates take no system message.
            Listing::ByInstructions => {
                let (list, first) =
                    (tools.iter().map(listed).collect::<Vec<_>>().join("\n"), &mut messages[0]);
                let example = "<tool_call>\n{\"name\": \"…\", \"arguments\": {…}}\n</tool_call>";
                let instructions = format!("You can use these tools:\n{list}\nTo use one, write:\n{example}");
                first.content = match first.is_system() {
                    true => format!("{}\n\n{instructions}", first.content),
                    false => format!("{instructions}\n\n{}", first.content),
                };
            }
        }
        if self.format.listing == Listing::ByInstructions {
            messages = without_tool_role(messages);
        }
        let mut arranged: Vec<_> = (0..messages.len()).map(|last| self.message(&messages[..=last])).collect();
        if self.format.listing == Listing::InSystemMessage && !tools.is_empty() {
            arranged[0]["tools"] = tools.iter().map(Tool::to_json).collect::<Value>().to_string().into();
        }
        let wrapped = tools.iter().map(|tool| json!({ "type": "function", "function": tool.to_json() }));
        (
            arranged,
            (self.format.listing == Listing::ByTemplate && !tools.is_empty()).then(|| wrapped.collect()),
        )
    }

    /// The last of `messages`.
    fn message(&self, messages: &[Message]) -> Value {
        let Message { role, content, reasoning, tool_calls, tool_call_id } = &messages[messages.len() - 1];
        let mut message =
            json!({ "role": role, "content": content, "reasoning": reasoning, "tool_call_id": tool_call_id });
        if let Some(id) = tool_call_id {
            let answered =
                messages.iter().rev().flat_map(|earlier| &earlier.tool_calls).find(|call| call.id == *id);
            message["name"] = json!(answered.map(|call| &call.name));
        }
        let wrapped = |ToolCall { id, name, arguments }: &ToolCall| json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
        match (tool_calls.is_empty(), self.writes_calls) {
            (true, _) => {}
            (false, true) => message["tool_calls"] = tool_calls.iter().map(wrapped).collect(),
            (false, false) => message["content"] = json!({ SPLICED: self.format.write(content, tool_calls) }),
        }
        message
    }
}

/// Results become a user's message, one for each run of them.
fn without_tool_role(messages: Vec<Message>) -> Vec<Message> {
    let merge = |run: &[Message]| match &run[0].role[..] {
        "tool" => {
            let results: Vec<_> =
                run.iter().map(|it| format!("<tool_response>\n{}\n</tool_response>", it.content)).collect();
            Message::new("user", &results.join("\n"))
        }
        _ => run[0].clone(),
    };
    messages.chunk_by(|a, b| a.role == "tool" && b.role == "tool").map(merge).collect()
}
