//! Shares out attention. Query heads that share a key head are computed together, so it is read once.

use std::{
    f32::consts::LOG2_E,
    ops::Range,
    slice,
    sync::{Mutex, MutexGuard, PoisonError},
};

use minnow_engine::{
    Result,
    activation::Activation,
    backend::Batch,
    cache::CacheType,
    format::PART,
    pages::PAGE_TOKENS,
    spec::{Heads, Reach, Scores},
};

use crate::{
    Isa, Pool,
    cache::Cache,
    kernels::{
        PANEL,
        attend::{Attend, Merge, PARTIAL_TAIL, SPAN, SPAN_PAGES, finish},
    },
    memory::{Allocation, Rows},
};

/// About how many queries share one pass over the cache.
const TILE_QUERIES: usize = 48;

/// A batch this small has too few tiles for the threads, so its spans are shared out too.
const SPLIT_ROWS: usize = 4;

#[derive(Default)]
#[repr(align(128))]
struct Scratch {
    queries: Vec<f32>,
    visible: Vec<Range<usize>>,
    scores: Vec<f32>,
    widened: Vec<f32>,
}

pub struct Attention {
    isa: Isa,
    /// One for each thread, so no lock is ever contended.
    scratch: Vec<Mutex<Scratch>>,
    partials: Allocation,
}

/// One layer's attention for one batch.
pub struct Task<'a> {
    pub cache: &'a Cache,
    pub layer: usize,
    pub batch: &'a Batch,
    pub scores: Scores,
    pub query: &'a Rows,
    pub out: &'a Rows,
}

/// Adjacent rows of one sequence, for one key head.
#[derive(Clone)]
struct Tile {
    rows: Range<usize>,
    head: usize,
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
    /// Nothing else uses the output meanwhile, or writes the queries or the cache.
    pub unsafe fn run(&mut self, pool: &mut Pool, task: &Task) -> Result<()> {
        let tiles = task.tiles();
        let slot_floats =
            tiles.iter().map(|tile| task.queries(tile)).max().unwrap_or(0) * task.partial_floats();
        let splits = task.batch.rows.len() <= SPLIT_ROWS && pool.threads() > 1;
        // When split, a slot for each span of each tile; otherwise two for each thread.
        let spans: Vec<_> = tiles
            .iter()
            .filter(|_| splits)
            .flat_map(|tile| task.spans(tile).map(move |span| (tile, span)))
            .collect();
        let slots = if splits { spans.len() } else { 2 * pool.threads() };
        self.partials.reserve(slots as u64 * slot_floats as u64 * 4)?;

        let this = &*self;
        // SAFETY: the room was just reserved, and below no two live slices are of the same slot.
        let slot = |index: usize| unsafe {
            slice::from_raw_parts_mut(
                this.partials.start().cast::<f32>().add(index * slot_floats),
                slot_floats,
            )
        };
        if splits {
            pool.for_each(spans.len(), 1, &|items, thread| {
                for item in items {
                    let (tile, span) = spans[item];
                    task.attend(this.isa, tile, span, &mut this.prepare(task, tile, thread), slot(item));
                }
            });
            let mut first = 0;
            for tile in &tiles {
                for (index, span) in task.spans(tile).enumerate().skip(1) {
                    task.merge(this.isa, tile, span, slot(first), slot(first + index));
                }
                // SAFETY: the caller's promise.
                unsafe { task.finish(tile, slot(first)) };
                first += task.spans(tile).len();
            }
        } else {
            pool.for_each(tiles.len(), 1, &|items, thread| {
                let (merged, next) = (slot(2 * thread), slot(2 * thread + 1));
                for tile in &tiles[items] {
                    let mut scratch = this.prepare(task, tile, thread);
                    task.attend(this.isa, tile, task.spans(tile).start, &mut scratch, merged);
                    for span in task.spans(tile).skip(1) {
                        task.attend(this.isa, tile, span, &mut scratch, next);
                        task.merge(this.isa, tile, span, merged, next);
                    }
                    // SAFETY: the caller's promise, and tiles do not overlap.
                    unsafe { task.finish(tile, merged) };
                }
            });
        }
        Ok(())
    }

    /// Gathers a tile's queries into a thread's scratch.
    fn prepare(&self, task: &Task, tile: &Tile, thread: usize) -> MutexGuard<'_, Scratch> {
        let mut scratch = self.scratch[thread].lock().unwrap_or_else(PoisonError::into_inner);
        let (columns, scale) = (task.columns(tile), task.scores.scale * LOG2_E);
        scratch.queries.clear();
        for row in tile.rows.clone() {
            // SAFETY: promised to `run`.
            let queries = unsafe { &task.query.row(row)[columns.clone()] };
            scratch.queries.extend(queries.iter().map(|query| query * scale));
        }
        scratch.scores.resize(task.queries(tile) * SPAN, 0.0);
        if task.cache.kind != CacheType::F16 {
            scratch.widened.resize(SPAN * task.heads().size.next_multiple_of(PART), 0.0);
        }
        scratch
    }
}

impl Task<'_> {
    fn heads(&self) -> Heads {
        self.cache.shape(self.layer).heads
    }

    fn reach(&self) -> Reach {
        self.cache.shape(self.layer).reach
    }

    fn tiles(&self) -> Vec<Tile> {
        let (heads, mut tiles, mut first) = (self.heads(), Vec::new(), 0);
        for sequence in self.batch.rows.chunk_by(|a, b| a.sequence == b.sequence) {
            let rows_at_once = (TILE_QUERIES / heads.group()).clamp(1, 2 * PAGE_TOKENS);
            for head in 0..heads.key_value {
                let end = first + sequence.len();
                tiles.extend(
                    (first..end)
                        .step_by(rows_at_once)
                        .map(|row| Tile { rows: row..end.min(row + rows_at_once), head }),
                );
            }
            first += sequence.len();
        }
        tiles
    }

    fn queries(&self, tile: &Tile) -> usize {
        tile.rows.len() * self.heads().group()
    }

    /// Where a tile's query heads are in a row.
    fn columns(&self, tile: &Tile) -> Range<usize> {
        let width = self.heads().group() * self.heads().size;
        tile.head * width..(tile.head + 1) * width
    }

    fn partial_floats(&self) -> usize {
        self.heads().size.next_multiple_of(PANEL) + PARTIAL_TAIL
    }

    fn spans(&self, tile: &Tile) -> Range<usize> {
        let visible = |row: usize| self.batch.visible(&self.batch.rows[row], self.reach());
        visible(tile.rows.start).start / SPAN..visible(tile.rows.end - 1).end.div_ceil(SPAN)
    }

    /// Which of a span's positions a row may see.
    fn visible(&self, row: usize, span: usize) -> Range<usize> {
        let Range { start, end } = self.batch.visible(&self.batch.rows[row], self.reach());
        let within = |position: usize| position.saturating_sub(span * SPAN).min(SPAN);
        within(start)..within(end)
    }

    fn attend(&self, isa: Isa, tile: &Tile, span: usize, scratch: &mut Scratch, partials: &mut [f32]) {
        let Scratch { queries, visible, scores, widened } = scratch;
        let heads = self.heads();
        visible.clear();
        visible.extend(
            tile.rows.clone().flat_map(|row| std::iter::repeat_n(self.visible(row, span), heads.group())),
        );
        let pages = self.visible(tile.rows.end - 1, span).end.div_ceil(PAGE_TOKENS);
        let table = &self.batch.sequences[self.batch.rows[tile.rows.start].sequence].table(self.reach())
            [span * SPAN_PAGES..][..pages];
        let [mut keys, mut values] = [[std::ptr::null(); SPAN_PAGES]; 2];
        for (index, &page) in table.iter().enumerate() {
            [keys[index], values[index]] =
                self.cache.page(self.layer, tile.head, page as usize).map(<*mut u8>::cast_const);
        }
        let (keys, values) = (&keys[..pages], &values[..pages]);
        let (kind, head_size) = (self.cache.kind, heads.size);
        let cap = self.scores.cap.map(|cap| Activation::Cap(cap * LOG2_E).curve());
        // SAFETY: the pointers are the cache's own, for a head of this size.
        unsafe {
            isa.run(Attend {
                queries,
                head_size,
                visible,
                cap,
                keys,
                values,
                kind,
                widened,
                scores,
                partials,
            })
        }
    }

    fn merge(&self, isa: Isa, tile: &Tile, span: usize, earlier: &mut [f32], next: &[f32]) {
        let (floats, group) = (self.partial_floats(), self.heads().group());
        let pairs = earlier.chunks_exact_mut(floats).zip(next.chunks_exact(floats));
        for (query, (earlier, next)) in pairs.enumerate().take(self.queries(tile)) {
            if !self.visible(tile.rows.start + query / group, span).is_empty() {
                // SAFETY: this kernel works on slices.
                unsafe { isa.run(Merge { earlier, next }) };
            }
        }
    }

    /// # Safety
    /// Nothing else uses the tile's part of the output meanwhile.
    unsafe fn finish(&self, tile: &Tile, partials: &[f32]) {
        let (columns, mut partials) = (self.columns(tile), partials.chunks_exact(self.partial_floats()));
        for row in tile.rows.clone() {
            // SAFETY: the caller's promise.
            let out = unsafe { self.out.columns_mut(row, columns.clone()) };
            out.chunks_exact_mut(self.heads().size)
                .zip(&mut partials)
                .for_each(|(out, partial)| finish(partial, out));
        }
    }
}
