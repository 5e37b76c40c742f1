//! Sampling on a back end: the parameters to give it, and what to do with its result. The reply is the one that
//! the same logits give on the host.
//!
//! A constraint's mask goes to the back end, which applies it before top-k. Where nearly every token is allowed, a
//! mask is slow to compute, so the back end returns its top-k instead. Its token stands if all of those fit.

use super::{DRAFT_ALTERNATIVES, FinishReason, Generation, MAX_CHECKED_TOKENS, TokenLogprobs};
use crate::{
    Result, Token,
    sampling::{Sample, SamplingParams},
    tokenizer::Tokenizer,
};

impl Generation {
    /// Whether a back end can sample the token that comes `ahead` tokens after the next. What a constraint allows
    /// is known only for the next.
    pub fn can_sample_on_device(&self, tokenizer: &Tokenizer, ahead: usize) -> bool {
        ahead < self.tokens_left()
            && (ahead == 0 || self.constraint.is_none())
            && self.forced_tokens.len() <= self.tokens.len()
            && self.sampler.candidate_count(tokenizer.len()) <= SamplingParams::MAX_TOP_K
    }

    fn checks_top_k(&self, tokenizer: &Tokenizer) -> bool {
        self.constraint.is_some()
            && self.is_permissive
            && self.sampler.candidate_count(tokenizer.len()) <= MAX_CHECKED_TOKENS
    }

    /// The parameters of a token that a back end [can sample](Self::can_sample_on_device): see
    /// [`Sampler::sampling_params`](super::Sampler::sampling_params). If the constraint fails, there are none, and
    /// [`advance`](Self::advance) reports why.
    pub fn sampling_params(
        &mut self,
        tokenizer: &Tokenizer,
        pending: usize,
        draft_tokens: &[Token],
    ) -> Option<SamplingParams> {
        let params = self.sampler.sampling_params(tokenizer.len(), pending, draft_tokens)?;
        let returns_top_k = self.checks_top_k(tokenizer);
        let masking = self.constraint.as_mut().filter(|_| !returns_top_k);
        let mask = masking.map(|constraint| constraint.mask()).transpose().ok()?;
        Some(SamplingParams { mask, returns_top_k, top_logprobs: self.top_logprobs, ..params })
    }

    /// Whether the next token's sample is void, since the constraint bans one of its top-k. The token must then
    /// be sampled from the logits.
    pub fn needs_logits(&mut self, sample: &Sample, tokenizer: &Tokenizer) -> bool {
        let was_unmasked = self.checks_top_k(tokenizer) && sample.token != SamplingParams::NOT_FINITE;
        self.constraint.as_mut().filter(|_| was_unmasked).is_some_and(|constraint| {
            !sample.top_k.iter().all(|&token| constraint.allows(token).unwrap_or(false))
        })
    }

    /// Like [`advance`](Self::advance), for a token that a back end sampled.
    pub fn accept_sample(&mut self, sample: &Sample, tokenizer: &Tokenizer) -> Result<Option<FinishReason>> {
        let Sample { token, logprob, .. } = *sample;
        if token != SamplingParams::NOT_FINITE {
            self.force(token)?;
        }
        let finish = self.accept(token, tokenizer)?;
        if let Some(all) = self.logprobs.as_mut().filter(|all| all.len() < self.tokens.len()) {
            all.push(TokenLogprobs { token, logprob, top: sample.top_logprobs.clone() });
        }
        Ok(finish)
    }

    /// The parameters with which a draft model's back end samples the token after `draft_tokens`: see
    /// [`sample_draft_token`](Self::sample_draft_token).
    pub fn draft_sampling_params(&self, vocab_size: usize, draft_tokens: &[Token]) -> Option<SamplingParams> {
        let params = self.sampler.sampling_params(vocab_size, 0, draft_tokens)?;
        Some(SamplingParams { top_logprobs: Some(DRAFT_ALTERNATIVES), ..params })
    }
}

impl Sample {
    /// A draft token with its confidence, unless none was sampled.
    pub fn as_draft_token(&self) -> Option<(Token, f32)> {
        let total: f32 = self.top_logprobs.iter().map(|entry| libm::expf(entry.1 - self.logprob)).sum();
        (self.token < SamplingParams::NO_CANDIDATE).then_some((self.token, total.recip()))
    }
}
