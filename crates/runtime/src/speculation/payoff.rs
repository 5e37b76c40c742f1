//! Learns what guesses cost and how often they are right, and so how many to make. Costs are in plain steps.

use minnow_engine::scheduler::MAX_GUESSES;

use super::{GRADES, Grade, Guess};

/// The first estimate of a checked guess's cost, and of a drafted one's. It is low, so that everything gets tried.
const HOPED_COST: f64 = 0.12;

/// A guess must be expected to save this much more than it costs.
const MARGIN: f64 = 1.15;

/// The time of a plain step grows with the context, so one is taken this often.
const PLAIN_STEP_EVERY: usize = 48;

/// While drafting does not pay, each token allows this much to be spent on finding out whether it would again.
const ALLOWANCE: f64 = 0.025;
/// Enough for a few rounds, and the most that is ever saved up or owed.
const TRIAL: f64 = 1.5;
const MAX_CREDIT: f64 = 20.0;

fn blend(mean: &mut f64, sample: f64, share: f64) {
    *mean += share * (sample - *mean);
}

/// A step is often slow by chance, and never quick by chance.
fn blend_time(mean: &mut f64, sample: f64) {
    blend(mean, sample.min(2.0 * *mean), if sample < *mean { 0.4 } else { 0.15 });
}

pub struct Payoff {
    chances: [f64; GRADES],
    /// Of a drafted guess whose grade is not yet known.
    chance: f64,
    plain_ms: Option<f64>,
    steps_since_plain: usize,
    /// What checking 1, 2, … guesses adds to a step. Kernels work in tiles, so it is no straight line.
    check_costs: [Option<f64>; MAX_GUESSES],
    draft_cost: f64,
    /// Of each token that the draft reads in a batch, to catch up.
    reading_cost: f64,
    /// Recent rounds' savings.
    profit: f64,
    credit: f64,
    is_on_trial: bool,
}

impl Default for Payoff {
    fn default() -> Self {
        Self {
            chances: [0.1, 0.25, 0.4, 0.55, 0.7, 0.8, 0.9],
            chance: 0.6,
            plain_ms: None,
            steps_since_plain: PLAIN_STEP_EVERY,
            check_costs: [None; MAX_GUESSES],
            draft_cost: HOPED_COST,
            profit: 0.3,
            reading_cost: 0.0,
            credit: 0.0,
            is_on_trial: false,
        }
    }
}

impl Payoff {
    fn check_cost(&self, guesses: usize) -> f64 {
        let one_more = |fewer: f64, count: u8| fewer + HOPED_COST.max(0.7 * fewer / f64::from(count.max(1)));
        self.check_costs[..guesses]
            .iter()
            .zip(0..)
            .fold(0.0, |fewer, (cost, count)| cost.unwrap_or(one_more(fewer, count)))
    }

    /// The chance that the first is right, that the first two are, and so on.
    fn odds(&self, guesses: &[Guess]) -> impl Iterator<Item = f64> {
        guesses.iter().scan(1.0, |odds, guess| {
            *odds *= self.chances[guess.grade];
            Some(*odds)
        })
    }

    /// How many of them, from the first.
    pub(super) fn worth_checking(&self, guesses: &[Guess]) -> usize {
        let (mut expected, mut best) = (0.0, (0, 0.0));
        for (count, odds) in (1..).zip(self.odds(guesses)) {
            expected += odds;
            let gain = expected - MARGIN * self.check_cost(count);
            best = if gain > best.1 { (count, gain) } else { best };
        }
        if self.steps_since_plain < PLAIN_STEP_EVERY { best.0 } else { 0 }
    }

    /// `unread` is how many of the stream's tokens the draft has not seen.
    pub fn may_draft(&mut self, unread: usize) -> bool {
        let needed = if self.is_on_trial { 0.0 } else { TRIAL + unread as f64 * self.reading_cost };
        self.is_on_trial = self.credit >= needed;
        (self.profit > 0.0 || self.is_on_trial) && self.steps_since_plain < PLAIN_STEP_EVERY
    }

    pub(super) fn worth_another(&self, guesses: &[Guess]) -> bool {
        let costs = (guesses.len() + 1..=MAX_GUESSES).map(|count| {
            (self.check_cost(count) - self.check_cost(guesses.len())) / (count - guesses.len()) as f64
        });
        let odds = self.odds(guesses).last().unwrap_or(1.0) * self.chance;
        odds > MARGIN * (self.draft_cost + costs.fold(f64::INFINITY, f64::min).max(0.0))
    }

    pub fn record_guess(&mut self, grade: Grade, is_right: bool) {
        blend(&mut self.chances[grade], f64::from(u8::from(is_right)), 0.08);
        blend(&mut self.chance, f64::from(u8::from(is_right)), 0.05);
    }

    pub fn record_draft(&mut self, rows: usize, ms: f64) {
        let Some(cost) = self.plain_ms.filter(|_| ms > 0.0).map(|plain| ms / plain) else { return };
        self.credit -= cost;
        if rows <= 2 {
            blend_time(&mut self.draft_cost, cost);
        } else if rows > 1 + MAX_GUESSES {
            self.reading_cost = cost / rows as f64;
        }
    }

    /// A coarse clock may give no time at all, which says nothing.
    pub fn record_step(&mut self, checked: usize, ms: f64) {
        self.steps_since_plain = if checked == 0 { 0 } else { self.steps_since_plain + 1 };
        match (checked, self.plain_ms) {
            _ if ms <= 0.0 => {}
            (0, _) => {
                blend_time(self.plain_ms.get_or_insert(ms), ms);
                // So that one bad measurement does not rule a length out for good.
                self.check_costs.iter_mut().flatten().for_each(|cost| *cost *= 0.999);
            }
            (_, Some(plain)) => {
                let whole = (ms / plain).clamp(1.0, 1.0 + checked as f64);
                let mut known = self.check_costs[checked - 1].map_or(whole, |cost| 1.0 + cost);
                blend_time(&mut known, whole);
                self.check_costs[checked - 1] = Some(known - 1.0);
            }
            (_, None) => {}
        }
    }

    pub fn record_round(&mut self, drafted: usize, checked: usize, tokens: usize) {
        let saved = tokens as f64 - 1.0 - self.check_cost(checked);
        self.credit = (self.credit + saved + ALLOWANCE).clamp(-MAX_CREDIT, MAX_CREDIT);
        if drafted > 0 {
            blend(&mut self.profit, saved - drafted as f64 * self.draft_cost, 0.1);
        }
    }
}
