//! The small buffers that describe a batch to the shaders, which are rewritten at every step: its rows, block
//! tables, RoPE angles, sampling parameters, recurrent states and LoRA adapters.

use minnow_engine::{
    Result,
    backend::Capacity,
    batch::{Batch, Row},
    ensure,
    kv_cache::KvCacheNeeds,
    lora::NO_ADAPTER,
    plan::{EmbedIndex, Op, Plan},
    rope::Rope,
    sampling::SamplingParams,
    weights::WeightId,
};
use wgpu::BufferUsages;

use crate::buffers::{Allocator, Buffer};

/// Many grids have a workgroup for each row, and WebGPU allows this many along a dimension.
pub const MAX_ROWS: usize = 65_535;
/// The sizes, in u32, of `Batch` in `batch.wgsl` and of `Row` in `rows.wgsl`.
const HEADER_WORDS: usize = 4;
const ROW_WORDS: usize = 12;
/// Enough for the rows and block tables of most batches. It grows when one needs more.
const FIRST_TABLE_WORDS: usize = 8192;
/// The size of `SamplingParams` in `argmax.wgsl`.
const SAMPLING_WORDS: usize = 15;
/// Enough for the adjustments of most replies, or for a mask of 32,768 tokens. It grows when a batch needs more.
const FIRST_TOKEN_DATA_WORDS: usize = 1024;

/// A batch of up to this many rows uses decode's attention kernel, and a larger one prefill's.
pub const MAX_DECODE_ROWS: usize = 8;
/// The most rows in a query tile: consecutive rows of a sequence, whose attention prefill computes together.
pub const QUERY_TILE_ROWS: usize = 8;

/// The size of a batch, which decides each dispatch's grid.
#[derive(Clone, Copy, Default)]
pub struct BatchSize {
    pub rows: usize,
    pub query_tiles: usize,
    /// The most positions in any sequence.
    pub longest: usize,
    /// Whether dropping the rows that need no logits changed the index of any other.
    pub needs_gather: bool,
    pub sampled_rows: usize,
    pub wants_logprobs: bool,
    pub has_embeddings: bool,
    pub sequences: usize,
    /// A bit for each LoRA adapter that some row uses. The lowest, for the base model, is always set.
    pub adapters: u32,
}

/// The cosines and sines for one RoPE configuration, which the host computes: `[rows, dimensions / 2, 2]`.
struct RopeTable {
    rope: Rope,
    frequencies: Vec<f64>,
    buffer: Buffer,
}

pub struct EncodedBatch {
    /// What to write at the start of each buffer.
    pub writes: Vec<(Buffer, Vec<u32>)>,
    /// With all rows, and with only those that need logits.
    pub sizes: [BatchSize; 2],
}

pub struct BatchInputs {
    capacity: Capacity,
    /// The `Batch` uniforms: one with all rows, and one with only those that need logits.
    pub headers: [Buffer; 2],
    /// The block tables, and then the rows of both: see `rows.wgsl`.
    pub block_tables: Buffer,
    pub sampling_params: Buffer,
    /// The outputs' adjustments and masks: see `top_k.wgsl`.
    pub token_data: Buffer,
    /// For recurrent layers: each sequence's rows and states.
    pub sequences: Buffer,
    /// [`Batch::embeddings`]. It grows when a batch needs more.
    pub embeddings: Buffer,
    /// Each row's LoRA adapter.
    pub adapters: Buffer,
    needs: KvCacheNeeds,
    /// What gives each row's segment.
    segments: EmbedIndex,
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
        let segments = plan.ops.iter().find_map(|op| match *op {
            Op::Embed { index: index @ EmbedIndex::Segment { .. }, .. } => Some(index),
            _ => None,
        });
        Ok(Self {
            capacity,
            headers: [(); 2]
                .map(|()| allocator.buffer("batch", 4 * HEADER_WORDS as u64, BufferUsages::UNIFORM)),
            block_tables: allocator.storage("the block tables", FIRST_TABLE_WORDS, 4)?,
            segments: segments.unwrap_or(EmbedIndex::Zero),
            sequences: allocator.storage("the sequences", capacity.outputs, 16)?,
            embeddings: allocator.storage("an encoder's embeddings", 1, 16)?,
            adapters: allocator.storage("the rows' adapters", capacity.rows, 4)?,
            needs: plan.cache_needs(),
            sampling_params: allocator.storage(
                "the sampling parameters",
                capacity.outputs,
                4 * SAMPLING_WORDS,
            )?,
            token_data: allocator.storage("the penalties and masks", FIRST_TOKEN_DATA_WORDS, 4)?,
            rope_tables,
        })
    }

    pub fn rope_table(&self, rope: Rope) -> Option<Buffer> {
        self.rope_tables.iter().find(|table| table.rope == rope).map(|table| table.buffer)
    }

    /// Sees each vector as it loads. If it holds a RoPE's frequency factors, that RoPE's frequencies are
    /// updated.
    pub fn set_freq_factors(&mut self, id: WeightId, values: &[f32]) {
        for table in self.rope_tables.iter_mut().filter(|table| table.rope.freq_factors == Some(id)) {
            table.frequencies = table.rope.frequencies(Some(values));
        }
    }

    /// Checks and encodes a batch that has `chain_index` batches before it in its chain.
    pub fn encode(&self, batch: &Batch, chain_index: usize) -> Result<EncodedBatch> {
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
                && params.top_logprobs.unwrap_or(0) <= SamplingParams::MAX_TOP_K
                && params.pending_tokens <= chain_index
        };
        ensure!(
            all.len() <= rows
                && kept.len() <= outputs
                && batch.sequences.len() <= outputs
                && required.pages <= cache.pages
                && (self.needs.window.is_none() || required.window_pages <= cache.window_pages)
                && (!self.needs.has_state || required.states <= cache.states)
                && [0, kept.len()].contains(&batch.sampling_params.len())
                && batch.sampling_params.iter().all(is_bounded),
            Internal,
            "the batch is larger than the GPU's buffers"
        );
        let mut token_data = Vec::new();
        let sampling =
            batch.sampling_params.iter().flat_map(|params| sampling_words(params, &mut token_data));
        let mut writes = vec![(self.sampling_params, sampling.collect())];
        writes.push((self.token_data, token_data));
        writes.push((self.embeddings, bytemuck::cast_slice(&batch.embeddings).to_vec()));
        if batch.sequences.iter().any(|block_table| block_table.adapter != NO_ADAPTER) {
            writes.push((self.adapters, batch.rows.iter().map(|row| batch.adapter(row)).collect()));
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
            writes.push((self.sequences, words.collect()));
        }
        for RopeTable { rope, frequencies, buffer } in &self.rope_tables {
            let of_row = |row| rope.rotations(frequencies, row);
            writes.push((*buffer, batch.rows.iter().flat_map(of_row).flatten().map(f32::to_bits).collect()));
        }
        let mut tables = pages;
        let segments = batch.table_rows(self.segments);
        let sizes = [(&all, self.headers[0]), (&kept, self.headers[1])].map(|(rows, header)| {
            let (words, batch_size) = row_words(batch, rows, &starts, &segments);
            let fields: [usize; HEADER_WORDS] = [rows.len(), batch_size.longest, chain_index, tables.len()];
            writes.push((header, fields.map(|field| field as u32).into()));
            tables.extend(words);
            batch_size
        });
        writes.push((self.block_tables, tables));
        writes.retain(|(_, words)| !words.is_empty());
        Ok(EncodedBatch { writes, sizes })
    }
}

/// Encodes a `Row` for each of `rows`, which come with their indices in the whole batch.
fn row_words(
    batch: &Batch,
    rows: &[(usize, &Row)],
    table_starts: &[[u32; 2]],
    segments: &[u32],
) -> (Vec<u32>, BatchSize) {
    let mut batch_size = BatchSize {
        rows: rows.len(),
        longest: rows.iter().map(|(_, row)| batch.sequences[row.sequence].end).max().unwrap_or(1),
        sampled_rows: batch.sampling_params.len(),
        wants_logprobs: batch.sampling_params.iter().any(|params| params.top_logprobs.is_some()),
        has_embeddings: !batch.embeddings.is_empty(),
        sequences: batch.sequences.len(),
        adapters: rows.iter().fold(1, |set, (_, row)| set | 1 << batch.adapter(row)),
        ..BatchSize::default()
    };
    let mut words = Vec::new();
    for (index, &(source_row, row)) in rows.iter().enumerate() {
        let [pages, window_pages] = table_starts[row.sequence];
        let end = batch.sequences[row.sequence].end as u32;
        words.extend([
            row.token,
            row.position,
            pages,
            source_row as u32,
            0,
            0,
            window_pages,
            end,
            segments[source_row],
        ]);
        words.push(row.embedding.unwrap_or(u32::MAX));
        words.extend(row.span_ends);
        batch_size.needs_gather |= source_row != index;
    }
    let runs = rows.chunk_by(|(_, a), (_, b)| a.sequence == b.sequence && a.position + 1 == b.position);
    let mut start = 0;
    for tile in runs.flat_map(|run| run.chunks(QUERY_TILE_ROWS)) {
        words[batch_size.query_tiles * ROW_WORDS + 4..][..2].copy_from_slice(&[start, tile.len() as u32]);
        start += tile.len() as u32;
        batch_size.query_tiles += 1;
    }
    (words, batch_size)
}

/// Encodes a `SamplingParams`, and appends its adjustments and mask to `token_data`.
fn sampling_words(params: &SamplingParams, token_data: &mut Vec<u32>) -> [u32; SAMPLING_WORDS] {
    let adjustments = token_data.len() as u32;
    for entry in &params.adjustments {
        token_data.extend([
            entry.token,
            entry.bias.to_bits(),
            entry.count | u32::from(entry.is_recent) << 31,
        ]);
    }
    let mask = params.mask.as_ref().map_or(u32::MAX, |mask| {
        let start = token_data.len();
        token_data.extend(mask);
        // As on the host, a token past the end of the mask is allowed.
        token_data.resize(start + params.vocab_size.div_ceil(32), u32::MAX);
        start as u32
    });
    [
        params.vocab_size as u32,
        params.top_k as u32,
        // Even a token's own log-probability needs the largest logit.
        params.top_logprobs.map_or(0, |count| count.max(1) as u32),
        adjustments,
        params.adjustments.len() as u32,
        mask,
        params.pending_tokens as u32,
        params.recent_pending_tokens as u32,
        params.penalties.repeat.to_bits(),
        params.penalties.presence.to_bits(),
        params.penalties.frequency.to_bits(),
        params.temperature.to_bits(),
        params.top_p.to_bits(),
        params.min_p.to_bits(),
        params.uniform_draw.to_bits(),
    ]
}
