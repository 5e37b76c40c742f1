//! Lowers a [`ModelSpec`] to the operations of a [`Plan`], and assigns their buffers.

use alloc::{vec, vec::Vec};
use core::{f32::consts::FRAC_1_SQRT_2, mem, ops::Range};

use super::{BufferId, EmbedIndex, Op, Plan};
use crate::{
    activation::Activation,
    lora::LoraDelta,
    rope::Rope,
    spec::{
        Attention, CrossAttention, InputEmbedding, KvSource, Layer, Linear, ModelSpec, Norm, OutputHead,
        Pooling, ResidualBlock, Sublayer,
    },
    weights::WeightId,
};

/// What a buffer is used for. All layers reuse one buffer for each role and width.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BufferRole {
    Residual,
    PerLayerInput,
    Normed,
    Query,
    Key,
    Value,
    MixerOutput,
    Gate,
    Up,
    /// A recurrence's decay, or Mamba's Δ.
    Decay,
    LearningRate,
    /// The middle of a low-rank projection.
    LowRank,
    /// The result of a token shift.
    Shifted,
    /// The values of RWKV's first layer, which every later one mixes into its own.
    FirstValue,
    SublayerOutput,
    ParallelOutput,
    Clamped,
    /// What an encoder's stage receives.
    Received,
    Logits,
}

#[derive(Default)]
pub(super) struct Builder<'a> {
    pub plan: Plan,
    matrix_scales: &'a [(WeightId, WeightId)],
    /// See [`EncoderStage::clamps`](super::EncoderStage::clamps).
    pub clamps: &'a [(WeightId, [WeightId; 4])],
    /// Whether all layers write one KV cache. An encoder's layers can, as nothing reads it after them.
    pub reuses_kv_cache: bool,
    roles: Vec<(BufferRole, usize)>,
    pub residual: BufferId,
    per_layer: BufferId,
    /// Present once a layer has filled it.
    pub first_value: Option<BufferId>,
    /// The layer that writes each KV cache.
    cache_owners: Vec<usize>,
}

/// Only a range that starts at layer 0 has the input embedding, and only one that reaches the end has the head.
pub fn build(spec: &ModelSpec, layers: Range<usize>) -> Plan {
    let pools_rows = matches!(spec.pooling(), Some(Pooling::Mean | Pooling::Cls));
    let plan = Plan {
        weights: spec.weights.clone(),
        pools_rows,
        cache_type: spec.cache_type,
        span_attention: spec.span_attention,
        ..Plan::default()
    };
    let mut builder = Builder { matrix_scales: &spec.matrix_scales, ..Builder::new(plan, spec.hidden_size) };
    let embedding_parts = if spec.takes_embeddings { 1 + spec.deepstack_layers } else { 0 };
    let mut split_outputs = vec![builder.residual];
    if let Some(per_layer) = spec.input.per_layer {
        builder.per_layer = builder.buffer(BufferRole::PerLayerInput, spec.weights[per_layer.table].columns);
        split_outputs.push(builder.per_layer);
    }
    if spec.layers.iter().any(|layer| matches!(layer.blocks[0].sublayer, Sublayer::RwkvTimeMix(_))) {
        let first_value = builder.buffer(BufferRole::FirstValue, spec.hidden_size);
        builder.first_value = (layers.start > 0).then_some(first_value);
        split_outputs.push(first_value);
    }
    if spec.encoder_positions() > 0 {
        builder.cross_kv(&spec.layers[layers.clone()]);
    }
    match layers.start {
        0 => builder.input(&spec.input, embedding_parts, spec.encoder_positions()),
        _ => builder
            .plan
            .ops
            .extend(split_outputs.iter().enumerate().map(|(index, &out)| Op::Receive { index, out })),
    }
    for layer in layers.clone() {
        builder.layer(&spec.layers[layer], layer);
        builder.merge_embeddings(1 + layer, embedding_parts);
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

impl Builder<'_> {
    pub fn new(plan: Plan, hidden_size: usize) -> Self {
        let mut builder = Self { plan, ..Self::default() };
        builder.residual = builder.buffer(BufferRole::Residual, hidden_size);
        builder
    }

    pub fn buffer(&mut self, role: BufferRole, width: usize) -> BufferId {
        self.roles.iter().position(|&known| known == (role, width)).unwrap_or_else(|| {
            self.roles.push((role, width));
            self.plan.buffers.push(width);
            self.roles.len() - 1
        })
    }

    pub fn embed(&mut self, table: WeightId, index: EmbedIndex, role: BufferRole) -> BufferId {
        let out = self.buffer(role, self.plan.weights[table].columns);
        self.plan.ops.push(Op::Embed { table, index, out });
        self.plan.ops.extend(self.scale_of(table).map(|by| Op::Scale { buffer: out, by, bias: None }));
        out
    }

    fn scale_of(&self, matrix: WeightId) -> Option<WeightId> {
        self.matrix_scales.iter().find(|(scaled, _)| *scaled == matrix).map(|&(_, scale)| scale)
    }

    /// The residual stream, normalised if there is a norm.
    pub fn normed(&mut self, norm: Option<Norm>) -> BufferId {
        let Some(norm) = norm else { return self.residual };
        let out = self.buffer(BufferRole::Normed, self.plan.buffers[self.residual]);
        self.plan.ops.push(Op::Norm { input: self.residual, norm, out });
        out
    }

    pub fn normalise(&mut self, buffer: BufferId, norm: Option<Norm>) {
        self.plan.ops.extend(norm.map(|norm| Op::Norm { input: buffer, norm, out: buffer }));
    }

    pub fn matmul(&mut self, input: BufferId, linear: impl Into<Linear>, role: BufferRole) -> BufferId {
        let Linear { weight, bias } = linear.into();
        let out = self.buffer(role, self.plan.weights[weight].rows);
        let scale = self.scale_of(weight);
        let clamp = self.clamps.iter().find(|(matrix, _)| *matrix == weight).map(|&(_, bounds)| bounds);
        let input = clamp.map_or(input, |[low, high, ..]| {
            let out = self.buffer(BufferRole::Clamped, self.plan.buffers[input]);
            self.plan.ops.push(Op::Clamp { input, bounds: [low, high], out });
            out
        });
        self.plan.ops.push(Op::MatMul { input, weight, bias: bias.filter(|_| scale.is_none()), out });
        self.plan.ops.extend(clamp.map(|[.., low, high]| Op::Clamp { input: out, bounds: [low, high], out }));
        self.plan.ops.extend(scale.map(|by| Op::Scale { buffer: out, by, bias }));
        out
    }

    pub fn activate(&mut self, buffer: BufferId, activation: Activation, multiplier: Option<BufferId>) {
        if activation != Activation::IDENTITY || multiplier.is_some() {
            self.plan.ops.push(Op::Activate {
                buffer,
                activation,
                multiplier: multiplier.map(|multiplier| (multiplier, 0)),
            });
        }
    }

    fn merge_embeddings(&mut self, part: usize, parts: usize) {
        if part < parts {
            self.plan.ops.push(Op::MergeEmbeddings { part, parts, buffer: self.residual });
        }
    }

    /// See [`Plan::cross_kv_ops`]. Each layer has a KV cache of its own.
    fn cross_kv(&mut self, layers: &[Layer]) {
        self.merge_embeddings(0, 1);
        for (cache, attention) in layers.iter().filter_map(Layer::cross_attention).enumerate() {
            let key = self.matmul(self.residual, attention.key, BufferRole::Key);
            let value = self.matmul(self.residual, attention.value, BufferRole::Value);
            self.plan.ops.push(Op::KvCacheWrite { cache, key, value });
        }
        self.plan.cross_kv_ops = self.plan.ops.len();
    }

    fn input(&mut self, input: &InputEmbedding, embedding_parts: usize, first_position: usize) {
        let sum = self.embed(input.tokens, EmbedIndex::Token, BufferRole::Residual);
        self.activate(sum, Activation::Scale(input.scale), None);
        self.merge_embeddings(0, embedding_parts);
        let token_type =
            input.separator.map_or(EmbedIndex::Zero, |separator| EmbedIndex::Segment { separator });
        let position = EmbedIndex::Position { first: first_position as u32 };
        for (table, index) in [(input.token_types, token_type), (input.positions, position)] {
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

    pub fn layer(&mut self, layer: &Layer, index: usize) {
        layer.blocks.iter().for_each(|block| self.block(block, index));
        self.plan.ops.extend(layer.scale.map(|by| Op::Scale { buffer: self.residual, by, bias: None }));
    }

    fn block(&mut self, block: &ResidualBlock, layer: usize) {
        let input = self.normed(block.pre_norm);
        let update = self.sublayer(input, &block.sublayer, layer, BufferRole::SublayerOutput);
        if let Some(parallel) = &block.parallel {
            let input = self.sublayer(input, parallel, layer, BufferRole::ParallelOutput);
            self.plan.ops.push(Op::Add { input, factor: 1.0, sum: update });
        }
        self.normalise(update, block.post_norm);
        self.plan.ops.push(Op::Add { input: update, factor: block.residual_scale, sum: self.residual });
        self.normalise(self.residual, block.residual_norm);
    }

    /// Returns the sublayer's output, which has the given role.
    fn sublayer(&mut self, input: BufferId, sublayer: &Sublayer, layer: usize, role: BufferRole) -> BufferId {
        // All but an MoE end with a projection back to the width of the residual stream.
        let (hidden, projection): (BufferId, Linear) = match *sublayer {
            Sublayer::Attention(ref attention) => (self.attention(input, attention, layer), attention.output),
            Sublayer::CrossAttention(CrossAttention { query, positions, scores, output, .. }) => {
                let query = self.matmul(input, query, BufferRole::Query);
                let out = self.buffer(BufferRole::MixerOutput, self.plan.buffers[query]);
                let cache = self.plan.kv_caches.len() - 1;
                self.plan.ops.push(Op::CrossAttention { cache, query, scores, positions, out });
                (out, output)
            }
            Sublayer::ShortConv { input_gate, output_gate, value, conv, output } => {
                (self.short_conv(input, [input_gate, value, output_gate], conv), output.into())
            }
            Sublayer::GatedDeltaNet(ref net) => (self.delta_net(input, net), net.output.into()),
            Sublayer::Mamba(ref mamba) => (self.mamba(input, mamba), mamba.output.into()),
            Sublayer::RwkvTimeMix(ref mix) => (self.time_mix(input, mix), mix.output.into()),
            Sublayer::RwkvChannelMix { shift, up, down } => {
                let shifted = self.token_shift(input, shift);
                let hidden = self.matmul(shifted, up, BufferRole::Gate);
                self.activate(hidden, Activation::SquaredRelu, None);
                (hidden, down.into())
            }
            Sublayer::FeedForward { gate, up, down, activation } => {
                let activated = self.matmul(input, gate.unwrap_or(up), BufferRole::Gate);
                let multiplier = gate.map(|_| self.matmul(input, up, BufferRole::Up));
                self.activate(activated, activation, multiplier);
                (activated, down)
            }
            Sublayer::Moe { router, experts } => {
                let router_logits = self.matmul(input, router, BufferRole::Gate);
                let out = self.buffer(role, self.plan.buffers[input]);
                self.plan.ops.push(Op::Moe { input, router_logits, experts, out });
                return out;
            }
            Sublayer::PerLayerInput { gate, first_column, down, activation } => {
                let buffer = self.matmul(input, gate, BufferRole::Gate);
                let multiplier = Some((self.per_layer, first_column));
                self.plan.ops.push(Op::Activate { buffer, activation, multiplier });
                (buffer, down.into())
            }
        };
        self.matmul(hidden, projection, role)
    }

    fn attention(&mut self, input: BufferId, attention: &Attention, layer: usize) -> BufferId {
        let head_size = attention.kv_cache.heads.size;
        let query = self.matmul(input, attention.query, BufferRole::Query);
        let rotate = |buffer| {
            let query_scaling = attention.rope?.query_scaling.filter(|_| buffer == query);
            Some(Op::Rope { buffer, head_size, rope: Rope { query_scaling, ..attention.rope? } })
        };
        let owner = match attention.kv {
            KvSource::Own { key, value, key_norm, value_norm } => {
                let key = self.matmul(input, key, BufferRole::Key);
                let value = self.matmul(input, value, BufferRole::Value);
                for (buffer, norm) in [(query, attention.query_norm), (key, key_norm), (value, value_norm)] {
                    self.normalise(buffer, norm);
                }
                self.plan.ops.extend([query, key].into_iter().filter_map(rotate));
                if self.reuses_kv_cache {
                    self.plan.kv_caches.clear();
                    self.cache_owners.clear();
                }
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
        attention.gate.map_or(attended, |gate| self.gated(input, gate, Activation::Sigmoid, attended))
    }

    pub fn gated(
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

    /// Passes the plan's output through up to two linear layers.
    pub fn dense_head(&mut self, layers: &[(Linear, Activation)]) {
        for (&(linear, activation), role) in layers.iter().zip([BufferRole::Gate, BufferRole::Logits]) {
            self.plan.logits = self.matmul(self.plan.logits, linear, role);
            self.activate(self.plan.logits, activation, None);
        }
    }

    fn head(&mut self, spec: &ModelSpec) {
        self.plan.logits = self.normed(spec.output_norm);
        self.dense_head(&spec.dense_head);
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
