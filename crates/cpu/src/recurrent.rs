//! Each sequence's recurrent state, and the parallel loops of the operations that use it: the depthwise
//! causal convolution and the Gated DeltaNet recurrence. Both take a sequence's rows in order.

use std::{ops::Range, slice};

use minnow_engine::{
    Result,
    batch::{Batch, BlockTable},
    spec::DeltaRule,
};

use crate::{
    Isa, Pool,
    kernels::recurrent::{CausalConvStep, DeltaNetStep},
    memory::Rows,
};

/// The channels of a convolution that a thread takes at once: a strip.
const STRIP_CHANNELS: usize = 512;

pub struct RecurrentStates {
    isa: Isa,
    /// Where each layer's floats start in a state, and then the end of the last.
    starts: Vec<usize>,
    /// Each state is a single row, with the floats of every layer.
    states: Vec<Rows>,
}

impl RecurrentStates {
    pub fn new(isa: Isa, layers: &[usize]) -> Self {
        let mut starts = vec![0usize];
        // If a sum saturates, a state is too large to allocate.
        layers.iter().for_each(|floats| {
            starts.push(starts[starts.len() - 1].saturating_add(*floats).min(usize::MAX / 2))
        });
        Self { isa, starts, states: Vec::new() }
    }

    fn floats(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    pub fn reserve(&mut self, count: usize) -> Result<()> {
        while self.floats() > 0 && self.states.len() < count {
            let mut state = Rows::new(self.floats())?;
            state.reserve(1)?;
            self.states.push(state);
        }
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        4 * self.floats() as u64 * self.states.len() as u64
    }

    /// The bytes of a state, in every layer.
    pub fn regions(&mut self, state: usize) -> Result<Vec<&mut [u8]>> {
        self.reserve(state + 1)?;
        // SAFETY: `self` is borrowed exclusively while the slice lives, and any bytes make floats.
        let bytes = |row: &Rows| unsafe { slice::from_raw_parts_mut(row.at(0, 1).cast(), 4 * row.width) };
        Ok(self.states.get(state).map(bytes).into_iter().collect())
    }

    /// A range of a layer's floats in the sequence's output state, initialised from its input state, or with
    /// zeros if it has none.
    ///
    /// # Safety
    /// Nothing else uses those floats of either state while the slice lives, except to read the earlier one.
    #[expect(clippy::mut_from_ref, reason = "threads share the states and take a part each")]
    unsafe fn resume(&self, block_table: &BlockTable, layer: usize, floats: Range<usize>) -> &mut [f32] {
        let floats = self.starts[layer] + floats.start..self.starts[layer] + floats.end;
        // SAFETY: the caller's promise; and `before` and `after` are different states.
        unsafe {
            let after = self.states[block_table.state_out as usize].columns_mut(0, floats.clone());
            match block_table.state_in {
                None => after.fill(0.0),
                Some(before) if before == block_table.state_out => {}
                Some(before) => after.copy_from_slice(&self.states[before as usize].row(0)[floats]),
            }
            after
        }
    }

    /// Depthwise causal convolution, in place. buffer: `[rows, width]`; weights: `[kernel_size, width]`.
    pub fn causal_conv(&self, pool: &mut Pool, batch: &Batch, layer: usize, buffer: &Rows, weights: &[f32]) {
        let sequences = batch.sequence_rows();
        let strips = buffer.width.div_ceil(STRIP_CHANNELS);
        let history_rows = weights.len() / buffer.width - 1;
        pool.for_each(sequences.len() * strips, (8 / batch.rows.len()).max(1), &|items, _| {
            for ((block_table, rows), first) in
                items.map(|item| (&sequences[item / strips], item % strips * STRIP_CHANNELS))
            {
                let columns = first..buffer.width.min(first + STRIP_CHANNELS);
                // SAFETY: each strip of each sequence goes to one thread, and no two sequences write one state.
                unsafe {
                    let history = self.resume(
                        block_table,
                        layer,
                        history_rows * columns.start..history_rows * columns.end,
                    );
                    for row in rows.clone() {
                        let values = buffer.columns_mut(row, columns.clone());
                        self.isa.run(CausalConvStep {
                            values,
                            history,
                            weights: &weights[first..],
                            tap_stride: buffer.width,
                        });
                    }
                }
            }
        });
    }

    /// Gated DeltaNet recurrence. `buffers` are qkv: `[rows, (2 × key_heads + value_heads) × head_size]`;
    /// decay and beta: `[rows, value_heads]`; and out: `[rows, value_heads × head_size]`.
    pub fn gated_delta_net(
        &self,
        pool: &mut Pool,
        batch: &Batch,
        layer: usize,
        rule: DeltaRule,
        decay_rates: &[f32],
        buffers: [&Rows; 4],
    ) {
        let [qkv, decay, beta, out] = buffers;
        let sequences = batch.sequence_rows();
        let floats = rule.head_size * rule.head_size;
        assert!(buffers[..3].iter().all(|&input| !std::ptr::eq(input, out)), "the buffers must differ");
        pool.for_each(sequences.len() * rule.value_heads, 1, &|items, _| {
            for ((block_table, rows), head) in
                items.map(|item| (&sequences[item / rule.value_heads], item % rule.value_heads))
            {
                // SAFETY: each head of each sequence goes to one thread, and no two sequences write one state.
                unsafe {
                    let state = self.resume(block_table, layer, head * floats..(head + 1) * floats);
                    for row in rows.clone() {
                        self.isa.run(DeltaNetStep {
                            state,
                            inputs: rule.columns(head).map(|first| &qkv.row(row)[first..][..rule.head_size]),
                            decay_factor: DeltaRule::decay_factor(decay_rates[head], decay.row(row)[head]),
                            beta: beta.row(row)[head],
                            out: out.columns_mut(row, head * rule.head_size..(head + 1) * rule.head_size),
                        });
                    }
                }
            }
        });
    }
}
