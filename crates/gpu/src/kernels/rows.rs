//! The kernels that work along rows, where no product has absorbed them.

use minnow_engine::{Result, format::PART, plan::BufferId, spec::Norm, weights::WeightId};
use minnow_shaders::{ELEMENTWISE, EMBED, KEEP, NORM, WEIGHTS};

use super::{Builder, SKIP};
use crate::fuse::Finish;

const THREADS: usize = 64;

impl Builder<'_> {
    pub(super) fn embed(&mut self, table: WeightId, out: BufferId) -> Result<()> {
        let parts = self.stride(out) / PART;
        for slice in &self.memory.weights[table] {
            let mut kernel = self.kernel("embed", false, false);
            self.matrix(&mut kernel, 0, table, slice);
            kernel.bind("chosen", &self.program.chosen).bind("output", &self.memory.buffers[out]);
            kernel.shader.size("parts", parts).include(WEIGHTS).include(EMBED);
            self.add(kernel, move |extent| [parts.div_ceil(THREADS), extent.rows, 1])?;
        }
        Ok(())
    }

    pub(super) fn norm(&mut self, input: BufferId, norm: Norm, out: BufferId) -> Result<()> {
        let mut kernel = self.kernel("norm", true, false);
        kernel
            .bind("input", &self.memory.buffers[input])
            .bind("gains", &self.memory.weights[norm.weight][0].buffer)
            .bind("output", &self.memory.buffers[out])
            .shader
            .size("columns", self.plan.buffers[input])
            .size("quads", self.stride(input) / 4)
            .float("epsilon", norm.epsilon)
            .include(NORM);
        self.add(kernel, |extent| [extent.rows, 1, 1])
    }

    pub(super) fn elementwise(&mut self, input: BufferId, out: BufferId, finish: Finish) -> Result<()> {
        let (quads, is_gated) = (self.stride(out) / 4, finish == Finish::Gate);
        let mut kernel = self.kernel(if is_gated { "gate" } else { "add" }, false, false);
        kernel.bind("input", &self.memory.buffers[input]).bind("output", &self.memory.buffers[out]);
        kernel.shader.size("quads", quads).size("is_gated", usize::from(is_gated)).include(ELEMENTWISE);
        self.add(kernel, move |extent| [quads.div_ceil(THREADS), extent.rows, 1])
    }

    pub(super) fn keep(&mut self, buffers: [BufferId; 2]) -> Result<()> {
        self.program.drops_rows = true;
        for buffer in buffers {
            let (quads, mut kernel) = (self.stride(buffer) / 4, self.kernel("keep rows", false, false));
            kernel.bind("rows", &self.memory.buffers[buffer]).shader.size("quads", quads).include(KEEP);
            self.add(
                kernel,
                move |extent| if extent.has_moved { [quads.div_ceil(THREADS), 1, 1] } else { SKIP },
            )?;
        }
        Ok(())
    }
}
