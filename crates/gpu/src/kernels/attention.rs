//! RoPE, the KV cache write, and flash attention with GQA. Each slice of a KV cache has its own dispatches.

use minnow_engine::{
    Result, ensure,
    format::SUB_BLOCK,
    kv_cache::PAGE_TOKENS,
    kv_type::KvCacheType,
    plan::{BufferId, Plan},
    spec::{AttentionMask, KvCacheShape, Norm, ScoreParams},
};
use minnow_shaders::{
    FLASH_ATTENTION, KV_CACHE, KV_CACHE_F16, KV_CACHE_QUANT, MERGE_SPLITS, ROPE_KV_WRITE, VECTORS,
};
use wgpu::Buffer;

use super::{Builder, Kernel, SKIP};
use crate::{
    fusion::RopeKvWrite,
    inputs::{MAX_DECODE_ROWS, MAX_KV_SPLITS, QUERY_TILE_ROWS},
    memory::{Allocator, KvCacheSlice},
};

/// Each thread accumulates four dimensions of a head. Heads too large for this many threads get twice as
/// many.
const THREADS: usize = 64;
const MAX_HEAD_SIZE: usize = 2 * 4 * THREADS;

/// `[MAX_DECODE_ROWS, query heads, MAX_KV_SPLITS, head size + 2]`, for the layer that needs most.
pub fn allocate_partials(allocator: &mut Allocator, plan: &Plan) -> Result<Buffer> {
    let widest = plan
        .kv_caches
        .iter()
        .map(|KvCacheShape { heads, .. }| heads.query * (heads.size + 2))
        .max()
        .unwrap_or(0);
    allocator.storage("attention's partial results", MAX_DECODE_ROWS * MAX_KV_SPLITS, 4 * widest)
}

impl Builder<'_> {
    /// Binds a slice of a KV cache, and includes the code for it. `section` is "reads_cache" or
    /// "writes_cache".
    fn include_kv_cache(
        &self,
        kernel: &mut Kernel,
        KvCacheShape { heads, mask }: KvCacheShape,
        slice: &KvCacheSlice,
        section: &'static str,
    ) {
        let shader = kernel
            .bind("block_tables", &self.inputs.block_tables)
            .bind("key_cache", &slice.keys)
            .bind("value_cache", &slice.values)
            .shader
            .constant("PAGE_TOKENS", PAGE_TOKENS)
            .constant("HEAD_VEC8S", heads.size.div_ceil(8))
            .param_u32("kv_heads", slice.heads.len())
            .param_u32("first_kv_head", slice.heads.start)
            .param_u32("gqa_group", heads.group_size())
            .param_u32("head_size", heads.size)
            .param_u32("sliding_window", mask.window().unwrap_or(u32::MAX as usize))
            .enable(section)
            .include(KV_CACHE);
        match self.plan.cache_type {
            KvCacheType::F16 => shader.include(KV_CACHE_F16),
            kind => shader
                .constant("BITS", kind.bits())
                .constant("BLOCKS", heads.size.div_ceil(SUB_BLOCK))
                .include(KV_CACHE_QUANT),
        };
    }

    pub(super) fn rope_kv_write(
        &mut self,
        &RopeKvWrite { rope, norms, query, kv_write }: &RopeKvWrite,
    ) -> Result<()> {
        let memory = self.memory;
        let start = |builder: &Self| {
            let mut kernel = builder.kernel("rope, kv cache write", true, false);
            // Without RoPE the table is never read, so any buffer can fill the binding.
            let rope_table = rope.and_then(|rope| builder.inputs.rope_table(rope));
            kernel.bind("rope_table", rope_table.unwrap_or(&builder.inputs.block_tables));
            kernel.shader.param_u32("rope_pairs", rope.map_or(0, |rope| rope.dimensions / 2));
            kernel.shader.param_u32("is_neox", rope.is_some_and(|rope| rope.is_neox).into()).include(VECTORS);
            for (name, norm) in ["query", "key", "value"].into_iter().zip(norms) {
                let Norm { weight, epsilon, .. } = norm.unwrap_or(Norm::rms(0, -1.0));
                kernel.shader.param_u32(format_args!("{name}_norm_weight"), memory.vector_offset(weight));
                kernel.shader.param_f32(format_args!("{name}_epsilon"), epsilon);
            }
            if let Some((query, _)) = query {
                kernel.bind("query", &memory.buffers[query]);
                kernel.shader.param_u32("query_stride", builder.stride(query)).enable("has_query");
            }
            kernel
        };
        if let Some((cache, key, value)) = kv_write {
            for slice in &memory.kv_caches[cache] {
                let mut kernel = start(self);
                let heads = slice.heads.len();
                self.include_kv_cache(&mut kernel, self.plan.kv_caches[cache], slice, "writes_cache");
                kernel.bind("key", &memory.buffers[key]).bind("value", &memory.buffers[value]);
                kernel.shader.param_u32("key_stride", self.stride(key)).include(ROPE_KV_WRITE);
                self.add(kernel, move |batch_size| [heads, batch_size.rows, 1])?;
            }
        } else if let Some((query, size)) = query {
            let mut kernel = start(self);
            let heads = self.plan.buffers[query] / size;
            kernel
                .shader
                .param_u32("first_kv_head", 0)
                .param_u32("gqa_group", 1)
                .param_u32("head_size", size)
                .include(ROPE_KV_WRITE);
            self.add(kernel, move |batch_size| [heads, batch_size.rows, 1])?;
        }
        Ok(())
    }

    pub(super) fn attention(
        &mut self,
        cache: usize,
        query: BufferId,
        scores: ScoreParams,
        out: BufferId,
    ) -> Result<()> {
        let shape @ KvCacheShape { heads, mask } = self.plan.kv_caches[cache];
        ensure!(
            heads.size <= MAX_HEAD_SIZE,
            BackendUnavailable,
            "the GPU's attention takes heads of up to {MAX_HEAD_SIZE} dimensions, and this model has {}",
            heads.size
        );
        let start = |builder: &Self, name: &str, reduces: bool| {
            let mut kernel = builder.kernel(name, reduces, false);
            kernel.bind("partials", &builder.partials).bind("output", &builder.memory.buffers[out]);
            kernel
                .shader
                .param_u32("query_heads", heads.query)
                .param_u32("query_stride", builder.stride(query));
            kernel
        };
        for (slice, is_decode) in
            self.memory.kv_caches[cache].iter().flat_map(|slice| [(slice, true), (slice, false)])
        {
            // A workgroup takes one or two vec4s of queries. With the largest heads, two would not fit its
            // memory.
            let is_large = heads.size > 4 * THREADS;
            let query_vecs = if is_large || (is_decode && heads.group_size() <= 4) { 1 } else { 2 };
            let threads = THREADS << usize::from(is_large);
            let group_tiles =
                if is_decode { heads.group_size().div_ceil(4 * query_vecs) } else { heads.group_size() };
            let mut kernel = start(self, "attention", true);
            self.include_kv_cache(&mut kernel, shape, slice, "reads_cache");
            kernel
                .bind("query", &self.memory.buffers[query])
                .shader
                .flag("IS_DECODE", is_decode)
                .constant("QUERY_VECS", query_vecs)
                .param_u32("group_tiles", group_tiles)
                .constant("THREADS", threads)
                .constant(
                    "THREADS_PER_VEC4",
                    4 * threads / heads.size.next_multiple_of(8).next_power_of_two(),
                )
                .param_f32("scale", scores.scale)
                .param_f32("softcap", scores.softcap.unwrap_or(0.0))
                .param_u32("is_bidirectional", (mask == AttentionMask::Bidirectional).into())
                .repeat("query_vec", query_vecs)
                .include(FLASH_ATTENTION);
            let width = slice.heads.len() * group_tiles;
            self.add(kernel, move |batch_size| match (is_decode, batch_size.is_decode()) {
                (true, true) => [width, batch_size.rows, batch_size.kv_splits],
                (false, false) => [width, batch_size.query_tiles, QUERY_TILE_ROWS / (4 * query_vecs)],
                _ => SKIP,
            })?;
        }
        let mut kernel = start(self, "merge kv splits", false);
        kernel.shader.param_u32("head_size", heads.size).include(MERGE_SPLITS);
        self.add(
            kernel,
            move |batch_size| if batch_size.kv_splits > 1 { [heads.query, batch_size.rows, 1] } else { SKIP },
        )
    }
}
