//! The kernels that work along rows, where no product has absorbed them.

use minnow_engine::{
    Result,
    activation::Activation,
    format::PART,
    plan::{BufferId, Index},
    spec::Norm,
    weights::WeightId,
};
use minnow_shaders::{ELEMENTWISE, EMBED, KEEP, NORM, VECTORS, WEIGHTS};

use super::{Builder, Rows, SKIP};
use crate::fuse::Change;

pub(super) const THREADS: usize = 64;

/// In the order of `elementwise.wgsl`.
pub(super) enum Mode {
    Alone,
    TimesInput,
    PlusInput,
    TimesOneValue,
}

/// What `elementwise.wgsl` does to a buffer.
pub(super) struct Elementwise {
    pub mode: Mode,
    pub input: Rows,
    pub first_column: usize,
    pub activation: Activation,
    pub factor: f32,
}

impl Builder<'_> {
    pub(super) fn embed(&mut self, table: WeightId, index: Index, out: BufferId) -> Result<()> {
        let parts = self.stride(out) / PART;
        for slice in &self.memory.weights[table] {
            let mut kernel = self.kernel("embed", false, false);
            self.matrix(&mut kernel, 0, table, slice);
            kernel.bind("chosen", &self.program.chosen).bind("output", &self.memory.buffers[out]);
            kernel
                .shader
                .size("by_token", (index == Index::Token).into())
                .size("by_position", (index == Index::Position).into())
                .size("parts", parts)
                .include(WEIGHTS)
                .include(EMBED);
            self.add(kernel, move |extent| [parts.div_ceil(THREADS), extent.rows, 1])?;
        }
        Ok(())
    }

    /// With `added`, that many times the result is added to `out`.
    pub(super) fn norm(
        &mut self,
        input: BufferId,
        norm: Norm,
        out: BufferId,
        added: Option<f32>,
    ) -> Result<()> {
        let (mut kernel, runs) = (
            self.kernel(if added.is_some() { "norm, add" } else { "norm" }, true, false),
            self.plan.buffers[out] / norm.size,
        );
        kernel
            .bind("input", &self.memory.buffers[input])
            .bind("output", &self.memory.buffers[out])
            .shader
            .repeat("input", (input != out).into())
            .size("size", norm.size)
            .size("stride", self.stride(out))
            .size("is_centred", norm.is_centred.into())
            .size("gains", self.memory.vector_start(norm.gains))
            .size("bias", self.memory.vector_start(norm.bias))
            .size("is_added", added.is_some().into())
            .float("factor", added.unwrap_or(0.0))
            .float("epsilon", norm.epsilon)
            .include(VECTORS)
            .include(NORM);
        self.add(kernel, move |extent| [runs, extent.rows, 1])
    }

    pub(super) fn elementwise(&mut self, out: BufferId, change: Change) -> Result<()> {
        let input = Rows { buffer: self.memory.vectors.clone(), width: 0 };
        let alone = Elementwise {
            mode: Mode::Alone,
            input,
            first_column: 0,
            activation: Activation::IDENTITY,
            factor: 0.0,
        };
        let work = match change {
            Change::Activate(activation, None) => Elementwise { activation, ..alone },
            Change::Activate(activation, Some((input, first_column))) => Elementwise {
                mode: Mode::TimesInput,
                input: self.rows(input),
                first_column,
                activation,
                ..alone
            },
            Change::Add(input, factor) => {
                Elementwise { mode: Mode::PlusInput, input: self.rows(input), factor, ..alone }
            }
            Change::Scale(by) => {
                Elementwise { mode: Mode::TimesOneValue, first_column: self.memory.vector_start(by), ..alone }
            }
        };
        self.change(&self.rows(out), work, 1)
    }

    /// `out` has `copies` rows for each of the batch.
    pub(super) fn change(&mut self, out: &Rows, work: Elementwise, copies: usize) -> Result<()> {
        let name = if matches!(work.mode, Mode::PlusInput) { "add" } else { "activation" };
        let (mut kernel, quads) = (self.kernel(name, false, false), out.quads());
        kernel
            .bind("input", &work.input.buffer)
            .bind("output", &out.buffer)
            .activation(work.activation)
            .size("mode", work.mode as usize)
            .size("columns", out.width)
            .size("quads", quads)
            .size("input_quads", work.input.quads())
            .size("first_quad", work.first_column / 4)
            .float("factor", work.factor)
            .include(ELEMENTWISE);
        self.add(kernel, move |extent| [quads.div_ceil(THREADS), copies * extent.rows, 1])
    }

    pub(super) fn keep(&mut self) -> Result<()> {
        self.program.drops_rows = true;
        for &buffer in &self.plan.kept {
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
