//! Runs a segment forwards, and keeps what its derivatives need.

use std::{collections::BTreeMap, rc::Rc};

use minnow_engine::{
    Result,
    plan::{BufferId, Op},
};

use crate::{
    math::Matrix,
    pass::{Pass, Runner, Segment},
};

/// For each operation, the values that it read, if its derivative needs them.
pub struct Tape(pub Vec<(Op, Vec<Rc<Matrix>>)>);

fn needed(op: Op) -> Vec<BufferId> {
    match op {
        Op::Adapt { input, .. } => vec![input],
        Op::Norm { .. } | Op::CacheWrite { .. } | Op::Attention { .. } | Op::Activate { .. } => op.reads(),
        _ => Vec::new(),
    }
}

impl Tape {
    /// The most that a segment's tape takes for each row.
    pub fn row_bytes(pass: &Pass, segment: &Segment) -> usize {
        let ops = &pass.plan.ops[segment.ops.clone()];
        // Adaptations that follow one another share their input.
        let runs = ops.chunk_by(|a, b| matches!((a, b), (Op::Adapt { .. }, Op::Adapt { .. })));
        runs.flat_map(|run| needed(run[0])).map(|buffer| 4 * pass.plan.buffers[buffer]).sum()
    }

    /// `runner` holds the segment's inputs.
    pub fn record(pass: &Pass, segment: &Segment, runner: &mut Runner) -> Result<Self> {
        let (mut steps, mut known, mut reached) = (Vec::new(), BTreeMap::new(), segment.ops.start);
        for at in segment.ops.clone() {
            let (op, mut values) = (pass.plan.ops[at], Vec::new());
            for buffer in needed(op) {
                runner.run(reached..at)?;
                reached = at;
                values.push(Rc::clone(known.entry(buffer).or_insert_with(|| Rc::new(runner.read(buffer)))));
            }
            op.writes().and_then(|buffer| known.remove(&buffer));
            steps.push((op, values));
        }
        runner.run(reached..segment.ops.end).map(|()| Self(steps))
    }
}
