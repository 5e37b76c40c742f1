//! Trims a conversation that has outgrown the context: its leading system messages stay, and the oldest of the rest go.

use serde_json::Value;

use crate::Message;

/// A message, either parsed or still in JSON.
pub trait HasRole {
    fn role(&self) -> &str;

    /// "developer" is OpenAI's newer name for "system".
    fn is_system(&self) -> bool {
        matches!(self.role(), "system" | "developer")
    }
}

impl HasRole for Message {
    fn role(&self) -> &str {
        &self.role
    }
}

impl HasRole for Value {
    fn role(&self) -> &str {
        self["role"].as_str().unwrap_or_default()
    }
}

/// The number of system messages at the start of a conversation.
pub fn count_system_messages(messages: &[impl HasRole]) -> usize {
    messages.iter().take_while(|message| message.is_system()).count()
}

/// The conversation without the first `dropped` messages after its leading system messages.
pub fn drop_oldest<M: HasRole + Clone>(messages: &[M], dropped: usize) -> Vec<M> {
    let (system, turns) = messages.split_at(count_system_messages(messages));
    [system, turns.get(dropped..).unwrap_or_default()].concat()
}
