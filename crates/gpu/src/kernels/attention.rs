//! Rope, the cache write and attention. Each slice of a cache has dispatches of its own.

use minnow_engine::{
    Result,
    cache::CacheType,
    ensure,
    format::PART,
    pages::PAGE_TOKENS,
    plan::{BufferId, Plan},
    spec::{CacheShape, Norm, Reach, Scores},
};
use minnow_shaders::{ATTENTION, CACHE, CACHE_F16, CACHE_QUANT, MERGE, ROTATE_STORE, VECTORS};
use wgpu::Buffer;

use super::{Builder, Kernel, SKIP};
use crate::{
    fuse::RotateStore,
    memory::{Allocator, CacheSlice},
    tables::{ATTENTION_ROWS, FEW_ROWS, MAX_SPANS},
};

/// Each of attention's threads sums four dimensions. Heads that need more than these get twice as many.
const THREADS: usize = 64;
const MAX_HEAD_SIZE: usize = 2 * 4 * THREADS;

pub fn allocate_partials(allocator: &mut Allocator, plan: &Plan) -> Result<Buffer> {
    let widest =
        plan.caches.iter().map(|CacheShape { heads, .. }| heads.query * (heads.size + 2)).max().unwrap_or(0);
    allocator.storage("attention's spans", FEW_ROWS * MAX_SPANS, 4 * widest)
}

impl Builder<'_> {
    /// `role` names the sections that the kernel needs: "cache" to write, or "reader".
    fn cache(
        &self,
        kernel: &mut Kernel,
        CacheShape { heads, reach }: CacheShape,
        slice: &CacheSlice,
        role: &'static str,
    ) {
        let shader = kernel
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
            .size("window", reach.window().unwrap_or(u32::MAX as usize))
            .repeat(role, 1)
            .include(CACHE);
        match self.plan.cache_type {
            CacheType::F16 => shader.include(CACHE_F16),
            kind => shader
                .constant("BITS", kind.bits())
                .constant("BLOCKS", heads.size.div_ceil(PART))
                .include(CACHE_QUANT),
        };
    }

    pub(super) fn rotate_store(
        &mut self,
        &RotateStore { rope, norms, query, store }: &RotateStore,
    ) -> Result<()> {
        let memory = self.memory;
        let start = |builder: &Self| {
            let mut kernel = builder.kernel("rope, cache write", true, false);
            // With no rope the table is never read, so any buffer will do.
            let rotations = rope.and_then(|rope| builder.tables.rotations(rope));
            kernel.bind("rotations", rotations.unwrap_or(&builder.tables.pages));
            kernel.shader.size("pairs", rope.map_or(0, |rope| rope.dimensions / 2));
            kernel.shader.size("is_split", rope.is_some_and(|rope| rope.is_split).into()).include(VECTORS);
            for (name, norm) in ["query", "key", "value"].into_iter().zip(norms) {
                let Norm { gains, epsilon, .. } = norm.unwrap_or(Norm::bare(0, -1.0));
                kernel.shader.size(format_args!("{name}_gains"), memory.vector_start(gains));
                kernel.shader.float(format_args!("{name}_epsilon"), epsilon);
            }
            if let Some((query, _)) = query {
                kernel.bind("query", &memory.buffers[query]);
                kernel.shader.size("query_stride", builder.stride(query)).repeat("query", 1);
            }
            kernel
        };
        if let Some((cache, key, value)) = store {
            for slice in &memory.caches[cache] {
                let (mut kernel, heads) = (start(self), slice.heads.len());
                self.cache(&mut kernel, self.plan.caches[cache], slice, "cache");
                kernel.bind("key", &memory.buffers[key]).bind("value", &memory.buffers[value]);
                kernel.shader.size("key_stride", self.stride(key)).include(ROTATE_STORE);
                self.add(kernel, move |extent| [heads, extent.rows, 1])?;
            }
        } else if let Some((query, size)) = query {
            let (mut kernel, heads) = (start(self), self.plan.buffers[query] / size);
            kernel.shader.size("first_head", 0).size("group", 1).size("size", size).include(ROTATE_STORE);
            self.add(kernel, move |extent| [heads, extent.rows, 1])?;
        }
        Ok(())
    }

    pub(super) fn attention(
        &mut self,
        cache: usize,
        query: BufferId,
        scores: Scores,
        out: BufferId,
    ) -> Result<()> {
        let shape @ CacheShape { heads, reach } = self.plan.caches[cache];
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
            // Two bunches of the largest heads' queries would not fit workgroup memory.
            let is_large = heads.size > 4 * THREADS;
            let bunches = if is_large || (is_decode && heads.group() <= 4) { 1 } else { 2 };
            let threads = THREADS << usize::from(is_large);
            let group_tiles = if is_decode { heads.group().div_ceil(4 * bunches) } else { heads.group() };
            let mut kernel = start(self, "attention", true);
            self.cache(&mut kernel, shape, slice, "reader");
            kernel
                .bind("query", &self.memory.buffers[query])
                .shader
                .flag("IS_DECODE", is_decode)
                .constant("BUNCHES", bunches)
                .size("group_tiles", group_tiles)
                .constant("THREADS", threads)
                .constant("SHARERS", 4 * threads / heads.size.next_multiple_of(8).next_power_of_two())
                .float("scale", scores.scale)
                .float("cap", scores.cap.unwrap_or(0.0))
                .size("is_whole", (reach == Reach::Whole).into())
                .repeat("bunch", bunches)
                .include(ATTENTION);
            let width = slice.heads.len() * group_tiles;
            self.add(kernel, move |extent| match (is_decode, extent.is_decode()) {
                (true, true) => [width, extent.rows, extent.spans],
                (false, false) => [width, extent.tiles, ATTENTION_ROWS / (4 * bunches)],
                _ => SKIP,
            })?;
        }
        let mut kernel = start(self, "merge spans", false);
        kernel.shader.size("size", heads.size).include(MERGE);
        self.add(kernel, move |extent| if extent.spans > 1 { [heads.query, extent.rows, 1] } else { SKIP })
    }
}
