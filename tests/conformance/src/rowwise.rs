//! Embedding lookups, and the operations that work along one row: RMSNorm, LayerNorm, activations, RoPE and
//! sums.

use minnow_engine::{
    activation::Activation,
    format::TensorType,
    plan::Op,
    random::Random,
    rope::{QueryScaling, Rope, RopeAxes},
    spec::Norm,
};

use crate::harness::{Case, CheckResult, TestBackend, schedules, uniform};

const ROWS: usize = 37;

pub fn embeddings(backends: &[TestBackend]) -> CheckResult {
    let mut random = Random::new(3);
    let check = |&kind: &TensorType| {
        let mut case = Case::default();
        let width = 3 * kind.block().0;
        case.embed(kind, width, kind.random(ROWS * width, 1.0, &mut random));
        case.check(backends, &format!("{} embedding", kind.name()), 1e-6, &schedules(ROWS))
    };
    TensorType::ALL.iter().map(check).sum()
}

const OPERATIONS: [&str; 18] = [
    "RMSNorm",
    "per-head RMSNorm",
    "grouped RMSNorm",
    "LayerNorm",
    "silu",
    "gelu",
    "squared ReLU",
    "sigmoid",
    "constant scale",
    "softcap",
    "add",
    "scale",
    "clamp",
    "clamp in place",
    "bias",
    "2-D RoPE",
    "RoPE",
    "NeoX RoPE",
];

pub fn row_operations(backends: &[TestBackend]) -> CheckResult {
    let mut random = Random::new(4);
    let mut compared = 0;
    for width in [2, 6, 64, 172] {
        // The large size drives the exponential to both of its ends.
        for (size, name) in
            [1e-3, 4.0, 300.0].into_iter().flat_map(|size| OPERATIONS.map(|name| (size, name)))
        {
            let mut case = Case::default();
            let other = case.input(width, &uniform(ROWS * width, 1.0, &mut random));
            let input = case.input(width, &uniform(ROWS * width, size, &mut random));
            let factors: Vec<_> =
                uniform(width, 0.5, &mut random).iter().map(|factor| 1.0 + factor).collect();
            let weight = case.vector(&factors);
            let head_size = if width > 6 { width / 2 } else { width };
            let norm = Norm { weight: Some(weight), ..Norm::rms(width, 1e-5) };
            let gate = |activation| Op::Activate { buffer: input, activation, multiplier: Some((other, 0)) };
            let rope = Rope {
                scaling_factor: 2.0,
                freq_factors: Some(weight),
                ..Rope::unscaled(head_size.min(40), false, 1e4)
            };
            let op = match name {
                "RMSNorm" => Op::Norm { input, norm, out: case.buffer(width) },
                "per-head RMSNorm" => Op::Norm { input, norm: Norm::rms(head_size, 1e-5), out: input },
                "grouped RMSNorm" => Op::Norm { input, norm: Norm { size: head_size, ..norm }, out: input },
                // With only two values, subtracting the mean leaves just their difference, with all of its
                // rounding error.
                "LayerNorm" => Op::Norm {
                    input,
                    norm: Norm { is_layer_norm: width > 2, bias: Some(weight), ..norm },
                    out: input,
                },
                "silu" => gate(Activation::Silu),
                "gelu" => gate(Activation::Gelu),
                "squared ReLU" => gate(Activation::SquaredRelu),
                "sigmoid" => gate(Activation::Sigmoid),
                "constant scale" => gate(Activation::Scale(0.3)),
                "softcap" => Op::Activate {
                    buffer: input,
                    activation: Activation::Softcap(size / 3.0),
                    multiplier: None,
                },
                "add" => Op::Add { input: other, factor: 0.7, sum: input },
                "scale" => Op::Scale { buffer: input, by: weight, bias: Some(weight) },
                "bias" => {
                    let bytes = TensorType::F32.random(width * width, 0.1 / size, &mut random);
                    let matrix = case.weight(TensorType::F32, width, true, bytes);
                    Op::MatMul { input, weight: matrix, bias: Some(weight), out: case.buffer(width) }
                }
                "clamp" | "clamp in place" => {
                    let bounds = [-0.3, 0.6].map(|bound| case.vector(&[bound * size]));
                    Op::Clamp { input, bounds, out: if name == "clamp" { case.buffer(width) } else { input } }
                }
                "2-D RoPE" if width == 64 => {
                    let rope = Rope { is_neox: true, axes: RopeAxes::Grid { is_split: true }, ..rope };
                    Op::Rope { buffer: input, head_size, rope }
                }
                "RoPE" | "2-D RoPE" => Op::Rope { buffer: input, head_size, rope },
                _ => Op::Rope {
                    buffer: input,
                    head_size,
                    rope: Rope {
                        is_neox: true,
                        attn_factor: 1.2,
                        query_scaling: Some(QueryScaling { beta: 0.1, interval: 8 }),
                        ..rope
                    },
                },
            };
            case.plan.ops.push(op);
            compared +=
                case.check(backends, &format!("{name} of {width}, size {size}"), 3e-6, &schedules(ROWS))?;
        }
    }
    Ok(compared)
}
