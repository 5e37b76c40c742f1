//! Convolutions and recurrences, whose state must follow each sequence from batch to batch.

use minnow_engine::{
    plan::Op,
    random::Random,
    spec::{Conv1d, ConvKind, DeltaRule, SelectiveScan, Wkv7},
};

use crate::{
    attention::ragged_schedules,
    harness::{Case, CheckResult, TestBackend, uniform},
};

const TOKENS: usize = 41;
const LENGTHS: [usize; 3] = [23, 2, 9];

pub fn convolutions(backends: &[TestBackend]) -> CheckResult {
    let mut random = Random::new(11);
    let check = |(kind, width, kernel_size, has_bias): (ConvKind, usize, usize, bool)| {
        let mut case = Case::default();
        let input = case.input(width, &uniform(TOKENS * width, 2.0, &mut random));
        let is_shift = kind == ConvKind::TokenShift;
        let weight =
            case.vector(&uniform(if is_shift { width } else { kernel_size * width }, 1.0, &mut random));
        let bias = has_bias.then(|| case.vector(&uniform(width, 1.0, &mut random)));
        let out = if is_shift { case.buffer(width) } else { input };
        case.plan.states.push((kernel_size - 1) * width);
        case.plan.ops.push(Op::Conv1d {
            state: 0,
            input,
            conv: Conv1d { kind, kernel_size, weight, bias },
            out,
        });
        let schedules = match kind {
            ConvKind::Centred => vec![vec![vec![23, 1, 9]], vec![vec![0, 1, 0], vec![23, 0, 9]]],
            _ => ragged_schedules(LENGTHS),
        };
        case.check(backends, &format!("{kind:?} convolution {kernel_size}×{width}"), 3e-6, &schedules)
    };
    let shapes = [
        (ConvKind::Causal, 1, 2, false),
        (ConvKind::Causal, 70, 3, false),
        (ConvKind::Causal, 1100, 4, true),
        (ConvKind::Centred, 600, 3, true),
        (ConvKind::TokenShift, 600, 2, false),
    ];
    shapes.map(check).into_iter().sum()
}

pub fn gated_delta_net(backends: &[TestBackend]) -> CheckResult {
    let mut random = Random::new(12);
    // The large gates drive both exponentials to their ends.
    let check = |(key_heads, value_heads, size, gates): (usize, usize, usize, f32)| {
        let mut case = Case::default();
        let mut input = |width: usize, size| case.input(width, &uniform(TOKENS * width, size, &mut random));
        let qkv = input((2 * key_heads + value_heads) * size, 3.0);
        let decay = input(value_heads, gates);
        let beta = input(value_heads, gates);
        let decay_rates = case.vector(&(1..=value_heads).map(|head| -0.1 * head as f32).collect::<Vec<_>>());
        let rule = DeltaRule { key_heads, value_heads, head_size: size, decay_rates };
        let out = case.buffer(value_heads * size);
        case.plan.states.push(value_heads * size * size);
        case.plan.ops.push(Op::GatedDeltaNet { state: 0, qkv, decay, beta, rule, out });
        case.check(
            backends,
            &format!("Gated DeltaNet {key_heads}/{value_heads}×{size}"),
            2e-5,
            &ragged_schedules(LENGTHS),
        )
    };
    [(3, 6, 16, 2.0), (1, 1, 16, 200.0), (1, 2, 128, 2.0)].map(check).into_iter().sum()
}

pub fn selective_scans(backends: &[TestBackend]) -> CheckResult {
    let mut random = Random::new(14);
    // An offset of −9 makes the time steps tiny, where softplus is hard to get right.
    let check = |(heads, head_size, groups, state_size, dt_offset): (usize, usize, usize, usize, f32)| {
        let mut case = Case::default();
        let channels = heads * head_size;
        let width = channels + 2 * groups * state_size;
        let x = case.input(width, &uniform(TOKENS * width, 2.0, &mut random));
        let dt: Vec<_> = uniform(TOKENS * heads, 3.0, &mut random).iter().map(|dt| dt + dt_offset).collect();
        let dt = case.input(heads, &dt);
        let b = case.input(groups * state_size, &uniform(TOKENS * groups * state_size, 2.0, &mut random));
        let a =
            case.vector(&uniform(if head_size == 1 { heads * state_size } else { heads }, 2.0, &mut random));
        let d = case.vector(&uniform(heads, dt_offset.exp().min(1.0), &mut random));
        let scan = SelectiveScan { heads, head_size, groups, state_size, a, d };
        let out = case.buffer(channels);
        case.plan.states.push(channels * state_size);
        case.plan.ops.push(Op::SelectiveScan { state: 0, x, dt, b: (b, 0), c: (x, channels), scan, out });
        let name = format!("selective scan {heads}×{head_size}/{groups}, state {state_size}");
        case.check(backends, &name, 2e-5, &ragged_schedules(LENGTHS))
    };
    let shapes = [(6, 16, 3, 16, 0.0), (1, 32, 1, 128, -9.0), (48, 1, 1, 16, 0.0), (16, 1, 1, 32, 200.0)];
    shapes.map(check).into_iter().sum()
}

pub fn wkv7(backends: &[TestBackend]) -> CheckResult {
    let mut random = Random::new(15);
    // A removal key of zeros has no direction to normalise.
    let check = |(heads, gates, removal): (usize, f32, f32)| {
        let mut case = Case::default();
        let width = heads * Wkv7::HEAD_SIZE;
        let mut input = |size| case.input(width, &uniform(TOKENS * width, size, &mut random));
        let inputs = [1.0, 1.0, gates, gates].map(&mut input);
        let receptance = input(1.0);
        let [removal_key, replacement_key, bonus, norm_weight, norm_bias] =
            [removal, 1.0, 0.3, 1.0, 1.0].map(|size| case.vector(&uniform(width, size, &mut random)));
        let wkv = Wkv7 { removal_key, replacement_key, bonus, norm_weight, norm_bias };
        case.plan.states.push(width * Wkv7::HEAD_SIZE);
        case.plan.ops.push(Op::Wkv7 { state: 0, receptance, inputs, wkv });
        case.check(backends, &format!("RWKV-7 with {heads} heads"), 2e-5, &ragged_schedules(LENGTHS))
    };
    [(3, 3.0, 1.0), (1, 200.0, 0.0)].map(check).into_iter().sum()
}
