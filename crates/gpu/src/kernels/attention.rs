//! RoPE, the KV cache write, and flash attention with GQA. Each slice of a KV cache has its own dispatches.

use minnow_engine::{
    Result, bail, ensure,
    format::SUB_BLOCK,
    kv_cache::PAGE_TOKENS,
    kv_type::KvCacheType,
    plan::BufferId,
    spec::{AttentionMask, KvCacheShape, Norm, ScoreParams},
};
use minnow_shaders::{
    FLASH_ATTENTION, KV_CACHE, KV_CACHE_F16, KV_CACHE_QUANT, KV_SPLITS, MERGE_SPLITS, ROPE_KV_WRITE, Shader,
    VECTORS,
};

use super::{Builder, Kernel, SKIP};
use crate::{
    candidates::{Candidate, Problem},
    fusion::RopeKvWrite,
    inputs::{BatchSize, MAX_DECODE_ROWS, MAX_ROWS, QUERY_TILE_ROWS},
    memory::KvCacheSlice,
};

const THREADS: usize = 64;
/// Each thread accumulates eight dimensions of a head.
const MAX_HEAD_SIZE: usize = 8 * THREADS;

/// Decode splits a row's positions until it has about this many workgroups, which fill a large GPU.
const WANTED_WORKGROUPS: usize = 512;
/// The merge goes through a head's splits one by one.
const MAX_KV_SPLITS: usize = 64;
/// The most splits of all rows together, which bounds their partial results.
const MAX_SPLIT_ROWS: usize = 128;

/// How decode divides a sequence's positions among workgroups, as in Flash-Decoding.
#[derive(Clone, Copy)]
struct Splitting {
    /// The positions that a workgroup takes at a time.
    chunk_positions: usize,
    max_splits: usize,
    sliding_window: usize,
}

impl Splitting {
    /// The same rule as in `kv_splits.wgsl`.
    fn kv_splits(self, batch_size: BatchSize) -> usize {
        let chunks = batch_size.longest.min(self.sliding_window).div_ceil(self.chunk_positions);
        chunks.min(self.max_splits).min(MAX_SPLIT_ROWS / batch_size.rows)
    }

    fn include(self, shader: &mut Shader) -> &mut Shader {
        shader
            .constant("MAX_SPLIT_ROWS", MAX_SPLIT_ROWS)
            .param_u32("chunk_positions", self.chunk_positions)
            .param_u32("max_splits", self.max_splits)
            .include(KV_SPLITS)
    }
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
            .bind("key_cache", slice.keys)
            .bind("value_cache", slice.values)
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

    pub(super) fn rope_kv_write(&mut self, &RopeKvWrite { rope, norms, query, kv_write }: &RopeKvWrite) {
        let memory = self.memory;
        let start = |builder: &Self| {
            let mut kernel = builder.with_rows(builder.reducing_kernel("rope, kv cache write"));
            // Without RoPE the table is never read, so any buffer can fill the binding.
            let rope_table = rope.and_then(|rope| builder.inputs.rope_table(rope));
            kernel.bind("rope_table", rope_table.unwrap_or(builder.inputs.block_tables));
            kernel.shader.param_u32("rope_pairs", rope.map_or(0, |rope| rope.dimensions / 2));
            kernel.shader.param_u32("neox_distance", rope.map_or(1, |rope| rope.neox_distance()));
            kernel.shader.param_u32("is_neox", rope.is_some_and(|rope| rope.is_neox).into()).include(VECTORS);
            for (name, norm) in ["query", "key", "value"].into_iter().zip(norms) {
                let Norm { weight, epsilon, .. } = norm.unwrap_or(Norm::rms(0, -1.0));
                kernel.shader.param_u32(format_args!("{name}_norm_weight"), memory.vector_offset(weight));
                kernel.shader.param_f32(format_args!("{name}_epsilon"), epsilon);
            }
            if let Some((query, _)) = query {
                kernel.bind("query", memory.buffers[query]);
                kernel.shader.param_u32("query_stride", builder.stride(query)).enable("has_query");
            }
            kernel
        };
        if let Some((cache, key, value)) = kv_write {
            for slice in &memory.kv_caches[cache] {
                let mut kernel = start(self);
                let heads = slice.heads.len();
                self.include_kv_cache(&mut kernel, self.plan.kv_caches[cache], slice, "writes_cache");
                kernel.bind("key", memory.buffers[key]).bind("value", memory.buffers[value]);
                kernel.shader.param_u32("key_stride", self.stride(key)).include(ROPE_KV_WRITE);
                self.add(kernel, move |batch_size| [heads, batch_size.rows, 1]);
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
            self.add(kernel, move |batch_size| [heads, batch_size.rows, 1]);
        }
    }

    pub(super) fn attention(
        &mut self,
        (cache, mask): (usize, AttentionMask),
        query: BufferId,
        scores: ScoreParams,
        out: BufferId,
    ) -> Result<()> {
        let shape @ KvCacheShape { heads, .. } = self.plan.kv_caches[cache];
        ensure!(
            heads.size <= MAX_HEAD_SIZE,
            BackendUnavailable,
            "the GPU's attention takes heads of up to {MAX_HEAD_SIZE} dimensions, and this model has {}",
            heads.size
        );
        let [look_back, look_ahead] = mask.reach();
        self.allocator.reserve(self.partials, MAX_SPLIT_ROWS * heads.query, 4 * (heads.size + 2))?;
        for (is_decode, rows) in [(true, 1..=MAX_DECODE_ROWS), (false, MAX_DECODE_ROWS + 1..=MAX_ROWS)] {
            if *rows.start() > self.max_rows() {
                continue;
            }
            let problem = Problem::Attention { is_decode, heads, cache_type: self.plan.cache_type };
            let (candidate @ Candidate::Attention { query_vecs, key_lanes, subgroups }, _) =
                self.choose(problem)?
            else {
                bail!(Internal, "attention was given another kernel's candidate");
            };
            let group_tiles =
                if is_decode { heads.group_size().div_ceil(4 * query_vecs) } else { heads.group_size() };
            let splitting = Splitting {
                chunk_positions: THREADS / key_lanes,
                max_splits: WANTED_WORKGROUPS.div_ceil(heads.key_value * group_tiles).min(MAX_KV_SPLITS),
                sliding_window: mask.window().unwrap_or(u32::MAX as usize),
            };
            let start = |builder: &Self, mut kernel: Kernel| {
                kernel.rows = rows.clone();
                kernel.problem = Some(problem);
                kernel.bind("partials", builder.partials).bind("output", builder.memory.buffers[out]);
                splitting
                    .include(&mut kernel.shader)
                    .param_u32("query_heads", heads.query)
                    .param_u32("query_stride", builder.stride(query));
                kernel
            };
            for slice in &self.memory.kv_caches[cache] {
                let mut kernel = start(
                    self,
                    self.with_rows(self.kernel_with_subgroups("attention", subgroups).with_reduce()),
                );
                kernel.shader_name = format!("{}, {candidate}", problem.kernel());
                self.include_kv_cache(&mut kernel, shape, slice, "reads_cache");
                kernel.work.per_position = 2 * slice.heads.len() * heads.group_size() * heads.size;
                kernel
                    .bind("query", self.memory.buffers[query])
                    .shader
                    .flag("IS_DECODE", is_decode)
                    .constant("QUERY_VECS", query_vecs)
                    .constant("KEY_LANES", key_lanes)
                    .constant("VALUE_LANES", THREADS / heads.size.div_ceil(8).next_power_of_two())
                    .param_u32("group_tiles", group_tiles)
                    .param_f32("scale", scores.scale)
                    .param_f32("softcap", scores.softcap.unwrap_or(0.0))
                    .param_u32("look_back", look_back)
                    .param_u32("look_ahead", look_ahead)
                    .param_u32("first_visible", mask.bounds().start)
                    .param_u32("visible_end", mask.bounds().end)
                    .repeat("vec", query_vecs)
                    .include(FLASH_ATTENTION);
                let width = slice.heads.len() * group_tiles;
                self.add(kernel, move |batch_size| match is_decode {
                    true => [width, batch_size.rows, splitting.kv_splits(batch_size)],
                    false => [width, batch_size.query_tiles, QUERY_TILE_ROWS / (4 * query_vecs)],
                });
            }
            if is_decode {
                let mut kernel = start(self, self.kernel("merge kv splits"));
                kernel
                    .shader
                    .param_u32("head_size", heads.size)
                    .param_u32("sliding_window", splitting.sliding_window)
                    .include(MERGE_SPLITS);
                self.add(kernel, move |batch_size| match splitting.kv_splits(batch_size) {
                    1 => SKIP,
                    _ => [heads.query, batch_size.rows, 1],
                });
            }
        }
        Ok(())
    }
}
