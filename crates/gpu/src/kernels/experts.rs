//! A mixture of experts. Routes stay on the GPU, and each of a row's routes is a row of the products.

use minnow_engine::{Result, plan::BufferId, spec::Experts};
use minnow_shaders::{BLEND, ROUTE};
use wgpu::Buffer;

use super::{
    Builder, Rows,
    products::{Ends, Method, Operand},
    rows::{Elementwise, Mode, THREADS},
};
use crate::{fuse::Finish, memory::stride};

/// Every layer's experts have one shape, so they share this.
#[derive(Clone)]
pub(super) struct Scratch {
    routes: Buffer,
    gate: Rows,
    up: Rows,
    down: Rows,
}

impl Builder<'_> {
    fn scratch(&mut self, experts: Experts, width: usize) -> Result<Scratch> {
        if let Some(known) = &self.consultation {
            return Ok(known.clone());
        }
        let (count, hidden) = (self.capacity.rows * experts.used, self.plan.weights[experts.down].columns);
        let routes = self.allocator.storage("the routes", count, 8)?;
        let mut rows = |width| {
            self.allocator
                .storage("the experts' activations", count, 4 * stride(width))
                .map(|buffer| Rows { buffer, width })
        };
        let scratch = Scratch { routes, gate: rows(hidden)?, up: rows(hidden)?, down: rows(width)? };
        Ok(self.consultation.insert(scratch).clone())
    }

    pub(super) fn experts(
        &mut self,
        input: BufferId,
        scores: BufferId,
        experts: Experts,
        out: BufferId,
    ) -> Result<()> {
        let Experts { count, used, activation, .. } = experts;
        let Scratch { routes, gate, up, down } = self.scratch(experts, self.plan.buffers[out])?;
        let mut kernel = self.kernel("route", false, false);
        kernel.bind("scores", &self.memory.buffers[scores]).bind("routes", &routes);
        kernel
            .shader
            .size("experts", count)
            .size("used", used)
            .size("stride", self.stride(scores))
            .include(ROUTE);
        self.add(kernel, move |extent| [count.div_ceil(THREADS), extent.rows, 1])?;

        let multiply = |builder: &mut Self, input: Rows, routes_per_input, weight: usize, out: &Rows| {
            let ends = Ends { input, norm: None, finish: Finish::Store };
            builder.memory.weights[weight].iter().try_for_each(|slice| {
                let operand = Operand { weight, slice, bias: None, out: out.clone() };
                builder.product(&ends, &[operand], Method::Routed { routes: &routes, used, routes_per_input })
            })
        };
        multiply(self, self.rows(input), used, experts.gate, &gate)?;
        multiply(self, self.rows(input), used, experts.up, &up)?;
        self.change(
            &gate,
            Elementwise { mode: Mode::TimesInput, input: up, first_column: 0, activation, factor: 0.0 },
            used,
        )?;
        multiply(self, gate, 1, experts.down, &down)?;

        let (mut kernel, quads) = (self.kernel("blend", false, false), down.quads());
        kernel.bind("routes", &routes).bind("input", &down.buffer).bind("output", &self.memory.buffers[out]);
        kernel.shader.size("used", used).size("quads", quads).include(BLEND);
        self.add(kernel, move |extent| [quads.div_ceil(THREADS), extent.rows, 1])
    }
}
