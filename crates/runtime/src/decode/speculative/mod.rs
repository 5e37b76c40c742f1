//! Speculative decoding (Leviathan et al., 2023): a cheap source proposes draft tokens, and the target model
//! verifies them all in one forward pass. The source is text that a grammar forces, and otherwise a
//! draft model or prompt lookup.
//!
//! There is no rejection sampling. Each token is still sampled from the target's logits with its own random
//! number, and a draft token is accepted if it equals that sample, which makes the next row's logits valid.
//! So the reply is exactly the one that there would be without speculation.

mod draft_model;
mod draft_policy;
mod prompt_lookup;
mod step_costs;

use std::task::{Poll, Waker, ready};

use minnow_engine::{Result, Token, generation::Generation, limits::MAX_DRAFT_TOKENS, tokenizer::Tokenizer};

pub use self::draft_model::DraftModel;
use self::draft_policy::DraftPolicy;
use crate::{Clock, RequestId};

/// A draft token's level of confidence. The acceptance rate is tracked for each level, and rises with it.
type ConfidenceLevel = usize;
const CONFIDENCE_LEVELS: usize = 7;
/// The levels of the last token of a grammar's forced text, which may merge with what follows, and of the others.
const FORCED_LEVELS: [ConfidenceLevel; 2] = [CONFIDENCE_LEVELS, CONFIDENCE_LEVELS + 1];

#[derive(Clone, Copy)]
struct DraftToken {
    token: Token,
    level: ConfidenceLevel,
}

/// The draft tokens that a batch verifies, for each request that has any.
#[derive(Default)]
pub struct Drafts(pub Vec<(RequestId, Vec<Token>)>);

impl Drafts {
    pub fn of(&self, id: RequestId) -> &[Token] {
        self.0.iter().find(|(owner, _)| *owner == id).map_or(&[], |(_, tokens)| tokens)
    }

    pub fn tokens(&self) -> usize {
        self.0.iter().map(|(_, tokens)| tokens.len()).sum()
    }
}

/// A sequence that needs one decode row.
pub struct DecodingSequence<'a> {
    pub id: RequestId,
    /// The prompt and the reply so far.
    pub tokens: &'a [Token],
    pub generation: &'a mut Generation,
}

#[derive(Default)]
pub struct Speculator {
    /// Without a draft model, draft tokens come from prompt lookup.
    pub draft_model: Option<DraftModel>,
    policy: DraftPolicy,
    /// Each request's latest draft tokens. Those that were not worth verifying are kept too, since they still
    /// inform the acceptance rates.
    drafts: Vec<(RequestId, Vec<DraftToken>)>,
}

fn forced_tokens(generation: &mut Generation, tokenizer: &Tokenizer) -> Vec<DraftToken> {
    let Some(constraint) = &mut generation.constraint else { return Vec::new() };
    let tokens = tokenizer.encode_continuation(&constraint.forced_text());
    let level = |count: usize| FORCED_LEVELS[usize::from(count < tokens.len())];
    tokens.iter().zip(1..).map(|(&token, count)| DraftToken { token, level: level(count) }).collect()
}

impl Speculator {
    pub fn forget(&mut self, id: RequestId) {
        self.drafts.retain(|(owner, _)| *owner != id);
        self.draft_model.iter_mut().for_each(|draft_model| draft_model.forget(id));
    }

    fn lengths_to_verify(&self) -> Vec<usize> {
        self.policy.tokens_to_verify(&self.drafts.iter().map(|(_, draft)| &draft[..]).collect::<Vec<_>>())
    }

    /// Whether to wait for these sequences' tokens and draft from them, in place of chaining more decode steps
    /// on a GPU.
    pub fn wants_to_draft(&mut self, sequences: &[(RequestId, &[Token])]) -> bool {
        match (&self.draft_model, sequences) {
            (_, []) => false,
            (Some(draft_model), &[(id, tokens)]) => {
                self.policy.should_draft(draft_model.unprocessed_tokens(id, tokens))
            }
            (Some(_), _) => false,
            (None, _) => {
                self.drafts =
                    sequences.iter().map(|&(id, tokens)| (id, prompt_lookup::propose(tokens))).collect();
                self.lengths_to_verify().iter().any(|&length| length > 0)
            }
        }
    }

    /// The draft tokens to verify for each sequence. A draft model drafts only for a lone one.
    pub fn poll(
        &mut self,
        sequences: Vec<DecodingSequence>,
        tokenizer: &Tokenizer,
        clock: Clock,
        waker: &Waker,
    ) -> Poll<Result<Drafts>> {
        let is_alone = sequences.len() == 1;
        self.drafts.clear();
        for DecodingSequence { id, tokens, generation } in sequences {
            let max_tokens = MAX_DRAFT_TOKENS.min(generation.tokens_left() - 1);
            let is_drafting = self.draft_model.as_ref().is_some_and(|model| model.is_drafting(id, tokens));
            let forced = if is_drafting { Vec::new() } else { forced_tokens(generation, tokenizer) };
            let mut draft = match &mut self.draft_model {
                _ if !forced.is_empty() || max_tokens == 0 => forced,
                None => prompt_lookup::propose(tokens),
                Some(model)
                    if is_alone
                        && (is_drafting
                            || self.policy.should_draft(model.unprocessed_tokens(id, tokens))) =>
                {
                    ready!(model.poll((id, tokens), generation, max_tokens, &mut self.policy, clock, waker))?
                }
                Some(_) => Vec::new(),
            };
            draft.truncate(max_tokens);
            self.drafts.push((id, draft));
        }
        let chosen = self.drafts.iter().zip(self.lengths_to_verify());
        let tokens = |draft: &[DraftToken]| draft.iter().map(|draft| draft.token).collect();
        Poll::Ready(Ok(Drafts(chosen.map(|((id, draft), length)| (*id, tokens(&draft[..length]))).collect())))
    }

    /// Updates the policy with the time of a step that had only decode rows and `verified` draft tokens.
    pub fn record_step(&mut self, sequences: usize, verified: usize, ms: f64) {
        self.policy.record_step(sequences, verified, ms);
    }

    /// Updates the policy with the tokens that a sequence got from that step, and how many it had verified.
    pub fn record_tokens(&mut self, id: RequestId, tokens: &[Token], verified: usize) {
        let index = self.drafts.iter().position(|(owner, _)| *owner == id);
        let draft = index.map_or(Vec::new(), |index| self.drafts.swap_remove(index).1);
        for (draft, &token) in draft.iter().zip(tokens) {
            self.policy.record_acceptance(draft.level, draft.token == token);
        }
        let is_forced = draft.first().is_some_and(|draft| FORCED_LEVELS.contains(&draft.level));
        if self.draft_model.is_some() && !is_forced {
            self.policy.record_round(draft.len(), verified, tokens.len());
        }
    }
}
