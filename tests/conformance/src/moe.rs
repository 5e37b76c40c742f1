//! MoE layers: top-k routing, with ties, and the experts' gated FFNs.

use minnow_engine::{
    activation::Activation,
    format::TensorType,
    plan::Op,
    random::Random,
    spec::{Gating, Moe},
};

use crate::harness::{Case, CheckResult, Rounding, TestBackend, schedules, uniform};

/// Enough that a GPU groups the routes by expert, and that some experts take more than one tile.
const ROWS: usize = 70;

pub fn moe_layers(backends: &[TestBackend]) -> CheckResult {
    let mut random = Random::new(13);
    let check = |(kind, count, top_k, width, hidden, is_sigmoid, renormalises): (
        TensorType,
        usize,
        usize,
        usize,
        usize,
        bool,
        bool,
    )| {
        let mut case = Case::default();
        let input = case.input(width, &uniform(ROWS * width, 2.0, &mut random));
        // Whole numbers, so that many tie.
        let tied: Vec<_> =
            uniform(ROWS * count, 3.0, &mut random).iter().map(|score| score.round()).collect();
        let router_logits = case.input(count, &tied);
        let [gate, up, down] = [width, width, hidden].map(|columns| {
            let bytes = kind.random(count * width * hidden, (columns as f32).sqrt().recip(), &mut random);
            case.weight(kind, columns, true, bytes)
        });
        let gating = match is_sigmoid {
            true => Gating::Sigmoid { selection_bias: Some(case.vector(&uniform(count, 0.5, &mut random))) },
            false => Gating::Softmax,
        };
        let experts =
            Moe { count, top_k, gating, renormalises, gate, up, down, activation: Activation::Silu };
        let out = case.buffer(width);
        case.plan.ops.push(Op::Moe { input, router_logits, experts, out });
        let check = |same_rounding: &[TestBackend]| {
            case.quantises_activations =
                kind != TensorType::F32 && same_rounding[0].rounding == Rounding::Always;
            // A hidden value may round the other way.
            let tolerance = if case.quantises_activations { 4.5 / 254.0 } else { 2e-5 };
            case.check(
                same_rounding,
                &format!("{top_k} of {count} {} experts", kind.name()),
                tolerance,
                &schedules(ROWS),
            )
        };
        backends.chunk_by(|a, b| a.rounding == b.rounding).map(check).sum::<CheckResult>()
    };
    let shapes = [
        (TensorType::F32, 1, 1, 16, 16, false, true),
        (TensorType::F32, 70, 8, 32, 48, false, true),
        (TensorType::F32, 5, 2, 16, 16, false, false),
        (TensorType::F32, 5, 2, 16, 16, true, true),
        (TensorType::Q4_0, 9, 3, 64, 96, false, true),
        (TensorType::Q1_0, 3, 2, 128, 128, false, true),
    ];
    shapes.map(check).into_iter().sum()
}
