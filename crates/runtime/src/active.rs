//! A request that has started: its reply so far, and its timings.

use minnow_engine::{
    Result, error,
    generation::{FinishReason, Generation, Random},
};

use crate::{
    Event, Reply, RequestId, Shape, ToolCall,
    layout::{Layout, Sections},
    reply::Guesses,
};

pub struct Active {
    pub id: RequestId,
    pub generation: Generation,
    pub scheduled_at: Option<f64>,
    pub guesses: Option<Guesses>,
    pub dropped_messages: usize,
    pub samples: usize,
    /// When it last had a token, or was requested.
    pub heard_at: f64,
    layout: Layout,
    prompt_tokens: usize,
    /// How much has gone out in events: of the reasoning, of the text, and of each call, which comes with its id.
    sent: (usize, usize, Vec<(String, usize)>),
    requested_at: f64,
    first_token_at: f64,
    /// For the ids of calls.
    random: Random,
}

/// Nine letters and digits, which is all that Mistral's templates take.
fn call_id(random: &mut Random) -> String {
    (0..9).filter_map(|_| char::from_digit(random.below(36) as u32, 36)).collect()
}

fn unsent(text: &str, sent: &mut usize) -> String {
    let piece = text.get(*sent..).unwrap_or_default();
    *sent += piece.len();
    piece.into()
}

impl Active {
    pub fn new(
        id: RequestId,
        mut generation: Generation,
        layout: Layout,
        prompt_tokens: usize,
        now: f64,
    ) -> Self {
        generation.is_free = layout.split("", false).is_free;
        Self {
            id,
            generation,
            scheduled_at: None,
            guesses: None,
            dropped_messages: 0,
            samples: 0,
            heard_at: now,
            layout,
            prompt_tokens,
            sent: Default::default(),
            requested_at: now,
            first_token_at: now,
            random: Random::new(now.to_bits() ^ u64::from(id) << 32 ^ prompt_tokens as u64),
        }
    }

    /// Counts a sampled token, and tells what it added.
    pub fn report(&mut self, now: f64, is_last: bool, events: &mut Vec<Event>) {
        if self.samples == 0 {
            self.first_token_at = now;
        }
        (self.samples, self.heard_at) = (self.samples + 1, now);
        let Sections { reasoning, text, calls, is_free } = self.layout.split(&self.generation.text, is_last);
        let (id, thought) = (self.id, unsent(reasoning, &mut self.sent.0));
        events.extend((!thought.is_empty()).then_some(Event::Reasoning(id, thought)));
        events.push(Event::Token(id, unsent(text, &mut self.sent.1)));
        for (index, call) in calls.into_iter().enumerate() {
            let is_new = index == self.sent.2.len();
            self.sent.2.extend(is_new.then(|| (call_id(&mut self.random), 0)));
            let (call_id, sent) = &mut self.sent.2[index];
            let arguments = unsent(&call.arguments, sent);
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
        self.generation.is_free = is_free;
    }

    pub fn into_reply(self, finish_reason: FinishReason, cached_tokens: usize, now: f64) -> Result<Reply> {
        let Sections { reasoning, text, calls, .. } = self.layout.split(&self.generation.text, true);
        let has_ended = finish_reason == FinishReason::End;
        let parse = |text: &str| {
            serde_json::from_str(text)
                .map_err(|cause| error!(Schema, "the reply's JSON cannot be read ({cause}): {text}"))
        };
        let is_json = has_ended && calls.is_empty() && matches!(self.layout.shape, Some(Shape::Schema(_)));
        let mut tool_calls = Vec::new();
        for (call, (id, _)) in calls.into_iter().zip(self.sent.2) {
            match parse(&call.arguments) {
                Ok(arguments) => tool_calls.push(ToolCall { id, name: call.name, arguments }),
                Err(error) if has_ended => return Err(error),
                // It was cut short.
                Err(_) => {}
            }
        }
        // Browsers coarsen their clocks, so a tiny model can take no time at all.
        let rate = |tokens: usize, ms: f64| tokens as f64 * 1000.0 / ms.max(0.005);
        let prefill_ms = self.first_token_at - self.scheduled_at.unwrap_or(self.requested_at);
        Ok(Reply {
            text: text.into(),
            json: is_json.then(|| parse(text)).transpose()?,
            reasoning: Some(reasoning.to_owned()).filter(|reasoning| !reasoning.is_empty()),
            tool_calls,
            tokens: self.generation.tokens,
            finish_reason,
            logprobs: self.generation.logprobs,
            prompt_tokens: self.prompt_tokens,
            cached_tokens,
            dropped_messages: self.dropped_messages,
            guesses: self.guesses,
            first_token_ms: self.first_token_at - self.requested_at,
            prefill_tokens_per_second: rate(self.prompt_tokens - cached_tokens, prefill_ms),
            decode_tokens_per_second: rate(self.samples - 1, now - self.first_token_at),
        })
    }
}
