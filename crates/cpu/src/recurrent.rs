//! Each sequence's recurrent state, and the parallel loops of the operations that use it: convolutions, Gated
//! DeltaNet, Mamba's selective scan and RWKV-7's recurrence. All take a sequence's rows in order.

use std::{array, f32::consts::LOG2_E, ops::Range, ptr, slice};

use minnow_engine::{
    Result,
    activation::{Activation, softplus},
    batch::{Batch, BlockTable},
    spec::{self, Conv1d, ConvKind, DeltaRule, SelectiveScan, Wkv7},
};

use crate::{
    Isa, Pool,
    kernels::{
        PANEL,
        recurrent::{CausalConvStep, DeltaNetStep, ScanStep, Wkv7Step},
        rowwise::{Activate, Norm},
    },
    memory::Rows,
    weights::Weights,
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

    /// Calls `body` in parallel for each of `parts` of each sequence, with the sequence's rows and the part's index.
    fn for_parts(
        pool: &mut Pool,
        batch: &Batch,
        parts: usize,
        grain: usize,
        body: &(dyn Fn(&BlockTable, Range<usize>, usize) + Sync),
    ) {
        let sequences = batch.sequence_rows();
        pool.for_each(sequences.len() * parts, grain, &|items, _| {
            for item in items {
                let (block_table, rows) = &sequences[item / parts];
                body(block_table, rows.clone(), item % parts);
            }
        });
    }

    /// A depthwise convolution. input, out: `[rows, width]`. They may be the same buffer.
    pub fn conv1d(
        &self,
        pool: &mut Pool,
        batch: &Batch,
        layer: usize,
        conv: Conv1d,
        weights: &Weights,
        [input, out]: [&Rows; 2],
    ) {
        let strips = out.width.div_ceil(STRIP_CHANNELS);
        let history_rows = conv.kernel_size - 1;
        Self::for_parts(pool, batch, strips, (8 / batch.rows.len()).max(1), &|block_table, rows, strip| {
            let first = strip * STRIP_CHANNELS;
            let columns = first..out.width.min(first + STRIP_CHANNELS);
            let bias = conv.bias.map_or(&[][..], |bias| &weights.vector(bias)[first..]);
            let weights = &weights.vector(conv.weight)[first..];
            // SAFETY: each strip of each sequence goes to one thread, no two sequences write one state, and no
            // two live slices are of the same row.
            unsafe {
                let history =
                    self.resume(block_table, layer, history_rows * first..history_rows * columns.end);
                let strip_of = |row| out.columns_mut(row, columns.clone());
                let mut step = |values: &mut [f32]| {
                    self.isa.run(CausalConvStep { values, history, weights, tap_stride: out.width, bias });
                };
                // A centred convolution is a causal one whose results come a token late.
                let is_centred = conv.kind == ConvKind::Centred;
                for row in rows.clone() {
                    if !ptr::eq(input, out) {
                        strip_of(row).copy_from_slice(&input.row(row)[columns.clone()]);
                    }
                    step(strip_of(row));
                    if is_centred && row > rows.start {
                        strip_of(row - 1).copy_from_slice(strip_of(row));
                    }
                }
                if is_centred {
                    let last = strip_of(rows.end - 1);
                    last.fill(0.0);
                    step(last);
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
        let floats = rule.head_size * rule.head_size;
        assert!(buffers[..3].iter().all(|&input| !ptr::eq(input, out)), "the buffers must differ");
        // SAFETY: each head of each sequence goes to one thread, and no two sequences write one state.
        Self::for_parts(pool, batch, rule.value_heads, 1, &|block_table, rows, head| unsafe {
            let state = self.resume(block_table, layer, head * floats..(head + 1) * floats);
            for row in rows {
                self.isa.run(DeltaNetStep {
                    state,
                    inputs: rule.columns(head).map(|first| &qkv.row(row)[first..][..rule.head_size]),
                    decay_factor: DeltaRule::decay_factor(decay_rates[head], decay.row(row)[head]),
                    beta: beta.row(row)[head],
                    out: out.columns_mut(row, head * rule.head_size..(head + 1) * rule.head_size),
                });
            }
        });
    }

    /// Mamba's selective scan. `buffers` are x, dt, B, C and the output, and `firsts` are where B and C start
    /// in theirs: see [`Op::SelectiveScan`](minnow_engine::plan::Op::SelectiveScan).
    pub fn selective_scan(
        &self,
        pool: &mut Pool,
        batch: &Batch,
        layer: usize,
        scan: SelectiveScan,
        [a, d]: [&[f32]; 2],
        (buffers, firsts): ([&Rows; 5], [usize; 2]),
    ) {
        let [x, dt, b, c, out] = buffers;
        assert!(buffers[..4].iter().all(|&input| !ptr::eq(input, out)), "the buffers must differ");
        let floats = PANEL * scan.state_size;
        Self::for_parts(pool, batch, scan.channels() / PANEL, 4, &|block_table, rows, panel| {
            let first = panel * PANEL;
            let head = first / scan.head_size;
            let own_floats = panel * floats..(panel + 1) * floats;
            let [b_first, c_first] = firsts.map(|column| column + scan.group_start(first));
            let head_rate = [a[head].abs()];
            let rates = if scan.has_rate_per_state() { &a[own_floats.clone()] } else { &head_rate };
            let d: [f32; PANEL] = array::from_fn(|channel| d[(first + channel) / scan.head_size]);
            // SAFETY: each panel of each sequence goes to one thread, and no two sequences write one state.
            unsafe {
                let state = self.resume(block_table, layer, own_floats);
                for row in rows {
                    let dt = &dt.row(row)[head..];
                    let step = match scan.has_rate_per_state() {
                        true => array::from_fn(|channel| softplus(dt[channel])),
                        false => [softplus(dt[0]); PANEL],
                    };
                    let out = out.columns_mut(row, first..first + PANEL);
                    out.copy_from_slice(&d);
                    let [x, b, c] =
                        [(x, first), (b, b_first), (c, c_first)].map(|(buffer, at)| &buffer.row(row)[at..]);
                    self.isa.run(ScanStep { state, x, step, rates, b, c, out });
                }
            }
        });
    }

    /// RWKV-7's recurrence, whose result replaces `receptance`. `weights` are [`Wkv7::weights`], and `inputs` are
    /// the key, the value, the decay and the learning rate. All have a column for each of `heads × HEAD_SIZE`.
    pub fn wkv7(
        &self,
        pool: &mut Pool,
        batch: &Batch,
        layer: usize,
        weights: [&[f32]; 5],
        receptance: &Rows,
        inputs: [&Rows; 4],
    ) {
        const SIZE: usize = Wkv7::HEAD_SIZE;
        assert!(inputs.iter().all(|&input| !ptr::eq(input, receptance)), "the buffers must differ");
        let norm = spec::Norm { is_layer_norm: true, ..spec::Norm::rms(SIZE, Wkv7::NORM_EPSILON) };
        let coefficients = Activation::Sigmoid.coefficients();
        // SAFETY: each head of each sequence goes to one thread, and no two sequences write one state.
        Self::for_parts(pool, batch, receptance.width / SIZE, 1, &|block_table, rows, head| unsafe {
            let state = self.resume(block_table, layer, head * SIZE * SIZE..(head + 1) * SIZE * SIZE);
            let [removal_key, replacement_key, bonus, norm_weight, norm_bias] =
                weights.map(|weight| &weight.as_chunks::<SIZE>().0[head]);
            for row in rows {
                let [mut key, value, mut log_decay, mut rate] =
                    inputs.map(|buffer| buffer.row(row).as_chunks::<SIZE>().0[head]);
                let out = &mut receptance
                    .columns_mut(row, head * SIZE..(head + 1) * SIZE)
                    .as_chunks_mut::<SIZE>()
                    .0[0];
                for values in [&mut log_decay, &mut rate] {
                    self.isa.run(Activate { values, coefficients, multiplier: None });
                }
                let mut removed: [f32; SIZE] = array::from_fn(|at| key[at] * removal_key[at]);
                let squared_length = removed.iter().map(|x| x * x).sum::<f32>();
                let scale = squared_length.max(Wkv7::MIN_SQUARED_LENGTH).sqrt().recip();
                let mut replaced = [0.0; SIZE];
                for at in 0..SIZE {
                    removed[at] *= scale;
                    replaced[at] = -removed[at] * rate[at];
                    key[at] *= 1.0 + (rate[at] - 1.0) * replacement_key[at];
                    log_decay[at] *= -Wkv7::DECAY_SCALE * LOG2_E;
                }
                let bonus: f32 = (0..SIZE).map(|at| out[at] * key[at] * bonus[at]).sum();
                *out = self.isa.run(Wkv7Step {
                    state,
                    receptance: out,
                    key: &key,
                    value: &value,
                    log_decay: &log_decay,
                    removed: &removed,
                    replaced: &replaced,
                });
                self.isa.run(Norm { values: out, norm, weight: Some(norm_weight), bias: Some(norm_bias) });
                out.iter_mut().zip(value).for_each(|(out, value)| *out += bonus * value);
            }
        });
    }
}
