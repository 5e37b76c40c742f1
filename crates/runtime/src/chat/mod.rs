//! From messages to prompt tokens, and from generated text back to reasoning, an answer and tool calls.

pub mod history;
mod message;
pub mod prompt;
pub mod reply_format;
mod style;
mod template;
mod template_values;
pub mod tools;

pub use self::{
    message::{Message, ToolCall, openai_tool_call},
    style::ChatStyle,
    template::{ChatTemplate, Conversation},
};
