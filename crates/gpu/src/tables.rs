//! The small buffers that describe a batch to the shaders.

use bytemuck::cast_slice;
use minnow_engine::{
    Result,
    adapter::NO_ADAPTER,
    backend::{Batch, Capacity, Row},
    ensure,
    generation::Choice,
    pages::CacheNeeds,
    plan::{Op, Plan},
    rope::Rope,
    weights::WeightId,
};
use wgpu::{Buffer, BufferUsages};

use crate::memory::Allocator;

/// The length of the row table in `batch.wgsl`.
pub const MAX_ROWS: usize = 512;
const HEADER_WORDS: usize = 4;
const ROW_WORDS: usize = 8;
const CHOICE_WORDS: usize = 7 + 2 * Choice::MAX_BIASES;

/// Up to this many rows use the kernels for decode.
pub const FEW_ROWS: usize = 8;
/// Decode's attention has at most this many spans, each a multiple of its block.
pub const MAX_SPANS: usize = 32;
const BLOCK: usize = 64;
/// Rows that attend together in prefill.
pub const ATTENTION_ROWS: usize = 8;

/// The size of a batch, which decides each dispatch's grid.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub rows: usize,
    pub tiles: usize,
    pub spans: usize,
    /// Whether dropping rows moved any of these.
    pub has_moved: bool,
    pub choices: usize,
    pub sequences: usize,
    /// A bit for each adapter that a row has. The lowest, for the model itself, is always set.
    pub adapters: u32,
}

impl Extent {
    pub fn is_decode(&self) -> bool {
        self.rows <= FEW_ROWS
    }
}

struct Rotations {
    rope: Rope,
    frequencies: Vec<f64>,
    buffer: Buffer,
}

pub struct Tables {
    capacity: Capacity,
    /// Of all rows, and of those that want logits.
    pub rows: [Buffer; 2],
    pub pages: Buffer,
    pub choices: Buffer,
    pub runs: Buffer,
    pub adapters: Buffer,
    needs: CacheNeeds,
    rotations: Vec<Rotations>,
}

impl Tables {
    pub fn new(allocator: &mut Allocator, plan: &Plan, capacity: Capacity) -> Result<Self> {
        ensure!(
            capacity.rows <= MAX_ROWS,
            BackendUnavailable,
            "the GPU embeds at most {MAX_ROWS} tokens at once, so it needs a smaller contextLength"
        );
        let mut rotations: Vec<Rotations> = Vec::new();
        for op in &plan.ops {
            if let Op::Rope { rope, .. } = *op
                && rotations.iter().all(|known| known.rope != rope)
            {
                let buffer = allocator.storage("the rotations", capacity.rows, 4 * rope.dimensions)?;
                rotations.push(Rotations { rope, frequencies: rope.frequencies(None), buffer });
            }
        }
        let row_table_bytes = 4 * (HEADER_WORDS + MAX_ROWS * ROW_WORDS) as u64;
        Ok(Self {
            capacity,
            rows: [(); 2].map(|()| allocator.buffer("the rows", row_table_bytes, BufferUsages::UNIFORM)),
            pages: allocator.storage("the page tables", capacity.outputs, 2 * 4 * capacity.cache.pages)?,
            runs: allocator.storage("the sequences", capacity.outputs, 16)?,
            adapters: allocator.storage("the rows' adapters", capacity.rows, 4)?,
            needs: plan.cache_needs(),
            choices: allocator.storage("the choices", capacity.outputs, 4 * CHOICE_WORDS)?,
            rotations,
        })
    }

    pub fn rotations(&self, rope: Rope) -> Option<&Buffer> {
        self.rotations.iter().find(|known| known.rope == rope).map(|known| &known.buffer)
    }

    /// Takes note of a vector, in case it divides a rope's frequencies.
    pub fn learn(&mut self, id: WeightId, values: &[f32]) {
        for rotations in self.rotations.iter_mut().filter(|known| known.rope.divisors == Some(id)) {
            rotations.frequencies = rotations.rope.frequencies(Some(values));
        }
    }

    /// Gives the extents of all rows, and of those that want logits.
    pub fn write(&self, queue: &wgpu::Queue, batch: &Batch) -> Result<[Extent; 2]> {
        let all: Vec<_> = batch.rows.iter().enumerate().collect();
        let kept: Vec<_> = all.iter().copied().filter(|(_, row)| row.wants_logits).collect();
        let (Capacity { rows, outputs, cache, .. }, spanned) = (self.capacity, batch.spanned());
        // Where each sequence's two page tables start.
        let (mut pages, mut starts) = (Vec::new(), Vec::new());
        for places in &batch.sequences {
            let window_pages = if self.needs.window.is_some() { &places.window_pages[..] } else { &[] };
            starts.push([&places.pages[..], window_pages].map(|table| {
                pages.extend_from_slice(table);
                (pages.len() - table.len()) as u32
            }));
        }
        let is_bounded = |choice: &Choice| {
            (1..=Choice::MAX_CANDIDATES).contains(&choice.candidates)
                && choice.bias.len() <= Choice::MAX_BIASES
        };
        ensure!(
            all.len() <= rows
                && kept.len() <= outputs
                && batch.sequences.len() <= outputs
                && spanned.pages <= cache.pages
                && (self.needs.window.is_none() || spanned.window_pages <= cache.window_pages)
                && (!self.needs.has_state || spanned.states <= cache.states)
                && 4 * pages.len() as u64 <= self.pages.size()
                && [0, kept.len()].contains(&batch.choices.len())
                && batch.choices.iter().all(is_bounded),
            Internal,
            "the batch is larger than the GPU's buffers"
        );
        let write = |buffer: &Buffer, words: &[u32]| {
            if !words.is_empty() {
                queue.write_buffer(buffer, 0, cast_slice(words));
            }
        };
        write(&self.pages, &pages);
        write(&self.choices, &batch.choices.iter().flat_map(choice_words).collect::<Vec<_>>());
        if batch.sequences.iter().any(|places| places.adapter != NO_ADAPTER) {
            write(&self.adapters, &batch.rows.iter().map(|row| batch.adapter(row)).collect::<Vec<_>>());
        }
        if self.needs.has_state {
            let words = batch.runs().into_iter().flat_map(|(places, rows)| {
                [
                    rows.start as u32,
                    rows.end as u32,
                    places.state_before.unwrap_or(u32::MAX),
                    places.state_after,
                ]
            });
            write(&self.runs, &words.collect::<Vec<_>>());
        }
        for Rotations { rope, frequencies, buffer } in &self.rotations {
            let of_row = |row: &Row| {
                let position = row.position;
                frequencies.iter().flat_map(move |&frequency| rope.rotation(frequency, position))
            };
            write(buffer, &batch.rows.iter().flat_map(of_row).map(f32::to_bits).collect::<Vec<_>>());
        }
        Ok([(&all, &self.rows[0]), (&kept, &self.rows[1])].map(|(rows, buffer)| {
            let (words, extent) = row_words(batch, rows, &starts);
            write(buffer, &words);
            extent
        }))
    }
}

/// `rows` come with their numbers in the batch.
fn row_words(batch: &Batch, rows: &[(usize, &Row)], table_starts: &[[u32; 2]]) -> (Vec<u32>, Extent) {
    let longest = rows.iter().map(|(_, row)| batch.sequences[row.sequence].end).max().unwrap_or(1);
    let span = longest.div_ceil(MAX_SPANS).next_multiple_of(BLOCK);
    let mut extent = Extent {
        rows: rows.len(),
        spans: 1,
        choices: batch.choices.len(),
        sequences: batch.sequences.len(),
        adapters: rows.iter().fold(1, |set, (_, row)| set | 1 << batch.adapter(row)),
        ..Extent::default()
    };
    if extent.is_decode() {
        extent.spans = longest.div_ceil(span);
    }

    let mut words = vec![rows.len() as u32, extent.spans as u32, span as u32, batch.is_chained.into()];
    for (index, &(origin, row)) in rows.iter().enumerate() {
        let ([pages, window_pages], end) =
            (table_starts[row.sequence], batch.sequences[row.sequence].end as u32);
        words.extend([row.token, row.position, pages, origin as u32, 0, 0, window_pages, end]);
        extent.has_moved |= origin != index;
    }
    let runs = rows.chunk_by(|(_, a), (_, b)| a.sequence == b.sequence && a.position + 1 == b.position);
    let mut start = 0;
    for tile in runs.flat_map(|run| run.chunks(ATTENTION_ROWS)) {
        words[HEADER_WORDS + extent.tiles * ROW_WORDS + 4..][..2]
            .copy_from_slice(&[start, tile.len() as u32]);
        start += tile.len() as u32;
        extent.tiles += 1;
    }
    (words, extent)
}

fn choice_words(choice: &Choice) -> Vec<u32> {
    let mut words = vec![choice.vocabulary as u32, choice.candidates as u32, choice.bias.len() as u32];
    words.extend([choice.temperature, choice.top_p, choice.min_p, choice.point].map(f32::to_bits));
    words.extend(choice.bias.iter().flat_map(|&(token, amount)| [token, amount.to_bits()]));
    words.resize(CHOICE_WORDS, 0);
    words
}
