//! Turns a request's input into tokens, and drops old turns until they fit.

use minnow_engine::{Error, Result, Token, ensure, error, tokenizer::Tokenizer};

use crate::{Input, Message, Parts, Request};

/// The share of the context that is kept for a reply whose length is not given, and the most that is kept for any.
const USUAL_REPLY: usize = 4;
const LONGEST_REPLY: usize = 2;

/// Any context may be offered this much text, since a template may leave some of it out.
const LEAST_TEXT_LIMIT: usize = 1 << 20;
/// What a message counts for beside its text. This bounds their number too.
const MESSAGE_BYTES: usize = 32;

/// The most bytes of text in a prompt. More cannot fit the context, so they are refused before they are tokenized.
pub fn text_limit(parts: &Parts) -> usize {
    let context = parts.placement.context_length;
    context.saturating_mul(parts.tokenizer.longest_token_bytes).max(LEAST_TEXT_LIMIT)
}

pub fn too_much_text(parts: &Parts) -> Error {
    error!(
        ContextOverflow,
        "the input has over {} bytes of text, which cannot fit a context of {}; shorten it",
        text_limit(parts),
        parts.placement.context_length
    )
}

fn bytes_of(message: &Message) -> usize {
    let calls = message.tool_calls.iter().map(|call| call.name.len() + call.arguments.to_string().len());
    MESSAGE_BYTES
        + message.content.len()
        + message.reasoning.as_ref().map_or(0, String::len)
        + calls.sum::<usize>()
}

pub struct Prompter<'a> {
    pub parts: &'a Parts,
    pub request: &'a Request,
    pub unix_ms: f64,
}

pub fn with_bos(tokenizer: &Tokenizer, mut tokens: Vec<Token>) -> Vec<Token> {
    if let Some(bos) = tokenizer.bos.filter(|bos| tokenizer.adds_bos && tokens.first() != Some(bos)) {
        tokens.insert(0, bos);
    }
    tokens
}

impl Prompter<'_> {
    fn of_messages(&self, messages: &[Message]) -> Result<Vec<Token>> {
        let template = self.parts.template.as_ref().map_err(Clone::clone)?;
        template.encode_messages(&self.parts.tokenizer, (messages, self.request), self.unix_ms, false)
    }

    pub fn whole(&self) -> Result<Vec<Token>> {
        let tokenizer = &self.parts.tokenizer;
        match &self.request.input {
            Input::Tokens(tokens) => tokenizer.check(tokens.iter().copied()).map(|()| tokens.clone()),
            Input::Prompt(text) => Ok(with_bos(tokenizer, tokenizer.encode(text, true))),
            Input::Messages(messages) => self.of_messages(messages),
        }
    }

    /// How the prompt of a conversation's next turn will start. Templates rewrite a reply once a user has answered it.
    pub fn next_turn(&self) -> Result<Vec<Token>> {
        let Input::Messages(messages) = &self.request.input else { return self.whole() };
        let waits_for_tool = messages.last().is_some_and(|last| !last.tool_calls.is_empty());
        let answered = (!waits_for_tool)
            .then(|| self.of_messages(&[messages, &[Message::new("user", "")][..]].concat()));
        answered.and_then(Result::ok).map_or_else(|| self.whole(), Ok)
    }

    /// The prompt, and how many messages were dropped after the system's.
    pub fn fitted(&self) -> Result<(Vec<Token>, usize)> {
        let context = self.parts.placement.context_length;
        let bytes = match &self.request.input {
            Input::Tokens(_) => 0,
            Input::Prompt(text) => text.len(),
            Input::Messages(messages) => messages.iter().map(bytes_of).sum(),
        };
        let mut fitted = if bytes <= text_limit(self.parts) { Some((self.whole()?, 0)) } else { None };
        let reply = self
            .request
            .settings
            .max_tokens
            .unwrap_or(context / USUAL_REPLY)
            .min(context / LONGEST_REPLY)
            .max(1);
        if let (Input::Messages(messages), true) = (&self.request.input, self.request.drops_turns)
            && fitted.as_ref().is_none_or(|(tokens, _)| tokens.len() > context - reply)
        {
            fitted = self.without_oldest(messages, context - reply)?.or(fitted);
        }
        let fitted = fitted.ok_or_else(|| too_much_text(self.parts))?;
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

    /// What stays must be computed again, so this frees half of the history's room and not just a turn.
    fn without_oldest(&self, messages: &[Message], limit: usize) -> Result<Option<(Vec<Token>, usize)>> {
        let (system, turns) =
            messages.split_at(messages.iter().take_while(|message| message.is_system()).count());
        let from = |first: usize| Result::Ok((self.of_messages(&[system, &turns[first..]].concat())?, first));
        let mut bytes: usize = system.iter().map(bytes_of).sum();
        let within_limit = turns.iter().rev().take_while(|message| {
            bytes += bytes_of(message);
            bytes <= text_limit(self.parts)
        });
        let earliest = (turns.len() - within_limit.count()).max(1);
        let starts: Vec<_> = (earliest..turns.len()).filter(|&first| turns[first].role == "user").collect();
        let Some(&last) = starts.last() else { return Ok(None) };
        let least = from(last)?.0.len();
        let wanted = least + limit.saturating_sub(least) / 2;
        let index =
            starts.partition_point(|&first| from(first).map_or(true, |(tokens, _)| tokens.len() > wanted));
        from(starts.get(index).copied().unwrap_or(last)).map(Some)
    }
}
