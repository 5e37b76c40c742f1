//! The small buffers that describe a batch to the shaders, which are rewritten at every step: its rows, block
//! tables, RoPE angles, sampling parameters, recurrent states and LoRA adapters.

use bytemuck::cast_slice;
use minnow_engine::{
    Result,
    backend::Capacity,
    batch::{Batch, Row, SamplingParams},
    ensure,
    kv_cache::KvCacheNeeds,
    lora::NO_ADAPTER,
    plan::{Op, Plan},
    rope::Rope,
    weights::WeightId,
};
use wgpu::{Buffer, BufferUsages};

use crate::memory::Allocator;

/// The length of `Batch.rows` in `batch.wgsl`.
pub const MAX_ROWS: usize = 512;
/// The sizes, in u32, of the start of `Batch` and of `Row` in `batch.wgsl`.
const HEADER_WORDS: usize = 4;
const ROW_WORDS: usize = 8;
/// The size of `SamplingParams` in `argmax.wgsl`.
const SAMPLING_WORDS: usize = 7 + 2 * SamplingParams::MAX_BIASES;

/// A batch of up to this many rows uses the decode kernels, and a larger one the prefill kernels.
pub const MAX_DECODE_ROWS: usize = 8;
/// In decode, attention divides a sequence's positions among at most this many workgroups.
pub const MAX_KV_SPLITS: usize = 32;
/// The positions in a split are a multiple of this, the number that attention takes at a time.
const KV_SPLIT_MULTIPLE: usize = 64;
/// The most rows in a query tile: consecutive rows of a sequence, whose attention prefill computes together.
pub const QUERY_TILE_ROWS: usize = 8;

/// The size of a batch, which decides each dispatch's grid.
#[derive(Clone, Copy, Default)]
pub struct BatchSize {
    pub rows: usize,
    pub query_tiles: usize,
    pub kv_splits: usize,
    /// Whether dropping the rows that need no logits changed the index of any other.
    pub needs_gather: bool,
    pub sampled_rows: usize,
    pub sequences: usize,
    /// A bit for each LoRA adapter that some row uses. The lowest, for the base model, is always set.
    pub adapters: u32,
}

impl BatchSize {
    pub fn is_decode(&self) -> bool {
        self.rows <= MAX_DECODE_ROWS
    }
}

/// The cosines and sines for one RoPE configuration, which the host computes: `[rows, dimensions / 2, 2]`.
struct RopeTable {
    rope: Rope,
    frequencies: Vec<f64>,
    buffer: Buffer,
}

pub struct BatchInputs {
    capacity: Capacity,
    /// The `Batch` uniforms: one with all rows, and one with only those that need logits.
    pub rows: [Buffer; 2],
    pub block_tables: Buffer,
    pub sampling_params: Buffer,
    /// For recurrent layers: each sequence's rows and states.
    pub sequences: Buffer,
    /// Each row's LoRA adapter.
    pub adapters: Buffer,
    needs: KvCacheNeeds,
    rope_tables: Vec<RopeTable>,
}

impl BatchInputs {
    pub fn new(allocator: &mut Allocator, plan: &Plan, capacity: Capacity) -> Result<Self> {
        ensure!(
            capacity.rows <= MAX_ROWS,
            BackendUnavailable,
            "the GPU embeds at most {MAX_ROWS} tokens at once, so it needs a smaller contextLength"
        );
        let mut rope_tables: Vec<RopeTable> = Vec::new();
        for op in &plan.ops {
            if let Op::Rope { rope, .. } = *op
                && rope_tables.iter().all(|table| table.rope != rope)
            {
                let buffer = allocator.storage("the RoPE tables", capacity.rows, 4 * rope.dimensions)?;
                rope_tables.push(RopeTable { rope, frequencies: rope.frequencies(None), buffer });
            }
        }
        let row_table_bytes = 4 * (HEADER_WORDS + MAX_ROWS * ROW_WORDS) as u64;
        Ok(Self {
            capacity,
            rows: [(); 2].map(|()| allocator.buffer("batch rows", row_table_bytes, BufferUsages::UNIFORM)),
            block_tables: allocator.storage(
                "the block tables",
                capacity.outputs,
                2 * 4 * capacity.cache.pages,
            )?,
            sequences: allocator.storage("the sequences", capacity.outputs, 16)?,
            adapters: allocator.storage("the rows' adapters", capacity.rows, 4)?,
            needs: plan.cache_needs(),
            sampling_params: allocator.storage(
                "the sampling parameters",
                capacity.outputs,
                4 * SAMPLING_WORDS,
            )?,
            rope_tables,
        })
    }

    pub fn rope_table(&self, rope: Rope) -> Option<&Buffer> {
        self.rope_tables.iter().find(|table| table.rope == rope).map(|table| &table.buffer)
    }

    /// Sees each vector as it loads. If it holds a RoPE's frequency factors, that RoPE's frequencies are
    /// updated.
    pub fn set_freq_factors(&mut self, id: WeightId, values: &[f32]) {
        for table in self.rope_tables.iter_mut().filter(|table| table.rope.freq_factors == Some(id)) {
            table.frequencies = table.rope.frequencies(Some(values));
        }
    }

    /// Checks and uploads a batch. Returns its size with all rows, and with only those that need logits.
    pub fn write(&self, queue: &wgpu::Queue, batch: &Batch) -> Result<[BatchSize; 2]> {
        let all: Vec<_> = batch.rows.iter().enumerate().collect();
        let kept: Vec<_> = all.iter().copied().filter(|(_, row)| row.wants_logits).collect();
        let Capacity { rows, outputs, cache, .. } = self.capacity;
        let required = batch.required_cache_size();
        // All block tables go in one buffer. `starts` has the offsets of each sequence's full and sliding
        // window tables.
        let mut pages = Vec::new();
        let mut starts = Vec::new();
        for block_table in &batch.sequences {
            let window_pages = if self.needs.window.is_some() { &block_table.window_pages[..] } else { &[] };
            starts.push([&block_table.pages[..], window_pages].map(|table| {
                pages.extend_from_slice(table);
                (pages.len() - table.len()) as u32
            }));
        }
        let is_bounded = |params: &SamplingParams| {
            (1..=SamplingParams::MAX_TOP_K).contains(&params.top_k)
                && params.logit_bias.len() <= SamplingParams::MAX_BIASES
        };
        ensure!(
            all.len() <= rows
                && kept.len() <= outputs
                && batch.sequences.len() <= outputs
                && required.pages <= cache.pages
                && (self.needs.window.is_none() || required.window_pages <= cache.window_pages)
                && (!self.needs.has_state || required.states <= cache.states)
                && 4 * pages.len() as u64 <= self.block_tables.size()
                && [0, kept.len()].contains(&batch.sampling_params.len())
                && batch.sampling_params.iter().all(is_bounded),
            Internal,
            "the batch is larger than the GPU's buffers"
        );
        let write = |buffer: &Buffer, words: &[u32]| {
            if !words.is_empty() {
                queue.write_buffer(buffer, 0, cast_slice(words));
            }
        };
        write(&self.block_tables, &pages);
        write(
            &self.sampling_params,
            &batch.sampling_params.iter().flat_map(sampling_words).collect::<Vec<_>>(),
        );
        if batch.sequences.iter().any(|block_table| block_table.adapter != NO_ADAPTER) {
            write(&self.adapters, &batch.rows.iter().map(|row| batch.adapter(row)).collect::<Vec<_>>());
        }
        if self.needs.has_state {
            let words = batch.sequence_rows().into_iter().flat_map(|(block_table, rows)| {
                [
                    rows.start as u32,
                    rows.end as u32,
                    block_table.state_in.unwrap_or(u32::MAX),
                    block_table.state_out,
                ]
            });
            write(&self.sequences, &words.collect::<Vec<_>>());
        }
        for RopeTable { rope, frequencies, buffer } in &self.rope_tables {
            let of_row = |row: &Row| {
                let position = row.position;
                frequencies.iter().flat_map(move |&frequency| rope.rotation(frequency, position))
            };
            write(buffer, &batch.rows.iter().flat_map(of_row).map(f32::to_bits).collect::<Vec<_>>());
        }
        Ok([(&all, &self.rows[0]), (&kept, &self.rows[1])].map(|(rows, buffer)| {
            let (words, batch_size) = row_words(batch, rows, &starts);
            write(buffer, &words);
            batch_size
        }))
    }
}

/// Encodes a `Batch` uniform. Each of `rows` comes with its index in the whole batch.
fn row_words(batch: &Batch, rows: &[(usize, &Row)], table_starts: &[[u32; 2]]) -> (Vec<u32>, BatchSize) {
    let longest = rows.iter().map(|(_, row)| batch.sequences[row.sequence].end).max().unwrap_or(1);
    let split_size = longest.div_ceil(MAX_KV_SPLITS).next_multiple_of(KV_SPLIT_MULTIPLE);
    let mut batch_size = BatchSize {
        rows: rows.len(),
        kv_splits: 1,
        sampled_rows: batch.sampling_params.len(),
        sequences: batch.sequences.len(),
        adapters: rows.iter().fold(1, |set, (_, row)| set | 1 << batch.adapter(row)),
        ..BatchSize::default()
    };
    if batch_size.is_decode() {
        batch_size.kv_splits = longest.div_ceil(split_size);
    }

    let mut words =
        vec![rows.len() as u32, batch_size.kv_splits as u32, split_size as u32, batch.is_chained.into()];
    for (index, &(source_row, row)) in rows.iter().enumerate() {
        let [pages, window_pages] = table_starts[row.sequence];
        let end = batch.sequences[row.sequence].end as u32;
        words.extend([row.token, row.position, pages, source_row as u32, 0, 0, window_pages, end]);
        batch_size.needs_gather |= source_row != index;
    }
    let runs = rows.chunk_by(|(_, a), (_, b)| a.sequence == b.sequence && a.position + 1 == b.position);
    let mut start = 0;
    for tile in runs.flat_map(|run| run.chunks(QUERY_TILE_ROWS)) {
        words[HEADER_WORDS + batch_size.query_tiles * ROW_WORDS + 4..][..2]
            .copy_from_slice(&[start, tile.len() as u32]);
        start += tile.len() as u32;
        batch_size.query_tiles += 1;
    }
    (words, batch_size)
}

fn sampling_words(params: &SamplingParams) -> Vec<u32> {
    let mut words = vec![params.vocab_size as u32, params.top_k as u32, params.logit_bias.len() as u32];
    words.extend([params.temperature, params.top_p, params.min_p, params.uniform_draw].map(f32::to_bits));
    words.extend(params.logit_bias.iter().flat_map(|&(token, amount)| [token, amount.to_bits()]));
    words.resize(SAMPLING_WORDS, 0);
    words
}
