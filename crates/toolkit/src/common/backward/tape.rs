//! The autodiff tape: runs a segment forwards, and saves the activations that its backward pass needs.

use std::{collections::BTreeMap, rc::Rc};

use minnow_engine::{
    Result,
    plan::{BufferId, Op},
};

use crate::common::{
    linalg::Matrix,
    segments::{Runner, Segment, SegmentedPlan},
};

/// For each operation, the values that it read, if its derivative needs them.
pub struct Tape(pub Vec<(Op, Vec<Rc<Matrix>>)>);

fn needed(op: Op) -> Vec<BufferId> {
    match op {
        Op::Lora { input, .. } => vec![input],
        Op::Norm { .. } | Op::KvCacheWrite { .. } | Op::Attention { .. } | Op::Activate { .. } => op.reads(),
        _ => Vec::new(),
    }
}

impl Tape {
    /// An upper bound on a segment's saved activations, in bytes for each token.
    pub fn row_bytes(segmented: &SegmentedPlan, segment: &Segment) -> usize {
        let ops = &segmented.plan.ops[segment.ops.clone()];
        // Consecutive LoRA operations share their input.
        let runs = ops.chunk_by(|a, b| matches!((a, b), (Op::Lora { .. }, Op::Lora { .. })));
        runs.flat_map(|run| needed(run[0])).map(|buffer| 4 * segmented.plan.buffers[buffer]).sum()
    }

    /// `runner` holds the segment's inputs.
    pub fn record(segmented: &SegmentedPlan, segment: &Segment, runner: &mut Runner) -> Result<Self> {
        let mut steps = Vec::new();
        let mut known = BTreeMap::new();
        let mut reached = segment.ops.start;
        for at in segment.ops.clone() {
            let op = segmented.plan.ops[at];
            let mut values = Vec::new();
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
