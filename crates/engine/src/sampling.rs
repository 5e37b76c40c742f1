//! What a back end needs to sample a token itself, and what it returns, so that the logits need not be read back.
//! It does what [`Sampler`](crate::generation::Sampler) does.

use alloc::vec::Vec;

use crate::Token;

/// What is known of one token that has a bias or a penalty.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Adjustment {
    pub token: Token,
    pub bias: f32,
    /// How often it is in the reply.
    pub count: u32,
    /// Whether it is among the latest tokens, which the repeat penalty looks at.
    pub is_recent: bool,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Penalties {
    pub repeat: f32,
    pub presence: f32,
    pub frequency: f32,
}

impl Penalties {
    pub fn apply(&self, adjustment: &Adjustment, logit: f32) -> f32 {
        let mut logit = logit + adjustment.bias;
        if adjustment.is_recent {
            logit = if logit > 0.0 { logit / self.repeat } else { logit * self.repeat };
        }
        if adjustment.count > 0 {
            logit -= self.presence + self.frequency * adjustment.count as f32;
        }
        logit
    }
}

/// The parameters for one token.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct SamplingParams {
    /// Logits from this index on are padding.
    pub vocab_size: usize,
    /// One for each such token, in order of token.
    pub adjustments: Vec<Adjustment>,
    pub penalties: Penalties,
    /// In a [chained](crate::batch::Batch::is_chained) batch, the host has yet to see this many of the sequence's
    /// latest tokens. The back end counts them as part of the reply.
    pub pending_tokens: usize,
    /// How many of the newest of those are recent.
    pub recent_pending_tokens: usize,
    /// A bit for each token that a constraint allows, from the lowest bit of the first word.
    pub mask: Option<Vec<u32>>,
    /// It is 1 for greedy sampling.
    pub top_k: usize,
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    /// A uniform random number from 0 to 1, which selects the token from the cumulative distribution.
    pub uniform_draw: f32,
    /// Asks for log-probabilities, with this many of the most likely tokens.
    pub top_logprobs: Option<usize>,
    /// Asks for [`Sample::top_k`].
    pub returns_top_k: bool,
}

impl SamplingParams {
    /// The limit on `top_k`, and on `top_logprobs`.
    pub const MAX_TOP_K: usize = 128;
    /// Returned in place of a token if any logit is not finite.
    pub const NOT_FINITE: Token = Token::MAX;
    /// Returned in place of a token if every token is banned.
    pub const NO_CANDIDATE: Token = Token::MAX - 1;
}

/// A sampled token. The other fields mean something only if they were asked for.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Sample {
    /// A token, [`SamplingParams::NOT_FINITE`] or [`SamplingParams::NO_CANDIDATE`].
    pub token: Token,
    /// As the model gave it, before any sampling option.
    pub logprob: f32,
    pub top_logprobs: Vec<(Token, f32)>,
    /// The tokens that it was sampled from.
    pub top_k: Vec<Token>,
}

impl Sample {
    pub fn of(token: Token) -> Self {
        Self { token, ..Self::default() }
    }
}
