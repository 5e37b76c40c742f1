//! Convolutions and recurrences, whose state must follow each sequence from batch to batch.

use minnow_engine::{generation::Random, plan::Op, spec::DeltaRule};

use crate::{
    attention::ragged,
    harness::{Case, Checked, Subject, uniform},
};

const TOKENS: usize = 41;
const LENGTHS: [usize; 3] = [23, 2, 9];

pub fn convolutions(subjects: &[Subject]) -> Checked {
    let mut random = Random::new(11);
    let check = |(width, count): (usize, usize)| {
        let mut case = Case::default();
        let buffer = case.input(width, &uniform(TOKENS * width, 2.0, &mut random));
        let taps = case.vector(&uniform(count * width, 1.0, &mut random));
        case.plan.states.push((count - 1) * width);
        case.plan.ops.push(Op::Convolve { state: 0, buffer, taps });
        case.check(subjects, &format!("convolution {count}×{width}"), 3e-6, &ragged(LENGTHS))
    };
    [(1, 2), (70, 3), (1100, 4)].map(check).into_iter().sum()
}

pub fn recurrences(subjects: &[Subject]) -> Checked {
    let mut random = Random::new(12);
    // The large gates drive both exponentials to their ends.
    let check = |(key_heads, value_heads, size, gates): (usize, usize, usize, f32)| {
        let mut case = Case::default();
        let mut input = |width: usize, size| case.input(width, &uniform(TOKENS * width, size, &mut random));
        let mixed = input((2 * key_heads + value_heads) * size, 3.0);
        let (decay, strength) = (input(value_heads, gates), input(value_heads, gates));
        let rates = case.vector(&(1..=value_heads).map(|head| -0.1 * head as f32).collect::<Vec<_>>());
        let (rule, out) =
            (DeltaRule { key_heads, value_heads, size, rates }, case.buffer(value_heads * size));
        case.plan.states.push(value_heads * size * size);
        case.plan.ops.push(Op::Recur { state: 0, mixed, decay, strength, rule, out });
        case.check(subjects, &format!("recurrence {key_heads}/{value_heads}×{size}"), 2e-5, &ragged(LENGTHS))
    };
    [(3, 6, 16, 2.0), (1, 1, 16, 200.0), (1, 2, 128, 2.0)].map(check).into_iter().sum()
}
