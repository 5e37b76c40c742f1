//! The operations that work along one row.

use minnow_engine::{
    activation::Activation, format::TensorType, generation::Random, plan::Op, rope::Rope, spec::Norm,
};

use crate::harness::{Case, Checked, Subject, schedules, uniform};

const ROWS: usize = 37;

pub fn embeddings(subjects: &[Subject]) -> Checked {
    let mut random = Random::new(3);
    let check = |&kind: &TensorType| {
        let (mut case, width) = (Case::default(), 3 * kind.block().0);
        case.embed(kind, width, kind.random(ROWS * width, 1.0, &mut random));
        case.check(subjects, &format!("{} embedding", kind.name()), 1e-6, &schedules(ROWS))
    };
    TensorType::ALL.iter().map(check).sum()
}

const OPERATIONS: [&str; 13] = [
    "norm",
    "head norm",
    "layer norm",
    "silu",
    "gelu",
    "sigmoid",
    "times",
    "cap",
    "add",
    "scale",
    "bias",
    "rope",
    "split rope",
];

pub fn row_operations(subjects: &[Subject]) -> Checked {
    let (mut random, mut compared) = (Random::new(4), 0);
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
            let (weight, head_size) = (case.vector(&factors), if width > 6 { width / 2 } else { width });
            let norm = Norm { gains: Some(weight), ..Norm::bare(width, 1e-5) };
            let gate = |activation| Op::Activate { buffer: input, activation, times: Some((other, 0)) };
            let rope =
                Rope { stretch: 2.0, divisors: Some(weight), ..Rope::plain(head_size.min(40), false, 1e4) };
            let op = match name {
                "norm" => Op::Norm { input, norm, out: case.buffer(width) },
                "head norm" => Op::Norm { input, norm: Norm::bare(head_size, 1e-5), out: input },
                // Of two values, centring leaves only their difference, with all of its rounding.
                "layer norm" => Op::Norm {
                    input,
                    norm: Norm { is_centred: width > 2, bias: Some(weight), ..norm },
                    out: input,
                },
                "silu" => gate(Activation::Silu),
                "gelu" => gate(Activation::Gelu),
                "sigmoid" => gate(Activation::Sigmoid),
                "times" => gate(Activation::Times(0.3)),
                "cap" => Op::Activate { buffer: input, activation: Activation::Cap(size / 3.0), times: None },
                "add" => Op::Add { input: other, factor: 0.7, sum: input },
                "scale" => Op::Scale { buffer: input, by: weight },
                "bias" => {
                    let bytes = TensorType::F32.random(width * width, 0.1 / size, &mut random);
                    let matrix = case.weight(TensorType::F32, width, true, bytes);
                    Op::MatMul { input, weight: matrix, bias: Some(weight), out: case.buffer(width) }
                }
                "rope" => Op::Rope { buffer: input, head_size, rope },
                _ => Op::Rope {
                    buffer: input,
                    head_size,
                    rope: Rope { is_split: true, magnitude: 1.2, ..rope },
                },
            };
            case.plan.ops.push(op);
            compared +=
                case.check(subjects, &format!("{name} of {width}, size {size}"), 3e-6, &schedules(ROWS))?;
        }
    }
    Ok(compared)
}
