//! Kernel fusion: groups a plan's operations into stages, each of which one shader computes.
//!
//! A run of operations is fused only if nothing later reads the intermediate results:
//!
//! - RMSNorm, up to three matmuls of its output, and a residual add or a gated activation.
//! - A norm and a residual add.
//! - Per-head RMSNorm, RoPE and the KV cache write.

use minnow_engine::{
    activation::Activation,
    lora::LoraDelta,
    plan::{BufferId, EmbedIndex, Op, Plan},
    rope::Rope,
    spec::{AttentionMask, Conv1d, DeltaRule, Moe, Norm, ScoreParams, SelectiveScan, Wkv7},
    weights::WeightId,
};

use crate::memory::matrix_bytes;

/// The most matrices in one fused matmul: Q, K and V. Each has an output binding, and WebGPU has eight in all.
pub const MAX_MATRICES: usize = 3;

/// What a fused matmul does with its results.
#[derive(Clone, Copy, PartialEq)]
pub enum Epilogue {
    Store,
    /// `out += factor × result`: a residual add.
    Add(f32),
    /// `out = activation(first result) × second result`, as in SwiGLU.
    Gate(Activation),
}

/// One matrix of a fused matmul, and where its result goes.
#[derive(Clone, Copy)]
pub struct Output {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub out: BufferId,
}

/// Matmuls that share an input, with an optional RMSNorm before them.
pub struct FusedMatMul {
    pub input: BufferId,
    pub norm: Option<Norm>,
    /// Each has matrices of one type, which share a buffer and a dispatch.
    pub stacks: Vec<Vec<Output>>,
    pub epilogue: Epilogue,
}

/// Per-head RMSNorm, RoPE and the KV cache write. Each is optional.
#[derive(Default)]
pub struct RopeKvWrite {
    pub rope: Option<Rope>,
    /// The per-head norms of the query, the key and the value.
    pub norms: [Option<Norm>; 3],
    /// The query buffer, which is updated in place, and its head size.
    pub query: Option<(BufferId, usize)>,
    /// The KV cache's index, and the key and value buffers.
    pub kv_write: Option<(usize, BufferId, BufferId)>,
}

/// An elementwise [`Op`] of the same name, without the buffer that it updates.
pub enum ElementwiseOp {
    Activate(Activation, Option<(BufferId, usize)>),
    Add(BufferId, f32),
    Scale(WeightId, Option<WeightId>),
    Clamp(BufferId, [WeightId; 2]),
}

/// One operation, or several that are fused.
pub enum Stage {
    Embed {
        table: WeightId,
        index: EmbedIndex,
        out: BufferId,
    },
    Norm {
        input: BufferId,
        norm: Norm,
        out: BufferId,
        residual_scale: Option<f32>,
    },
    MatMul(FusedMatMul),
    Lora {
        input: BufferId,
        delta: LoraDelta,
        sum: BufferId,
    },
    RopeKvWrite(RopeKvWrite),
    GatherRows,
    /// The stages from here on are for batches that have embeddings, or for those that have none: see
    /// [`Plan::ops_for`].
    ForEmbeddings(bool),
    MergeEmbeddings {
        part: usize,
        parts: usize,
        buffer: BufferId,
    },
    Attention {
        /// The KV cache's index, and the mask to read it with.
        cache: (usize, AttentionMask),
        query: BufferId,
        scores: ScoreParams,
        out: BufferId,
    },
    Elementwise {
        out: BufferId,
        op: ElementwiseOp,
    },
    Conv1d {
        state: usize,
        input: BufferId,
        conv: Conv1d,
        out: BufferId,
    },
    SelectiveScan {
        state: usize,
        inputs: [BufferId; 2],
        b_and_c: [(BufferId, usize); 2],
        scan: SelectiveScan,
        out: BufferId,
    },
    Wkv7 {
        state: usize,
        receptance: BufferId,
        inputs: [BufferId; 4],
        wkv: Wkv7,
    },
    GatedDeltaNet {
        state: usize,
        inputs: [BufferId; 3],
        rule: DeltaRule,
        out: BufferId,
    },
    Moe {
        input: BufferId,
        router_logits: BufferId,
        experts: Moe,
        out: BufferId,
    },
}

struct Fuser<'a> {
    plan: &'a Plan,
    /// The most bytes of matrices that may share a buffer.
    slice_bytes: u64,
    /// How many operations use each weight.
    uses: Vec<usize>,
}

pub fn stages(plan: &Plan, slice_bytes: u64) -> Vec<Stage> {
    let mut uses = vec![0; plan.weights.len()];
    plan.ops.iter().flat_map(|op| op.weights()).for_each(|id| uses[id] += 1);
    let fuser = Fuser { plan, slice_bytes, uses };
    let mut rest = &plan.ops[..];
    let mut stages = Vec::new();
    while let [op, after @ ..] = rest {
        let index = plan.ops.len() - rest.len();
        if plan.cross_kv_ops > 0 && [0, plan.cross_kv_ops].contains(&index) {
            stages.push(Stage::ForEmbeddings(index == 0));
        }
        let unfused = |stage| (stage, after);
        let elementwise = |out, op| unfused(Stage::Elementwise { out, op });
        let (stage, after) = match *op {
            // The host uploads this buffer before the pass, so it needs no stage.
            Op::Receive { .. } => {
                rest = after;
                continue;
            }
            Op::Embed { table, index, out } => unfused(Stage::Embed { table, index, out }),
            Op::Norm { input, norm, out } => (fuser.rope_kv_write(rest))
                .or_else(|| fuser.norm_and_matmuls(input, norm, out, after))
                .unwrap_or_else(|| fuser.norm(input, norm, out, after)),
            Op::MatMul { input, .. } => {
                let (matmuls, after) = fuser.matmuls(input, rest);
                (Stage::MatMul(matmuls), after)
            }
            Op::Rope { buffer, head_size, rope } => fuser.rope_kv_write(rest).unwrap_or_else(|| {
                let query = Some((buffer, head_size));
                unfused(Stage::RopeKvWrite(RopeKvWrite { rope: Some(rope), query, ..RopeKvWrite::default() }))
            }),
            Op::KvCacheWrite { cache, key, value } => unfused(Stage::RopeKvWrite(RopeKvWrite {
                kv_write: Some((cache, key, value)),
                ..RopeKvWrite::default()
            })),
            Op::Lora { input, delta, sum } => unfused(Stage::Lora { input, delta, sum }),
            Op::MergeEmbeddings { part, parts, buffer } => {
                unfused(Stage::MergeEmbeddings { part, parts, buffer })
            }
            Op::Clamp { input, bounds, out } => elementwise(out, ElementwiseOp::Clamp(input, bounds)),
            Op::KeepOutputRows => unfused(Stage::GatherRows),
            Op::Attention { cache, query, scores, out }
            | Op::CrossAttention { cache, query, scores, out, .. } => {
                let cache = (cache, op.mask(plan.kv_caches[cache].mask));
                unfused(Stage::Attention { cache, query, scores, out })
            }
            Op::Activate { buffer, activation, multiplier } => {
                elementwise(buffer, ElementwiseOp::Activate(activation, multiplier))
            }
            Op::Add { input, factor, sum } => elementwise(sum, ElementwiseOp::Add(input, factor)),
            Op::Scale { buffer, by, bias } => elementwise(buffer, ElementwiseOp::Scale(by, bias)),
            Op::Conv1d { state, input, conv, out } => unfused(Stage::Conv1d { state, input, conv, out }),
            Op::SelectiveScan { state, x, dt, b, c, scan, out } => {
                unfused(Stage::SelectiveScan { state, inputs: [x, dt], b_and_c: [b, c], scan, out })
            }
            Op::Wkv7 { state, receptance, inputs, wkv } => {
                unfused(Stage::Wkv7 { state, receptance, inputs, wkv })
            }
            Op::GatedDeltaNet { state, qkv, decay, beta, rule, out } => {
                unfused(Stage::GatedDeltaNet { state, inputs: [qkv, decay, beta], rule, out })
            }
            Op::Moe { input, router_logits, experts, out } => {
                unfused(Stage::Moe { input, router_logits, experts, out })
            }
        };
        stages.push(stage);
        rest = after;
    }
    stages
}

/// Whether it is an RMSNorm over `size` values, with no bias.
fn is_rms_norm(norm: Norm, size: usize) -> bool {
    norm.size == size && !norm.is_layer_norm && norm.bias.is_none()
}

impl Fuser<'_> {
    /// Whether no later operation reads the buffer's current contents.
    fn is_dead(&self, buffer: BufferId, later: &[Op]) -> bool {
        !self.plan.is_live(buffer, later)
    }

    /// Matches a residual add at the start of `ops`: `added` goes into a buffer other than `input`, and is
    /// dead afterwards. Returns the factor, that buffer and the remaining operations.
    fn residual_add_after<'a>(
        &self,
        input: BufferId,
        added: BufferId,
        ops: &'a [Op],
    ) -> Option<(f32, BufferId, &'a [Op])> {
        let [Op::Add { input: next, factor, sum }, after @ ..] = ops else { return None };
        (*next == added && *sum != input && self.is_dead(added, after)).then_some((*factor, *sum, after))
    }

    fn norm<'a>(&self, input: BufferId, norm: Norm, out: BufferId, ops: &'a [Op]) -> (Stage, &'a [Op]) {
        match self.residual_add_after(input, out, ops) {
            Some((factor, sum, after)) => {
                (Stage::Norm { input, norm, out: sum, residual_scale: Some(factor) }, after)
            }
            None => (Stage::Norm { input, norm, out, residual_scale: None }, ops),
        }
    }

    /// Whether a matrix can join others in one buffer. One that another operation uses needs its own.
    fn can_stack(&self, stack: &[Output], next: WeightId) -> bool {
        let weights = &self.plan.weights;
        let ids = || stack.iter().map(|output| output.weight).chain([next]);
        ids().all(|id| weights[id].kind == weights[next].kind && self.uses[id] == 1)
            && ids().map(|id| matrix_bytes(&weights[id])).sum::<u64>() <= self.slice_bytes
    }

    /// Fuses the matmuls of `input` at the start of `ops` with their epilogue. Also returns the remaining
    /// operations.
    fn matmuls<'a>(&self, input: BufferId, mut ops: &'a [Op]) -> (FusedMatMul, &'a [Op]) {
        let mut stacks: Vec<Vec<Output>> = Vec::new();
        while let &[Op::MatMul { input: next, weight, bias, out }, ref after @ ..] = ops
            && next == input
            && stacks.iter().flatten().count() < MAX_MATRICES
            && stacks.iter().flatten().all(|other| other.out != out)
        {
            let output = Output { weight, bias, out };
            match stacks.iter_mut().find(|stack| self.can_stack(stack, weight)) {
                Some(stack) => stack.push(output),
                None => stacks.push(vec![output]),
            }
            ops = after;
        }
        let mut epilogue = Epilogue::Store;
        if let [stack] = &mut stacks[..] {
            if let [only] = &mut stack[..]
                && let Some((factor, sum, after)) = self.residual_add_after(input, only.out, ops)
            {
                only.out = sum;
                epilogue = Epilogue::Add(factor);
                ops = after;
            } else if let [first @ Output { bias: None, .. }, second @ Output { bias: None, .. }] = stack[..]
                && let &[Op::Activate { buffer, activation, multiplier: Some((up, 0)) }, ref after @ ..] = ops
                && (first.out, second.out) == (buffer, up)
                && self.plan.buffers[buffer] == self.plan.buffers[up]
                && self.is_dead(up, after)
            {
                epilogue = Epilogue::Gate(activation);
                ops = after;
            }
        }
        (FusedMatMul { input, norm: None, stacks, epilogue }, ops)
    }

    fn norm_and_matmuls<'a>(
        &self,
        input: BufferId,
        norm: Norm,
        normed: BufferId,
        ops: &'a [Op],
    ) -> Option<(Stage, &'a [Op])> {
        let (matmuls, after) = self.matmuls(normed, ops);
        let writes_input = matmuls.stacks.iter().flatten().any(|output| output.out == input);
        let can_fuse = is_rms_norm(norm, self.plan.buffers[input]) && norm.weight.is_some();
        (can_fuse && !matmuls.stacks.is_empty() && !writes_input && self.is_dead(normed, after))
            .then_some((Stage::MatMul(FusedMatMul { input, norm: Some(norm), ..matmuls }), after))
    }

    /// Matches a KV cache write, with the per-head norms and RoPE of the query, key and value just before it.
    fn rope_kv_write<'a>(&self, ops: &'a [Op]) -> Option<(Stage, &'a [Op])> {
        let count = ops.iter().position(|op| !matches!(op, Op::Norm { .. } | Op::Rope { .. }))?;
        let (mut before, &[Op::KvCacheWrite { cache, key, value }, ref after @ ..]) = ops.split_at(count)
        else {
            return None;
        };
        let heads = self.plan.kv_caches[cache].heads;
        let query = before.first()?.writes()?;
        let mut stage = RopeKvWrite {
            query: Some((query, heads.size)),
            kv_write: Some((cache, key, value)),
            ..RopeKvWrite::default()
        };
        for (slot, buffer) in stage.norms.iter_mut().zip([query, key, value]) {
            if let &[Op::Norm { input, norm, out }, ref rest @ ..] = before
                && [input, out] == [buffer; 2]
                && is_rms_norm(norm, heads.size)
            {
                *slot = Some(norm);
                before = rest;
            }
        }
        if let &[Op::Rope { rope, .. }, ..] = before
            && before == [query, key].map(|buffer| Op::Rope { buffer, head_size: heads.size, rope })
        {
            stage.rope = Some(rope);
            before = &[];
        }
        let are_distinct = query != key && query != value && key != value;
        let can_fuse = before.is_empty() && are_distinct && self.plan.buffers[query] == heads.query_width();
        (can_fuse && self.is_dead(key, after) && self.is_dead(value, after))
            .then_some((Stage::RopeKvWrite(stage), after))
    }
}
