//! A request in progress: turns its generated text into streaming events, and at the end into a [`Reply`]
//! with timings.

use minnow_engine::{
    Result,
    generation::{FinishReason, Generation},
    random::Random,
};

use super::vision::PromptTiles;
use crate::{
    Event, OutputConstraint, Reply, RequestId, SpeculationStats, ToolCall,
    chat::{
        ChatStyle, Prefill, call_id,
        reply_format::{ReplyFormat, Sections},
    },
};

/// How many bytes of each section have been sent in events.
#[derive(Default)]
struct Sent {
    reasoning: usize,
    text: usize,
    /// Each tool call's id, and the bytes sent of its arguments.
    calls: Vec<(String, usize)>,
}

pub struct ActiveRequest {
    pub id: RequestId,
    pub generation: Generation,
    pub tiles: PromptTiles,
    pub scheduled_at: Option<f64>,
    pub speculation: Option<SpeculationStats>,
    pub dropped_messages: usize,
    pub dropped_tokens: usize,
    pub sampled_tokens: usize,
    /// When it last got a token or, before the first, when it was requested.
    pub last_token_at: f64,
    reply_format: ReplyFormat,
    prompt_tokens: usize,
    sent: Sent,
    /// The bytes of the reasoning and of the answer that were prefilled, and that the reply leaves out.
    prefilled: [usize; 2],
    requested_at: f64,
    first_token_at: f64,
    /// Generates the ids of tool calls.
    random: Random,
}

fn take_unsent(text: &str, sent: &mut usize) -> String {
    let piece = text.get(*sent..).unwrap_or_default();
    *sent += piece.len();
    piece.into()
}

impl ActiveRequest {
    pub fn new(
        id: RequestId,
        mut generation: Generation,
        reply_format: ReplyFormat,
        prompt_tokens: usize,
        now: f64,
    ) -> Self {
        generation.is_permissive = reply_format.parse("", false).is_permissive;
        Self {
            id,
            generation,
            tiles: PromptTiles::default(),
            scheduled_at: None,
            speculation: None,
            dropped_messages: 0,
            dropped_tokens: 0,
            sampled_tokens: 0,
            last_token_at: now,
            reply_format,
            prompt_tokens,
            sent: Default::default(),
            prefilled: [0; 2],
            requested_at: now,
            first_token_at: now,
            random: Random::new(now.to_bits() ^ u64::from(id) << 32 ^ prompt_tokens as u64),
        }
    }

    /// Parses the reply as if the model had written `prefill` too.
    pub fn continue_from(&mut self, prefill: Prefill, style: &ChatStyle) {
        let text = match prefill {
            // A closing tag in it is plain text to the model, and must not end the reasoning here either.
            Prefill::Reasoning(text) => text.rsplit(style.reasoning[1]).next().unwrap_or(text).trim_start(),
            Prefill::Answer(text) => text,
        };
        self.prefilled[usize::from(matches!(prefill, Prefill::Answer(_)))] = text.len();
        [self.sent.reasoning, self.sent.text] = self.prefilled;
        self.generation.text = text.into();
        self.generation.is_permissive = self.reply_format.parse(text, false).is_permissive;
    }

    pub fn seed_call_ids(&mut self, seed: u64) {
        self.random = Random::new(seed);
    }

    /// Records that a token was sampled, and emits events for what it added.
    pub fn emit_token_events(&mut self, now: f64, is_last: bool, events: &mut Vec<Event>) {
        if self.sampled_tokens == 0 {
            self.first_token_at = now;
        }
        self.sampled_tokens += 1;
        self.last_token_at = now;
        let sections = self.reply_format.parse(&self.generation.text, is_last);
        if let Some(constraint) = &mut self.generation.constraint {
            self.reply_format.observe(&sections, constraint.as_mut());
        }
        let Sections { reasoning, text, calls, is_permissive } = sections;
        let id = self.id;
        let thought = take_unsent(reasoning, &mut self.sent.reasoning);
        events.extend((!thought.is_empty()).then_some(Event::Reasoning(id, thought)));
        events.push(Event::Token(id, take_unsent(text, &mut self.sent.text)));
        for (index, call) in calls.into_iter().enumerate() {
            let is_new = index == self.sent.calls.len();
            self.sent.calls.extend(is_new.then(|| (call_id(&mut self.random), 0)));
            let (call_id, sent) = &mut self.sent.calls[index];
            let arguments = take_unsent(&call.arguments, sent);
            if is_new || !arguments.is_empty() {
                events.push(Event::ToolCall {
                    id,
                    index,
                    call_id: call_id.clone(),
                    name: call.name,
                    arguments,
                });
            }
        }
        self.generation.is_permissive = is_permissive;
    }

    pub fn into_reply(
        mut self,
        finish_reason: FinishReason,
        cached_tokens: usize,
        now: f64,
    ) -> Result<Reply> {
        let Sections { reasoning, text, calls, .. } = self.reply_format.parse(&self.generation.text, true);
        // Replayed tokens may have been cached too.
        let cached_tokens = cached_tokens.min(self.prompt_tokens);
        let has_ended = finish_reason == FinishReason::End;
        let mut parse = |tool: Option<&str>, json: &str| {
            self.reply_format.read_json(tool, json, &mut self.generation.constraint)
        };
        let is_json = has_ended
            && calls.is_empty()
            && matches!(self.reply_format.constraint, Some(OutputConstraint::Schema(_)));
        let mut tool_calls = Vec::new();
        for (call, (id, _)) in calls.into_iter().zip(self.sent.calls) {
            match parse(Some(&call.name), &call.arguments) {
                Ok(arguments) => tool_calls.push(ToolCall { id, name: call.name, arguments }),
                Err(error) if has_ended => return Err(error),
                // It was cut short.
                Err(_) => {}
            }
        }
        // Browsers coarsen their clocks, so a tiny model can take no time at all.
        let rate = |tokens: usize, ms: f64| tokens as f64 * 1000.0 / ms.max(0.005);
        let prefill_ms = self.first_token_at - self.scheduled_at.unwrap_or(self.requested_at);
        let [new_reasoning, new_text] = [(reasoning, self.prefilled[0]), (text, self.prefilled[1])]
            .map(|(section, mut prefilled)| take_unsent(section, &mut prefilled));
        let healed_tokens = self.generation.healing.prompt_tokens;
        self.generation.tokens.drain(..healed_tokens);
        self.generation.logprobs.iter_mut().for_each(|logprobs| drop(logprobs.drain(..healed_tokens)));
        Ok(Reply {
            text: new_text,
            json: is_json.then(|| parse(None, text)).transpose()?,
            reasoning: Some(new_reasoning).filter(|reasoning| !reasoning.is_empty()),
            tool_calls,
            tokens: self.generation.tokens,
            finish_reason,
            logprobs: self.generation.logprobs,
            prompt_tokens: self.prompt_tokens + healed_tokens,
            cached_tokens,
            dropped_messages: self.dropped_messages,
            dropped_tokens: self.dropped_tokens,
            speculation: self.speculation,
            first_token_ms: self.first_token_at - self.requested_at,
            prefill_tokens_per_second: rate(self.prompt_tokens - cached_tokens, prefill_ms),
            decode_tokens_per_second: rate(self.sampled_tokens - 1, now - self.first_token_at),
        })
    }
}
