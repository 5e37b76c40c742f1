//! MoE (mixture of experts): the router's top-k, each selected expert's gated feed-forward network, and the
//! weighted sum of their outputs.
//!
//! Routing stays on the GPU. A route is a row of the batch paired with one of its experts, and the experts'
//! matmuls have a row for each route.

use minnow_engine::{Result, plan::BufferId, spec::Moe};
use minnow_shaders::{MOE_COMBINE, MOE_ROUTER};
use wgpu::Buffer;

use super::{
    Activations, Builder,
    matmul::{Fusion, MatMulKind, Operand},
    rowwise::{Elementwise, Opcode, THREADS},
};
use crate::{fusion::Epilogue, memory::stride};

/// Buffers with `rows × top_k` rows. Every MoE layer has the same shape, so all share them.
#[derive(Clone)]
pub(super) struct MoeScratch {
    routes: Buffer,
    gate: Activations,
    up: Activations,
    down: Activations,
}

impl Builder<'_> {
    fn scratch(&mut self, experts: Moe, width: usize) -> Result<MoeScratch> {
        if let Some(scratch) = &self.moe_scratch {
            return Ok(scratch.clone());
        }
        let count = self.capacity.rows * experts.top_k;
        let hidden = self.plan.weights[experts.down].columns;
        let routes = self.allocator.storage("the routes", count, 8)?;
        let mut rows = |width| {
            self.allocator
                .storage("the experts' activations", count, 4 * stride(width))
                .map(|buffer| Activations { buffer, width })
        };
        let scratch = MoeScratch { routes, gate: rows(hidden)?, up: rows(hidden)?, down: rows(width)? };
        Ok(self.moe_scratch.insert(scratch).clone())
    }

    pub(super) fn moe(
        &mut self,
        input: BufferId,
        router_logits: BufferId,
        experts: Moe,
        out: BufferId,
    ) -> Result<()> {
        let Moe { count, top_k, activation, .. } = experts;
        let MoeScratch { routes, gate, up, down } = self.scratch(experts, self.plan.buffers[out])?;
        let mut kernel = self.kernel("moe router", false, false);
        kernel.bind("router_logits", &self.memory.buffers[router_logits]).bind("routes", &routes);
        kernel
            .shader
            .param_u32("experts", count)
            .param_u32("top_k", top_k)
            .param_u32("stride", self.stride(router_logits))
            .include(MOE_ROUTER);
        self.add(kernel, move |batch_size| [count.div_ceil(THREADS), batch_size.rows, 1])?;

        let multiply =
            |builder: &mut Self, input: Activations, routes_per_input, weight: usize, out: &Activations| {
                let fused = Fusion { input, norm: None, epilogue: Epilogue::Store };
                builder.memory.weights[weight].iter().try_for_each(|slice| {
                    let operand = Operand { weight, slice, bias: None, out: out.clone() };
                    builder.add_matmul(
                        &fused,
                        &[operand],
                        MatMulKind::Moe { routes: &routes, top_k, routes_per_input },
                    )
                })
            };
        multiply(self, self.activations(input), top_k, experts.gate, &gate)?;
        multiply(self, self.activations(input), top_k, experts.up, &up)?;
        self.add_elementwise(
            &gate,
            Elementwise { opcode: Opcode::ActivateMul, input: up, first_column: 0, activation, factor: 0.0 },
            top_k,
        )?;
        multiply(self, gate, 1, experts.down, &down)?;

        let mut kernel = self.kernel("moe combine", false, false);
        let row_vec4s = down.row_vec4s();
        kernel.bind("routes", &routes).bind("input", &down.buffer).bind("output", &self.memory.buffers[out]);
        kernel.shader.param_u32("top_k", top_k).param_u32("row_vec4s", row_vec4s).include(MOE_COMBINE);
        self.add(kernel, move |batch_size| [row_vec4s.div_ceil(THREADS), batch_size.rows, 1])
    }
}
