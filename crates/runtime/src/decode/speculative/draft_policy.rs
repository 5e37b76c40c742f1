//! The adaptive draft-length policy. It measures acceptance rates and step times, and drafts only as many
//! tokens as are expected to save time.
//!
//! Every cost is relative to a plain step: a decode step with no draft tokens.

use minnow_engine::limits::MAX_DRAFT_TOKENS;

use super::{CONFIDENCE_LEVELS, ConfidenceLevel, DraftToken};

/// The initial estimate of the cost of verifying a draft token, and of drafting one. It is optimistic, so
/// that every length gets tried.
const INITIAL_COST: f64 = 0.12;

/// A draft token's expected saving must exceed its cost by this factor.
const MARGIN: f64 = 1.15;

/// A plain step slows down as the context grows, so one is taken this often to measure it again.
const PLAIN_STEP_EVERY: usize = 48;

/// While drafting does not pay, each step earns this much credit, which is spent on trials of whether it
/// would pay again.
const CREDIT_PER_STEP: f64 = 0.025;
/// The credit needed to start a trial, enough for a few rounds.
const TRIAL_CREDIT: f64 = 1.5;
/// Bounds the credit in both directions.
const MAX_CREDIT: f64 = 20.0;

/// Updates an exponential moving average.
fn update_average(mean: &mut f64, sample: f64, weight: f64) {
    *mean += weight * (sample - *mean);
}

/// The same for times. Noise only ever makes a step slower, so a faster sample counts for more and an outlier
/// is capped.
fn update_time_average(mean: &mut f64, sample: f64) {
    update_average(mean, sample.min(2.0 * *mean), if sample < *mean { 0.4 } else { 0.15 });
}

pub struct DraftPolicy {
    /// For each confidence level.
    acceptance_rates: [f64; CONFIDENCE_LEVELS],
    /// Over all levels, for a token that has not been drafted yet.
    overall_acceptance_rate: f64,
    plain_ms: Option<f64>,
    steps_since_plain: usize,
    /// What verifying 1, 2, … draft tokens adds to a step. It is not linear, because kernels work in tiles.
    verify_costs: [Option<f64>; MAX_DRAFT_TOKENS],
    /// The cost of one decode step of the draft model.
    draft_cost: f64,
    /// The cost for each token that the draft model prefills to catch up.
    prefill_cost: f64,
    /// The moving average of a round's saving, less the cost of drafting.
    net_saving: f64,
    credit: f64,
    is_on_trial: bool,
}

impl Default for DraftPolicy {
    fn default() -> Self {
        Self {
            acceptance_rates: [0.1, 0.25, 0.4, 0.55, 0.7, 0.8, 0.9],
            overall_acceptance_rate: 0.6,
            plain_ms: None,
            steps_since_plain: PLAIN_STEP_EVERY,
            verify_costs: [None; MAX_DRAFT_TOKENS],
            draft_cost: INITIAL_COST,
            net_saving: 0.3,
            prefill_cost: 0.0,
            credit: 0.0,
            is_on_trial: false,
        }
    }
}

impl DraftPolicy {
    fn verify_cost(&self, length: usize) -> f64 {
        let one_more =
            |fewer: f64, count: u8| fewer + INITIAL_COST.max(0.7 * fewer / f64::from(count.max(1)));
        self.verify_costs[..length]
            .iter()
            .zip(0..)
            .fold(0.0, |fewer, (cost, count)| cost.unwrap_or(one_more(fewer, count)))
    }

    /// The probability that the first draft token is accepted, that the first two are, and so on.
    fn prefix_acceptance(&self, draft_tokens: &[DraftToken]) -> impl Iterator<Item = f64> {
        draft_tokens.iter().scan(1.0, |probability, draft| {
            *probability *= self.acceptance_rates[draft.level];
            Some(*probability)
        })
    }

    /// How many of the leading draft tokens to verify, for the greatest expected saving.
    pub(super) fn tokens_to_verify(&self, draft_tokens: &[DraftToken]) -> usize {
        let mut expected = 0.0;
        let mut best = (0, 0.0);
        for (count, probability) in (1..).zip(self.prefix_acceptance(draft_tokens)) {
            expected += probability;
            let gain = expected - MARGIN * self.verify_cost(count);
            best = if gain > best.1 { (count, gain) } else { best };
        }
        if self.steps_since_plain < PLAIN_STEP_EVERY { best.0 } else { 0 }
    }

    /// Whether to run the draft model. `unprocessed_tokens` is how many of the sequence's tokens it must prefill first.
    pub fn should_draft(&mut self, unprocessed_tokens: usize) -> bool {
        let needed =
            if self.is_on_trial { 0.0 } else { TRIAL_CREDIT + unprocessed_tokens as f64 * self.prefill_cost };
        self.is_on_trial = self.credit >= needed;
        (self.net_saving > 0.0 || self.is_on_trial) && self.steps_since_plain < PLAIN_STEP_EVERY
    }

    /// Whether drafting one more token is expected to save time.
    pub(super) fn should_draft_more(&self, draft_tokens: &[DraftToken]) -> bool {
        let costs = (draft_tokens.len() + 1..=MAX_DRAFT_TOKENS).map(|count| {
            (self.verify_cost(count) - self.verify_cost(draft_tokens.len()))
                / (count - draft_tokens.len()) as f64
        });
        let probability =
            self.prefix_acceptance(draft_tokens).last().unwrap_or(1.0) * self.overall_acceptance_rate;
        probability > MARGIN * (self.draft_cost + costs.fold(f64::INFINITY, f64::min).max(0.0))
    }

    pub fn record_acceptance(&mut self, level: ConfidenceLevel, is_accepted: bool) {
        update_average(&mut self.acceptance_rates[level], f64::from(u8::from(is_accepted)), 0.08);
        update_average(&mut self.overall_acceptance_rate, f64::from(u8::from(is_accepted)), 0.05);
    }

    pub fn record_draft(&mut self, rows: usize, ms: f64) {
        let Some(cost) = self.plain_ms.filter(|_| ms > 0.0).map(|plain| ms / plain) else { return };
        self.credit -= cost;
        if rows <= 2 {
            update_time_average(&mut self.draft_cost, cost);
        } else if rows > 1 + MAX_DRAFT_TOKENS {
            self.prefill_cost = cost / rows as f64;
        }
    }

    /// A coarse clock may measure no time at all, and such a sample is ignored.
    pub fn record_step(&mut self, verified: usize, ms: f64) {
        self.steps_since_plain = if verified == 0 { 0 } else { self.steps_since_plain + 1 };
        match (verified, self.plain_ms) {
            _ if ms <= 0.0 => {}
            (0, _) => {
                update_time_average(self.plain_ms.get_or_insert(ms), ms);
                // So that one bad measurement does not rule a length out for good.
                self.verify_costs.iter_mut().flatten().for_each(|cost| *cost *= 0.999);
            }
            (_, Some(plain)) => {
                let step_cost = (ms / plain).clamp(1.0, 1.0 + verified as f64);
                let mut known = self.verify_costs[verified - 1].map_or(step_cost, |cost| 1.0 + cost);
                update_time_average(&mut known, step_cost);
                self.verify_costs[verified - 1] = Some(known - 1.0);
            }
            (_, None) => {}
        }
    }

    pub fn record_round(&mut self, drafted: usize, verified: usize, tokens: usize) {
        let saved = tokens as f64 - 1.0 - self.verify_cost(verified);
        self.credit = (self.credit + saved + CREDIT_PER_STEP).clamp(-MAX_CREDIT, MAX_CREDIT);
        if drafted > 0 {
            update_average(&mut self.net_saving, saved - drafted as f64 * self.draft_cost, 0.1);
        }
    }
}
