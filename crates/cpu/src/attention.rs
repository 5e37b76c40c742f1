//! Paged flash attention: splits one layer's attention into tasks for the thread pool. The arithmetic is in
//! [`flash_attention`](crate::kernels::flash_attention).
//!
//! query, out: `[rows, query_heads, head_size]`. Keys and values come from the KV cache, through each
//! sequence's block table.
//!
//! A tile is some adjacent rows of one sequence, with all the query heads that share one KV head (GQA), so
//! that each key and value is read once for them all. In prefill, each thread takes whole tiles. Decode has
//! too few tiles, so the chunks of the KV cache are split over the threads too, as in Flash-Decoding. The
//! causal mask, the windows and the bidirectional mask all reduce to a range of positions for each row.

use std::{
    f32::consts::LOG2_E,
    ops::Range,
    slice,
    sync::{Mutex, MutexGuard, PoisonError},
};

use minnow_engine::{
    Result,
    activation::Activation,
    batch::Batch,
    format::SUB_BLOCK,
    kv_cache::PAGE_TOKENS,
    kv_type::KvCacheType,
    spec::{AttentionMask, Heads, ScoreParams},
};

use crate::{
    Isa, Pool,
    kernels::{
        PANEL,
        flash_attention::{AttendChunk, KV_CHUNK, KV_CHUNK_PAGES, MergeChunks, SOFTMAX_STATS, finish},
    },
    kv_cache::KvCache,
    memory::{Allocation, Rows},
};

/// About how many queries share one pass over the KV cache.
const TILE_QUERIES: usize = 48;

/// A batch this small has too few tiles for the threads, so its KV chunks are split over them too.
const SPLIT_KV_MAX_ROWS: usize = 4;

#[derive(Default)]
#[repr(align(128))]
struct Scratch {
    /// `[queries, head_size]`, already scaled.
    queries: Vec<f32>,
    /// For each query, the positions of the current chunk that its mask allows.
    visible: Vec<Range<usize>>,
    /// `[queries, KV_CHUNK]`.
    scores: Vec<f32>,
    /// One chunk of a quantised KV cache, as f32.
    dequantised: Vec<f32>,
}

pub struct Attention {
    isa: Isa,
    /// One for each thread, so no lock is ever contended.
    scratch: Vec<Mutex<Scratch>>,
    /// Online softmax results: slots of `[queries, padded head_size + SOFTMAX_STATS]`.
    partials: Allocation,
}

/// One layer's attention for one batch.
pub struct AttentionTask<'a> {
    pub kv_cache: &'a KvCache,
    pub layer: usize,
    pub mask: AttentionMask,
    pub batch: &'a Batch,
    /// The rows of the batch to compute.
    pub rows: Range<usize>,
    pub scores: ScoreParams,
    pub query: &'a Rows,
    pub out: &'a Rows,
}

/// Adjacent rows of one sequence, for one KV head.
#[derive(Clone)]
struct Tile {
    rows: Range<usize>,
    kv_head: usize,
}

impl Attention {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        Ok(Self {
            isa,
            scratch: (0..threads).map(|_| Mutex::default()).collect(),
            partials: Allocation::zeroed(0)?,
        })
    }

    /// # Safety
    /// Nothing else uses the output meanwhile, or writes the queries or the KV cache.
    pub unsafe fn run(&mut self, pool: &mut Pool, task: &AttentionTask) -> Result<()> {
        let tiles = task.tiles();
        let slot_floats =
            tiles.iter().map(|tile| task.queries(tile)).max().unwrap_or(0) * task.partial_floats();
        let splits_kv = task.batch.rows.len() <= SPLIT_KV_MAX_ROWS && pool.active_threads() > 1;
        // With a split KV cache, a slot for each chunk of each tile; otherwise two for each thread.
        let chunks: Vec<_> = tiles
            .iter()
            .filter(|_| splits_kv)
            .flat_map(|tile| task.chunks(tile).map(move |chunk| (tile, chunk)))
            .collect();
        let slots = if splits_kv { chunks.len() } else { 2 * pool.threads() };
        self.partials.reserve(slots as u64 * slot_floats as u64 * 4)?;

        let this = &*self;
        // SAFETY: the room was just reserved, and below no two live slices are of the same slot.
        let slot = |index: usize| unsafe {
            slice::from_raw_parts_mut(
                this.partials.start().cast::<f32>().add(index * slot_floats),
                slot_floats,
            )
        };
        if splits_kv {
            pool.for_each(chunks.len(), 1, &|items, thread| {
                for item in items {
                    let (tile, chunk) = chunks[item];
                    task.attend(
                        this.isa,
                        tile,
                        chunk,
                        &mut this.gather_queries(task, tile, thread),
                        slot(item),
                    );
                }
            });
            let mut first = 0;
            for tile in &tiles {
                for (index, chunk) in task.chunks(tile).enumerate().skip(1) {
                    task.merge(this.isa, tile, chunk, slot(first), slot(first + index));
                }
                // SAFETY: the caller's promise.
                unsafe { task.finish(tile, slot(first)) };
                first += task.chunks(tile).len();
            }
        } else {
            pool.for_each(tiles.len(), 1, &|items, thread| {
                let merged = slot(2 * thread);
                let next = slot(2 * thread + 1);
                for tile in &tiles[items] {
                    let mut scratch = this.gather_queries(task, tile, thread);
                    task.attend(this.isa, tile, task.chunks(tile).start, &mut scratch, merged);
                    for chunk in task.chunks(tile).skip(1) {
                        task.attend(this.isa, tile, chunk, &mut scratch, next);
                        task.merge(this.isa, tile, chunk, merged, next);
                    }
                    // SAFETY: the caller's promise, and tiles do not overlap.
                    unsafe { task.finish(tile, merged) };
                }
            });
        }
        Ok(())
    }

    /// Copies a tile's queries into a thread's scratch, scaled so that softmax can use base 2.
    fn gather_queries(&self, task: &AttentionTask, tile: &Tile, thread: usize) -> MutexGuard<'_, Scratch> {
        let mut scratch = self.scratch[thread].lock().unwrap_or_else(PoisonError::into_inner);
        let columns = task.columns(tile);
        let scale = task.scores.scale * LOG2_E;
        scratch.queries.clear();
        for row in tile.rows.clone() {
            // SAFETY: promised to `run`.
            let queries = unsafe { &task.query.row(row)[columns.clone()] };
            scratch.queries.extend(queries.iter().map(|query| query * scale));
        }
        scratch.scores.resize(task.queries(tile) * KV_CHUNK, 0.0);
        if task.kv_cache.kind != KvCacheType::F16 {
            scratch.dequantised.resize(KV_CHUNK * task.heads().size.next_multiple_of(SUB_BLOCK), 0.0);
        }
        scratch
    }
}

impl AttentionTask<'_> {
    fn heads(&self) -> Heads {
        self.kv_cache.shape(self.layer).heads
    }

    fn tiles(&self) -> Vec<Tile> {
        let heads = self.heads();
        let mut tiles = Vec::new();
        let mut first = self.rows.start;
        for sequence in self.batch.rows[self.rows.clone()].chunk_by(|a, b| a.sequence == b.sequence) {
            let rows_at_once = (TILE_QUERIES / heads.group_size()).clamp(1, 2 * PAGE_TOKENS);
            for kv_head in 0..heads.key_value {
                let end = first + sequence.len();
                tiles.extend(
                    (first..end)
                        .step_by(rows_at_once)
                        .map(|row| Tile { rows: row..end.min(row + rows_at_once), kv_head }),
                );
            }
            first += sequence.len();
        }
        tiles
    }

    fn queries(&self, tile: &Tile) -> usize {
        tile.rows.len() * self.heads().group_size()
    }

    /// Where a tile's query heads are in a row.
    fn columns(&self, tile: &Tile) -> Range<usize> {
        let width = self.heads().group_size() * self.heads().size;
        tile.kv_head * width..(tile.kv_head + 1) * width
    }

    fn partial_floats(&self) -> usize {
        self.heads().size.next_multiple_of(PANEL) + SOFTMAX_STATS
    }

    /// The chunks of the KV cache that any row of a tile attends to.
    fn chunks(&self, tile: &Tile) -> Range<usize> {
        let visible = |row: usize| self.batch.attended_positions(&self.batch.rows[row], self.mask);
        visible(tile.rows.start).start / KV_CHUNK..visible(tile.rows.end - 1).end.div_ceil(KV_CHUNK)
    }

    /// The positions of a chunk that a row's mask allows.
    fn visible(&self, row: usize, chunk: usize) -> Range<usize> {
        let Range { start, end } = self.batch.attended_positions(&self.batch.rows[row], self.mask);
        let within = |position: usize| position.saturating_sub(chunk * KV_CHUNK).min(KV_CHUNK);
        within(start)..within(end)
    }

    /// Computes a tile's partial results over one chunk.
    fn attend(&self, isa: Isa, tile: &Tile, chunk: usize, scratch: &mut Scratch, partials: &mut [f32]) {
        let Scratch { queries, visible, scores, dequantised } = scratch;
        let heads = self.heads();
        visible.clear();
        visible.extend(
            tile.rows
                .clone()
                .flat_map(|row| std::iter::repeat_n(self.visible(row, chunk), heads.group_size())),
        );
        let pages = self.visible(tile.rows.end - 1, chunk).end.div_ceil(PAGE_TOKENS);
        let table = &self.batch.sequences[self.batch.rows[tile.rows.start].sequence].pages_for(self.mask)
            [chunk * KV_CHUNK_PAGES..][..pages];
        let [mut keys, mut values] = [[std::ptr::null(); KV_CHUNK_PAGES]; 2];
        for (index, &page) in table.iter().enumerate() {
            [keys[index], values[index]] =
                self.kv_cache.page(self.layer, tile.kv_head, page as usize).map(<*mut u8>::cast_const);
        }
        let keys = &keys[..pages];
        let values = &values[..pages];
        let kind = self.kv_cache.kind;
        let head_size = heads.size;
        let softcap = self.scores.softcap.map(|softcap| Activation::Softcap(softcap * LOG2_E).coefficients());
        // SAFETY: the pointers are the KV cache's own, for a head of this size.
        unsafe {
            isa.run(AttendChunk {
                queries,
                head_size,
                visible,
                softcap,
                keys,
                values,
                kind,
                dequantised,
                scores,
                partials,
            })
        }
    }

    /// Merges a chunk's partial results into those of the earlier chunks, for the queries that attend to it.
    fn merge(&self, isa: Isa, tile: &Tile, chunk: usize, earlier: &mut [f32], next: &[f32]) {
        let floats = self.partial_floats();
        let group = self.heads().group_size();
        let pairs = earlier.chunks_exact_mut(floats).zip(next.chunks_exact(floats));
        for (query, (earlier, next)) in pairs.enumerate().take(self.queries(tile)) {
            if !self.visible(tile.rows.start + query / group, chunk).is_empty() {
                // SAFETY: this kernel works on slices.
                unsafe { isa.run(MergeChunks { earlier, next }) };
            }
        }
    }

    /// # Safety
    /// Nothing else uses the tile's part of the output meanwhile.
    unsafe fn finish(&self, tile: &Tile, partials: &[f32]) {
        let columns = self.columns(tile);
        let mut partials = partials.chunks_exact(self.partial_floats());
        for row in tile.rows.clone() {
            // SAFETY: the caller's promise.
            let out = unsafe { self.out.columns_mut(row, columns.clone()) };
            out.chunks_exact_mut(self.heads().size)
                .zip(&mut partials)
                .for_each(|(out, partial)| finish(partial, out));
        }
    }
}
