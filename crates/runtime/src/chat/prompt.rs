//! Turns a request's input into prompt tokens, and drops the oldest turns of a conversation that does not fit
//! the context.

use minnow_engine::{Error, Result, Token, ensure, error, tokenizer::Tokenizer};

use super::history::{count_system_messages, drop_oldest};
use crate::{Input, LoadedModel, Message, Request};

/// A reply with no `maxTokens` has a quarter of the context reserved for it, and no reply has more than half.
const DEFAULT_REPLY_DIVISOR: usize = 4;
const MAX_REPLY_DIVISOR: usize = 2;

/// The lowest limit on input text, whatever the context length, since a template may leave some of the text
/// out.
const MIN_TEXT_LIMIT: usize = 1 << 20;
/// Counted for each message in addition to its text, so that the limit on text also bounds the number of
/// messages.
const MESSAGE_OVERHEAD_BYTES: usize = 32;

/// The most bytes of text in a prompt. More cannot fit the context, so it is rejected before tokenizing.
pub fn text_limit(loaded: &LoadedModel) -> usize {
    let context = loaded.placement.context_length;
    context.saturating_mul(loaded.tokenizer.longest_token_bytes).max(MIN_TEXT_LIMIT)
}

pub fn too_much_text(loaded: &LoadedModel) -> Error {
    error!(
        ContextOverflow,
        "the input has over {} bytes of text, which cannot fit a context of {}; shorten it",
        text_limit(loaded),
        loaded.placement.context_length
    )
}

fn message_bytes(message: &Message) -> usize {
    let calls = message.tool_calls.iter().map(|call| call.name.len() + call.arguments.to_string().len());
    MESSAGE_OVERHEAD_BYTES
        + message.content.len()
        + message.reasoning.as_ref().map_or(0, String::len)
        + calls.sum::<usize>()
}

pub struct PromptBuilder<'a> {
    pub loaded: &'a LoadedModel,
    pub request: &'a Request,
    pub unix_ms: f64,
}

/// Prepends the BOS token, if the model wants one and it is not there already.
pub fn with_bos(tokenizer: &Tokenizer, mut tokens: Vec<Token>) -> Vec<Token> {
    if let Some(bos) = tokenizer.bos.filter(|bos| tokenizer.adds_bos && tokens.first() != Some(bos)) {
        tokens.insert(0, bos);
    }
    tokens
}

impl PromptBuilder<'_> {
    fn encode_messages(&self, messages: &[Message]) -> Result<Vec<Token>> {
        let template = self.loaded.template.as_ref().map_err(Clone::clone)?;
        template.encode_messages(&self.loaded.tokenizer, (messages, self.request), self.unix_ms, false)
    }

    /// The prompt with no message dropped.
    pub fn full_prompt(&self) -> Result<Vec<Token>> {
        let tokenizer = &self.loaded.tokenizer;
        match &self.request.input {
            Input::Tokens(tokens) => tokenizer.check(tokens.iter().copied()).map(|()| tokens.clone()),
            Input::Prompt(text) => Ok(with_bos(tokenizer, tokenizer.encode(text, true))),
            Input::Messages(messages) => self.encode_messages(messages),
        }
    }

    /// The tokens that the next turn's prompt will start with. An empty user message is appended, because
    /// templates render a reply differently once a user has answered it.
    pub fn next_turn_prefix(&self) -> Result<Vec<Token>> {
        let Input::Messages(messages) = &self.request.input else { return self.full_prompt() };
        let waits_for_tool = messages.last().is_some_and(|last| !last.tool_calls.is_empty());
        let answered = (!waits_for_tool)
            .then(|| self.encode_messages(&[messages, &[Message::new("user", "")][..]].concat()));
        answered.and_then(Result::ok).map_or_else(|| self.full_prompt(), Ok)
    }

    /// The prompt that fits the context, and how many messages after the system messages were dropped.
    pub fn fit_to_context(&self) -> Result<(Vec<Token>, usize)> {
        let context = self.loaded.placement.context_length;
        let bytes = match &self.request.input {
            Input::Tokens(_) => 0,
            Input::Prompt(text) => text.len(),
            Input::Messages(messages) => messages.iter().map(message_bytes).sum(),
        };
        let mut fitted = if bytes <= text_limit(self.loaded) { Some((self.full_prompt()?, 0)) } else { None };
        let reply_tokens = self
            .request
            .settings
            .max_tokens
            .unwrap_or(context / DEFAULT_REPLY_DIVISOR)
            .min(context / MAX_REPLY_DIVISOR)
            .max(1);
        if let (Input::Messages(messages), true) = (&self.request.input, self.request.drops_oldest_turns)
            && fitted.as_ref().is_none_or(|(tokens, _)| tokens.len() > context - reply_tokens)
        {
            fitted = self.without_oldest(messages, context - reply_tokens)?.or(fitted);
        }
        let fitted = fitted.ok_or_else(|| too_much_text(self.loaded))?;
        ensure!(!fitted.0.is_empty(), InvalidArgument, "the prompt is empty");
        ensure!(
            fitted.0.len() < context,
            ContextOverflow,
            "the prompt has {} tokens, which leaves no room in a context of {context}; shorten it, or load \
             the model with a larger contextLength",
            fitted.0.len()
        );
        Ok(fitted)
    }

    /// Drops old turns, always starting again at a user message. What remains misses the prefix cache and is
    /// prefilled again, so this frees half of the room for history at once, not a single turn.
    fn without_oldest(&self, messages: &[Message], limit: usize) -> Result<Option<(Vec<Token>, usize)>> {
        let (system, turns) = messages.split_at(count_system_messages(messages));
        let encode_from =
            |first: usize| Result::Ok((self.encode_messages(&drop_oldest(messages, first))?, first));
        let mut bytes: usize = system.iter().map(message_bytes).sum();
        let within_limit = turns.iter().rev().take_while(|message| {
            bytes += message_bytes(message);
            bytes <= text_limit(self.loaded)
        });
        let earliest = (turns.len() - within_limit.count()).max(1);
        let starts: Vec<_> = (earliest..turns.len()).filter(|&first| turns[first].role == "user").collect();
        let Some(&last) = starts.last() else { return Ok(None) };
        let shortest = encode_from(last)?.0.len();
        let target = shortest + limit.saturating_sub(shortest) / 2;
        let index = starts
            .partition_point(|&first| encode_from(first).map_or(true, |(tokens, _)| tokens.len() > target));
        encode_from(starts.get(index).copied().unwrap_or(last)).map(Some)
    }
}
