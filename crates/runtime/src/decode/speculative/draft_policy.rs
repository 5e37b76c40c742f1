//! The adaptive draft-length policy. It measures acceptance rates and step times, and drafts only as many
//! tokens as are expected to save time.
//!
//! Every cost is in tokens: see [`StepCosts`].

use minnow_engine::limits::MAX_DRAFT_TOKENS;

use super::{
    CONFIDENCE_LEVELS, ConfidenceLevel, DraftToken, FORCED_LEVELS,
    step_costs::{INITIAL_COST, StepCosts, update_average, update_time_average},
};

/// A draft token's expected saving must exceed its cost by this factor.
const MARGIN: f64 = 1.15;

/// While drafting does not pay, each step earns this much credit, which is spent on trials of whether it
/// would pay again.
const CREDIT_PER_STEP: f64 = 0.025;
/// The credit needed to start a trial, enough for a few rounds.
const TRIAL_CREDIT: f64 = 1.5;
/// Bounds the credit in both directions.
const MAX_CREDIT: f64 = 20.0;

pub struct DraftPolicy {
    /// For each confidence level.
    acceptance_rates: [f64; CONFIDENCE_LEVELS + FORCED_LEVELS.len()],
    /// Over all levels, for a token that has not been drafted yet.
    overall_acceptance_rate: f64,
    /// For 1, 2, … sequences.
    steps: Vec<StepCosts>,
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
            acceptance_rates: [0.1, 0.25, 0.4, 0.55, 0.7, 0.8, 0.9, 0.7, 0.95],
            overall_acceptance_rate: 0.6,
            steps: vec![StepCosts::default(); MAX_DRAFT_TOKENS],
            draft_cost: INITIAL_COST,
            net_saving: 0.3,
            prefill_cost: 0.0,
            credit: 0.0,
            is_on_trial: false,
        }
    }
}

impl DraftPolicy {
    /// A draft model follows only a lone sequence.
    fn alone(&self) -> &StepCosts {
        &self.steps[0]
    }

    /// The probability that the first draft token is accepted, that the first two are, and so on.
    fn prefix_acceptance(&self, draft_tokens: &[DraftToken]) -> impl Iterator<Item = f64> {
        draft_tokens.iter().scan(1.0, |probability, draft| {
            *probability *= self.acceptance_rates[draft.level];
            Some(*probability)
        })
    }

    /// How many of each sequence's leading draft tokens to verify, for the greatest expected saving.
    pub(super) fn tokens_to_verify(&self, drafts: &[&[DraftToken]]) -> Vec<usize> {
        let mut lengths = vec![0; drafts.len()];
        let costs = drafts.len().checked_sub(1).and_then(|index| self.steps.get(index));
        let Some(costs) = costs.filter(|costs| !costs.needs_plain_step()) else { return lengths };
        let mut best = (lengths.clone(), 0.0);
        let mut expected = 0.0;
        // The likeliest token first. The step has at most `1 + MAX_DRAFT_TOKENS` rows in all.
        for count in 1..=1 + MAX_DRAFT_TOKENS - drafts.len() {
            let next = |sequence: usize| {
                Some((sequence, self.prefix_acceptance(drafts[sequence]).nth(lengths[sequence])?))
            };
            let likeliest = (0..drafts.len()).filter_map(next).max_by(|a, b| a.1.total_cmp(&b.1));
            let Some((sequence, probability)) = likeliest else { break };
            lengths[sequence] += 1;
            expected += probability;
            let gain = expected - MARGIN * costs.verify_cost(count);
            if gain > best.1 {
                best = (lengths.clone(), gain);
            }
        }
        best.0
    }

    /// Whether to run the draft model. `unprocessed_tokens` is how many of the sequence's tokens it must prefill first.
    pub fn should_draft(&mut self, unprocessed_tokens: usize) -> bool {
        let needed =
            if self.is_on_trial { 0.0 } else { TRIAL_CREDIT + unprocessed_tokens as f64 * self.prefill_cost };
        self.is_on_trial = self.credit >= needed;
        (self.net_saving > 0.0 || self.is_on_trial) && !self.alone().needs_plain_step()
    }

    /// Whether drafting one more token is expected to save time.
    pub(super) fn should_draft_more(&self, draft_tokens: &[DraftToken]) -> bool {
        let costs = (draft_tokens.len() + 1..=MAX_DRAFT_TOKENS).map(|count| {
            (self.alone().verify_cost(count) - self.alone().verify_cost(draft_tokens.len()))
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
        let Some(cost) = self.alone().plain_ms.filter(|_| ms > 0.0).map(|plain| ms / plain) else { return };
        self.credit -= cost;
        if rows <= 2 {
            update_time_average(&mut self.draft_cost, cost);
        } else if rows > 1 + MAX_DRAFT_TOKENS {
            self.prefill_cost = cost / rows as f64;
        }
    }

    pub fn record_step(&mut self, sequences: usize, verified: usize, ms: f64) {
        if let Some(costs) = self.steps.get_mut(sequences.wrapping_sub(1)) {
            costs.record(sequences, verified, ms);
        }
    }

    pub fn record_round(&mut self, drafted: usize, verified: usize, tokens: usize) {
        let saved = tokens as f64 - 1.0 - self.alone().verify_cost(verified);
        self.credit = (self.credit + saved + CREDIT_PER_STEP).clamp(-MAX_CREDIT, MAX_CREDIT);
        if drafted > 0 {
            update_average(&mut self.net_saving, saved - drafted as f64 * self.draft_cost, 0.1);
        }
    }
}
