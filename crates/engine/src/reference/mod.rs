//! The scalar back end. It defines each operation, and every other back end is tested against it.

mod mixers;

use alloc::{vec, vec::Vec};
use core::{
    ops::Range,
    task::{Poll, Waker},
};

use crate::{
    Result,
    adapter::Adaptation,
    backend::{Backend, Batch},
    format::PART,
    pages::PAGE_TOKENS,
    plan::{BufferId, Op, Plan},
    spec::{Experts, Norm},
    try_filled,
    weights::WeightId,
};

type Matrix = Vec<Vec<f32>>;

pub struct Reference {
    /// Rounds the inputs of quantised products to int8, as the CPU does. Layers amplify that rounding.
    pub rounds_activations: bool,
    plan: Plan,
    weights: Vec<Vec<u8>>,
    buffers: Vec<Matrix>,
    /// For each layer and each slot of each page, the key and the value.
    caches: Vec<Vec<[Vec<f32>; 2]>>,
    /// For each layer, every state.
    states: Vec<Matrix>,
    batch: Batch,
}

impl Reference {
    pub fn new(plan: Plan) -> Result<Self> {
        let storage =
            plan.weights.iter().map(|weight| try_filled(0, weight.row_bytes().saturating_mul(weight.rows)));
        Ok(Self {
            rounds_activations: false,
            weights: storage.collect::<Result<_>>()?,
            buffers: vec![Vec::new(); plan.buffers.len()],
            caches: vec![Vec::new(); plan.caches.len()],
            states: vec![Vec::new(); plan.states.len()],
            batch: Batch::default(),
            plan,
        })
    }

    fn weight_row(&self, id: WeightId, row: usize) -> Vec<f32> {
        let weight = self.plan.weights[id];
        let mut values = vec![0.0; weight.columns];
        weight.kind.decode(&self.weights[id][row * weight.row_bytes()..][..weight.row_bytes()], &mut values);
        values
    }

    /// A buffer's rows, one after another.
    pub fn buffer(&self, id: BufferId) -> Vec<f32> {
        self.buffers[id].concat()
    }

    /// Runs one operation on the batch that was submitted.
    pub fn execute(&mut self, op: Op) {
        match op {
            Op::Embed { table, index, out } => {
                let rows = self.batch.rows.iter().map(|row| self.weight_row(table, index.of(row)));
                self.buffers[out] = rows.collect();
            }
            Op::Receive { index, out } => {
                let rows = self.batch.inputs[index].chunks(self.plan.buffers[out]);
                self.buffers[out] = rows.map(<[f32]>::to_vec).collect();
            }
            Op::Norm { input, norm, out } => {
                self.buffers[out] = self.buffers[input].iter().map(|row| self.normalise(row, norm)).collect();
            }
            Op::MatMul { input, weight, bias, out } => {
                self.buffers[out] =
                    self.multiply(self.buffers[input].clone(), weight, 0..self.plan.weights[weight].rows);
                if let Some(bias) = bias.map(|bias| self.weight_row(bias, 0)) {
                    self.update(out, |_, column, x| x + bias[column]);
                }
            }
            Op::Adapt { input, adaptation: Adaptation { adapter, down, up, scale, .. }, sum } => {
                let multiply =
                    |input, weight: WeightId| self.multiply(input, weight, 0..self.plan.weights[weight].rows);
                let change = multiply(multiply(self.buffers[input].clone(), down), up);
                let has_it: Vec<_> =
                    self.batch.rows.iter().map(|row| self.batch.adapter(row) == adapter).collect();
                self.update(
                    sum,
                    |row, column, x| if has_it[row] { x + scale * change[row][column] } else { x },
                );
            }
            Op::Rope { buffer, head_size, rope } => {
                let frequencies = rope.frequencies(rope.divisors.map(|id| self.weight_row(id, 0)).as_deref());
                for (x, row) in self.buffers[buffer].iter_mut().zip(&self.batch.rows) {
                    let rotations: Vec<_> =
                        frequencies.iter().map(|&each| rope.rotation(each, row.position)).collect();
                    x.chunks_mut(head_size).for_each(|head| rope.rotate(head, &rotations));
                }
            }
            Op::CacheWrite { cache, key, value } => {
                for (index, row) in self.batch.rows.iter().enumerate() {
                    let (page, slot) =
                        self.batch.locate(row.sequence, row.position as usize, self.plan.caches[cache].reach);
                    let mut stored = [key, value].map(|buffer| self.buffers[buffer][index].clone());
                    let heads =
                        stored.iter_mut().flat_map(|row| row.chunks_mut(self.plan.caches[cache].heads.size));
                    heads.for_each(|head| self.plan.cache_type.round(head));
                    self.caches[cache][page * PAGE_TOKENS + slot] = stored;
                }
            }
            Op::KeepOutputRows => {
                for &buffer in &self.plan.kept {
                    let mut rows = self.batch.rows.iter();
                    self.buffers[buffer].retain(|_| rows.next().is_some_and(|row| row.wants_logits));
                }
                self.batch.rows.retain(|row| row.wants_logits);
            }
            Op::Attention { cache, query, scores, out } => {
                let rows = self.batch.rows.iter().zip(&self.buffers[query]);
                self.buffers[out] = rows.map(|(row, query)| self.attend(cache, scores, row, query)).collect();
            }
            Op::Activate { buffer, activation, times } => {
                let times = times.map(|(times, first)| (self.buffers[times].clone(), first));
                let factor = |row: usize, column| {
                    times.as_ref().map_or(1.0, |(times, first)| times[row][first + column])
                };
                self.update(buffer, |row, column, x| activation.of(x) * factor(row, column));
            }
            Op::Add { input, factor, sum } => {
                let input = self.buffers[input].clone();
                self.update(sum, |row, column, x| x + factor * input[row][column]);
            }
            Op::Scale { buffer, by } => {
                let factor = self.weight_row(by, 0)[0];
                self.update(buffer, |_, _, x| factor * x);
            }
            Op::Convolve { state, buffer, taps } => self.convolve(state, buffer, taps),
            Op::Recur { state, mixed, decay, strength, rule, out } => {
                self.buffers[out] = self.recur(state, [mixed, decay, strength], rule);
            }
            Op::Experts { input, scores, experts, out } => {
                let rows = self.buffers[input].iter().zip(&self.buffers[scores]);
                self.buffers[out] = rows.map(|(row, scores)| self.consult(row, scores, experts)).collect();
            }
        }
    }

    /// Replaces each value with a function of its row, its column and itself.
    fn update(&mut self, buffer: BufferId, function: impl Fn(usize, usize, f32) -> f32) {
        for (row, values) in self.buffers[buffer].iter_mut().enumerate() {
            values.iter_mut().enumerate().for_each(|(column, x)| *x = function(row, column, *x));
        }
    }

    fn normalise(&self, row: &[f32], norm: Norm) -> Vec<f32> {
        let vector =
            |id: Option<WeightId>, absent| id.map_or(vec![absent; norm.size], |id| self.weight_row(id, 0));
        let (gains, bias, mut out) = (vector(norm.gains, 1.0), vector(norm.bias, 0.0), Vec::new());
        for run in row.chunks(norm.size) {
            let mean = if norm.is_centred { dot(run, &vector(None, 1.0)) / norm.size as f32 } else { 0.0 };
            let run: Vec<f32> = run.iter().map(|x| x - mean).collect();
            let scale = libm::sqrtf(dot(&run, &run) / norm.size as f32 + norm.epsilon).recip();
            out.extend((0..norm.size).map(|at| run[at] * scale * gains[at] + bias[at]));
        }
        out
    }

    fn multiply(&self, mut inputs: Matrix, weight: WeightId, rows: Range<usize>) -> Matrix {
        if self.rounds_activations && self.plan.weights[weight].kind.block().0 > 1 {
            inputs.iter_mut().flat_map(|x| x.chunks_mut(PART)).for_each(round_to_int8);
        }
        let mut products = vec![Vec::new(); inputs.len()];
        for row in rows {
            let weights = self.weight_row(weight, row);
            products.iter_mut().zip(&inputs).for_each(|(y, x)| y.push(dot(&weights, x)));
        }
        products
    }

    fn consult(&self, row: &[f32], scores: &[f32], experts: Experts) -> Vec<f32> {
        let mut out = vec![0.0; row.len()];
        for (expert, share) in experts.route(scores) {
            let multiply = |input: Vec<f32>, weight: WeightId| {
                let rows = self.plan.weights[weight].rows / experts.count;
                self.multiply(vec![input], weight, expert * rows..(expert + 1) * rows).concat()
            };
            let [gate, up] = [experts.gate, experts.up].map(|weight| multiply(row.to_vec(), weight));
            let hidden = gate.iter().zip(up).map(|(&gate, up)| experts.activation.of(gate) * up).collect();
            out.iter_mut().zip(multiply(hidden, experts.down)).for_each(|(out, x)| *out += share * x);
        }
        out
    }
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(&x, &y)| f64::from(x) * f64::from(y)).sum::<f64>() as f32
}

fn round_to_int8(part: &mut [f32]) {
    let step = part.iter().fold(f32::MIN_POSITIVE, |largest, x| largest.max(x.abs())) / 127.0;
    part.iter_mut().for_each(|x| *x = libm::rintf(*x / step) * step);
}

impl Backend for Reference {
    fn load(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        let start = first_row * self.plan.weights[weight].row_bytes();
        self.weights[weight][start..start + bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        let size = batch.spanned();
        let slots = size.pages.max(size.window_pages) * PAGE_TOKENS;
        self.caches.iter_mut().for_each(|cache| cache.resize(slots.max(cache.len()), Default::default()));
        for (states, &floats) in self.states.iter_mut().zip(&self.plan.states) {
            states.resize(size.states.max(states.len()), vec![0.0; floats]);
        }
        self.batch = batch;
        Ok(())
    }

    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        if !self.batch.rows.is_empty() {
            (0..self.plan.ops.len()).for_each(|index| self.execute(self.plan.ops[index]));
        }
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        &mut self.buffers[self.plan.logits][output]
    }

    fn handover(&self) -> Vec<Vec<f32>> {
        self.plan.handover.iter().map(|&buffer| self.buffer(buffer)).collect()
    }

    fn cache_bytes(&self) -> u64 {
        let stored = self.caches.iter().flatten().flatten().chain(self.states.iter().flatten());
        stored.map(|values| size_of_val(&values[..]) as u64).sum()
    }
}
