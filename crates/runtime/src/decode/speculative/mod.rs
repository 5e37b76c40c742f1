//! Speculative decoding (Leviathan et al., 2023): a cheap source proposes draft tokens, and the target model
//! verifies them all in one forward pass. The source is a draft model or prompt lookup.
//!
//! There is no rejection sampling. Each token is still sampled from the target's logits with its own random
//! number, and a draft token is accepted if it equals that sample, which makes the next row's logits valid.
//! So the reply is exactly the one that there would be without speculation.

mod draft_model;
mod draft_policy;
mod prompt_lookup;

use std::task::{Poll, Waker, ready};

use minnow_engine::{Result, Token, generation::Generation, limits::MAX_DRAFT_TOKENS};

pub use self::draft_model::DraftModel;
use self::draft_policy::DraftPolicy;
use crate::{Clock, RequestId};

/// A draft token's level of confidence. The acceptance rate is tracked for each level, and rises with it.
type ConfidenceLevel = usize;
const CONFIDENCE_LEVELS: usize = 7;

#[derive(Clone, Copy)]
struct DraftToken {
    token: Token,
    level: ConfidenceLevel,
}

#[derive(Default)]
pub struct Speculator {
    /// Without a draft model, draft tokens come from prompt lookup.
    pub draft_model: Option<DraftModel>,
    policy: DraftPolicy,
    /// The latest draft tokens, and their request. Those that were not worth verifying are kept too, since
    /// they still inform the acceptance rates.
    draft_tokens: Option<(RequestId, Vec<DraftToken>)>,
}

impl Speculator {
    pub fn forget(&mut self, id: RequestId) {
        self.draft_tokens.take_if(|(owner, _)| *owner == id);
        self.draft_model.iter_mut().for_each(|draft_model| draft_model.forget(id));
    }

    /// Whether to wait for the sequence's tokens and draft from them, in place of chaining more decode steps
    /// on a GPU.
    pub fn wants_to_draft(&mut self, id: RequestId, tokens: &[Token]) -> bool {
        if let Some(draft_model) = &self.draft_model {
            return self.policy.should_draft(draft_model.unprocessed_tokens(id, tokens));
        }
        self.policy.tokens_to_verify(&self.draft_tokens.insert((id, prompt_lookup::propose(tokens))).1) > 0
    }

    /// The draft tokens to verify after `tokens`.
    pub fn poll(
        &mut self,
        (id, tokens): (RequestId, &[Token]),
        generation: &Generation,
        clock: Clock,
        waker: &Waker,
    ) -> Poll<Result<Vec<Token>>> {
        let max_tokens = MAX_DRAFT_TOKENS.min(generation.tokens_left() - 1);
        let draft_tokens = match &mut self.draft_model {
            _ if max_tokens == 0 => Vec::new(),
            None => prompt_lookup::propose(tokens),
            Some(draft_model)
                if !draft_model.is_drafting(id, tokens)
                    && !self.policy.should_draft(draft_model.unprocessed_tokens(id, tokens)) =>
            {
                Vec::new()
            }
            Some(draft_model) => ready!(draft_model.poll(
                (id, tokens),
                generation,
                max_tokens,
                &mut self.policy,
                clock,
                waker
            ))?,
        };
        let allowed = &draft_tokens[..max_tokens.min(draft_tokens.len())];
        let length = self.policy.tokens_to_verify(allowed);
        let to_verify = allowed[..length].iter().map(|draft| draft.token).collect();
        self.draft_tokens = Some((id, draft_tokens));
        Poll::Ready(Ok(to_verify))
    }

    /// Updates the policy after a step with a single sequence: the tokens that it produced, how many draft
    /// tokens it verified, and its time.
    pub fn record_step(&mut self, id: RequestId, tokens: &[Token], verified: usize, ms: f64) {
        let draft_tokens = self
            .draft_tokens
            .take()
            .filter(|(owner, _)| *owner == id)
            .map_or(Vec::new(), |(_, draft_tokens)| draft_tokens);
        for (draft, &token) in draft_tokens.iter().zip(tokens) {
            self.policy.record_acceptance(draft.level, draft.token == token);
        }
        self.policy.record_step(verified, ms);
        if self.draft_model.is_some() {
            self.policy.record_round(draft_tokens.len(), verified, tokens.len());
        }
    }
}
