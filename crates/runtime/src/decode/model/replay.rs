//! Continues a reply that another copy of the model began, such as one in a tab that has closed.
//!
//! The tokens so far are accepted again and not sampled again, since another back end, or another batch on a
//! GPU, may round differently and choose other tokens.

use minnow_engine::{Result, Token, ensure};

use super::{Event, Model, RequestId};

impl Model {
    /// The tokens that a request has generated so far, or `None` once it has ended.
    pub fn generated_tokens(&self, id: RequestId) -> Option<&[Token]> {
        self.requests.iter().find(|request| request.id == id).map(|request| &request.generation.tokens[..])
    }

    /// Makes a request's reply begin with `tokens`. Call it straight after [`start`](Self::start). Those
    /// tokens give the same events as when they were sampled, some here and any others in later steps.
    /// `seed` decides the ids of tool calls. After an error, the request has been dropped.
    pub fn replay(&mut self, id: RequestId, seed: u64, tokens: &[Token]) -> Result<Vec<Event>> {
        self.accept_again(id, seed, tokens).inspect_err(|_| self.cancel(id))
    }

    fn accept_again(&mut self, id: RequestId, seed: u64, tokens: &[Token]) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        let Some(request) = self.requests.iter_mut().find(|request| request.id == id) else {
            return Ok(events);
        };
        let tokenizer = &self.loaded.tokenizer;
        tokenizer.check(tokens.iter().copied())?;
        request.seed_call_ids(seed);
        // Log-probabilities need each position's logits, so those tokens are decoded one at a time.
        if request.generation.logprobs.is_some() {
            request.generation.forced_tokens = tokens.to_vec();
            return Ok(events);
        }
        let requested_at = request.last_token_at;
        for &token in tokens {
            request.generation.force(token)?;
            let finish = request.generation.accept(token, tokenizer)?;
            ensure!(
                finish.is_none(),
                ContextOverflow,
                "the reply cannot continue, since this copy of the model ends it sooner; ask again"
            );
            request.emit_token_events(requested_at, false, &mut events);
        }
        // The timings describe only the tokens that are sampled here.
        request.sampled_tokens = 0;
        self.scheduler.extend_prompt(id, tokens);
        Ok(events)
    }
}
