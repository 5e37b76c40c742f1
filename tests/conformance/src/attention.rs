//! Attention over the paged KV cache (GQA, causal mask, sliding window, cross-attention, soft-capping and quantised
//! caches), alone and inside whole models.

use minnow_engine::{
    arch::synthetic,
    format::TensorType,
    gguf::TensorInfo,
    kv_type::KvCacheType,
    plan::{BufferId, Op},
    random::Random,
    spec::{AttentionMask, Heads, KvCacheShape, ScoreParams},
};

use crate::harness::{Case, CheckResult, Rounding, Schedule, TestBackend, uniform};

/// Cuts a sequence into steps of `rows`. Small steps are slow on an emulator or a software GPU, so they take only the
/// first positions, and the 20 around each multiple of 64: every offset in a page, and the edges of tiles and splits.
fn steps_of(length: usize, rows: usize) -> Vec<usize> {
    let mut steps = Vec::new();
    let mut position = 0;
    while position < length {
        let is_between_edges = position >= 24 && (10..54).contains(&(position % 64));
        let step = if rows < 4 && is_between_edges { 54 - position % 64 } else { rows };
        steps.push(step.min(length - position));
        position += step;
    }
    steps
}

/// Three sequences of these lengths: together, one row at a time, and in ragged steps.
pub fn ragged_schedules(lengths: [usize; 3]) -> Vec<Schedule> {
    let in_steps = |rows: [usize; 3]| {
        let sequences = [0, 1, 2].map(|index| steps_of(lengths[index], rows[index]));
        (0..)
            .map(|step| {
                sequences.iter().map(|steps| steps.get(step).copied().unwrap_or(0)).collect::<Vec<_>>()
            })
            .take_while(|step| step.iter().any(|&rows| rows > 0))
            .collect()
    };
    vec![in_steps(lengths), in_steps([1, 1, 1]), in_steps([50, 1, 7]), in_steps([3, 2, 1])]
}

impl Case {
    /// Adds a KV cache, a write to it and attention over it.
    pub fn add_attention(
        &mut self,
        shape: KvCacheShape,
        softcap: Option<f32>,
        [query, key, value]: [BufferId; 3],
    ) {
        let scores = ScoreParams { softcap, ..ScoreParams::for_head_size(shape.heads.size) };
        let out = self.buffer(shape.heads.query_width());
        self.plan.kv_caches.push(shape);
        let attention = match shape.mask {
            AttentionMask::Cross(positions) => {
                self.plan.kv_caches[0].mask = AttentionMask::CausalFrom(positions);
                Op::CrossAttention { cache: 0, query, scores, positions, out }
            }
            _ => Op::Attention { cache: 0, query, scores, out },
        };
        self.plan.ops.extend([Op::KvCacheWrite { cache: 0, key, value }, attention]);
    }
}

pub fn attention(backends: &[TestBackend]) -> CheckResult {
    const TOKENS: usize = 101;
    let mut random = Random::new(5);
    let mut compared = 0;
    // Query heads, KV heads, head size, and a scale for the scores, which takes softmax from uniform to
    // one-hot.
    let plain = [
        (1, 1, 2, 1.0),
        (8, 4, 8, 0.1),
        (6, 2, 64, 3.0),
        (2, 2, 80, 30.0),
        (5, 1, 128, 3.0),
        (50, 1, 16, 3.0),
    ];
    let unusual = [
        ((1, 1, 2, 1.0), AttentionMask::SlidingWindow(1), None),
        ((8, 4, 8, 3.0), AttentionMask::SlidingWindow(21), Some(0.5)),
        ((2, 1, 8, 3000.0), AttentionMask::SlidingWindow(150), Some(50.0)),
        ((3, 1, 8, 3.0), AttentionMask::Bidirectional, None),
        ((2, 1, 8, 3.0), AttentionMask::SymmetricWindow(5), None),
        ((2, 2, 8, 3.0), AttentionMask::Cross(140), None),
        ((2, 2, 8, 3.0), AttentionMask::CausalFrom(140), None),
        ((1, 1, 512, 3.0), AttentionMask::SlidingWindow(12), None),
    ];
    for ((query, key_value, size, sharpness), mask, softcap) in
        plain.map(|shape| (shape, AttentionMask::Causal, None)).into_iter().chain(unusual)
    {
        let mut case = Case::default();
        let mut input = |heads: usize, scale: f32| {
            case.input(heads * size, &uniform(TOKENS * heads * size, scale, &mut random))
        };
        let inputs = [input(query, sharpness), input(key_value, 2.0), input(key_value, 2.0)];
        case.add_attention(KvCacheShape { heads: Heads { query, key_value, size }, mask }, softcap, inputs);
        let schedules = match mask {
            _ if !mask.is_causal() => {
                vec![vec![vec![140, 3, 17]], vec![vec![0, 3, 0], vec![140, 0, 17]]]
            }
            _ if size > 256 => ragged_schedules([21, 3, 9]),
            _ => ragged_schedules([290, 17, 129]),
        };
        compared += case.check(
            backends,
            &format!("attention {query}/{key_value}×{size}, {mask:?}"),
            1e-4,
            &schedules,
        )?;
    }

    // One position attends only to itself, which shows the f16 that the cache stored.
    for values in [[1e9, -65_519.0, 65_504.0, 2049.0], [3e-8, -6.1e-5, 1.1e-7, 2.9e-8]] {
        let mut case = Case::default();
        let value = case.input(4, &values);
        let zeros = case.input(4, &[0.0; 4]);
        let heads = Heads { query: 1, key_value: 1, size: 4 };
        case.add_attention(KvCacheShape { heads, mask: AttentionMask::Causal }, None, [zeros, zeros, value]);
        compared += case.check(backends, &format!("cache of {values:?}"), 1e-6, &[vec![vec![1]]])?;
    }
    Ok(compared)
}

/// Heads that fill part of a block, several blocks, and the most that a GPU takes.
pub fn quantised_kv_caches(backends: &[TestBackend]) -> CheckResult {
    let mut random = Random::new(6);
    let check = |(kind, size, mask, lengths)| {
        let mut case = Case::default();
        let heads = Heads { query: 4, key_value: 2, size };
        let inputs = [4, 2, 2].map(|heads| {
            let mut values = uniform(41 * heads * size, 2.0, &mut random);
            // The first token's scales are zero.
            values[..heads * size].fill(0.0);
            case.input(heads * size, &values)
        });
        case.add_attention(KvCacheShape { heads, mask }, None, inputs);
        case.plan.cache_type = kind;
        case.check(backends, &format!("{kind:?} cache of {size}"), 1e-4, &ragged_schedules(lengths))
    };
    let cases = [
        (KvCacheType::Q8_0, 6, AttentionMask::Causal, [21, 3, 9]),
        (KvCacheType::Q8_0, 64, AttentionMask::Causal, [140, 3, 17]),
        (KvCacheType::Q4_0, 80, AttentionMask::SlidingWindow(21), [140, 3, 17]),
        (KvCacheType::Q4_0, 512, AttentionMask::Causal, [10, 1, 2]),
    ];
    cases.map(check).into_iter().sum()
}

/// A model of two layers with random weights. `retype` may change the types of its matrices.
pub fn model(kind: TensorType, retype: impl Fn(&str) -> Option<TensorType>) -> minnow_engine::Result<Case> {
    let mut header = synthetic::header(&synthetic::shape(2, 256, 256, [4, 2], 32, 270), kind)?;
    for tensor in &mut header.tensors {
        if let Some(kind) = retype(&tensor.name) {
            *tensor = TensorInfo::new(tensor.name.clone(), tensor.shape.clone(), kind)?;
        }
    }
    Case::of_file(&synthetic::file(header, 6)?, 0)
}

/// Checks a whole model, and so the operations that a back end fuses and the rows that it drops. A back end
/// that quantises activations gets a wider tolerance, since an activation may round the other way.
pub fn check_model(mut case: Case, backends: &[TestBackend], name: &str) -> CheckResult {
    let is_quantised = case.plan.weights.iter().any(|weight| weight.kind.block().0 > 1);
    let mut compared = 0;
    for same_rounding in backends.chunk_by(|a, b| a.rounding == b.rounding) {
        case.quantises_activations = is_quantised && same_rounding[0].rounding == Rounding::Always;
        let tolerance = if case.quantises_activations { 0.1 } else { 3e-3 };
        compared +=
            case.check(same_rounding, &format!("{name} model"), tolerance, &ragged_schedules([21, 3, 9]))?;
    }
    Ok(compared)
}

/// Each float type has a model of its own, with a tighter tolerance. The quantised types share three models.
pub fn whole_models(backends: &[TestBackend]) -> CheckResult {
    let (floats, quantised): (Vec<_>, Vec<_>) = TensorType::ALL.iter().partition(|kind| kind.block().0 == 1);
    let check = |kinds: &[TensorType]| {
        let turn = std::cell::Cell::new(0);
        // The rows of attention's output matrix are too short for the larger blocks.
        let keeps_type = |name: &str| name.contains("norm") || name.contains("attn_output");
        let retype =
            |name: &str| (!keeps_type(name)).then(|| kinds[turn.replace(turn.get() + 1) % kinds.len()]);
        check_model(
            model(kinds[0], retype).map_err(|error| error.to_string())?,
            backends,
            &format!("{kinds:?}"),
        )
    };
    floats.chunks(1).chain(quantised.chunks(quantised.len().div_ceil(3))).map(check).sum()
}

/// A batch so long that the CPU takes it in slices, of which one ends inside a sequence.
pub fn long_batches(backends: &[TestBackend]) -> CheckResult {
    const WIDTH: usize = 8;
    let mut random = Random::new(16);
    let mut case = Case::default();
    let input = case.input(WIDTH, &uniform(101 * WIDTH, 2.0, &mut random));
    let projections = [(); 3].map(|()| {
        let weight = case.weight(
            TensorType::F32,
            WIDTH,
            true,
            TensorType::F32.random(WIDTH * WIDTH, 0.4, &mut random),
        );
        let bias = Some(case.vector(&uniform(WIDTH, 1.0, &mut random)));
        let out = case.buffer(WIDTH);
        case.plan.ops.push(Op::MatMul { input, weight, bias, out });
        out
    });
    let heads = Heads { query: 1, key_value: 1, size: WIDTH };
    case.add_attention(KvCacheShape { heads, mask: AttentionMask::Bidirectional }, None, projections);
    // A key may round to the other f16 than the reference's.
    case.check(backends, "a long batch", 2e-3, &[vec![vec![200, 350]], vec![vec![200, 0], vec![0, 350]]])
}
