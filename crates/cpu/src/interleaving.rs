//! Chooses how the matvec reads the weights, by timing decode steps.
//!
//! Wasm cannot prefetch, so decode depends on the processor's own prefetcher, and those differ. Some fetch several
//! interleaved streams a third faster than one. Zen 5's follows only one stream for each load instruction, and is three
//! times slower on several. Both orders give the same bits, so now and then a step tries the other.

/// A trial wins if it takes at most this share of the time of the step before it.
const WINNING_SHARE: f64 = 0.9;
/// One win may be chance.
const WINS_TO_SWITCH: usize = 2;

/// The steps between trials grow by this factor after each loss.
const BACKOFF: usize = 4;
const STEPS_AFTER_SWITCH: usize = 128;
const MAX_STEPS: usize = 512;

/// A forward pass whose matmuls were all matvecs.
#[derive(Clone, Copy, Default)]
pub struct DecodeStep {
    pub multiplies: u64,
    pub threads: usize,
    pub ms: f64,
}

impl DecodeStep {
    fn beats(self, other: Self) -> bool {
        // Attention's share grows a little with each token.
        let is_alike = self.threads == other.threads
            && self.multiplies.abs_diff(other.multiplies) <= other.multiplies / 50;
        is_alike && self.ms < WINNING_SHARE * other.ms
    }
}

pub struct Interleaving {
    chosen: bool,
    /// The latest step that was no trial.
    previous: DecodeStep,
    steps_to_trial: usize,
    interval: usize,
    wins: usize,
}

impl Default for Interleaving {
    fn default() -> Self {
        Self { chosen: true, previous: DecodeStep::default(), steps_to_trial: 1, interval: 1, wins: 0 }
    }
}

impl Interleaving {
    /// Whether the next step interleaves several streams.
    pub fn get(&self) -> bool {
        self.chosen != (self.steps_to_trial == 0)
    }

    /// Takes the timing of a step that ran as [`get`](Self::get) said.
    pub fn record(&mut self, step: DecodeStep) {
        if self.steps_to_trial > 0 {
            self.steps_to_trial -= 1;
            self.previous = step;
            return;
        }
        self.wins = if step.beats(self.previous) { self.wins + 1 } else { 0 };
        if self.wins == WINS_TO_SWITCH {
            (self.chosen, self.wins, self.interval) = (!self.chosen, 0, STEPS_AFTER_SWITCH);
        } else if self.wins == 0 {
            self.interval = (BACKOFF * self.interval).min(MAX_STEPS);
        }
        self.steps_to_trial = if self.wins > 0 { 1 } else { self.interval };
    }
}
