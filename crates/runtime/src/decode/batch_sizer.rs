//! Uses measured batch times to choose the chunk size for chunked prefill, and how many decode steps to keep
//! queued on a GPU.

use std::collections::VecDeque;

use minnow_engine::limits::{MAX_CHAINED_BATCHES, MAX_PREFILL_ROWS};

/// The default chunk. An abort loses the one in progress, and a page aborts at every keystroke.
pub const CPU_PREFILL_ROWS: usize = 32;
const MIN_PREFILL_ROWS: usize = 8;

/// While any sequence is decoding, prefill gets about this much time in each step.
const SHARED_STEP_MS: f64 = 100.0;
/// Bounds a GPU step, since an abort or a new request waits for it.
const GPU_STEP_MS: f64 = 250.0;
/// A GPU multiplies rows in tiles of this many, so fewer take as long.
const GPU_TILE_ROWS: usize = 32;

pub struct BatchSizer {
    is_gpu: bool,
    cpu_rows: usize,
    ms_per_prefill_row: f64,
    /// The times between the most recent chained decode steps, newest first.
    decode_intervals: VecDeque<f64>,
}

impl BatchSizer {
    pub fn new(is_gpu: bool, cpu_rows: usize) -> Self {
        Self { is_gpu, cpu_rows, ms_per_prefill_row: SHARED_STEP_MS, decode_intervals: VecDeque::new() }
    }

    /// Forgets the timings, for another back end.
    pub fn reset(&mut self, is_gpu: bool) {
        *self = Self::new(is_gpu, self.cpu_rows);
    }

    pub fn record(&mut self, rows: usize, is_chained: bool, ms: f64) {
        if is_chained {
            self.decode_intervals.truncate(2 * MAX_CHAINED_BATCHES);
            self.decode_intervals.push_front(ms);
        } else if rows >= MIN_PREFILL_ROWS {
            self.ms_per_prefill_row =
                ms / if self.is_gpu { rows.next_multiple_of(GPU_TILE_ROWS) } else { rows } as f64;
        }
    }

    /// The most prompt tokens to put in the next batch.
    pub fn prefill_rows(&self, is_decoding: bool) -> usize {
        let rows_in = |ms: f64| (ms / self.ms_per_prefill_row) as usize;
        match (self.is_gpu, is_decoding) {
            (false, false) => self.cpu_rows,
            (false, true) => rows_in(SHARED_STEP_MS).max(MIN_PREFILL_ROWS).min(self.cpu_rows),
            (true, _) => {
                let rows = rows_in(if is_decoding { SHARED_STEP_MS } else { GPU_STEP_MS });
                (rows - rows % GPU_TILE_ROWS).clamp(GPU_TILE_ROWS, MAX_PREFILL_ROWS)
            }
        }
    }

    /// The most tokens to put in a search model's next batch. Such a model is often so small that the default
    /// chunk would spend much of its time outside the matrices.
    pub fn pooled_rows(&self) -> usize {
        self.prefill_rows(false).max((SHARED_STEP_MS / self.ms_per_prefill_row) as usize)
    }

    /// How many batches to keep in flight: enough to outlast the longest recent wait. That is three where
    /// results come back promptly. Where they come in bursts, as in Firefox, it grows until the GPU is never
    /// idle.
    pub fn chain_length(&self) -> usize {
        let (longest, total) = self
            .decode_intervals
            .iter()
            .fold((0f64, 0.0), |(longest, total), &interval| (longest.max(interval), total + interval));
        let tokens_in_longest = longest * self.decode_intervals.len() as f64 / f64::max(total, 1e-3);
        (2 + (1.5 * tokens_in_longest) as usize).min(MAX_CHAINED_BATCHES)
    }
}
