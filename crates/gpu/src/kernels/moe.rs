//! MoE (mixture of experts): the router's top-k, each selected expert's gated feed-forward network, and the
//! weighted sum of their outputs.
//!
//! Routing stays on the GPU. A route is a row of the batch paired with one of its experts, and the experts'
//! matmuls have a row for each route.

use std::ops::RangeInclusive;

use minnow_engine::{
    Result,
    plan::BufferId,
    spec::{Gating, Moe},
};
use minnow_shaders::{MOE_COMBINE, MOE_GROUP, MOE_ROUTER, VECTORS};

use super::{
    Activations, Builder,
    matmul::{Operand, Product, Routing},
    rowwise::{Elementwise, Opcode, THREADS},
};
use crate::{buffers::Buffer, candidates::Tile, memory::stride};

/// Buffers with `rows × top_k` rows. Every MoE layer has the same shape, so all share them.
#[derive(Clone, Copy)]
pub(super) struct MoeScratch {
    routes: Buffer,
    gate: Activations,
    up: Activations,
    down: Activations,
}

impl Routing {
    /// The most tiles that a batch's routes can take: each expert may have one that is not full.
    pub fn max_tiles(&self, rows: usize, tile: Tile) -> usize {
        let routes = rows * self.experts.top_k;
        routes.min(routes / tile.tokens + self.experts.count)
    }
}

impl Builder<'_> {
    fn scratch(&mut self, experts: Moe, width: usize) -> Result<MoeScratch> {
        if let Some(scratch) = self.moe_scratch {
            return Ok(scratch);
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
        Ok(*self.moe_scratch.insert(scratch))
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
        let mut kernel = self.kernel("moe router");
        kernel.bind("router_logits", self.memory.buffers[router_logits]).bind("routes", routes);
        kernel
            .shader
            .param_u32("experts", count)
            .param_u32("top_k", top_k)
            .param_u32("stride", self.stride(router_logits))
            .param_u32("is_sigmoid", (experts.gating != Gating::Softmax).into())
            .param_u32("selection_bias", self.memory.vector_offset(experts.selection_bias()))
            .include(VECTORS)
            .include(MOE_ROUTER);
        self.add(kernel, move |batch_size| [count.div_ceil(THREADS), batch_size.rows, 1]);

        let product = |input, routes_per_input, weight, out| Product {
            routing: Some(Routing { routes, experts, routes_per_input }),
            ..Product::plain(input, Operand { weight, bias: None, out })
        };
        self.add_product(&product(self.activations(input), top_k, experts.gate, gate))?;
        self.add_product(&product(self.activations(input), top_k, experts.up, up))?;
        self.add_elementwise(
            gate,
            Elementwise {
                opcode: Opcode::ActivateMul,
                input: up,
                first_column: 0,
                activation,
                factor: 0.0,
                bias: None,
                bounds: None,
            },
            top_k,
        );
        self.add_product(&product(gate, 1, experts.down, down))?;

        let mut kernel = self.kernel("moe combine");
        let row_vec4s = down.row_vec4s();
        kernel.bind("routes", routes).bind("input", down.buffer).bind("output", self.memory.buffers[out]);
        kernel
            .shader
            .param_u32("top_k", top_k)
            .param_u32("row_vec4s", row_vec4s)
            .param_u32("renormalises", experts.renormalises.into())
            .include(MOE_COMBINE);
        self.add(kernel, move |batch_size| [row_vec4s.div_ceil(THREADS), batch_size.rows, 1]);
        Ok(())
    }

    /// Adds the pass that sorts routes into tiles of one expert each, for batches of `rows`. Returns the tiles.
    pub(super) fn group_routes(
        &mut self,
        routing: Routing,
        tile: Tile,
        rows: &RangeInclusive<usize>,
    ) -> Result<Buffer> {
        let max_tiles = routing.max_tiles(*rows.end(), tile);
        self.allocator.reserve(self.expert_tiles, max_tiles, 4 * (1 + tile.tokens))?;
        let mut kernel = self.kernel("moe group");
        kernel.rows = rows.clone();
        kernel
            .bind("routes", routing.routes)
            .bind("tiles", self.expert_tiles)
            .shader
            .param_u32("experts", routing.experts.count)
            .param_u32("top_k", routing.experts.top_k)
            .param_u32("tile_tokens", tile.tokens)
            .param_u32("max_tiles", max_tiles)
            .include(MOE_GROUP);
        self.add(kernel, |_| [1; 3]);
        Ok(self.expert_tiles)
    }
}
