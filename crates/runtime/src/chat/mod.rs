//! From messages to prompt tokens, and from generated text back to reasoning, an answer and tool calls.

mod content;
pub mod history;
mod message;
pub mod placeholders;
mod prefill;
pub mod prompt;
mod raw_prompt;
mod repair;
pub mod reply_format;
mod style;
mod template;
mod template_values;
pub mod tools;

pub use self::{
    content::{Image, ImageSource},
    message::{Message, ToolCall, call_id, openai_tool_call},
    prefill::Prefill,
    style::ChatStyle,
    template::{ChatTemplate, Conversation},
};
