//! Chooses a token from logits: bias, penalties, temperature, top-k, top-p, then min-p.

use alloc::{collections::BTreeMap, vec::Vec};

use super::Random;
use crate::Token;

#[derive(Clone, Debug)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    /// `repeat_penalty` looks at this many of the latest tokens, prompt included.
    pub repeat_window: usize,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(Token, f32)>,
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.7,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.0,
            repeat_penalty: 1.0,
            repeat_window: 64,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: 0,
        }
    }
}

/// One draw of a [`Sampler`] that has no penalties, for a back end to make where the logits are.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Choice {
    /// Later logits are padding.
    pub vocabulary: usize,
    pub bias: Vec<(Token, f32)>,
    /// How many of the best tokens take part.
    pub candidates: usize,
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    /// The random number, from 0 to 1.
    pub point: f32,
}

impl Choice {
    pub const MAX_BIASES: usize = 32;
    pub const MAX_CANDIDATES: usize = 64;
    /// Given in place of a token if any logit is not finite.
    pub const NOT_FINITE: Token = Token::MAX;
    /// Given if every token is banned.
    pub const NO_CANDIDATE: Token = Token::MAX - 1;
}

pub struct Sampler {
    sampling: Sampling,
    random: Random,
    recent: Vec<Token>,
    /// How often each token is in the reply.
    counts: BTreeMap<Token, u32>,
}

impl Sampler {
    pub fn new(sampling: Sampling, prompt: &[Token]) -> Self {
        let recent = prompt[prompt.len().saturating_sub(sampling.repeat_window)..].to_vec();
        Self { random: Random::new(sampling.seed), sampling, recent, counts: BTreeMap::new() }
    }

    fn candidates(&self, vocabulary: usize) -> usize {
        match self.sampling.top_k {
            _ if self.sampling.temperature == 0.0 => 1,
            0 => vocabulary,
            top_k => top_k,
        }
    }

    /// Gives a token or [`Choice::NO_CANDIDATE`]. It changes `logits`, which must be finite.
    pub fn choose(&self, logits: &mut [f32]) -> Token {
        self.penalise(logits);
        self.pick(logits, 0)
    }

    /// The tokens that top-k leaves of penalised logits, unless there are more than `most`.
    pub(super) fn top_k(&self, logits: &[f32], most: usize) -> Option<Vec<(Token, f32)>> {
        let count = self.candidates(logits.len());
        (count <= most).then(|| most_likely(logits, count))
    }

    /// Draws from penalised logits, with the random number of the token after `ahead` more.
    pub(super) fn pick(&self, logits: &[f32], ahead: usize) -> Token {
        let candidates = most_likely(logits, self.candidates(logits.len()));
        match candidates[..] {
            [] => Choice::NO_CANDIDATE,
            [(only, _)] => only,
            _ => self.draw(candidates, ahead),
        }
    }

    /// What `choose` will do after `ahead` more tokens, unless that depends on them or is too much for a back end.
    pub fn choice(&self, vocabulary: usize, ahead: usize) -> Option<Choice> {
        let Sampling { temperature, top_p, min_p, ref logit_bias, .. } = self.sampling;
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.sampling;
        let candidates = self.candidates(vocabulary);
        let suits = [repeat_penalty, presence_penalty, frequency_penalty] == [1.0, 0.0, 0.0]
            && candidates <= Choice::MAX_CANDIDATES
            && logit_bias.len() <= Choice::MAX_BIASES;
        suits.then(|| {
            let point = self.point(ahead) as f32;
            Choice { vocabulary, bias: logit_bias.clone(), candidates, temperature, top_p, min_p, point }
        })
    }

    /// Moves on past a token, wherever it was chosen.
    pub fn record(&mut self, token: Token) {
        self.random.bits();
        self.recent.push(token);
        if self.recent.len() > self.sampling.repeat_window {
            self.recent.remove(0);
        }
        *self.counts.entry(token).or_default() += 1;
    }

    fn point(&self, ahead: usize) -> f64 {
        let mut random = self.random.clone();
        (0..=ahead).fold(0.0, |_, _| random.unit())
    }

    pub(super) fn penalise(&self, logits: &mut [f32]) {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.sampling;
        // A draft may lack a few of the tokens.
        let mut change = |token: Token, rule: &dyn Fn(f32) -> f32| {
            logits.get_mut(token as usize).into_iter().for_each(|logit| *logit = rule(*logit))
        };
        for &(token, bias) in &self.sampling.logit_bias {
            change(token, &|logit| logit + bias);
        }
        if repeat_penalty != 1.0 {
            let mut repeated = self.recent.clone();
            repeated.sort_unstable();
            repeated.dedup();
            for token in repeated {
                change(token, &|logit| {
                    if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty }
                });
            }
        }
        if presence_penalty != 0.0 || frequency_penalty != 0.0 {
            for (&token, &count) in &self.counts {
                change(token, &|logit| logit - (presence_penalty + frequency_penalty * count as f32));
            }
        }
    }

    /// Draws from candidates that are in order, best first.
    fn draw(&self, mut candidates: Vec<(Token, f32)>, ahead: usize) -> Token {
        let Sampling { temperature, top_p, min_p, .. } = self.sampling;
        let (best, highest) = candidates[0];
        let mut total = 0.0;
        for (_, score) in &mut candidates {
            *score = libm::expf((*score - highest) / temperature);
            total += f64::from(*score);
        }
        let (mut kept, mut mass) = (1, 1.0);
        while kept < candidates.len() && mass < f64::from(top_p) * total && candidates[kept].1 >= min_p {
            mass += f64::from(candidates[kept].1);
            kept += 1;
        }
        let mut point = self.point(ahead) * mass;
        let chosen = candidates[..kept].iter().find(|(_, weight)| {
            point -= f64::from(*weight);
            point < 0.0
        });
        chosen.map_or(best, |&(token, _)| token)
    }
}

/// The `count` highest logits above −∞, best first. Of equals, the lower token comes first.
pub fn most_likely(logits: &[f32], count: usize) -> Vec<(Token, f32)> {
    const STRIDE: usize = 32;
    let keep_best = |found: &mut Vec<(Token, f32)>| {
        found.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        found.truncate(count);
    };
    let mut found = Vec::new();
    let mut threshold = f32::NEG_INFINITY;
    for (index, chunk) in logits.chunks(STRIDE).enumerate() {
        // Almost every chunk fails this test, and it compiles to a few vector comparisons.
        if chunk.iter().fold(false, |any, &logit| any | (logit > threshold)) {
            let tokens = (index * STRIDE) as Token..;
            found.extend(tokens.zip(chunk.iter().copied()).filter(|&(_, logit)| logit > threshold));
            if found.len() / 2 >= count {
                keep_best(&mut found);
                threshold = found.last().map_or(f32::INFINITY, |&(_, logit)| logit);
            }
        }
    }
    keep_best(&mut found);
    found
}

/// What to subtract from a logit to get its log-probability.
pub fn log_normaliser(logits: &[f32]) -> f32 {
    let highest = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from(libm::expf(logit - highest))).sum();
    highest + libm::log(total) as f32
}

/// Log-probabilities as the model gave them, before any sampling option.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub token: Token,
    pub logprob: f32,
    pub top: Vec<(Token, f32)>,
}

impl TokenLogprobs {
    pub fn new(logits: &[f32], token: Token, alternatives: usize) -> Self {
        let normaliser = log_normaliser(logits);
        let mut top = most_likely(logits, alternatives);
        top.iter_mut().for_each(|(_, logit)| *logit -= normaliser);
        Self { token, logprob: logits[token as usize] - normaliser, top }
    }
}
