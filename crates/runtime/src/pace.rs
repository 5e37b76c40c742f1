//! Learns from the time that batches take how large the next may be, and how many to keep under way.

use std::collections::VecDeque;

use minnow_engine::{backend::MAX_CHAIN, scheduler::MAX_PROMPT_ROWS};

/// More would share each unpacking further, but no longer fit the second cache.
pub const CPU_PROMPT_ROWS: usize = 128;
const MIN_PROMPT_ROWS: usize = 8;

/// While a stream is running, prompts get about this long of each step.
const SHARED_STEP_MS: f64 = 100.0;
/// A GPU cannot be interrupted: the page draws with it too, and a watchdog resets it after two seconds.
const GPU_STEP_MS: f64 = 250.0;
/// A GPU multiplies rows in tiles of this many, so fewer take as long.
const GPU_TILE_ROWS: usize = 32;

pub struct Pace {
    is_gpu: bool,
    ms_per_prompt_row: f64,
    /// The times between the latest tokens of chains.
    gaps: VecDeque<f64>,
}

impl Pace {
    pub fn new(is_gpu: bool) -> Self {
        Self { is_gpu, ms_per_prompt_row: SHARED_STEP_MS, gaps: VecDeque::new() }
    }

    pub fn record(&mut self, rows: usize, is_chained: bool, ms: f64) {
        if is_chained {
            self.gaps.truncate(2 * MAX_CHAIN);
            self.gaps.push_front(ms);
        } else if rows >= MIN_PROMPT_ROWS {
            self.ms_per_prompt_row =
                ms / if self.is_gpu { rows.next_multiple_of(GPU_TILE_ROWS) } else { rows } as f64;
        }
    }

    pub fn prompt_rows(&self, is_decoding: bool) -> usize {
        let rows_in = |ms: f64| (ms / self.ms_per_prompt_row) as usize;
        match (self.is_gpu, is_decoding) {
            (false, false) => CPU_PROMPT_ROWS,
            (false, true) => rows_in(SHARED_STEP_MS).clamp(MIN_PROMPT_ROWS, CPU_PROMPT_ROWS),
            (true, _) => {
                let rows = rows_in(if is_decoding { SHARED_STEP_MS } else { GPU_STEP_MS });
                (rows - rows % GPU_TILE_ROWS).clamp(GPU_TILE_ROWS, MAX_PROMPT_ROWS)
            }
        }
    }

    /// Enough batches to outlast the longest recent wait. That is three where results come back at once. Where
    /// they come in bursts, as in Firefox, the chain grows until the GPU is never idle.
    pub fn chain_length(&self) -> usize {
        let (longest, total) =
            self.gaps.iter().fold((0f64, 0.0), |(longest, total), &gap| (longest.max(gap), total + gap));
        let tokens_in_longest = longest * self.gaps.len() as f64 / f64::max(total, 1e-3);
        (2 + (1.5 * tokens_in_longest) as usize).min(MAX_CHAIN)
    }
}
