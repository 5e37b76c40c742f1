//! The choice between one stream of weights and several in the CPU's matvec, on simulated timings.

use minnow_cpu::{DecodeStep, Interleaving};
use minnow_engine::random::Random;

/// The time of each of 2,000 steps, over the best possible. `ms_at(step)` is with one stream, and with several.
fn slowdowns(seed: u64, ms_at: impl Fn(usize) -> [f64; 2]) -> Vec<f64> {
    let mut interleaving = Interleaving::default();
    let mut random = Random::new(seed);
    let run = |step: usize| {
        let both = ms_at(step);
        let ms = both[usize::from(interleaving.get())];
        let noisy = ms * (0.9 + 0.2 * random.uniform());
        interleaving.record(DecodeStep { multiplies: 1_000_000 + 100 * step as u64, threads: 2, ms: noisy });
        ms / both[0].min(both[1])
    };
    (0..2000).map(run).collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[test]
fn the_faster_order_is_found_within_a_few_tokens_and_costs_little_to_keep() {
    for seed in 0..20 {
        for ms in [[12.0, 36.0], [20.0, 15.0]] {
            let slowdowns = slowdowns(seed, |_| ms);
            assert!(mean(&slowdowns[4..64]) < 1.02 && mean(&slowdowns) < 1.01, "{ms:?}");
        }
    }
}

#[test]
fn a_choice_made_while_a_browser_optimises_the_kernels_is_corrected() {
    for seed in 0..20 {
        // Neither order is faster at first.
        let level = slowdowns(seed, |step| if step < 5 { [100.0; 2] } else { [12.0, 36.0] });
        // Each step is faster than the last at first, so any trial wins.
        let warming = slowdowns(seed, |step| [20.0, 15.0].map(|ms| ms * f64::from(32 >> step.min(5))));
        assert!(mean(&level[140..]) < 1.01 && mean(&warming[140..]) < 1.01);
    }
}

#[test]
fn steps_that_differ_in_work_or_threads_are_not_compared() {
    let usual = DecodeStep { multiplies: 1000, threads: 1, ms: 10.0 };
    for (trial, switches) in [
        (DecodeStep { ms: 5.0, ..usual }, true),
        (DecodeStep { ms: 5.0, multiplies: 500, ..usual }, false),
        (DecodeStep { ms: 5.0, threads: 2, ..usual }, false),
    ] {
        let mut interleaving = Interleaving::default();
        for _ in 0..50 {
            interleaving.record(if interleaving.get() { usual } else { trial });
        }
        assert_eq!(interleaving.get(), !switches);
    }
}
