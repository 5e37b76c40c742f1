//! Matmuls of every tensor type, on awkward shapes.

use minnow_engine::{
    format::{SUB_BLOCK, TensorType},
    plan::Op,
    random::Random,
};

use crate::harness::{Case, CheckResult, Rounding, TestBackend, schedules, uniform};

const ROWS: usize = 29;

pub fn matmul_case(kind: TensorType, columns: usize, weights: Vec<u8>, inputs: &[f32]) -> Case {
    let mut case = Case::default();
    let input = case.input(columns, inputs);
    let weight = case.weight(kind, columns, true, weights);
    let out = case.buffer(case.plan.weights[weight].rows);
    case.plan.ops.push(Op::MatMul { input, weight, bias: None, out });
    case
}

/// Columns and rows: a single block, ragged panels, and more depth than is unpacked at once.
fn shapes(kind: TensorType) -> [(usize, usize); 4] {
    match kind.block().0 {
        1 => [(1, 1), (7, 17), (172, 53), (1301, 80)],
        block => [(block, 1), (3 * block, 17), (2 * block, 53), (2816, 80)],
    }
}

/// Runs a check of one type on all of them.
fn every_type(check: fn(TensorType, &[TestBackend]) -> CheckResult, backends: &[TestBackend]) -> CheckResult {
    TensorType::ALL.iter().map(|&kind| check(kind, backends)).sum()
}

pub fn exact_activations(backends: &[TestBackend]) -> CheckResult {
    every_type(exact, backends)
}

pub fn extreme_codes(backends: &[TestBackend]) -> CheckResult {
    every_type(extreme, backends)
}

pub fn rounded_activations(backends: &[TestBackend]) -> CheckResult {
    every_type(rounded, backends)
}

/// All three checks, for one type.
pub fn check_matmuls_of(kind: TensorType, backends: &[TestBackend]) -> CheckResult {
    [exact, extreme, rounded].iter().map(|check| check(kind, backends)).sum()
}

/// Activations that int8 holds exactly, so that only the order of float sums can differ.
fn exact(kind: TensorType, backends: &[TestBackend]) -> CheckResult {
    let mut random = Random::new(kind as u64);
    let mut compared = 0;
    for (columns, rows) in shapes(kind) {
        let mut inputs = vec![0.0; ROWS * columns];
        for sub_block in inputs.chunks_mut(SUB_BLOCK) {
            let scale = [0.0, 0.25, 1.0, 2.0][random.below(8).min(3)];
            sub_block.fill_with(|| (random.below(255) as f32 - 127.0) * scale);
            sub_block[random.below(sub_block.len())] = [127.0, -127.0][random.below(2)] * scale;
        }
        // Small enough that the scales of some formats are subnormal.
        let size = if rows == 53 { 2e-3 } else { 1.0 };
        let case = matmul_case(kind, columns, kind.random(columns * rows, size, &mut random), &inputs);
        compared +=
            case.check(backends, &format!("{} {columns}×{rows}", kind.name()), 2e-5, &schedules(ROWS))?;
    }
    Ok(compared)
}

/// The largest codes against the largest activations, where a 16-bit sum would overflow or saturate.
fn extreme(kind: TensorType, backends: &[TestBackend]) -> CheckResult {
    let (Some(format), columns) = (kind.format(), kind.block().0) else { return Ok(0) };
    let blocks = [0x00, 0xff, 0x7f, 0x80, 0x0f, 0xf0, 0x77].map(|byte| {
        let mut block = vec![byte; format.bytes];
        format.set_scales(&mut block, 1.0, 0.25);
        block
    });
    let signs: [fn(usize) -> bool; 5] = [|_| true, |_| false, |i| i % 2 == 0, |i| i % 4 < 2, |i| i % 32 < 16];
    let inputs: Vec<_> = signs
        .iter()
        .flat_map(|sign| (0..columns).map(move |i| if sign(i) { 127.0 } else { -127.0 }))
        .collect();
    let case = matmul_case(kind, columns, blocks.concat(), &inputs);
    // A GPU's tiled matmul takes over from 17 rows. Only its integer forms can overflow, or be this exact.
    let rows = if backends.iter().all(|backend| backend.rounding == Rounding::Always) { 20 } else { 10 };
    case.check(backends, &format!("{} extremes", kind.name()), 1e-6, &schedules(rows))
}

/// Rounding to int8 leaves an error of 1/254 of the outputs' size on average; truncating would double it.
fn rounded(kind: TensorType, backends: &[TestBackend]) -> CheckResult {
    // The bound is statistical, so a new type must not change what the others draw.
    let mut random = Random::new(kind as u64);
    let weights = kind.random(512 * 40, 1.0, &mut random);
    let case = matmul_case(kind, 512, weights, &uniform(ROWS * 512, 3.0, &mut random));
    case.check(backends, &format!("{} rounded", kind.name()), 4.5 / 254.0, &schedules(ROWS))
}
