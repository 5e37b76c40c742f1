//! Renders a conversation with a Jinja template, as Hugging Face's `apply_chat_template` does.

mod input;
mod jinja;
mod message;
mod style;

use minnow_engine::{Result, Token, tokenizer::Tokenizer};
use serde_json::Value as Json;

use self::jinja::{Budget, Template, Text, Value};
pub use self::{
    message::{Message, ToolCall},
    style::Style,
};
use crate::{Request, prompt::with_bos};

/// What a template may spend: this much, and more for a longer conversation. Templates look through the
/// messages once for each of them, and copy a text many times.
const BASE_BUDGET: usize = 64 << 20;
const BUDGET_PER_MESSAGE: usize = 256 << 10;
const BUDGET_PER_INPUT_BYTE: usize = 128;
const MAX_BUDGET: usize = 1 << 30;

/// What a template is given, in the shapes that transformers takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conversation<'a> {
    pub messages: &'a [Json],
    pub tools: Option<&'a [Json]>,
    pub thinking: Option<bool>,
    pub unix_ms: f64,
    /// Whether it ends with its last message, as training data does, and not with the start of a reply.
    pub is_finished: bool,
}

pub struct ChatTemplate {
    template: Template,
    /// For finding the tags that it uses, which a message must not be able to spell.
    source: String,
    pub(crate) style: Style,
}

impl ChatTemplate {
    pub fn new(source: &str) -> Result<Self> {
        Ok(Self { template: jinja::parse(source)?, source: source.into(), style: Style::of(source) })
    }

    /// The prompt for the assistant's next turn. `ends` are the texts of BOS and EOS.
    pub fn render(&self, conversation: &Conversation, ends: [&str; 2]) -> Result<String> {
        self.render_text(conversation, ends).map(|text| String::from(&text[..]))
    }

    fn render_text(&self, conversation: &Conversation, ends: [&str; 2]) -> Result<Text> {
        let mut reader = input::Reader::default();
        let mut context = vec![
            ("messages", reader.messages(conversation.messages)?),
            ("tools", conversation.tools.map_or(Ok(Value::None), |tools| reader.list(tools))?),
            ("documents", Value::None),
            ("add_generation_prompt", Value::Bool(!conversation.is_finished)),
            ("bos_token", Value::text(ends[0], false)),
            ("eos_token", Value::text(ends[1], false)),
        ];
        context.extend(conversation.thinking.map(|thinking| ("enable_thinking", Value::Bool(thinking))));
        let units = BASE_BUDGET
            .saturating_add(conversation.messages.len().saturating_mul(BUDGET_PER_MESSAGE))
            .saturating_add(reader.bytes.saturating_mul(BUDGET_PER_INPUT_BYTE));
        jinja::render(&self.template, &context, conversation.unix_ms, &Budget::new(units.min(MAX_BUDGET)))
    }

    /// The tokens of `messages`, with the tools and the thinking that `request` asks for.
    pub fn encode_messages(
        &self,
        tokenizer: &Tokenizer,
        (messages, request): (&[Message], &Request),
        unix_ms: f64,
        is_finished: bool,
    ) -> Result<Vec<Token>> {
        let Request { tools, thinking, .. } = request;
        let (messages, tools) = self.style.arrange(messages, tools.as_ref().map_or(&[], |tools| &tools.all));
        let conversation = Conversation {
            messages: &messages,
            tools: tools.as_deref(),
            thinking: *thinking,
            unix_ms,
            is_finished,
        };
        Ok(with_bos(tokenizer, self.encode_conversation(tokenizer, &conversation)?))
    }

    /// Renders and tokenizes. Only the template's own text, and the usual roles, can give control tokens or the
    /// tags that the template, its tool format and its reasoning use.
    pub fn encode_conversation(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
    ) -> Result<Vec<Token>> {
        let [bos, eos] = [tokenizer.bos, tokenizer.eos].map(|token| {
            token.map(|token| String::from_utf8_lossy(tokenizer.piece(token))).unwrap_or_default()
        });
        let text = self.render_text(conversation, [&bos, &eos])?;
        let markup = [&self.source[..], &bos, &eos]
            .into_iter()
            .chain(self.style.reasoning)
            .chain(self.style.format.markup());
        let guard = tokenizer.guard(&text, markup)?;
        let mut prompt = String::new();
        for (run, is_foreign) in text.runs() {
            if is_foreign { prompt += &guard.protect(run) } else { prompt += run }
        }
        Ok(tokenizer.encode_guarded(&prompt, Some(&guard)))
    }
}
