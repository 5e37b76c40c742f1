//! The operations that work along one row.

use minnow_engine::{format::TensorType, generation::Random, plan::Op, rope::Rope, spec::Norm};

use crate::harness::{Case, Checked, Subject, float_bytes, schedules, uniform};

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

pub fn row_operations(subjects: &[Subject]) -> Checked {
    let (mut random, mut compared) = (Random::new(4), 0);
    for width in [2, 6, 64, 172] {
        // The large size drives the exponential to both of its ends.
        for size in [1e-3, 4.0, 300.0] {
            for name in ["norm", "gate", "add", "rope"] {
                let mut case = Case::default();
                let other = case.input(width, &uniform(ROWS * width, 1.0, &mut random));
                let input = case.input(width, &uniform(ROWS * width, size, &mut random));
                let factors: Vec<_> =
                    uniform(width, 0.5, &mut random).iter().map(|factor| 1.0 + factor).collect();
                let weight = case.weight(TensorType::F32, width, false, float_bytes(&factors));
                let op = match name {
                    "norm" => {
                        Op::Norm { input, norm: Norm { weight, epsilon: 1e-5 }, out: case.buffer(width) }
                    }
                    "gate" => Op::GatedActivation { gate: input, up: other },
                    "add" => Op::Add { input: other, sum: input },
                    _ => {
                        let head_size = if width > 6 { width / 2 } else { width };
                        let rope = Rope {
                            dimensions: head_size.min(40),
                            base: 1e4,
                            stretch: 2.0,
                            divisors: Some(weight),
                        };
                        Op::Rope { buffer: input, head_size, rope }
                    }
                };
                case.plan.ops.push(op);
                compared +=
                    case.check(subjects, &format!("{name} of {width}, size {size}"), 3e-6, &schedules(ROWS))?;
            }
        }
    }
    Ok(compared)
}
