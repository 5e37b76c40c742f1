//! Lowers a [`ModelSpec`] to the operations of a [`Plan`], and assigns their buffers.

use alloc::{vec, vec::Vec};
use core::{f32::consts::FRAC_1_SQRT_2, mem, ops::Range};

use super::{BufferId, EmbedIndex, Op, Plan};
use crate::{
    activation::Activation,
    lora::LoraDelta,
    spec::{
        Attention, GatedDeltaNet, InputEmbedding, KvSource, Linear, ModelSpec, Norm, OutputHead, Pooling,
        ResidualBlock, Sublayer,
    },
    weights::WeightId,
};

/// What a buffer is used for. All layers reuse one buffer for each role and width.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BufferRole {
    Residual,
    PerLayerInput,
    Normed,
    Query,
    Key,
    Value,
    MixerOutput,
    Gate,
    Up,
    SublayerOutput,
    Logits,
}

struct Builder {
    plan: Plan,
    roles: Vec<(BufferRole, usize)>,
    residual: BufferId,
    per_layer: BufferId,
    /// The layer that writes each KV cache.
    cache_owners: Vec<usize>,
}

/// Only a range that starts at layer 0 has the input embedding, and only one that reaches the end has the head.
pub fn build(spec: &ModelSpec, layers: Range<usize>) -> Plan {
    let pools_rows = matches!(spec.pooling(), Some(Pooling::Mean | Pooling::Cls));
    let plan =
        Plan { weights: spec.weights.clone(), pools_rows, cache_type: spec.cache_type, ..Plan::default() };
    let mut builder =
        Builder { plan, roles: Vec::new(), residual: 0, per_layer: 0, cache_owners: Vec::new() };
    builder.residual = builder.buffer(BufferRole::Residual, spec.hidden_size);
    let mut split_outputs = vec![builder.residual];
    if let Some(per_layer) = spec.input.per_layer {
        builder.per_layer = builder.buffer(BufferRole::PerLayerInput, spec.weights[per_layer.table].columns);
        split_outputs.push(builder.per_layer);
    }
    match layers.start {
        0 => builder.input(&spec.input),
        _ => builder
            .plan
            .ops
            .extend(split_outputs.iter().enumerate().map(|(index, &out)| Op::Receive { index, out })),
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
        builder.add_lora(&spec.lora_deltas);
        builder.keep_only_output_rows();
    } else {
        builder.add_lora(&spec.lora_deltas);
        builder.plan.logits = builder.residual;
        builder.plan.split_outputs = split_outputs;
    }
    builder.plan
}

impl Builder {
    fn buffer(&mut self, role: BufferRole, width: usize) -> BufferId {
        self.roles.iter().position(|&known| known == (role, width)).unwrap_or_else(|| {
            self.roles.push((role, width));
            self.plan.buffers.push(width);
            self.roles.len() - 1
        })
    }

    fn embed(&mut self, table: WeightId, index: EmbedIndex, role: BufferRole) -> BufferId {
        let out = self.buffer(role, self.plan.weights[table].columns);
        self.plan.ops.push(Op::Embed { table, index, out });
        out
    }

    /// The residual stream, normalised if there is a norm.
    fn normed(&mut self, norm: Option<Norm>) -> BufferId {
        let Some(norm) = norm else { return self.residual };
        let out = self.buffer(BufferRole::Normed, self.plan.buffers[self.residual]);
        self.plan.ops.push(Op::Norm { input: self.residual, norm, out });
        out
    }

    fn normalise(&mut self, buffer: BufferId, norm: Option<Norm>) {
        self.plan.ops.extend(norm.map(|norm| Op::Norm { input: buffer, norm, out: buffer }));
    }

    fn matmul(&mut self, input: BufferId, linear: impl Into<Linear>, role: BufferRole) -> BufferId {
        let Linear { weight, bias } = linear.into();
        let out = self.buffer(role, self.plan.weights[weight].rows);
        self.plan.ops.push(Op::MatMul { input, weight, bias, out });
        out
    }

    fn activate(&mut self, buffer: BufferId, activation: Activation, multiplier: Option<BufferId>) {
        if activation != Activation::IDENTITY || multiplier.is_some() {
            self.plan.ops.push(Op::Activate {
                buffer,
                activation,
                multiplier: multiplier.map(|multiplier| (multiplier, 0)),
            });
        }
    }

    fn state(&mut self, floats: usize) -> usize {
        self.plan.states.push(floats);
        self.plan.states.len() - 1
    }

    fn causal_conv(&mut self, buffer: BufferId, conv_weight: WeightId) {
        let state = self.state(self.plan.weights[conv_weight].columns - self.plan.buffers[buffer]);
        self.plan.ops.push(Op::CausalConv { state, buffer, conv_weight });
    }

    fn input(&mut self, input: &InputEmbedding) {
        let sum = self.embed(input.tokens, EmbedIndex::Token, BufferRole::Residual);
        self.activate(sum, Activation::Scale(input.scale), None);
        for (table, index) in [(input.token_types, EmbedIndex::Zero), (input.positions, EmbedIndex::Position)]
        {
            if let Some(table) = table {
                let input = self.embed(table, index, BufferRole::SublayerOutput);
                self.plan.ops.push(Op::Add { input, factor: 1.0, sum });
            }
        }
        self.normalise(sum, input.norm);
        if let Some(per_layer) = input.per_layer {
            let projected = self.matmul(sum, per_layer.projection, BufferRole::PerLayerInput);
            self.normalise(projected, Some(per_layer.norm));
            let input = self.embed(per_layer.table, EmbedIndex::Token, BufferRole::Up);
            self.plan.ops.push(Op::Add {
                input,
                factor: libm::sqrtf(per_layer.norm.size as f32),
                sum: projected,
            });
            self.activate(projected, Activation::Scale(FRAC_1_SQRT_2), None);
        }
    }

    fn block(&mut self, block: &ResidualBlock, layer: usize) {
        let input = self.normed(block.pre_norm);
        let update = match block.sublayer {
            Sublayer::Attention(attention) => self.attention(input, &attention, layer),
            Sublayer::ShortConv { input_gate, output_gate, value, conv_weight, output } => {
                let [input_gate, value, output_gate] = [
                    (input_gate, BufferRole::Key),
                    (value, BufferRole::Value),
                    (output_gate, BufferRole::Query),
                ]
                .map(|(weight, role)| self.matmul(input, weight, role));
                self.activate(value, Activation::IDENTITY, Some(input_gate));
                self.causal_conv(value, conv_weight);
                self.activate(value, Activation::IDENTITY, Some(output_gate));
                self.matmul(value, output, BufferRole::SublayerOutput)
            }
            Sublayer::GatedDeltaNet(delta_net) => self.delta_net(input, &delta_net),
            Sublayer::FeedForward { gate, up, down, activation } => {
                let activated = self.matmul(input, gate.unwrap_or(up), BufferRole::Gate);
                let multiplier = gate.map(|_| self.matmul(input, up, BufferRole::Up));
                self.activate(activated, activation, multiplier);
                self.matmul(activated, down, BufferRole::SublayerOutput)
            }
            Sublayer::Moe { router, experts } => {
                let router_logits = self.matmul(input, router, BufferRole::Gate);
                let out = self.buffer(BufferRole::SublayerOutput, self.plan.buffers[input]);
                self.plan.ops.push(Op::Moe { input, router_logits, experts, out });
                out
            }
            Sublayer::PerLayerInput { gate, first_column, down, activation } => {
                let buffer = self.matmul(input, gate, BufferRole::Gate);
                self.plan.ops.push(Op::Activate {
                    buffer,
                    activation,
                    multiplier: Some((self.per_layer, first_column)),
                });
                self.matmul(buffer, down, BufferRole::SublayerOutput)
            }
        };
        self.normalise(update, block.post_norm);
        self.plan.ops.push(Op::Add { input: update, factor: block.residual_scale, sum: self.residual });
        self.normalise(self.residual, block.residual_norm);
    }

    fn attention(&mut self, input: BufferId, attention: &Attention, layer: usize) -> BufferId {
        let head_size = attention.kv_cache.heads.size;
        let query = self.matmul(input, attention.query, BufferRole::Query);
        let rotate = |buffer| attention.rope.map(|rope| Op::Rope { buffer, head_size, rope });
        let owner = match attention.kv {
            KvSource::Own { key, value, key_norm, value_norm } => {
                let key = self.matmul(input, key, BufferRole::Key);
                let value = self.matmul(input, value, BufferRole::Value);
                for (buffer, norm) in [(query, attention.query_norm), (key, key_norm), (value, value_norm)] {
                    self.normalise(buffer, norm);
                }
                self.plan.ops.extend([query, key].into_iter().filter_map(rotate));
                self.plan.ops.push(Op::KvCacheWrite { cache: self.plan.kv_caches.len(), key, value });
                self.plan.kv_caches.push(attention.kv_cache);
                self.cache_owners.push(layer);
                layer
            }
            KvSource::Shared { layer } => {
                self.normalise(query, attention.query_norm);
                self.plan.ops.extend(rotate(query));
                layer
            }
        };
        let cache = self.cache_owners.partition_point(|&earlier| earlier < owner);
        let attended = self.buffer(BufferRole::MixerOutput, self.plan.buffers[query]);
        self.plan.ops.push(Op::Attention { cache, query, scores: attention.scores, out: attended });
        let gated =
            attention.gate.map_or(attended, |gate| self.gated(input, gate, Activation::Sigmoid, attended));
        self.matmul(gated, attention.output, BufferRole::SublayerOutput)
    }

    fn gated(
        &mut self,
        input: BufferId,
        gate: WeightId,
        activation: Activation,
        values: BufferId,
    ) -> BufferId {
        let gate = self.matmul(input, gate, BufferRole::Gate);
        self.activate(gate, activation, Some(values));
        gate
    }

    fn delta_net(&mut self, input: BufferId, delta_net: &GatedDeltaNet) -> BufferId {
        let rule = delta_net.rule;
        let qkv = self.matmul(input, delta_net.qkv, BufferRole::Query);
        let decay = self.matmul(input, delta_net.decay, BufferRole::Key);
        let beta = self.matmul(input, delta_net.beta, BufferRole::Value);
        self.causal_conv(qkv, delta_net.conv_weight);
        self.activate(qkv, Activation::Silu, None);
        let width = rule.value_heads * rule.head_size;
        let state = self.state(width * rule.head_size);
        let out = self.buffer(BufferRole::MixerOutput, width);
        self.plan.ops.push(Op::GatedDeltaNet { state, qkv, decay, beta, rule, out });
        self.normalise(out, Some(delta_net.norm));
        let gated = self.gated(input, delta_net.gate, Activation::Silu, out);
        self.matmul(gated, delta_net.output, BufferRole::SublayerOutput)
    }

    fn head(&mut self, spec: &ModelSpec) {
        self.plan.logits = self.normed(spec.output_norm);
        if let OutputHead::Logits { weight, scale, softcap } = spec.head {
            self.plan.logits = self.matmul(self.plan.logits, weight, BufferRole::Logits);
            self.activate(self.plan.logits, Activation::Scale(scale), None);
            self.activate(self.plan.logits, softcap.map_or(Activation::IDENTITY, Activation::Softcap), None);
        }
    }

    /// Inserts the LoRA operations. They come after the whole run of matmuls that share an input, so that a
    /// back end can still fuse those.
    fn add_lora(&mut self, lora_deltas: &[LoraDelta]) {
        let input = |op: &Op| if let Op::MatMul { input, .. } = op { Some(*input) } else { None };
        for ops in mem::take(&mut self.plan.ops).chunk_by(|a, b| input(a) == input(b)) {
            self.plan.ops.extend(ops);
            for op in ops {
                let Op::MatMul { input, weight, out: sum, .. } = *op else { continue };
                let deltas = lora_deltas.iter().filter(|delta| delta.matrix == weight);
                self.plan.ops.extend(deltas.map(|&delta| Op::Lora { input, delta, sum }));
            }
        }
    }

    /// Inserts [`Op::KeepOutputRows`] after the last write to a cache. From there on, work on the rows that
    /// need no logits would be wasted.
    fn keep_only_output_rows(&mut self) {
        let plan = &mut self.plan;
        let Some(last) = plan.ops.iter().rposition(|op| op.writes_cache()) else { return };
        plan.kept_buffers =
            (0..plan.buffers.len()).filter(|&buffer| plan.is_live(buffer, &plan.ops[last + 1..])).collect();
        plan.ops.insert(last + 1, Op::KeepOutputRows);
    }
}
