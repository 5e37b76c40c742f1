//! What draft tokens add to the time of a decode step, for one number of sequences.
//!
//! Costs are in tokens: the time that each sequence's token takes in a plain step, which has no draft tokens.

use minnow_engine::limits::MAX_DRAFT_TOKENS;

/// The initial estimate of the cost of verifying a draft token, and of drafting one. It is optimistic, so
/// that every length gets tried.
pub const INITIAL_COST: f64 = 0.12;

/// A plain step slows down as the context grows, so one is taken this often to measure it again.
const PLAIN_STEP_EVERY: usize = 48;

/// Updates an exponential moving average.
pub fn update_average(mean: &mut f64, sample: f64, weight: f64) {
    *mean += weight * (sample - *mean);
}

/// The same for times. Noise only ever makes a step slower, so a faster sample counts for more and an outlier
/// is capped.
pub fn update_time_average(mean: &mut f64, sample: f64) {
    update_average(mean, sample.min(2.0 * *mean), if sample < *mean { 0.4 } else { 0.15 });
}

#[derive(Clone, Default)]
pub struct StepCosts {
    pub plain_ms: Option<f64>,
    steps_until_plain: usize,
    /// What verifying 1, 2, … draft tokens adds to a step. It is not linear, because kernels work in tiles.
    verify_costs: [Option<f64>; MAX_DRAFT_TOKENS],
}

impl StepCosts {
    pub fn needs_plain_step(&self) -> bool {
        self.steps_until_plain == 0
    }

    pub fn verify_cost(&self, length: usize) -> f64 {
        let one_more =
            |fewer: f64, count: u8| fewer + INITIAL_COST.max(0.7 * fewer / f64::from(count.max(1)));
        self.verify_costs[..length]
            .iter()
            .zip(0..)
            .fold(0.0, |fewer, (cost, count)| cost.unwrap_or(one_more(fewer, count)))
    }

    /// A coarse clock may measure no time at all, and such a sample is ignored.
    pub fn record(&mut self, sequences: usize, verified: usize, ms: f64) {
        self.steps_until_plain =
            if verified == 0 { PLAIN_STEP_EVERY } else { self.steps_until_plain.saturating_sub(1) };
        match (verified, self.plain_ms) {
            _ if ms <= 0.0 => {}
            (0, _) => {
                update_time_average(self.plain_ms.get_or_insert(ms), ms);
                // So that one bad measurement does not rule a length out for good.
                self.verify_costs.iter_mut().flatten().for_each(|cost| *cost *= 0.999);
            }
            (_, Some(plain_ms)) => {
                let plain = sequences as f64;
                let step_cost = (plain * ms / plain_ms).clamp(plain, plain + verified as f64);
                let mut known = self.verify_costs[verified - 1].map_or(step_cost, |cost| plain + cost);
                update_time_average(&mut known, step_cost);
                self.verify_costs[verified - 1] = Some(known - plain);
            }
            (_, None) => {}
        }
    }
}
