//! Causal convolutions and Gated DeltaNet, whose recurrent state must follow each sequence from batch to
//! batch.

use minnow_engine::{plan::Op, random::Random, spec::DeltaRule};

use crate::{
    attention::ragged_schedules,
    harness::{Case, CheckResult, TestBackend, uniform},
};

const TOKENS: usize = 41;
const LENGTHS: [usize; 3] = [23, 2, 9];

pub fn causal_convolutions(backends: &[TestBackend]) -> CheckResult {
    let mut random = Random::new(11);
    let check = |(width, kernel_size): (usize, usize)| {
        let mut case = Case::default();
        let buffer = case.input(width, &uniform(TOKENS * width, 2.0, &mut random));
        let conv_weight = case.vector(&uniform(kernel_size * width, 1.0, &mut random));
        case.plan.states.push((kernel_size - 1) * width);
        case.plan.ops.push(Op::CausalConv { state: 0, buffer, conv_weight });
        case.check(backends, &format!("convolution {kernel_size}×{width}"), 3e-6, &ragged_schedules(LENGTHS))
    };
    [(1, 2), (70, 3), (1100, 4)].map(check).into_iter().sum()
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
