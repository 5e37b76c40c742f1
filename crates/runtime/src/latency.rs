//! Percentiles of recent waits.

use std::collections::VecDeque;

use serde_json::{Value, json};

const KEPT: usize = 1024;

#[derive(Default)]
pub struct Latencies(VecDeque<f64>);

impl Latencies {
    pub fn record(&mut self, ms: f64) {
        self.0.truncate(KEPT - 1);
        self.0.push_front(ms);
    }

    /// Zeros if there have been none.
    pub fn to_json(&self) -> Value {
        // The bits of positive floats are in their order.
        let mut sorted: Vec<u64> = self.0.iter().map(|ms| ms.max(0.0).to_bits()).collect();
        sorted.sort_unstable();
        let at = |percent: usize| {
            sorted
                .get((sorted.len() * percent).div_ceil(100).saturating_sub(1))
                .map_or(0.0, |&bits| f64::from_bits(bits))
        };
        json!({ "p50": at(50), "p95": at(95), "p99": at(99) })
    }
}
