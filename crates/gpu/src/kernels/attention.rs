//! Rope, the cache write and attention. Each slice of a cache has dispatches of its own.

use minnow_engine::{
    Result, ensure,
    pages::PAGE_TOKENS,
    plan::{BufferId, Plan},
    spec::Heads,
};
use minnow_shaders::{ATTENTION, CACHE, MERGE, ROTATE_STORE};
use wgpu::Buffer;

use super::{Builder, Kernel, SKIP};
use crate::{
    fuse::RotateStore,
    memory::{Allocator, CacheSlice},
    tables::{FEW_ROWS, MAX_SPANS},
};

/// Each of attention's 64 threads sums four dimensions.
const MAX_HEAD_SIZE: usize = 256;

pub fn allocate_partials(allocator: &mut Allocator, plan: &Plan) -> Result<Buffer> {
    let widest = plan.caches.iter().map(|heads| heads.query * (heads.size + 2)).max().unwrap_or(0);
    allocator.storage("attention's spans", FEW_ROWS * MAX_SPANS, 4 * widest)
}

impl Builder<'_> {
    fn cache(&self, kernel: &mut Kernel, heads: Heads, slice: &CacheSlice) {
        kernel
            .bind("pages", &self.tables.pages)
            .bind("keys", &slice.keys)
            .bind("values", &slice.values)
            .shader
            .constant("PAGE_TOKENS", PAGE_TOKENS)
            .constant("OCTETS", heads.size.div_ceil(8))
            .size("cache_heads", slice.heads.len())
            .size("first_head", slice.heads.start)
            .size("group", heads.group())
            .size("size", heads.size)
            .include(CACHE);
    }

    pub(super) fn rotate_store(&mut self, &RotateStore { rope, query, store }: &RotateStore) -> Result<()> {
        let memory = self.memory;
        let start = |builder: &Self| {
            let mut kernel = builder.kernel("rope, cache write", false, false);
            // With no rope the table is never read, so any buffer will do.
            let rotations = rope.and_then(|rope| builder.tables.rotations(rope));
            kernel.bind("rotations", rotations.unwrap_or(&builder.tables.pages));
            kernel.shader.size("pairs", rope.map_or(0, |rope| rope.dimensions / 2));
            if let Some((query, _)) = query {
                kernel.bind("query", &memory.buffers[query]);
                kernel.shader.size("query_stride", builder.stride(query)).repeat("query", 1);
            }
            kernel
        };
        if let Some((cache, key, value)) = store {
            for slice in &memory.caches[cache] {
                let (mut kernel, heads) = (start(self), slice.heads.len());
                self.cache(&mut kernel, self.plan.caches[cache], slice);
                kernel.bind("key", &memory.buffers[key]).bind("value", &memory.buffers[value]);
                kernel.shader.size("key_stride", self.stride(key)).repeat("cache", 1).include(ROTATE_STORE);
                self.add(kernel, move |extent| [heads, extent.rows, 1])?;
            }
        } else if let Some((query, size)) = query {
            let (mut kernel, heads) = (start(self), self.plan.buffers[query] / size);
            kernel.shader.size("first_head", 0).size("group", 1).size("size", size).include(ROTATE_STORE);
            self.add(kernel, move |extent| [heads, extent.rows, 1])?;
        }
        Ok(())
    }

    pub(super) fn attention(&mut self, cache: usize, query: BufferId, out: BufferId) -> Result<()> {
        let heads = self.plan.caches[cache];
        ensure!(
            heads.size <= MAX_HEAD_SIZE,
            BackendUnavailable,
            "the GPU's attention takes heads of up to {MAX_HEAD_SIZE} dimensions, and this model has {}",
            heads.size
        );
        let start = |builder: &Self, name: &str, reduces: bool| {
            let mut kernel = builder.kernel(name, reduces, false);
            kernel.bind("partials", &builder.partials).bind("output", &builder.memory.buffers[out]);
            kernel.shader.size("heads", heads.query).size("query_stride", builder.stride(query));
            kernel
        };
        for (slice, is_decode) in
            self.memory.caches[cache].iter().flat_map(|slice| [(slice, true), (slice, false)])
        {
            let bunches = if is_decode && heads.group() <= 4 { 1 } else { 2 };
            let group_tiles = if is_decode { heads.group().div_ceil(4 * bunches) } else { heads.group() };
            let mut kernel = start(self, "attention", true);
            self.cache(&mut kernel, heads, slice);
            kernel
                .bind("query", &self.memory.buffers[query])
                .shader
                .flag("IS_DECODE", is_decode)
                .constant("BUNCHES", bunches)
                .size("group_tiles", group_tiles)
                .constant("SHARERS", MAX_HEAD_SIZE / heads.size.next_multiple_of(8).next_power_of_two())
                .float("scale", heads.scale())
                .repeat("bunch", bunches)
                .include(ATTENTION);
            let width = slice.heads.len() * group_tiles;
            self.add(kernel, move |extent| match (is_decode, extent.is_decode()) {
                (true, true) => [width, extent.rows, extent.spans],
                (false, false) => [width, extent.tiles, 1],
                _ => SKIP,
            })?;
        }
        let mut kernel = start(self, "merge spans", false);
        kernel.shader.size("size", heads.size).include(MERGE);
        self.add(kernel, move |extent| if extent.spans > 1 { [heads.query, extent.rows, 1] } else { SKIP })
    }
}
