//! Mixtures of experts.

use minnow_engine::{
    activation::Activation, format::TensorType, generation::Random, plan::Op, spec::Experts,
};

use crate::harness::{Case, Checked, Rounding, Subject, schedules, uniform};

const ROWS: usize = 19;

pub fn mixtures(subjects: &[Subject]) -> Checked {
    let mut random = Random::new(13);
    let check = |(kind, count, used, width, hidden): (TensorType, usize, usize, usize, usize)| {
        let mut case = Case::default();
        let input = case.input(width, &uniform(ROWS * width, 2.0, &mut random));
        // Whole numbers, so that many tie.
        let tied: Vec<_> =
            uniform(ROWS * count, 3.0, &mut random).iter().map(|score| score.round()).collect();
        let scores = case.input(count, &tied);
        let [gate, up, down] = [width, width, hidden].map(|columns| {
            let bytes = kind.random(count * width * hidden, (columns as f32).sqrt().recip(), &mut random);
            case.weight(kind, columns, true, bytes)
        });
        let (experts, out) =
            (Experts { count, used, gate, up, down, activation: Activation::Silu }, case.buffer(width));
        case.plan.ops.push(Op::Experts { input, scores, experts, out });
        let check = |alike: &[Subject]| {
            case.rounds_activations = kind != TensorType::F32 && alike[0].rounding == Rounding::Always;
            // A hidden value may round the other way.
            let tolerance = if case.rounds_activations { 4.5 / 254.0 } else { 2e-5 };
            case.check(
                alike,
                &format!("{used} of {count} {} experts", kind.name()),
                tolerance,
                &schedules(ROWS),
            )
        };
        subjects.chunk_by(|a, b| a.rounding == b.rounding).map(check).sum::<Checked>()
    };
    let shapes =
        [(TensorType::F32, 1, 1, 16, 16), (TensorType::F32, 70, 8, 32, 48), (TensorType::Q4_0, 9, 3, 64, 96)];
    shapes.map(check).into_iter().sum()
}
