//! A request that has started: its reply so far, and its timings.

use minnow_engine::generation::{FinishReason, Generation};

use crate::{Reply, RequestId};

pub struct Active {
    pub id: RequestId,
    pub generation: Generation,
    pub scheduled_at: Option<f64>,
    prompt_tokens: usize,
    /// How much of the text has gone out in events.
    sent_bytes: usize,
    samples: usize,
    requested_at: f64,
    first_token_at: f64,
}

impl Active {
    pub fn new(id: RequestId, generation: Generation, prompt_tokens: usize, requested_at: f64) -> Self {
        let first_token_at = requested_at;
        Self {
            id,
            generation,
            scheduled_at: None,
            prompt_tokens,
            sent_bytes: 0,
            samples: 0,
            requested_at,
            first_token_at,
        }
    }

    /// Counts a sampled token, and gives the text that it added.
    pub fn take_text(&mut self, now: f64) -> String {
        if self.samples == 0 {
            self.first_token_at = now;
        }
        self.samples += 1;
        let text = &self.generation.text;
        text[std::mem::replace(&mut self.sent_bytes, text.len())..].to_owned()
    }

    pub fn into_reply(self, finish_reason: FinishReason, cached_tokens: usize, now: f64) -> Reply {
        // Browsers coarsen their clocks, so a tiny model can take no time at all.
        let rate = |tokens: usize, ms: f64| tokens as f64 * 1000.0 / ms.max(0.005);
        let prefill_ms = self.first_token_at - self.scheduled_at.unwrap_or(self.requested_at);
        Reply {
            text: self.generation.text,
            tokens: self.generation.tokens,
            finish_reason,
            logprobs: self.generation.logprobs,
            prompt_tokens: self.prompt_tokens,
            cached_tokens,
            first_token_ms: self.first_token_at - self.requested_at,
            prefill_tokens_per_second: rate(self.prompt_tokens - cached_tokens, prefill_ms),
            decode_tokens_per_second: rate(self.samples - 1, now - self.first_token_at),
        }
    }
}
