//! Turns a request's input into prompt tokens, and drops the oldest part of one that does not fit the context.

use std::borrow::Cow;

use minnow_engine::{
    Error, Result, Token, ensure, error,
    generation::TokenHealing,
    scheduler::is_media_token,
    tokenizer::{FimTokens, Tokenizer},
};

use super::{
    history::{count_system_messages, drop_oldest},
    raw_prompt::{RawPrompt, fim_tokens},
};
use crate::{Input, LoadedModel, Message, OutputConstraint, Request, decode::vision::Vision};

/// A reply with no `maxTokens` has a quarter of the context reserved for it, and no reply has more than half.
const DEFAULT_REPLY_DIVISOR: usize = 4;
const MAX_REPLY_DIVISOR: usize = 2;
/// The summary of a schema takes at most a quarter of the context.
const SCHEMA_DIVISOR: usize = 4;

/// The lowest limit on input text, whatever the context length, since a template may leave some of the text
/// out.
const MIN_TEXT_LIMIT: usize = 1 << 20;
/// Counted for each message in addition to its text, so that the limit on text also bounds the number of
/// messages.
const MESSAGE_OVERHEAD_BYTES: usize = 32;
/// Likewise for each image, which becomes hundreds of tokens.
const IMAGE_BYTES: usize = 256;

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
        + IMAGE_BYTES * message.images.len()
        + message.reasoning.as_ref().map_or(0, String::len)
        + calls.sum::<usize>()
}

pub struct Prompt {
    pub tokens: Vec<Token>,
    /// How many messages after the system messages were dropped to fit the context.
    pub dropped_messages: usize,
    /// How many tokens of a raw prompt were.
    pub dropped_tokens: usize,
    /// Where the text that the reply continues ends. Only a suffix comes after it.
    text_end: usize,
}

impl Prompt {
    fn of_conversation(tokens: Vec<Token>, dropped_messages: usize) -> Self {
        Self { text_end: tokens.len(), tokens, dropped_messages, dropped_tokens: 0 }
    }

    fn of_raw(raw: RawPrompt, dropped_tokens: usize) -> Self {
        let (tokens, text_end) = raw.finish();
        Self { tokens, text_end, dropped_tokens, dropped_messages: 0 }
    }

    /// Where the tokens after the last image start. Only those are sure to be in the vocabulary.
    pub fn text_start(&self) -> usize {
        self.tokens.iter().rposition(|&token| is_media_token(token)).map_or(0, |last| last + 1)
    }

    /// Removes the tokens that token healing will sample again.
    pub fn start_healing(&mut self, tokenizer: &Tokenizer) -> Option<TokenHealing> {
        // The model needs a token to predict from. BOS serves if the prompt is all one word.
        let earliest = usize::from(tokenizer.bos.is_none()).max(self.text_start());
        let healing = TokenHealing::new(tokenizer, self.tokens.get(earliest..self.text_end)?)?;
        self.tokens.drain(self.text_end - healing.removed_tokens..self.text_end);
        self.tokens.extend(tokenizer.bos.filter(|_| self.tokens.is_empty()));
        Some(healing)
    }
}

pub struct PromptBuilder<'a> {
    pub loaded: &'a LoadedModel,
    pub vision: Option<&'a Vision>,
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
    fn reply_tokens(&self) -> usize {
        let context = self.loaded.placement.context_length;
        let wanted = self.request.settings.max_tokens.unwrap_or(context / DEFAULT_REPLY_DIVISOR);
        wanted.min(context / MAX_REPLY_DIVISOR).max(1)
    }

    /// The messages with the answer's schema shown, in as much detail as leaves room for the reply.
    fn with_schema<'m>(&self, messages: &'m [Message]) -> Result<Cow<'m, [Message]>> {
        let must_call = self.request.tools.as_ref().is_some_and(|tools| tools.is_required);
        let answer = match &self.request.constraint {
            Some(OutputConstraint::Schema(answer)) if answer.is_shown && !must_call => answer,
            _ => return Ok(messages.into()),
        };
        let context = self.loaded.placement.context_length;
        let used = if self.request.drops_oldest { 0 } else { self.encode_as_given(messages)?.len() };
        let room = context.saturating_sub(used + self.reply_tokens()).min(context / SCHEMA_DIVISOR);
        Ok(answer.shown_in(messages, room, &self.loaded.tokenizer).into())
    }

    fn encode_messages(&self, messages: &[Message]) -> Result<Vec<Token>> {
        self.encode_as_given(&self.with_schema(messages)?)
    }

    fn encode_as_given(&self, messages: &[Message]) -> Result<Vec<Token>> {
        let template = self.loaded.template.as_ref().map_err(Clone::clone)?;
        template.encode_with_images(
            &self.loaded.tokenizer,
            self.vision,
            (messages, self.request),
            self.unix_ms,
            false,
        )
    }

    /// `cut` says whether to leave out the text past the limit, which could not fit the context anyway.
    fn raw_prompt(&self, text: &str, suffix: Option<&str>, cut: bool) -> Result<RawPrompt> {
        let tokenizer = &self.loaded.tokenizer;
        let limit = if cut { text_limit(self.loaded) } else { usize::MAX };
        let text = &text[text.ceil_char_boundary(text.len().saturating_sub(limit))..];
        let Some(suffix) = suffix else {
            return Ok(RawPrompt::from_tokens(tokenizer, with_bos(tokenizer, tokenizer.encode(text, true))));
        };
        RawPrompt::fill_in_the_middle(tokenizer, text, &suffix[..suffix.floor_char_boundary(limit)])
    }

    /// With a `limit`, the oldest part of the input is dropped until at most that many tokens are left, if
    /// that is possible.
    fn build(&self, limit: Option<usize>) -> Result<Prompt> {
        let tokenizer = &self.loaded.tokenizer;
        let mut raw = match &self.request.input {
            Input::Messages(messages) => return self.conversation(messages, limit),
            Input::Tokens(tokens) => {
                tokenizer.check(tokens.iter().copied())?;
                RawPrompt::from_tokens(tokenizer, tokens.clone())
            }
            Input::Prompt(text) => self.raw_prompt(text, None, limit.is_some())?,
            Input::FillInTheMiddle { prefix, suffix } => {
                self.raw_prompt(prefix, Some(suffix), limit.is_some())?
            }
        };
        let dropped = limit.map_or(0, |limit| raw.cut_to(limit, tokenizer));
        Ok(Prompt::of_raw(raw, dropped))
    }

    fn conversation(&self, messages: &[Message], limit: Option<usize>) -> Result<Prompt> {
        let Some(limit) = limit else {
            return Ok(Prompt::of_conversation(self.encode_messages(messages)?, 0));
        };
        let mut fitted = (!self.has_too_much_text())
            .then(|| self.encode_messages(messages))
            .transpose()?
            .map(|tokens| (tokens, 0));
        if fitted.as_ref().is_none_or(|(tokens, _)| tokens.len() > limit) {
            fitted = self.without_oldest(messages, limit)?.or(fitted);
        }
        let (tokens, dropped) = fitted.ok_or_else(|| too_much_text(self.loaded))?;
        Ok(Prompt::of_conversation(tokens, dropped))
    }

    fn has_too_much_text(&self) -> bool {
        let bytes = match &self.request.input {
            Input::Tokens(_) => 0,
            Input::Prompt(text) => text.len(),
            Input::FillInTheMiddle { prefix, suffix } => prefix.len() + suffix.len(),
            Input::Messages(messages) => messages.iter().map(message_bytes).sum(),
        };
        bytes > text_limit(self.loaded)
    }

    /// The prompt with nothing dropped.
    pub fn full_prompt(&self) -> Result<Vec<Token>> {
        self.build(None).map(|prompt| prompt.tokens)
    }

    /// The same as text, without a BOS token that the tokenizer would add.
    pub fn text(&self) -> Result<String> {
        let tokenizer = &self.loaded.tokenizer;
        match &self.request.input {
            Input::Prompt(text) => Ok(text.clone()),
            Input::Tokens(tokens) => tokenizer.decode(tokens),
            Input::FillInTheMiddle { prefix, suffix } => {
                let FimTokens { prefix: first, suffix: second, middle } = fim_tokens(tokenizer)?;
                let [first, second, last] =
                    [first, second, middle].map(|it| String::from_utf8_lossy(tokenizer.piece(it)));
                Ok(format!("{first}{prefix}{second}{suffix}{last}"))
            }
            Input::Messages(messages) => {
                let template = self.loaded.template.as_ref().map_err(Clone::clone)?;
                let messages = self.with_schema(messages)?;
                let text =
                    template.render_messages(tokenizer, (&messages, self.request), self.unix_ms, false)?;
                Ok(text[..].into())
            }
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

    /// The prompt that fits the context, with room for a reply.
    pub fn fit_to_context(&self) -> Result<Prompt> {
        let context = self.loaded.placement.context_length;
        if !self.request.drops_oldest && self.has_too_much_text() {
            return Err(too_much_text(self.loaded));
        }
        let prompt = self.build(self.request.drops_oldest.then(|| context - self.reply_tokens()))?;
        ensure!(!prompt.tokens.is_empty(), InvalidArgument, "the prompt is empty");
        ensure!(
            prompt.tokens.len() < context,
            ContextOverflow,
            "the prompt has {} tokens, which leaves no room in a context of {context}; shorten it, or load \
             the model with a larger contextLength",
            prompt.tokens.len()
        );
        Ok(prompt)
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
