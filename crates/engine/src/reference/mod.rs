//! The scalar reference back end. It defines each operation, and every other back end is tested against it.

mod mixers;

use alloc::{vec, vec::Vec};
use core::{
    ops::Range,
    task::{Poll, Waker},
};

use crate::{
    Result,
    backend::Backend,
    batch::Batch,
    format::SUB_BLOCK,
    kv_cache::PAGE_TOKENS,
    lora::LoraDelta,
    plan::{BufferId, Op, Plan},
    spec::{Moe, Norm},
    try_filled,
    weights::WeightId,
};

type Matrix = Vec<Vec<f32>>;

pub struct Reference {
    /// Quantises the inputs of quantised matmuls to int8, as the CPU back end does. The layers amplify that
    /// rounding, so a close comparison needs it.
    pub quantises_activations: bool,
    plan: Plan,
    weights: Vec<Vec<u8>>,
    buffers: Vec<Matrix>,
    /// `[layer][page × PAGE_TOKENS + offset]`: the key and the value, each `[kv_heads × head_size]`.
    kv_caches: Vec<Vec<[Vec<f32>; 2]>>,
    /// `[layer][state id][floats]`.
    states: Vec<Matrix>,
    batch: Batch,
}

impl Reference {
    pub fn new(plan: Plan) -> Result<Self> {
        let storage =
            plan.weights.iter().map(|weight| try_filled(0, weight.row_bytes().saturating_mul(weight.rows)));
        Ok(Self {
            quantises_activations: false,
            weights: storage.collect::<Result<_>>()?,
            buffers: vec![Vec::new(); plan.buffers.len()],
            kv_caches: vec![Vec::new(); plan.kv_caches.len()],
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
                let rows = self.batch.table_rows(index).into_iter();
                self.buffers[out] = rows.map(|row| self.weight_row(table, row as usize)).collect();
            }
            Op::Receive { index, out } => {
                let rows = self.batch.inputs[index].chunks(self.plan.buffers[out]);
                self.buffers[out] = rows.map(<[f32]>::to_vec).collect();
            }
            Op::MergeEmbeddings { part, parts, buffer } => {
                self.buffers[buffer].resize(self.batch.rows.len(), vec![0.0; self.plan.buffers[buffer]]);
                for (values, row) in self.buffers[buffer].iter_mut().zip(&self.batch.rows) {
                    let Some(index) = row.embedding else { continue };
                    let embedding = &self.batch.embeddings[(index as usize * parts + part) * values.len()..];
                    values
                        .iter_mut()
                        .zip(embedding)
                        .for_each(|(x, y)| *x = if part == 0 { *y } else { *x + y });
                }
            }
            Op::Clamp { input, bounds, out } => {
                let [low, high] = bounds.map(|id| self.weight_row(id, 0)[0]);
                self.buffers[out] = self.buffers[input].clone();
                self.update(out, |_, _, x| x.max(low).min(high));
            }
            Op::Norm { input, norm, out } => {
                self.buffers[out] = self.buffers[input].iter().map(|row| self.normalise(row, norm)).collect();
            }
            Op::MatMul { input, weight, bias, out } => {
                self.buffers[out] =
                    self.multiply(self.buffers[input].clone(), weight, 0..self.plan.weights[weight].rows);
                self.add_bias(out, bias);
            }
            Op::Lora { input, delta: LoraDelta { adapter, lora_a, lora_b, scale, .. }, sum } => {
                let multiply =
                    |input, weight: WeightId| self.multiply(input, weight, 0..self.plan.weights[weight].rows);
                let delta = multiply(multiply(self.buffers[input].clone(), lora_a), lora_b);
                let uses_adapter: Vec<_> =
                    self.batch.rows.iter().map(|row| self.batch.adapter(row) == adapter).collect();
                self.update(
                    sum,
                    |row, column, x| if uses_adapter[row] { x + scale * delta[row][column] } else { x },
                );
            }
            Op::Rope { buffer, head_size, rope } => {
                let frequencies =
                    rope.frequencies(rope.freq_factors.map(|id| self.weight_row(id, 0)).as_deref());
                for (x, row) in self.buffers[buffer].iter_mut().zip(&self.batch.rows) {
                    let rotations: Vec<_> = rope.rotations(&frequencies, row).collect();
                    x.chunks_mut(head_size).for_each(|head| rope.rotate(head, &rotations));
                }
            }
            Op::KvCacheWrite { cache, key, value } => {
                for (index, row) in self.batch.rows.iter().enumerate() {
                    let (page, offset) = self.batch.locate(
                        row.sequence,
                        row.position as usize,
                        self.plan.kv_caches[cache].mask,
                    );
                    let mut stored = [key, value].map(|buffer| self.buffers[buffer][index].clone());
                    let heads = stored
                        .iter_mut()
                        .flat_map(|row| row.chunks_mut(self.plan.kv_caches[cache].heads.size));
                    heads.for_each(|head| self.plan.cache_type.round(head));
                    self.kv_caches[cache][page * PAGE_TOKENS + offset] = stored;
                }
            }
            Op::KeepOutputRows => {
                for &buffer in &self.plan.kept_buffers {
                    let mut rows = self.batch.rows.iter();
                    self.buffers[buffer].retain(|_| rows.next().is_some_and(|row| row.wants_logits));
                }
                self.batch.rows.retain(|row| row.wants_logits);
            }
            Op::Attention { cache, query, scores, out }
            | Op::CrossAttention { cache, query, scores, out, .. } => {
                let mask = op.mask(self.plan.kv_caches[cache].mask);
                let rows = self.batch.rows.iter().zip(&self.buffers[query]);
                self.buffers[out] =
                    rows.map(|(row, query)| self.attention(cache, mask, scores, row, query)).collect();
            }
            Op::Activate { buffer, activation, multiplier } => {
                let multiplier =
                    multiplier.map(|(multiplier, first)| (self.buffers[multiplier].clone(), first));
                let factor = |row: usize, column| {
                    multiplier.as_ref().map_or(1.0, |(multiplier, first)| multiplier[row][first + column])
                };
                self.update(buffer, |row, column, x| activation.apply(x) * factor(row, column));
            }
            Op::Add { input, factor, sum } => {
                let input = self.buffers[input].clone();
                self.update(sum, |row, column, x| x + factor * input[row][column]);
            }
            Op::Scale { buffer, by, bias } => {
                let factor = self.weight_row(by, 0)[0];
                self.update(buffer, |_, _, x| factor * x);
                self.add_bias(buffer, bias);
            }
            Op::Conv1d { state, input, conv, out } => {
                self.buffers[out] = self.conv1d(state, input, conv);
                self.add_bias(out, conv.bias);
            }
            Op::SelectiveScan { state, x, dt, b, c, scan, out } => {
                self.buffers[out] = self.selective_scan(state, [x, dt], [b, c], scan);
            }
            Op::Wkv7 { state, receptance, inputs, wkv } => {
                self.buffers[receptance] = self.wkv7(state, receptance, inputs, wkv);
            }
            Op::GatedDeltaNet { state, qkv, decay, beta, rule, out } => {
                self.buffers[out] = self.gated_delta_net(state, [qkv, decay, beta], rule);
            }
            Op::Moe { input, router_logits, experts, out } => {
                let rows = self.buffers[input].iter().zip(&self.buffers[router_logits]);
                self.buffers[out] =
                    rows.map(|(row, router_logits)| self.moe(row, router_logits, experts)).collect();
            }
        }
    }

    /// Replaces each value with a function of its row, its column and itself.
    fn update(&mut self, buffer: BufferId, function: impl Fn(usize, usize, f32) -> f32) {
        for (row, values) in self.buffers[buffer].iter_mut().enumerate() {
            values.iter_mut().enumerate().for_each(|(column, x)| *x = function(row, column, *x));
        }
    }

    fn add_bias(&mut self, buffer: BufferId, bias: Option<WeightId>) {
        if let Some(bias) = bias.map(|bias| self.weight_row(bias, 0)) {
            self.update(buffer, |_, column, x| x + bias[column]);
        }
    }

    /// RMSNorm or LayerNorm of one row.
    fn normalise(&self, row: &[f32], norm: Norm) -> Vec<f32> {
        let vector =
            |id: Option<WeightId>, absent| id.map_or(vec![absent; norm.size], |id| self.weight_row(id, 0));
        let weight = vector(norm.weight, 1.0);
        let bias = vector(norm.bias, 0.0);
        let mut out = Vec::new();
        for run in row.chunks(norm.size) {
            let mean = if norm.is_layer_norm { dot(run, &vector(None, 1.0)) / norm.size as f32 } else { 0.0 };
            let run: Vec<f32> = run.iter().map(|x| x - mean).collect();
            let scale = libm::sqrtf(dot(&run, &run) / norm.size as f32 + norm.epsilon).recip();
            for x in run {
                let column = out.len();
                out.push(x * scale * weight[column % weight.len()] + bias[column % bias.len()]);
            }
        }
        out
    }

    /// `inputs · weight[rows]ᵀ`.
    fn multiply(&self, mut inputs: Matrix, weight: WeightId, rows: Range<usize>) -> Matrix {
        if self.quantises_activations && self.plan.weights[weight].kind.block().0 > 1 {
            inputs.iter_mut().flat_map(|x| x.chunks_mut(SUB_BLOCK)).for_each(round_to_int8);
        }
        let mut products = vec![Vec::new(); inputs.len()];
        for row in rows {
            let weights = self.weight_row(weight, row);
            products.iter_mut().zip(&inputs).for_each(|(y, x)| y.push(dot(&weights, x)));
        }
        products
    }

    /// The MoE output for one row: the weighted sum of its top-k experts' outputs.
    fn moe(&self, row: &[f32], router_logits: &[f32], experts: Moe) -> Vec<f32> {
        let mut out = vec![0.0; row.len()];
        let selection_bias = experts.selection_bias().map(|bias| self.weight_row(bias, 0));
        for (expert, routing_weight) in experts.route(router_logits, selection_bias.as_deref()) {
            let multiply = |input: Vec<f32>, weight: WeightId| {
                let rows = self.plan.weights[weight].rows / experts.count;
                self.multiply(vec![input], weight, expert * rows..(expert + 1) * rows).concat()
            };
            let [gate, up] = [experts.gate, experts.up].map(|weight| multiply(row.to_vec(), weight));
            let hidden = gate.iter().zip(up).map(|(&gate, up)| experts.activation.apply(gate) * up).collect();
            out.iter_mut()
                .zip(multiply(hidden, experts.down))
                .for_each(|(out, x)| *out += routing_weight * x);
        }
        out
    }
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(&x, &y)| f64::from(x) * f64::from(y)).sum::<f64>() as f32
}

fn round_to_int8(block: &mut [f32]) {
    let step = block.iter().fold(f32::MIN_POSITIVE, |largest, x| largest.max(x.abs())) / 127.0;
    block.iter_mut().for_each(|x| *x = libm::rintf(*x / step) * step);
}

impl Backend for Reference {
    fn load(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        let start = first_row * self.plan.weights[weight].row_bytes();
        self.weights[weight][start..start + bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        let size = batch.required_cache_size();
        let slots = size.pages.max(size.window_pages) * PAGE_TOKENS;
        self.kv_caches.iter_mut().for_each(|cache| cache.resize(slots.max(cache.len()), Default::default()));
        for (states, &floats) in self.states.iter_mut().zip(&self.plan.states) {
            states.resize(size.states.max(states.len()), vec![0.0; floats]);
        }
        self.batch = batch;
        Ok(())
    }

    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        if !self.batch.rows.is_empty() {
            self.plan
                .ops_for(!self.batch.embeddings.is_empty())
                .for_each(|index| self.execute(self.plan.ops[index]));
        }
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        &mut self.buffers[self.plan.logits][output]
    }

    fn split_outputs(&self) -> Vec<Vec<f32>> {
        self.plan.split_outputs.iter().map(|&buffer| self.buffer(buffer)).collect()
    }

    fn cache_bytes(&self) -> u64 {
        let stored = self.kv_caches.iter().flatten().flatten().chain(self.states.iter().flatten());
        stored.map(|values| size_of_val(&values[..]) as u64).sum()
    }
}
