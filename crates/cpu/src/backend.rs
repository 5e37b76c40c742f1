//! The [`Backend`] itself: an interpreter that runs the plan one operation at a time, and fuses matmuls that
//! share an input.

use std::{
    ops::Range,
    task::{Poll, Waker},
};

use minnow_engine::{
    Result,
    activation::Activation,
    backend::{Backend, ensure_slot_size},
    batch::Batch,
    kv_cache::CacheSlot,
    plan::{BufferId, Op, Plan},
    rope::Rope,
    weights::WeightId,
};

use crate::{
    DecodeStep, Interleaving, Isa, Pool,
    attention::{Attention, AttentionTask},
    kernels::{
        quantize::tiled_rows,
        rowwise::{Add, Norm},
    },
    kv_cache::KvCache,
    lora::Lora,
    matmul::MatMul,
    memory::Rows,
    moe::MoeDispatch,
    recurrent::RecurrentStates,
    rows::{ROW_GRAIN, activate, add_bias, for_row_pairs, for_rows},
    weights::Weights,
};

/// `poll` returns after about this many multiplications, so that the host can look for an abort.
const MULTIPLIES_PER_POLL: u64 = 500_000_000;

/// An encoder's batch may have thousands of rows, so matmuls and attention take this many at a time. That keeps
/// each `poll` short, and a matmul's input in the L2 cache.
const SLICE_ROWS: usize = 256;

/// RoPE's cosines and sines for the batch's positions. Every layer with the same RoPE settings shares them.
struct RopeCache {
    rope: Rope,
    frequencies: Vec<f64>,
    /// `[rows, rope.dimensions / 2]`. Empty until the batch first needs it.
    table: Vec<[f32; 2]>,
}

/// Runs a plan on one instruction set and one thread pool.
pub struct Cpu {
    plan: Plan,
    isa: Isa,
    pool: Pool,
    weights: Weights,
    buffers: Vec<Rows>,
    kv_cache: KvCache,
    matmul: MatMul,
    interleaving: Interleaving,
    /// The time that the batch has taken so far.
    step: DecodeStep,
    attention: Attention,
    states: RecurrentStates,
    moe: Option<MoeDispatch>,
    lora: Lora,
    /// What `copy_out` has read, until `copies` takes it.
    copies: Vec<Vec<u8>>,
    rope_caches: Vec<RopeCache>,
    batch: Batch,
    next_op: usize,
    /// The first row that the next operation has yet to run on.
    next_row: usize,
}

impl Cpu {
    pub fn new(plan: Plan, isa: Isa, pool: Pool) -> Result<Self> {
        Ok(Self {
            isa,
            weights: Weights::new(&plan)?,
            buffers: plan.buffers.iter().map(|&width| Rows::new(width)).collect::<Result<_>>()?,
            kv_cache: KvCache::new(&plan.kv_caches, plan.cache_type),
            matmul: MatMul::new(isa)?,
            interleaving: Interleaving::default(),
            step: DecodeStep::default(),
            attention: Attention::new(isa, pool.threads())?,
            states: RecurrentStates::new(isa, &plan.states),
            moe: None,
            lora: Lora::new(isa),
            copies: Vec::new(),
            rope_caches: Vec::new(),
            batch: Batch::default(),
            next_op: plan.ops.len(),
            next_row: 0,
            pool,
            plan,
        })
    }

    /// Runs some operations on the batch that was submitted, for tools that look inside the forward pass.
    pub fn run_ops(&mut self, ops: Range<usize>) -> Result<()> {
        self.next_op = ops.start;
        while self.next_op < ops.end {
            self.advance(ops.end)?;
        }
        Ok(())
    }

    /// A buffer's contents, `[rows, width]` with no padding.
    pub fn read(&self, buffer: BufferId) -> Vec<f32> {
        let buffer = &self.buffers[buffer];
        // SAFETY: buffers are written only while `self` is borrowed exclusively.
        let rows = (0..self.batch.rows.len()).map(|row| unsafe { &buffer.row(row)[..buffer.width] });
        rows.collect::<Vec<_>>().concat()
    }

    /// Sets a buffer's contents, in the form that [`read`](Self::read) returns.
    pub fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        let buffer = &mut self.buffers[buffer];
        buffer.reserve(values.len() / buffer.width)?;
        for (row, values) in values.chunks_exact(buffer.width).enumerate() {
            // SAFETY: `self` is borrowed exclusively.
            unsafe { buffer.columns_mut(row, 0..buffer.width) }.copy_from_slice(values);
        }
        Ok(())
    }

    /// Runs the next operation, and any before `end` that fuse with it. Returns how many multiplications they took.
    fn advance(&mut self, end: usize) -> Result<u64> {
        let mut op = self.plan.ops[self.next_op];
        let rows = self.batch.rows.len();
        if let Some(out) = op.writes() {
            self.buffers[out].reserve(rows)?;
        }
        let slice = self.next_slice();
        let Self { isa, pool, weights, buffers, kv_cache, batch, .. } = self;
        let isa = *isa;
        let mut work = op.state_mut().map_or(0, |state| 16 * rows as u64 * self.plan.states[*state] as u64);
        match op {
            Op::Embed { table, index, out } => {
                let table_rows = batch.table_rows(index);
                for_rows(pool, rows, &buffers[out], &|row, out| {
                    weights.matrix(table).decode_row(table_rows[row] as usize, out);
                });
            }
            Op::Receive { index, out } => for_rows(pool, rows, &buffers[out], &|row, values| {
                let width = buffers[out].width;
                values[..width].copy_from_slice(&batch.inputs[index][row * width..][..width]);
            }),
            Op::MergeEmbeddings { .. } if batch.embeddings.is_empty() => {}
            Op::MergeEmbeddings { part, parts, buffer } => {
                for_rows(pool, rows, &buffers[buffer], &|row, values| {
                    let Some(index) = batch.rows[row].embedding else { return };
                    let width = buffers[buffer].width;
                    let embedding = &batch.embeddings[(index as usize * parts + part) * width..][..width];
                    values
                        .iter_mut()
                        .zip(embedding)
                        .for_each(|(x, y)| *x = if part == 0 { *y } else { *x + y });
                })
            }
            Op::Clamp { input, bounds, out } => {
                let [low, high] = bounds.map(|id| weights.vector(id)[0]);
                for_rows(pool, rows, &buffers[out], &|row, values| {
                    if input != out {
                        // SAFETY: the input is not the output.
                        values.copy_from_slice(unsafe { buffers[input].row(row) });
                    }
                    let clamp = |x: &mut f32| {
                        *x = if *x < low {
                            low
                        } else if *x > high {
                            high
                        } else {
                            *x
                        }
                    };
                    values[..buffers[out].width].iter_mut().for_each(clamp);
                });
            }
            Op::Norm { input, norm, out } => {
                let [weight, bias] = [norm.weight, norm.bias]
                    .map(|id| id.map(|id| &weights.vector(id)[..self.plan.weights[id].columns]));
                for_rows(pool, rows, &buffers[out], &|row, values| {
                    // SAFETY: an input that is read is not the output, and this kernel works on slices.
                    unsafe {
                        if input != out {
                            values.copy_from_slice(buffers[input].row(row));
                        }
                        isa.run(Norm { values: &mut values[..buffers[out].width], norm, weight, bias });
                    }
                });
            }
            Op::MatMul { input, .. } => return self.run_matmuls(input, end),
            Op::Lora { input, delta, sum } => {
                let operands = [&buffers[input], &buffers[sum]];
                work = self.lora.run(pool, &mut self.matmul, weights, batch, delta, operands)?;
            }
            Op::Rope { buffer, head_size, rope } => {
                let table = rope_table(&mut self.rope_caches, rope, weights, batch);
                for_rows(pool, rows, &buffers[buffer], &|row, heads| {
                    let rotations = &table[row * rope.dimensions / 2..][..rope.dimensions / 2];
                    let heads = heads[..buffers[buffer].width].chunks_exact_mut(head_size);
                    heads.for_each(|head| rope.rotate(head, rotations));
                });
            }
            Op::KvCacheWrite { cache: layer, key, value } => {
                // Split by KV head and not by row, because the positions of a page share cache lines.
                let heads = kv_cache.shape(layer).heads.key_value;
                let mask = kv_cache.shape(layer).mask;
                pool.for_each(heads, if rows > ROW_GRAIN { 1 } else { heads }, &|heads, _| {
                    for (head, (index, row)) in
                        heads.flat_map(|head| batch.rows.iter().enumerate().map(move |row| (head, row)))
                    {
                        let location = batch.locate(row.sequence, row.position as usize, mask);
                        // SAFETY: each head goes to one thread, and nothing writes the buffers.
                        unsafe {
                            kv_cache.write(
                                isa,
                                layer,
                                head,
                                location,
                                [buffers[key].row(index), buffers[value].row(index)],
                            )
                        };
                    }
                });
            }
            Op::KeepOutputRows => {
                let outputs = batch.rows.iter().enumerate().filter(|(_, row)| row.wants_logits);
                for (to, (from, _)) in outputs.enumerate().filter(|(to, (from, _))| to != from) {
                    // SAFETY: no other thread is working, and the two rows differ.
                    self.plan.kept_buffers.iter().for_each(|&id| unsafe {
                        buffers[id].row_mut(to).copy_from_slice(buffers[id].row(from))
                    });
                }
                batch.rows.retain(|row| row.wants_logits);
                self.rope_caches.iter_mut().for_each(|cache| cache.table.clear());
            }
            Op::Attention { cache: layer, query, scores, out }
            | Op::CrossAttention { cache: layer, query, scores, out, .. } => {
                let mask = op.mask(kv_cache.shape(layer).mask);
                assert!(query != out, "the buffers must differ");
                // SAFETY: no other work is under way, and the buffers differ.
                unsafe {
                    self.attention.run(
                        pool,
                        &AttentionTask {
                            kv_cache,
                            layer,
                            mask,
                            batch,
                            rows: slice.clone(),
                            scores,
                            query: &buffers[query],
                            out: &buffers[out],
                        },
                    )?
                };
                // A float multiplication takes about four times as long as an integer one.
                work = batch.rows[slice.clone()]
                    .iter()
                    .map(|row| {
                        8 * batch.attended_positions(row, mask).len() as u64 * buffers[query].width as u64
                    })
                    .sum();
                self.finish_slice(slice, 1);
                return Ok(work);
            }
            Op::Activate { buffer, activation, multiplier } => {
                let multiplier = multiplier.map(|(multiplier, first)| (&buffers[multiplier], first));
                activate(isa, pool, rows, &buffers[buffer], activation, multiplier);
            }
            Op::Scale { buffer, by, bias } => {
                activate(isa, pool, rows, &buffers[buffer], Activation::Scale(weights.vector(by)[0]), None);
                add_bias(isa, pool, rows, &buffers[buffer], bias.map(|id| weights.vector(id)));
            }
            Op::Add { input, factor, sum } => {
                // SAFETY: this kernel works on slices.
                for_row_pairs(pool, rows, &buffers[sum], &buffers[input], &|sum, input| unsafe {
                    isa.run(Add { input, factor, sum })
                })
            }
            Op::Conv1d { state, input, conv, out } => {
                self.states.conv1d(pool, batch, state, conv, weights, [&buffers[input], &buffers[out]]);
            }
            Op::SelectiveScan { state, x, dt, b, c, scan, out } => {
                let operands = [x, dt, b.0, c.0, out].map(|buffer| &buffers[buffer]);
                let vectors = [scan.a, scan.d].map(|id| weights.vector(id));
                self.states.selective_scan(pool, batch, state, scan, vectors, (operands, [b.1, c.1]));
            }
            Op::Wkv7 { state, receptance, inputs, wkv } => {
                let vectors = wkv.weights().map(|id| weights.vector(id));
                self.states.wkv7(
                    pool,
                    batch,
                    state,
                    vectors,
                    &buffers[receptance],
                    inputs.map(|id| &buffers[id]),
                );
            }
            Op::GatedDeltaNet { state, qkv, decay, beta, rule, out } => {
                let operands = [qkv, decay, beta, out].map(|buffer| &buffers[buffer]);
                self.states.gated_delta_net(
                    pool,
                    batch,
                    state,
                    rule,
                    weights.vector(rule.decay_rates),
                    operands,
                );
            }
            Op::Moe { input, router_logits, experts, out } => {
                // Every layer's experts have one shape.
                let moe = match &mut self.moe {
                    Some(existing) => existing,
                    empty => empty.insert(MoeDispatch::new(
                        isa,
                        buffers[input].width,
                        self.plan.weights[experts.down].columns,
                    )?),
                };
                let operands = [input, router_logits, out].map(|buffer| &buffers[buffer]);
                work = moe.run(pool, &mut self.matmul, experts, weights, rows, operands)?;
            }
        }
        self.next_op += 1;
        Ok(work)
    }

    /// The rows for a sliced operation to take next. The last slice takes up to twice as many, so that none is small.
    fn next_slice(&self) -> Range<usize> {
        let rows = self.batch.rows.len();
        self.next_row..if rows - self.next_row < 2 * SLICE_ROWS { rows } else { self.next_row + SLICE_ROWS }
    }

    /// Moves on to the next slice, or after the last one past these operations.
    fn finish_slice(&mut self, slice: Range<usize>, ops: usize) {
        self.next_row = slice.end;
        if slice.end == self.batch.rows.len() {
            self.next_row = 0;
            self.next_op += ops;
        }
    }

    /// The memory of a KV cache page or of a recurrent state. Also drops any abandoned batch, so that `poll`
    /// does not continue it.
    fn regions(&mut self, slot: CacheSlot) -> Result<Vec<&mut [u8]>> {
        self.next_op = self.plan.ops.len();
        match slot {
            CacheSlot::Page(page) => self.kv_cache.regions(false, page as usize),
            CacheSlot::WindowPage(page) => self.kv_cache.regions(true, page as usize),
            CacheSlot::State(state) => self.states.regions(state as usize),
        }
    }

    /// Runs the next matmuls of `input` together (Q, K and V, or gate and up), so that they share one
    /// quantisation of it and one barrier.
    fn run_matmuls(&mut self, input: BufferId, end: usize) -> Result<u64> {
        let rows = self.batch.rows.len();
        let mut group: Vec<(WeightId, Option<WeightId>, BufferId)> = Vec::new();
        while let Some(&Op::MatMul { input: next, weight, bias, out }) =
            self.plan.ops[..end].get(self.next_op + group.len())
            && next == input
            && group.iter().all(|&(.., other)| other != out)
        {
            assert!(out != input, "the buffers must differ");
            self.buffers[out].reserve(rows)?;
            group.push((weight, bias, out));
        }
        let slice = self.next_slice();
        let start_at = |cpu: &mut Self, row: usize| {
            group.iter().map(|&(.., out)| out).chain([input]).for_each(|id| cpu.buffers[id].first_row = row);
        };
        start_at(self, slice.start);
        let work = self.multiply(input, slice.len(), &group);
        start_at(self, 0);
        self.finish_slice(slice, group.len());
        work
    }

    /// `group` has each matmul's weight, bias and output.
    fn multiply(
        &mut self,
        input: BufferId,
        rows: usize,
        group: &[(WeightId, Option<WeightId>, BufferId)],
    ) -> Result<u64> {
        let matmuls: Vec<_> =
            group.iter().map(|&(weight, _, out)| (self.weights.matrix(weight), &self.buffers[out])).collect();
        // SAFETY: the buffers all differ, as `run_matmuls` has checked, and no other work is under way.
        unsafe { self.matmul.run(&mut self.pool, &self.buffers[input], rows, &matmuls)? };
        group.iter().for_each(|&(_, bias, out)| {
            add_bias(
                self.isa,
                &mut self.pool,
                rows,
                &self.buffers[out],
                bias.map(|id| self.weights.vector(id)),
            );
        });
        Ok(matmuls
            .iter()
            .map(|(matrix, _)| rows as u64 * matrix.weight.rows as u64 * matrix.weight.columns as u64)
            .sum())
    }
}

/// The batch's RoPE table for these settings, computed on first use.
fn rope_table<'a>(
    caches: &'a mut Vec<RopeCache>,
    rope: Rope,
    weights: &Weights,
    batch: &Batch,
) -> &'a [[f32; 2]] {
    let index = caches.iter().position(|cache| cache.rope == rope).unwrap_or_else(|| {
        let frequencies = rope.frequencies(rope.freq_factors.map(|id| weights.vector(id)));
        caches.push(RopeCache { rope, frequencies, table: Vec::new() });
        caches.len() - 1
    });
    let RopeCache { frequencies, table, .. } = &mut caches[index];
    if table.is_empty() {
        for row in &batch.rows {
            table.extend(rope.rotations(frequencies, row));
        }
    }
    table
}

impl Backend for Cpu {
    fn load(&mut self, id: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        self.weights.load(&self.plan, &mut self.pool, id, first_row, bytes)
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        self.next_op = self.plan.ops.len();
        let size = batch.required_cache_size();
        self.kv_cache.reserve(size)?;
        self.states.reserve(size.states)?;
        self.rope_caches.iter_mut().for_each(|cache| cache.table.clear());
        self.next_op = self.plan.ops_for(!batch.embeddings.is_empty()).start;
        self.batch = batch;
        self.matmul.interleaves = self.interleaving.get();
        self.step = DecodeStep { threads: self.pool.active_threads(), ..DecodeStep::default() };
        self.next_row = 0;
        Ok(())
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let end = self.plan.ops_for(!self.batch.embeddings.is_empty()).end;
        let is_running = |cpu: &Self| cpu.next_op < end && !cpu.batch.rows.is_empty();
        let timing = self.pool.clone().timed(self.batch.rows.len(), || {
            let mut work = 0;
            while is_running(self) && work < MULTIPLIES_PER_POLL {
                work += self.advance(end)?;
            }
            Result::Ok(work)
        })?;
        if let Some(timing) = timing.filter(|timing| tiled_rows(timing.rows) == 0 && timing.multiplies > 0) {
            self.step.multiplies += timing.multiplies;
            self.step.ms += timing.ms;
            if !is_running(self) {
                self.interleaving.record(self.step);
            }
        }
        if is_running(self) {
            waker.wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        let logits = &self.buffers[self.plan.logits];
        // SAFETY: `self` is borrowed exclusively for as long as the slice lives.
        unsafe { &mut logits.row_mut(output)[..logits.width] }
    }

    fn split_outputs(&self) -> Vec<Vec<f32>> {
        self.plan.split_outputs.iter().map(|&buffer| self.read(buffer)).collect()
    }

    fn copy_out(&mut self, slots: &[CacheSlot]) -> Result<()> {
        self.copies = slots.iter().map(|&slot| Ok(self.regions(slot)?.concat())).collect::<Result<_>>()?;
        Ok(())
    }

    fn copies(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.copies)
    }

    fn copy_in(&mut self, slot: CacheSlot, mut bytes: &[u8]) -> Result<()> {
        let regions = self.regions(slot)?;
        ensure_slot_size(bytes.len() == regions.iter().map(|region| region.len()).sum())?;
        for region in regions {
            region.copy_from_slice(&bytes[..region.len()]);
            bytes = &bytes[region.len()..];
        }
        Ok(())
    }

    fn cache_bytes(&self) -> u64 {
        self.kv_cache.bytes() + self.states.bytes()
    }
}
