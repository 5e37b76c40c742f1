//! Spells out a spec as operations.

use alloc::{vec, vec::Vec};
use core::{f32::consts::FRAC_1_SQRT_2, mem, ops::Range};

use super::{BufferId, Index, Op, Plan};
use crate::{
    activation::Activation,
    adapter::Adaptation,
    spec::{Attention, Block, Body, Head, Input, Keys, Linear, ModelSpec, Norm, Pooling, Recurrence},
    weights::WeightId,
};

/// What a buffer holds. Layers share buffers that agree in this and in width.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Slot {
    Residual,
    Side,
    Normed,
    Query,
    Key,
    Value,
    Attended,
    Gate,
    Up,
    Update,
    Logits,
}

struct Builder {
    plan: Plan,
    slots: Vec<(Slot, usize)>,
    residual: BufferId,
    side: BufferId,
    /// The layer that writes each cache.
    cache_owners: Vec<usize>,
}

pub fn build(spec: &ModelSpec, layers: Range<usize>) -> Plan {
    let pools_rows = matches!(spec.pooling(), Some(Pooling::Mean | Pooling::First));
    let plan =
        Plan { weights: spec.weights.clone(), pools_rows, cache_type: spec.cache_type, ..Plan::default() };
    let mut builder = Builder { plan, slots: Vec::new(), residual: 0, side: 0, cache_owners: Vec::new() };
    builder.residual = builder.buffer(Slot::Residual, spec.width);
    let mut carried = vec![builder.residual];
    if let Some(side) = spec.input.side {
        builder.side = builder.buffer(Slot::Side, spec.weights[side.table].columns);
        carried.push(builder.side);
    }
    match layers.start {
        0 => builder.input(&spec.input),
        _ => builder
            .plan
            .ops
            .extend(carried.iter().enumerate().map(|(index, &out)| Op::Receive { index, out })),
    }
    for layer in layers.clone() {
        spec.layers[layer].blocks.iter().for_each(|block| builder.block(block, layer));
        builder
            .plan
            .ops
            .extend(spec.layers[layer].scale.map(|by| Op::Scale { buffer: builder.residual, by }));
    }
    if layers.end == spec.layers.len() {
        builder.head(spec);
        builder.adapt(&spec.adaptations);
        builder.drop_spent_rows();
    } else {
        builder.adapt(&spec.adaptations);
        (builder.plan.logits, builder.plan.handover) = (builder.residual, carried);
    }
    builder.plan
}

impl Builder {
    fn buffer(&mut self, slot: Slot, width: usize) -> BufferId {
        self.slots.iter().position(|&known| known == (slot, width)).unwrap_or_else(|| {
            self.slots.push((slot, width));
            self.plan.buffers.push(width);
            self.slots.len() - 1
        })
    }

    fn embed(&mut self, table: WeightId, index: Index, slot: Slot) -> BufferId {
        let out = self.buffer(slot, self.plan.weights[table].columns);
        self.plan.ops.push(Op::Embed { table, index, out });
        out
    }

    /// The residual stream, normalised if there is a norm.
    fn normed(&mut self, norm: Option<Norm>) -> BufferId {
        let Some(norm) = norm else { return self.residual };
        let out = self.buffer(Slot::Normed, self.plan.buffers[self.residual]);
        self.plan.ops.push(Op::Norm { input: self.residual, norm, out });
        out
    }

    fn normalise(&mut self, buffer: BufferId, norm: Option<Norm>) {
        self.plan.ops.extend(norm.map(|norm| Op::Norm { input: buffer, norm, out: buffer }));
    }

    fn matmul(&mut self, input: BufferId, linear: impl Into<Linear>, slot: Slot) -> BufferId {
        let Linear { weight, bias } = linear.into();
        let out = self.buffer(slot, self.plan.weights[weight].rows);
        self.plan.ops.push(Op::MatMul { input, weight, bias, out });
        out
    }

    fn activate(&mut self, buffer: BufferId, activation: Activation, times: Option<BufferId>) {
        if activation != Activation::IDENTITY || times.is_some() {
            self.plan.ops.push(Op::Activate { buffer, activation, times: times.map(|times| (times, 0)) });
        }
    }

    fn state(&mut self, floats: usize) -> usize {
        self.plan.states.push(floats);
        self.plan.states.len() - 1
    }

    fn convolve(&mut self, buffer: BufferId, taps: WeightId) {
        let state = self.state(self.plan.weights[taps].columns - self.plan.buffers[buffer]);
        self.plan.ops.push(Op::Convolve { state, buffer, taps });
    }

    fn input(&mut self, input: &Input) {
        let sum = self.embed(input.tokens, Index::Token, Slot::Residual);
        self.activate(sum, Activation::Times(input.scale), None);
        for (table, index) in [(input.segments, Index::Zero), (input.positions, Index::Position)] {
            if let Some(table) = table {
                let input = self.embed(table, index, Slot::Update);
                self.plan.ops.push(Op::Add { input, factor: 1.0, sum });
            }
        }
        self.normalise(sum, input.norm);
        if let Some(side) = input.side {
            let projected = self.matmul(sum, side.projection, Slot::Side);
            self.normalise(projected, Some(side.norm));
            let input = self.embed(side.table, Index::Token, Slot::Up);
            self.plan.ops.push(Op::Add { input, factor: libm::sqrtf(side.norm.size as f32), sum: projected });
            self.activate(projected, Activation::Times(FRAC_1_SQRT_2), None);
        }
    }

    fn block(&mut self, block: &Block, layer: usize) {
        let input = self.normed(block.before);
        let update = match block.body {
            Body::Attention(attention) => self.attention(input, &attention, layer),
            Body::Convolution { first_gate, second_gate, value, taps, output } => {
                let [first_gate, value, second_gate] =
                    [(first_gate, Slot::Key), (value, Slot::Value), (second_gate, Slot::Query)]
                        .map(|(weight, slot)| self.matmul(input, weight, slot));
                self.activate(value, Activation::IDENTITY, Some(first_gate));
                self.convolve(value, taps);
                self.activate(value, Activation::IDENTITY, Some(second_gate));
                self.matmul(value, output, Slot::Update)
            }
            Body::Recurrence(recurrence) => self.recurrence(input, &recurrence),
            Body::Dense { gate, up, down, activation } => {
                let activated = self.matmul(input, gate.unwrap_or(up), Slot::Gate);
                let times = gate.map(|_| self.matmul(input, up, Slot::Up));
                self.activate(activated, activation, times);
                self.matmul(activated, down, Slot::Update)
            }
            Body::Experts { router, experts } => {
                let scores = self.matmul(input, router, Slot::Gate);
                let out = self.buffer(Slot::Update, self.plan.buffers[input]);
                self.plan.ops.push(Op::Experts { input, scores, experts, out });
                out
            }
            Body::Side { gate, first_column, down, activation } => {
                let buffer = self.matmul(input, gate, Slot::Gate);
                self.plan.ops.push(Op::Activate {
                    buffer,
                    activation,
                    times: Some((self.side, first_column)),
                });
                self.matmul(buffer, down, Slot::Update)
            }
        };
        self.normalise(update, block.after);
        self.plan.ops.push(Op::Add { input: update, factor: block.factor, sum: self.residual });
        self.normalise(self.residual, block.of_sum);
    }

    fn attention(&mut self, input: BufferId, attention: &Attention, layer: usize) -> BufferId {
        let (head_size, query) =
            (attention.cache.heads.size, self.matmul(input, attention.query, Slot::Query));
        let rotate = |buffer| attention.rope.map(|rope| Op::Rope { buffer, head_size, rope });
        let owner = match attention.keys {
            Keys::Own { key, value, key_norm, value_norm } => {
                let (key, value) =
                    (self.matmul(input, key, Slot::Key), self.matmul(input, value, Slot::Value));
                for (buffer, norm) in [(query, attention.query_norm), (key, key_norm), (value, value_norm)] {
                    self.normalise(buffer, norm);
                }
                self.plan.ops.extend([query, key].into_iter().filter_map(rotate));
                self.plan.ops.push(Op::CacheWrite { cache: self.plan.caches.len(), key, value });
                self.plan.caches.push(attention.cache);
                self.cache_owners.push(layer);
                layer
            }
            Keys::Shared { layer } => {
                self.normalise(query, attention.query_norm);
                self.plan.ops.extend(rotate(query));
                layer
            }
        };
        let cache = self.cache_owners.partition_point(|&earlier| earlier < owner);
        let attended = self.buffer(Slot::Attended, self.plan.buffers[query]);
        self.plan.ops.push(Op::Attention { cache, query, scores: attention.scores, out: attended });
        let gated =
            attention.gate.map_or(attended, |gate| self.gated(input, gate, Activation::Sigmoid, attended));
        self.matmul(gated, attention.output, Slot::Update)
    }

    fn gated(
        &mut self,
        input: BufferId,
        gate: WeightId,
        activation: Activation,
        values: BufferId,
    ) -> BufferId {
        let gate = self.matmul(input, gate, Slot::Gate);
        self.activate(gate, activation, Some(values));
        gate
    }

    fn recurrence(&mut self, input: BufferId, recurrence: &Recurrence) -> BufferId {
        let (rule, mixed) = (recurrence.rule, self.matmul(input, recurrence.mixed, Slot::Query));
        let decay = self.matmul(input, recurrence.decay, Slot::Key);
        let strength = self.matmul(input, recurrence.strength, Slot::Value);
        self.convolve(mixed, recurrence.taps);
        self.activate(mixed, Activation::Silu, None);
        let width = rule.value_heads * rule.size;
        let (state, out) = (self.state(width * rule.size), self.buffer(Slot::Attended, width));
        self.plan.ops.push(Op::Recur { state, mixed, decay, strength, rule, out });
        self.normalise(out, Some(recurrence.norm));
        let gated = self.gated(input, recurrence.gate, Activation::Silu, out);
        self.matmul(gated, recurrence.output, Slot::Update)
    }

    fn head(&mut self, spec: &ModelSpec) {
        self.plan.logits = self.normed(spec.output_norm);
        if let Head::Logits { weight, scale, cap } = spec.head {
            self.plan.logits = self.matmul(self.plan.logits, weight, Slot::Logits);
            self.activate(self.plan.logits, Activation::Times(scale), None);
            self.activate(self.plan.logits, cap.map_or(Activation::IDENTITY, Activation::Cap), None);
        }
    }

    /// Adaptations follow all the products of one input, so that those can still run together.
    fn adapt(&mut self, adaptations: &[Adaptation]) {
        let input = |op: &Op| if let Op::MatMul { input, .. } = op { Some(*input) } else { None };
        for ops in mem::take(&mut self.plan.ops).chunk_by(|a, b| input(a) == input(b)) {
            self.plan.ops.extend(ops);
            for op in ops {
                let Op::MatMul { input, weight, out: sum, .. } = *op else { continue };
                let changes = adaptations.iter().filter(|adaptation| adaptation.matrix == weight);
                self.plan.ops.extend(changes.map(|&adaptation| Op::Adapt { input, adaptation, sum }));
            }
        }
    }

    /// Once nothing more is stored, work on the rows that need no logits would be wasted.
    fn drop_spent_rows(&mut self) {
        let plan = &mut self.plan;
        let Some(last) = plan.ops.iter().rposition(|op| op.remembers()) else { return };
        plan.kept =
            (0..plan.buffers.len()).filter(|&buffer| plan.needs(buffer, &plan.ops[last + 1..])).collect();
        plan.ops.insert(last + 1, Op::KeepOutputRows);
    }
}
