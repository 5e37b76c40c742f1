//! The scalar back end. It defines each operation, and every other back end is tested against it.

use alloc::{vec, vec::Vec};
use core::task::{Poll, Waker};

use half::f16;

use crate::{
    Result,
    backend::{Backend, Batch, Row},
    format::PART,
    pages::PAGE_TOKENS,
    plan::{BufferId, Op, Plan},
    rope, try_filled,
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
            Op::Embed { table, out } => {
                self.buffers[out] =
                    self.batch.rows.iter().map(|row| self.weight_row(table, row.token as usize)).collect();
            }
            Op::Receive { index, out } => {
                let rows = self.batch.inputs[index].chunks(self.plan.buffers[out]);
                self.buffers[out] = rows.map(<[f32]>::to_vec).collect();
            }
            Op::Norm { input, norm, out } => {
                let gains = self.weight_row(norm.weight, 0);
                let normalise = |x: &Vec<f32>| {
                    let scale = libm::sqrtf(dot(x, x) / x.len() as f32 + norm.epsilon).recip();
                    x.iter().zip(&gains).map(|(x, gain)| x * scale * gain).collect()
                };
                self.buffers[out] = self.buffers[input].iter().map(normalise).collect();
            }
            Op::MatMul { input, weight, out } => {
                let mut inputs = self.buffers[input].clone();
                if self.rounds_activations && self.plan.weights[weight].kind.block().0 > 1 {
                    inputs.iter_mut().flat_map(|x| x.chunks_mut(PART)).for_each(round_to_int8);
                }
                let mut products = vec![Vec::new(); self.batch.rows.len()];
                for row in 0..self.plan.weights[weight].rows {
                    let weights = self.weight_row(weight, row);
                    products.iter_mut().zip(&inputs).for_each(|(y, x)| y.push(dot(&weights, x)));
                }
                self.buffers[out] = products;
            }
            Op::Rope { buffer, head_size, rope } => {
                let frequencies = rope.frequencies(rope.divisors.map(|id| self.weight_row(id, 0)).as_deref());
                for (x, row) in self.buffers[buffer].iter_mut().zip(&self.batch.rows) {
                    let rotations: Vec<_> =
                        frequencies.iter().map(|&each| rope::rotation(each, row.position)).collect();
                    x.chunks_mut(head_size).for_each(|head| rope::rotate(head, &rotations));
                }
            }
            Op::CacheWrite { cache, key, value } => {
                for (index, row) in self.batch.rows.iter().enumerate() {
                    let (page, slot) = self.batch.locate(row.sequence, row.position as usize);
                    self.caches[cache][page * PAGE_TOKENS + slot] = [key, value]
                        .map(|buffer| self.buffers[buffer][index].iter().copied().map(to_half).collect());
                }
            }
            Op::KeepOutputRows { buffers } => {
                for buffer in buffers {
                    let mut rows = self.batch.rows.iter();
                    self.buffers[buffer].retain(|_| rows.next().is_some_and(|row| row.wants_logits));
                }
                self.batch.rows.retain(|row| row.wants_logits);
            }
            Op::Attention { cache, query, out } => {
                let rows = self.batch.rows.iter().zip(&self.buffers[query]);
                self.buffers[out] = rows.map(|(row, query)| self.attend(cache, row, query)).collect();
            }
            Op::GatedActivation { gate, up } => {
                self.combine(gate, up, |x, up| x / (1.0 + libm::expf(-x)) * up)
            }
            Op::Add { input, sum } => self.combine(sum, input, |sum, x| sum + x),
        }
    }

    fn combine(&mut self, target: BufferId, other: BufferId, function: fn(f32, f32) -> f32) {
        let other = self.buffer(other);
        self.buffers[target].iter_mut().flatten().zip(other).for_each(|(x, y)| *x = function(*x, y));
    }

    fn attend(&self, cache: usize, row: &Row, queries: &[f32]) -> Vec<f32> {
        let heads = self.plan.caches[cache];
        let visible = (0..=row.position as usize).map(|position| {
            let (page, slot) = self.batch.locate(row.sequence, position);
            &self.caches[cache][page * PAGE_TOKENS + slot]
        });
        let mut out = vec![0.0; queries.len()];
        for (head, (query, out)) in queries.chunks(heads.size).zip(out.chunks_mut(heads.size)).enumerate() {
            let start = head / heads.group() * heads.size;
            let scores: Vec<f32> =
                visible.clone().map(|[key, _]| dot(query, &key[start..]) * heads.scale()).collect();
            let highest = scores.iter().copied().fold(f32::MIN, f32::max);
            let total: f32 = scores.iter().map(|score| libm::expf(score - highest)).sum();
            for (score, [_, value]) in scores.iter().zip(visible.clone()) {
                let share = libm::expf(score - highest) / total;
                out.iter_mut().zip(&value[start..]).for_each(|(out, value)| *out += share * value);
            }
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

/// The cache saturates, since one infinity would spoil every later row.
fn to_half(value: f32) -> f32 {
    f16::from_f32(value.clamp(f16::MIN.to_f32(), f16::MAX.to_f32())).to_f32()
}

impl Backend for Reference {
    fn load(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        let start = first_row * self.plan.weights[weight].row_bytes();
        self.weights[weight][start..start + bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        let slots = batch.pages_spanned() * PAGE_TOKENS;
        self.caches.iter_mut().for_each(|cache| cache.resize(slots.max(cache.len()), Default::default()));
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

    fn cache_bytes(&self) -> u64 {
        self.caches.iter().flatten().flatten().map(|values| size_of_val(&values[..]) as u64).sum()
    }
}
