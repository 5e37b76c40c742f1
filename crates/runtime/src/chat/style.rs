//! Detects from a chat template how the model marks reasoning and tool calls, and prepares messages and tools
//! to match.

use minnow_engine::{Token, tokenizer::Tokenizer};
use serde_json::{Value, json};

use super::{
    Message, ToolCall,
    content::template_parts,
    history::HasRole,
    openai_tool_call,
    template_values::SPLICED,
    tools::{Tool, ToolCallFormat, ToolListing},
};

const THINK_TAGS: [&str; 2] = ["<think>", "</think>"];
const REASONING_TAGS: [[&str; 2]; 3] =
    [["<|channel>thought", "<channel|>"], ["[THINK]", "[/THINK]"], THINK_TAGS];
/// Granite 3 puts these around the answer that follows its reasoning.
pub const ANSWER_TAGS: [&str; 2] = ["<response>", "</response>"];

#[derive(Clone, Copy)]
pub struct ChatStyle {
    /// The tags that open and close reasoning.
    pub reasoning: [&'static str; 2],
    /// Whether the template mentions reasoning. Some models reason even though theirs does not.
    pub has_reasoning: bool,
    /// Whether the template asks for [`ANSWER_TAGS`] when reasoning is on.
    pub wraps_answer: bool,
    pub format: &'static ToolCallFormat,
    /// Whether the template itself renders earlier tool calls.
    writes_calls: bool,
    /// Whether the template shows content only if it is a list of parts, as SmolVLM's first one does.
    pub(super) needs_parts: bool,
}

impl ChatStyle {
    pub fn of(template: &str) -> Self {
        let reasoning = REASONING_TAGS.into_iter().find(|tags| template.contains(tags[1]));
        let format = ToolCallFormat::of(template);
        let writes_calls = format.listing == ToolListing::ByTemplate && template.contains("tool_calls");
        Self {
            reasoning: reasoning.unwrap_or(THINK_TAGS),
            has_reasoning: reasoning.is_some(),
            wraps_answer: template.contains(ANSWER_TAGS[1]),
            format,
            writes_calls,
            needs_parts: false,
        }
    }

    /// The control tokens that must appear as text for a reply to be parsed: the reasoning tags, and with
    /// `with_calls` the tool call tags.
    pub fn visible_control_tokens(&self, tokenizer: &Tokenizer, with_calls: bool) -> Vec<Token> {
        let texts = self.reasoning.into_iter().chain(self.format.markup().into_iter().filter(|_| with_calls));
        let is_visible =
            |token: &Token| tokenizer.is_control(*token) && !tokenizer.end_tokens().contains(token);
        texts.flat_map(|text| tokenizer.encode(text, true)).filter(is_visible).collect()
    }

    /// The messages and the tools, in the JSON formats that the template takes.
    pub fn prepare(&self, messages: &[Message], tools: &[Tool]) -> (Vec<Value>, Option<Vec<Value>>) {
        let mut messages = messages.to_vec();
        let listed = |tool: &Tool| tool.to_json().to_string();
        match self.format.listing {
            _ if tools.is_empty() || messages.is_empty() => {}
            ToolListing::ByTemplate => {}
            ToolListing::InSystemMessage if messages[0].is_system() => messages[0].role = "system".into(),
            ToolListing::InSystemMessage => {
                messages.insert(0, Message::new("system", "You are a helpful assistant with some tools."))
            }
            // In the first message whatever its role, since some templates take no system message.
            ToolListing::ByInstructions => {
                let list = tools.iter().map(listed).collect::<Vec<_>>().join("\n");
                let first = &mut messages[0];
                let example = "<tool_call>\n{\"name\": \"…\", \"arguments\": {…}}\n</tool_call>";
                let instructions = format!("You can use these tools:\n{list}\nTo use one, write:\n{example}");
                match first.is_system() {
                    true => first.content.extend(["\n\n", &instructions]),
                    false => first.prepend(&(instructions + "\n\n")),
                }
            }
        }
        if self.format.listing == ToolListing::ByInstructions {
            messages = without_tool_role(messages);
        }
        let mut prepared: Vec<_> = (0..messages.len()).map(|last| self.message(&messages[..=last])).collect();
        if self.format.listing == ToolListing::InSystemMessage
            && !tools.is_empty()
            && let Some(first) = prepared.first_mut()
        {
            first["tools"] = tools.iter().map(Tool::to_json).collect::<Value>().to_string().into();
        }
        let wrapped = tools.iter().map(|tool| json!({ "type": "function", "function": tool.to_json() }));
        (
            prepared,
            (self.format.listing == ToolListing::ByTemplate && !tools.is_empty()).then(|| wrapped.collect()),
        )
    }

    /// Converts the last of `messages`. The earlier ones supply the name of the tool that it answers.
    fn message(&self, messages: &[Message]) -> Value {
        let Message { role, content, images, reasoning, tool_calls, tool_call_id, .. } =
            &messages[messages.len() - 1];
        let mut message =
            json!({ "role": role, "content": content, "reasoning": reasoning, "tool_call_id": tool_call_id });
        if self.needs_parts || !images.is_empty() {
            message["content"] = template_parts(content, images);
        }
        if let Some(id) = tool_call_id {
            let answered =
                messages.iter().rev().flat_map(|earlier| &earlier.tool_calls).find(|call| call.id == *id);
            message["name"] = json!(answered.map(|call| &call.name));
        }
        let wrapped =
            |ToolCall { id, name, arguments }: &ToolCall| openai_tool_call(id, name, arguments.clone());
        match (tool_calls.is_empty(), self.writes_calls) {
            (true, _) => {}
            (false, true) => message["tool_calls"] = tool_calls.iter().map(wrapped).collect(),
            (false, false) => {
                let place = if self.needs_parts {
                    &mut message["content"][0]["text"]
                } else {
                    &mut message["content"]
                };
                *place = json!({ SPLICED: self.format.write(content, tool_calls) });
            }
        }
        message
    }
}

/// For templates with no "tool" role: each run of tool results becomes one user message.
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
