//! Percentiles of recent latencies.

use std::collections::VecDeque;

use serde_json::{Value, json};

const MAX_SAMPLES: usize = 1024;

#[derive(Default)]
pub struct Latencies(VecDeque<f64>);

impl Latencies {
    pub fn record(&mut self, ms: f64) {
        self.0.truncate(MAX_SAMPLES - 1);
        self.0.push_front(ms);
    }

    /// Zeros if there have been none.
    pub fn to_json(&self) -> Value {
        // Non-negative floats sort in the same order as their bits.
        let mut sorted: Vec<u64> = self.0.iter().map(|ms| ms.max(0.0).to_bits()).collect();
        sorted.sort_unstable();
        let percentile = |percent: usize| {
            sorted
                .get((sorted.len() * percent).div_ceil(100).saturating_sub(1))
                .map_or(0.0, |&bits| f64::from_bits(bits))
        };
        json!({ "p50": percentile(50), "p95": percentile(95), "p99": percentile(99) })
    }
}
