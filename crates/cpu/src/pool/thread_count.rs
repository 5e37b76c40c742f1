//! Chooses how many of a pool's threads to use, by timing the forward pass.
//!
//! A thread that is descheduled while it holds items stalls all the others, so on a busy device, or with more
//! threads than cores, fewer can be faster. Stalls are the reason to try fewer, and the time decides. A device
//! that has none is never experimented on.

/// Batches are compared only with others of as many rows. Those of this many or more count as alike.
const ROW_CLASSES: usize = 17;

/// A trial lasts this long, which is many of an operating system's time slices.
const TRIAL_MS: f64 = 80.0;
/// It ends sooner if it has lost this much time.
const MAX_LOSS_MS: f64 = 25.0;
/// Timings lose half their weight in about this much time.
const MEMORY_MS: f64 = 300.0;

/// Fewer threads are tried if there is a stall this often.
const MS_PER_STALL: f64 = 8.0;
/// In the long run, trials that fail take at most this share of the time.
const TRIAL_SHARE: f64 = 0.015;
const MAX_WAIT_MS: f64 = 4000.0;

/// The directions of a trial, as indexes.
const FEWER: usize = 0;
const MORE: usize = 1;

/// Some of a forward pass, as it was timed.
#[derive(Clone, Copy)]
pub struct Timing {
    pub rows: usize,
    pub multiplies: u64,
    pub ms: f64,
    /// How often a thread gave up spinning for another.
    pub stalls: usize,
}

/// Decaying sums of the timings with one number of threads.
#[derive(Default)]
struct History {
    /// For each class of batch, the milliseconds and the multiplies.
    classes: [[f64; 2]; ROW_CLASSES],
    ms: f64,
    stalls: f64,
}

impl History {
    fn record(&mut self, Timing { rows, multiplies, ms, stalls }: Timing) {
        let kept = MEMORY_MS / (MEMORY_MS + ms);
        self.classes.as_flattened_mut().iter_mut().for_each(|sum| *sum *= kept);
        let class = &mut self.classes[rows.min(ROW_CLASSES - 1)];
        *class = [class[0] + ms, class[1] + multiplies as f64];
        self.ms = kept * self.ms + ms;
        self.stalls = kept * self.stalls + stalls as f64;
    }

    /// The time that this work would have taken, if enough like it has been timed lately.
    fn predict(&self, timing: Timing) -> Option<f64> {
        let [ms, multiplies] = self.classes[timing.rows.min(ROW_CLASSES - 1)];
        (ms > 0.05 * self.ms).then(|| ms * timing.multiplies as f64 / multiplies)
    }
}

struct Trial {
    threads: usize,
    history: History,
    elapsed_ms: f64,
    /// Of the work that has a prediction: its time, and that prediction.
    actual_ms: f64,
    predicted_ms: f64,
}

pub struct ThreadCount {
    most: usize,
    chosen: usize,
    /// The milliseconds of work since all the threads were last chosen.
    reduced_ms: f64,
    history: History,
    trial: Option<Trial>,
    /// The milliseconds of work before fewer threads may be tried, and before more may.
    waits: [f64; 2],
    /// The timings of the last trial of fewer threads, if it failed.
    of_fewer: Option<History>,
}

impl ThreadCount {
    pub fn new(most: usize) -> Self {
        Self {
            most,
            chosen: most,
            reduced_ms: 0.0,
            history: History::default(),
            trial: None,
            waits: [TRIAL_MS; 2],
            of_fewer: None,
        }
    }

    /// How many threads to use now.
    pub fn get(&self) -> usize {
        self.trial.as_ref().map_or(self.chosen, |trial| trial.threads)
    }

    /// Takes the timing of some work on [that many](Self::get) threads.
    pub fn record(&mut self, timing: Timing) {
        if timing.multiplies == 0 {
            return;
        }
        self.reduced_ms = if self.chosen < self.most { self.reduced_ms + timing.ms } else { 0.0 };
        let Some(trial) = &mut self.trial else {
            self.history.record(timing);
            self.waits = self.waits.map(|wait| wait - timing.ms);
            // A trial just as the device got busy lost to timings from before that.
            let now = self.history.predict(timing);
            let is_faster_by_now =
                |fewer: &mut History| fewer.predict(timing).is_some_and(|ms| now > Some(1.2 * ms));
            if self.of_fewer.take_if(is_faster_by_now).is_some() {
                self.waits[FEWER] = 0.0;
            }
            self.trial = self.next_to_try().map(|threads| Trial {
                threads,
                history: History::default(),
                elapsed_ms: 0.0,
                actual_ms: 0.0,
                predicted_ms: 0.0,
            });
            return;
        };
        trial.history.record(timing);
        trial.elapsed_ms += timing.ms;
        if let Some(predicted) = self.history.predict(timing) {
            trial.actual_ms += timing.ms;
            trial.predicted_ms += predicted;
        }
        let is_over = |trial: &mut Trial| {
            trial.elapsed_ms >= TRIAL_MS || trial.actual_ms - trial.predicted_ms >= MAX_LOSS_MS
        };
        if let Some(trial) = self.trial.take_if(is_over) {
            self.judge(trial);
        }
    }

    fn next_to_try(&self) -> Option<usize> {
        let stalls_often = self.history.stalls * MS_PER_STALL > self.history.ms;
        if self.chosen > 1 && stalls_often && self.waits[FEWER] <= 0.0 {
            Some(self.chosen.div_ceil(2))
        } else {
            (self.chosen < self.most && self.waits[MORE] <= 0.0)
                .then(|| (self.chosen + self.chosen.div_ceil(2)).min(self.most))
        }
    }

    fn judge(&mut self, trial: Trial) {
        let direction = if trial.threads > self.chosen { MORE } else { FEWER };
        let loss_ms = trial.actual_ms - trial.predicted_ms;
        let wait_after = |loss_ms: f64| (loss_ms / TRIAL_SHARE).clamp(4.0 * TRIAL_MS, MAX_WAIT_MS);
        if trial.predicted_ms == 0.0 {
            // The batches changed, so nothing could be compared.
            self.waits[direction] = TRIAL_MS;
        } else if loss_ms < 0.0 {
            // It may go on in this direction at once. The way back is as if that had been tried, and had failed.
            self.waits = [wait_after(-loss_ms.max(-MAX_LOSS_MS)); 2];
            self.waits[direction] = 0.0;
            self.chosen = trial.threads;
            self.history = trial.history;
            self.of_fewer = None;
        } else {
            self.waits[direction] = wait_after(loss_ms);
            if direction == FEWER {
                self.of_fewer = Some(trial.history);
            }
        }
        // A core is often taken only briefly, as by a browser that optimises the kernels just after a load. So more
        // threads are tried with exponential backoff.
        self.waits[MORE] = self.waits[MORE].min(self.reduced_ms.max(TRIAL_MS));
    }
}
