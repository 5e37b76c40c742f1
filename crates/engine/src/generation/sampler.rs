//! Samples a token from logits. The steps are logit bias, penalties, temperature, top-k, top-p (nucleus
//! sampling), and then min-p.

use alloc::{collections::BTreeMap, vec::Vec};

use crate::{
    Token,
    random::Random,
    sampling::{Adjustment, Penalties, SamplingParams},
};

/// Where there is no top-k, this many of the best tokens are sorted at first.
const FIRST_SORTED: usize = 256;

#[derive(Clone, Debug)]
pub struct SamplerConfig {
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

impl Default for SamplerConfig {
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

pub struct Sampler {
    config: SamplerConfig,
    random: Random,
    recent: Vec<Token>,
    /// How often each token is in the reply.
    counts: BTreeMap<Token, u32>,
}

impl Sampler {
    pub fn new(config: SamplerConfig, prompt: &[Token]) -> Self {
        let recent = prompt[prompt.len().saturating_sub(config.repeat_window)..].to_vec();
        Self { random: Random::new(config.seed), config, recent, counts: BTreeMap::new() }
    }

    pub(super) fn candidate_count(&self, vocab_size: usize) -> usize {
        match self.config.top_k {
            _ if self.config.temperature == 0.0 => 1,
            0 => vocab_size,
            top_k => top_k,
        }
    }

    /// Returns a token, or [`SamplingParams::NO_CANDIDATE`]. It modifies `logits`, which must be finite.
    pub fn sample(&self, logits: &mut [f32]) -> Token {
        self.apply_penalties(logits);
        self.sample_penalised(logits, 0)
    }

    /// The top-k of penalised logits, or `None` if k is above `limit`.
    pub(super) fn top_k(&self, logits: &[f32], limit: usize) -> Option<Vec<(Token, f32)>> {
        let count = self.candidate_count(logits.len());
        (count <= limit).then(|| top_k_logits(logits, count))
    }

    /// Samples from penalised logits, with the random number of the token that comes `ahead` tokens after the
    /// next.
    pub(super) fn sample_penalised(&self, logits: &[f32], ahead: usize) -> Token {
        let count = self.candidate_count(logits.len());
        let mut sorted = if count < logits.len() { count } else { count.min(FIRST_SORTED) };
        let mut candidates = top_k_logits(logits, sorted);
        let (best, max_logit) = match candidates[..] {
            [] => return SamplingParams::NO_CANDIDATE,
            [(only, _)] => return only,
            [first, ..] => first,
        };
        let weight = |logit: f32| libm::expf((logit - max_logit) / self.config.temperature);
        // With no top-k, sorting a whole vocabulary would take as long as a small model's forward pass. The draw
        // nearly always falls among the best few, so the rest are only summed.
        let is_whole = |sorted, candidates: &[_]| sorted == count || candidates.len() < sorted;
        let total = match is_whole(sorted, &candidates) {
            true => candidates.iter().map(|&(_, logit)| f64::from(weight(logit))).sum(),
            false => logits.iter().map(|&logit| f64::from(weight(logit))).sum(),
        };
        loop {
            let is_whole = is_whole(sorted, &candidates);
            candidates.iter_mut().for_each(|(_, score)| *score = weight(*score));
            match self.draw(&candidates, total, is_whole, ahead) {
                Some(token) => return token,
                None if is_whole => return best,
                None => sorted = if sorted < count / 64 { 16 * sorted } else { count },
            }
            candidates = top_k_logits(logits, sorted);
        }
    }

    /// The parameters of a later token, for a back end. It comes after `pending` tokens that the back end has
    /// sampled and the host has yet to see, or else after `draft_tokens`. Returns `None` if top-k is too large.
    pub fn sampling_params(
        &self,
        vocab_size: usize,
        pending: usize,
        draft_tokens: &[Token],
    ) -> Option<SamplingParams> {
        let SamplerConfig { temperature, top_p, min_p, repeat_window, .. } = self.config;
        let top_k = self.candidate_count(vocab_size);
        (top_k <= SamplingParams::MAX_TOP_K).then(|| SamplingParams {
            vocab_size,
            adjustments: self.adjustments(repeat_window.saturating_sub(pending), draft_tokens),
            penalties: self.penalties(),
            pending_tokens: pending,
            recent_pending_tokens: pending.min(repeat_window),
            mask: None,
            top_k,
            temperature,
            top_p,
            min_p,
            uniform_draw: self.uniform_draw(pending + draft_tokens.len()) as f32,
            top_logprobs: None,
            returns_top_k: false,
        })
    }

    /// Records a token for the penalties and advances the random numbers, whether it was sampled here or on a
    /// back end.
    pub fn accept(&mut self, token: Token) {
        self.random.next_u64();
        self.recent.push(token);
        if self.recent.len() > self.config.repeat_window {
            self.recent.remove(0);
        }
        *self.counts.entry(token).or_default() += 1;
    }

    fn uniform_draw(&self, ahead: usize) -> f64 {
        let mut random = self.random.clone();
        (0..=ahead).fold(0.0, |_, _| random.uniform())
    }

    fn penalties(&self) -> Penalties {
        let SamplerConfig { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.config;
        Penalties { repeat: repeat_penalty, presence: presence_penalty, frequency: frequency_penalty }
    }

    /// Every token that has a bias or a penalty once `later` tokens have been added, in order of token. The last
    /// `window` tokens are recent.
    fn adjustments(&self, window: usize, later: &[Token]) -> Vec<Adjustment> {
        let Penalties { repeat, presence, frequency } = self.penalties();
        let plain = |token| Adjustment { token, ..Adjustment::default() };
        let mut list: Vec<_> =
            self.config.logit_bias.iter().map(|&(token, bias)| Adjustment { bias, ..plain(token) }).collect();
        if repeat != 1.0 {
            let recent = self.recent.iter().chain(later).rev().take(window);
            list.extend(recent.map(|&token| Adjustment { is_recent: true, ..plain(token) }));
        }
        if presence != 0.0 || frequency != 0.0 {
            list.extend(self.counts.iter().map(|(&token, &count)| Adjustment { count, ..plain(token) }));
            list.extend(later.iter().map(|&token| Adjustment { count: 1, ..plain(token) }));
        }
        list.sort_unstable_by_key(|entry| entry.token);
        list.dedup_by(|next, kept| {
            let is_same = next.token == kept.token;
            if is_same {
                kept.bias += next.bias;
                kept.count += next.count;
                kept.is_recent |= next.is_recent;
            }
            is_same
        });
        list
    }

    pub(super) fn apply_penalties(&self, logits: &mut [f32]) {
        for adjustment in self.adjustments(self.config.repeat_window, &[]) {
            // A draft model's vocabulary may lack a few of the tokens.
            if let Some(logit) = logits.get_mut(adjustment.token as usize) {
                *logit = self.penalties().apply(&adjustment, *logit);
            }
        }
    }

    /// Applies top-p and min-p to weights that are sorted best first, and draws one. `total` is the weight of all
    /// the candidates. Unless these are all of them, `None` means that more are needed.
    fn draw(&self, weights: &[(Token, f32)], total: f64, is_whole: bool, ahead: usize) -> Option<Token> {
        let SamplerConfig { top_p, min_p, .. } = self.config;
        let mut kept = 1;
        let mut mass = 1.0;
        while kept < weights.len() && mass < f64::from(top_p) * total && weights[kept].1 >= min_p {
            mass += f64::from(weights[kept].1);
            kept += 1;
        }
        if kept == weights.len() && !is_whole {
            // The mass that is kept is known only if all of it is.
            mass = (top_p >= 1.0 && min_p <= 0.0).then_some(total)?;
        }
        let mut remaining = self.uniform_draw(ahead) * mass;
        let chosen = weights[..kept].iter().find(|(_, weight)| {
            remaining -= f64::from(*weight);
            remaining < 0.0
        });
        chosen.map(|&(token, _)| token)
    }
}

/// Top-k: the `count` highest logits above −∞, best first. Ties go to the lower token id.
pub fn top_k_logits(logits: &[f32], count: usize) -> Vec<(Token, f32)> {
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

/// `log Σ exp(logit)`. Subtracting it from a logit gives the log-probability.
pub fn log_sum_exp(logits: &[f32]) -> f32 {
    let max_logit = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from(libm::expf(logit - max_logit))).sum();
    max_logit + libm::log(total) as f32
}

/// Log-probabilities as the model gave them, before any sampling option.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub token: Token,
    pub logprob: f32,
    pub top: Vec<(Token, f32)>,
}

impl TokenLogprobs {
    pub fn new(logits: &[f32], token: Token, top_logprobs: usize) -> Self {
        let normaliser = log_sum_exp(logits);
        let mut top = top_k_logits(logits, top_logprobs);
        top.iter_mut().for_each(|(_, logit)| *logit -= normaliser);
        Self { token, logprob: logits[token as usize] - normaliser, top }
    }
}
