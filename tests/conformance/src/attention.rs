//! Attention over paged caches, alone and inside whole models.

use minnow_engine::{
    arch::synthetic,
    cache::CacheType,
    format::TensorType,
    generation::Random,
    gguf::TensorInfo,
    plan::{BufferId, Op},
    spec::{CacheShape, Heads, Reach, Scores},
};

use crate::harness::{Case, Checked, Rounding, Schedule, Subject, uniform};

/// Three sequences of these lengths: together, one row at a time, and in ragged steps.
pub fn ragged(lengths: [usize; 3]) -> Vec<Schedule> {
    let in_steps = |rows: [usize; 3]| {
        let share = move |step: usize, index: usize| {
            lengths[index].saturating_sub(step * rows[index]).min(rows[index])
        };
        (0..)
            .map(|step| (0..3).map(|index| share(step, index)).collect::<Vec<_>>())
            .take_while(|step| step.iter().any(|&rows| rows > 0))
            .collect()
    };
    vec![in_steps(lengths), in_steps([1, 1, 1]), in_steps([50, 1, 7]), in_steps([3, 2, 1])]
}

impl Case {
    /// Adds a cache, a write to it and attention over it.
    pub fn attend(&mut self, shape: CacheShape, cap: Option<f32>, [query, key, value]: [BufferId; 3]) {
        let (scores, out) =
            (Scores { cap, ..Scores::usual(shape.heads.size) }, self.buffer(shape.heads.query_width()));
        self.plan.caches.push(shape);
        self.plan.ops.extend([
            Op::CacheWrite { cache: 0, key, value },
            Op::Attention { cache: 0, query, scores, out },
        ]);
    }
}

pub fn attention(subjects: &[Subject]) -> Checked {
    const TOKENS: usize = 101;
    let (mut random, mut compared) = (Random::new(5), 0);
    // The sharpness scales the scores, from an even mix to one position taking everything.
    let plain = [
        (1, 1, 2, 1.0),
        (8, 4, 8, 0.1),
        (6, 2, 64, 3.0),
        (2, 2, 80, 30.0),
        (5, 1, 128, 3.0),
        (50, 1, 16, 3.0),
    ];
    let unusual = [
        ((1, 1, 2, 1.0), Reach::Window(1), None),
        ((8, 4, 8, 3.0), Reach::Window(21), Some(0.5)),
        ((2, 1, 8, 3000.0), Reach::Window(150), Some(50.0)),
        ((3, 1, 8, 3.0), Reach::Whole, None),
        ((1, 1, 512, 3.0), Reach::Window(12), None),
    ];
    for ((query, key_value, size, sharpness), reach, cap) in
        plain.map(|shape| (shape, Reach::Past, None)).into_iter().chain(unusual)
    {
        let mut case = Case::default();
        let mut input = |heads: usize, scale: f32| {
            case.input(heads * size, &uniform(TOKENS * heads * size, scale, &mut random))
        };
        let inputs = [input(query, sharpness), input(key_value, 2.0), input(key_value, 2.0)];
        case.attend(CacheShape { heads: Heads { query, key_value, size }, reach }, cap, inputs);
        let schedules = match reach {
            Reach::Whole => vec![vec![vec![140, 3, 17]], vec![vec![0, 3, 0], vec![140, 0, 17]]],
            _ if size > 256 => ragged([21, 3, 9]),
            _ => ragged([290, 17, 129]),
        };
        compared += case.check(
            subjects,
            &format!("attention {query}/{key_value}×{size}, {reach:?}"),
            1e-4,
            &schedules,
        )?;
    }

    // One position attends only to itself, which shows the f16 that the cache stored.
    for values in [[1e9, -65_519.0, 65_504.0, 2049.0], [3e-8, -6.1e-5, 1.1e-7, 2.9e-8]] {
        let mut case = Case::default();
        let (value, zeros) = (case.input(4, &values), case.input(4, &[0.0; 4]));
        let heads = Heads { query: 1, key_value: 1, size: 4 };
        case.attend(CacheShape { heads, reach: Reach::Past }, None, [zeros, zeros, value]);
        compared += case.check(subjects, &format!("cache of {values:?}"), 1e-6, &[vec![vec![1]]])?;
    }
    Ok(compared)
}

/// Heads that fill part of a block, several blocks, and the most that a GPU takes.
pub fn quantised_caches(subjects: &[Subject]) -> Checked {
    let mut random = Random::new(6);
    let check = |(kind, size, reach, lengths)| {
        let (mut case, heads) = (Case::default(), Heads { query: 4, key_value: 2, size });
        let inputs = [4, 2, 2].map(|heads| {
            let mut values = uniform(41 * heads * size, 2.0, &mut random);
            // The first token's scales are zero.
            values[..heads * size].fill(0.0);
            case.input(heads * size, &values)
        });
        case.attend(CacheShape { heads, reach }, None, inputs);
        case.plan.cache_type = kind;
        case.check(subjects, &format!("{kind:?} cache of {size}"), 1e-4, &ragged(lengths))
    };
    let cases = [
        (CacheType::Q8_0, 6, Reach::Past, [21, 3, 9]),
        (CacheType::Q8_0, 64, Reach::Past, [140, 3, 17]),
        (CacheType::Q4_0, 80, Reach::Window(21), [140, 3, 17]),
        (CacheType::Q4_0, 512, Reach::Past, [10, 1, 2]),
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

/// Checks what a back end fuses and drops. One that rounds differs more: an activation may round the other way.
pub fn check_model(mut case: Case, subjects: &[Subject], name: &str) -> Checked {
    let is_quantised = case.plan.weights.iter().any(|weight| weight.kind.block().0 > 1);
    let mut compared = 0;
    for alike in subjects.chunk_by(|a, b| a.rounding == b.rounding) {
        case.rounds_activations = is_quantised && alike[0].rounding == Rounding::Always;
        let tolerance = if is_quantised && alike[0].rounding != Rounding::Never { 0.1 } else { 3e-3 };
        compared += case.check(alike, &format!("{name} model"), tolerance, &ragged([21, 3, 9]))?;
    }
    Ok(compared)
}

/// Each float has a model of its own, which is held to a closer bound. The quantised types share three.
pub fn whole_models(subjects: &[Subject]) -> Checked {
    let (floats, quantised): (Vec<_>, Vec<_>) = TensorType::ALL.iter().partition(|kind| kind.block().0 == 1);
    let check = |kinds: &[TensorType]| {
        let turn = std::cell::Cell::new(0);
        // The rows of attention's output matrix are too short for the larger blocks.
        let stays = |name: &str| name.contains("norm") || name.contains("attn_output");
        let retype = |name: &str| (!stays(name)).then(|| kinds[turn.replace(turn.get() + 1) % kinds.len()]);
        check_model(
            model(kinds[0], retype).map_err(|error| error.to_string())?,
            subjects,
            &format!("{kinds:?}"),
        )
    };
    floats.chunks(1).chain(quantised.chunks(quantised.len().div_ceil(3))).map(check).sum()
}
