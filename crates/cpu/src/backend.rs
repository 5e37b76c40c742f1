//! Walks the plan, one operation at a time.

use std::{
    ops::Range,
    task::{Poll, Waker},
};

use minnow_engine::{
    Result,
    activation::Activation,
    backend::{Backend, Batch, ensure_whole_copy},
    pages::Slot,
    plan::{BufferId, Op, Plan},
    rope::Rope,
    weights::WeightId,
};

use crate::{
    Isa, Pool,
    adapt::Adapter,
    attention::{Attention, Task},
    cache::Cache,
    experts::Consultation,
    kernels::rowwise::{Add, Norm},
    matmul::MatMul,
    memory::Rows,
    rows::{ROW_GRAIN, activate, for_row_pairs, for_rows},
    states::States,
    weights::Weights,
};

/// `poll` returns after about this many multiplications, so that the host can look for an abort.
const SLICE: u64 = 500_000_000;

/// The rotations of the batch's rows, which every layer with the same settings shares.
struct Rotations {
    rope: Rope,
    frequencies: Vec<f64>,
    /// Empty until the batch first needs it.
    table: Vec<[f32; 2]>,
}

pub struct Cpu {
    plan: Plan,
    isa: Isa,
    pool: Pool,
    weights: Weights,
    buffers: Vec<Rows>,
    cache: Cache,
    matmul: MatMul,
    attention: Attention,
    states: States,
    consultation: Option<Consultation>,
    adapter: Option<Adapter>,
    copies: Vec<Vec<u8>>,
    rotations: Vec<Rotations>,
    batch: Batch,
    next_op: usize,
}

impl Cpu {
    pub fn new(plan: Plan, isa: Isa, pool: Pool) -> Result<Self> {
        Ok(Self {
            isa,
            weights: Weights::new(&plan)?,
            buffers: plan.buffers.iter().map(|&width| Rows::new(width)).collect::<Result<_>>()?,
            cache: Cache::new(&plan.caches, plan.cache_type),
            matmul: MatMul::new(isa)?,
            attention: Attention::new(isa, pool.threads())?,
            states: States::new(isa, &plan.states),
            consultation: None,
            adapter: None,
            copies: Vec::new(),
            rotations: Vec::new(),
            batch: Batch::default(),
            next_op: plan.ops.len(),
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

    /// A buffer's rows, one after another.
    pub fn read(&self, buffer: BufferId) -> Vec<f32> {
        let buffer = &self.buffers[buffer];
        // SAFETY: buffers are written only while `self` is borrowed exclusively.
        let rows = (0..self.batch.rows.len()).map(|row| unsafe { &buffer.row(row)[..buffer.width] });
        rows.collect::<Vec<_>>().concat()
    }

    /// Undoes [`read`](Self::read).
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
        let op = self.plan.ops[self.next_op];
        let rows = self.batch.rows.len();
        if let Some(out) = op.writes() {
            self.buffers[out].reserve(rows)?;
        }
        let Self { isa, pool, weights, buffers, cache, batch, .. } = self;
        let isa = *isa;
        let mut work = 0;
        match op {
            Op::Embed { table, index, out } => for_rows(pool, rows, &buffers[out], &|row, out| {
                weights.matrix(table).decode_row(isa, index.of(&batch.rows[row]), out);
            }),
            Op::Receive { index, out } => for_rows(pool, rows, &buffers[out], &|row, values| {
                let width = buffers[out].width;
                values[..width].copy_from_slice(&batch.inputs[index][row * width..][..width]);
            }),
            Op::Norm { input, norm, out } => {
                let [gains, bias] = [norm.gains, norm.bias].map(|id| id.map(|id| weights.vector(id)));
                for_rows(pool, rows, &buffers[out], &|row, values| {
                    // SAFETY: an input that is read is not the output, and this kernel works on slices.
                    unsafe {
                        if input != out {
                            values.copy_from_slice(buffers[input].row(row));
                        }
                        isa.run(Norm { values: &mut values[..buffers[out].width], norm, gains, bias });
                    }
                });
            }
            Op::MatMul { input, .. } => return self.multiply(input, end),
            Op::Adapt { input, adaptation, sum } => {
                let adapter = match &mut self.adapter {
                    Some(known) => known,
                    room => room.insert(Adapter::new(isa)?),
                };
                work = adapter.run(pool, weights, batch, adaptation, [&buffers[input], &buffers[sum]])?;
            }
            Op::Rope { buffer, head_size, rope } => {
                let table = rotations(&mut self.rotations, rope, weights, batch);
                for_rows(pool, rows, &buffers[buffer], &|row, heads| {
                    let rotations = &table[row * rope.dimensions / 2..][..rope.dimensions / 2];
                    let heads = heads[..buffers[buffer].width].chunks_exact_mut(head_size);
                    heads.for_each(|head| rope.rotate(head, rotations));
                });
            }
            Op::CacheWrite { cache: layer, key, value } => {
                // By heads, because the positions of a page share cache lines.
                let (heads, reach) = (cache.shape(layer).heads.key_value, cache.shape(layer).reach);
                pool.for_each(heads, if rows > ROW_GRAIN { 1 } else { heads }, &|heads, _| {
                    for (head, (index, row)) in
                        heads.flat_map(|head| batch.rows.iter().enumerate().map(move |row| (head, row)))
                    {
                        let place = batch.locate(row.sequence, row.position as usize, reach);
                        // SAFETY: each head goes to one thread, and nothing writes the buffers.
                        unsafe {
                            cache.write(
                                isa,
                                layer,
                                head,
                                place,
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
                    self.plan.kept.iter().for_each(|&id| unsafe {
                        buffers[id].row_mut(to).copy_from_slice(buffers[id].row(from))
                    });
                }
                batch.rows.retain(|row| row.wants_logits);
                self.rotations.iter_mut().for_each(|rotations| rotations.table.clear());
            }
            Op::Attention { cache: layer, query, scores, out } => {
                assert!(query != out, "the buffers must differ");
                // SAFETY: no other work is under way, and the buffers differ.
                unsafe {
                    self.attention.run(
                        pool,
                        &Task { cache, layer, batch, scores, query: &buffers[query], out: &buffers[out] },
                    )?
                };
                // A float multiplication takes about four times as long as an integer one.
                work = batch
                    .rows
                    .iter()
                    .map(|row| {
                        8 * batch.visible(row, cache.shape(layer).reach).len() as u64
                            * buffers[query].width as u64
                    })
                    .sum();
            }
            Op::Activate { buffer, activation, times } => {
                let times = times.map(|(times, first)| (&buffers[times], first));
                activate(isa, pool, rows, &buffers[buffer], activation, times);
            }
            Op::Scale { buffer, by } => {
                activate(isa, pool, rows, &buffers[buffer], Activation::Times(weights.vector(by)[0]), None);
            }
            Op::Add { input, factor, sum } => {
                // SAFETY: this kernel works on slices.
                for_row_pairs(pool, rows, &buffers[sum], &buffers[input], &|sum, input| unsafe {
                    isa.run(Add { input, factor, sum })
                })
            }
            Op::Convolve { state, buffer, taps } => {
                self.states.convolve(pool, batch, state, &buffers[buffer], weights.vector(taps));
            }
            Op::Recur { state, mixed, decay, strength, rule, out } => {
                let rows_of = [mixed, decay, strength, out].map(|buffer| &buffers[buffer]);
                self.states.recur(pool, batch, state, rule, weights.vector(rule.rates), rows_of);
                work = 16 * (rows * self.plan.states[state]) as u64;
            }
            Op::Experts { input, scores, experts, out } => {
                let matrices = [experts.gate, experts.up, experts.down].map(|id| weights.matrix(id));
                // Every layer's experts have one shape.
                let consultation = match &mut self.consultation {
                    Some(known) => known,
                    room => {
                        room.insert(Consultation::new(isa, buffers[input].width, matrices[2].weight.columns)?)
                    }
                };
                let rows_of = [input, scores, out].map(|buffer| &buffers[buffer]);
                work = consultation.run(pool, experts, matrices, rows, rows_of)?;
            }
        }
        self.next_op += 1;
        Ok(work)
    }

    /// Drops any batch that was abandoned, so that `poll` does not go on with it.
    fn regions(&mut self, slot: Slot) -> Result<Vec<&mut [u8]>> {
        self.next_op = self.plan.ops.len();
        match slot {
            Slot::Page(page) => self.cache.regions(false, page as usize),
            Slot::WindowPage(page) => self.cache.regions(true, page as usize),
            Slot::State(state) => self.states.regions(state as usize),
        }
    }

    /// Runs the next products of `input` together, so that they share its quantisation and one barrier.
    fn multiply(&mut self, input: BufferId, end: usize) -> Result<u64> {
        let rows = self.batch.rows.len();
        let mut group: Vec<(WeightId, Option<WeightId>, BufferId)> = Vec::new();
        while let Some(&Op::MatMul { input: next, weight, bias, out }) =
            self.plan.ops[..end].get(self.next_op)
            && next == input
            && group.iter().all(|&(.., other)| other != out)
        {
            assert!(out != input, "the buffers must differ");
            self.buffers[out].reserve(rows)?;
            group.push((weight, bias, out));
            self.next_op += 1;
        }
        let products: Vec<_> =
            group.iter().map(|&(weight, _, out)| (self.weights.matrix(weight), &self.buffers[out])).collect();
        // SAFETY: the buffers all differ, as just checked, and no other work is under way.
        unsafe { self.matmul.run(&mut self.pool, &self.buffers[input], rows, &products)? };
        for (bias, out) in group.iter().filter_map(|&(_, bias, out)| Some((self.weights.vector(bias?), out)))
        {
            let isa = self.isa;
            // SAFETY: this kernel works on slices.
            for_rows(&mut self.pool, rows, &self.buffers[out], &|_, sum| unsafe {
                isa.run(Add { input: bias, factor: 1.0, sum })
            });
        }
        Ok(products
            .iter()
            .map(|(matrix, _)| rows as u64 * matrix.weight.rows as u64 * matrix.weight.columns as u64)
            .sum())
    }
}

fn rotations<'a>(
    known: &'a mut Vec<Rotations>,
    rope: Rope,
    weights: &Weights,
    batch: &Batch,
) -> &'a [[f32; 2]] {
    let index = known.iter().position(|rotations| rotations.rope == rope).unwrap_or_else(|| {
        let frequencies = rope.frequencies(rope.divisors.map(|id| weights.vector(id)));
        known.push(Rotations { rope, frequencies, table: Vec::new() });
        known.len() - 1
    });
    let Rotations { frequencies, table, .. } = &mut known[index];
    if table.is_empty() {
        for row in &batch.rows {
            table.extend(frequencies.iter().map(|&frequency| rope.rotation(frequency, row.position)));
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
        let size = batch.spanned();
        self.cache.reserve(size)?;
        self.states.reserve(size.states)?;
        self.rotations.iter_mut().for_each(|rotations| rotations.table.clear());
        self.batch = batch;
        self.next_op = 0;
        Ok(())
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let mut work = 0;
        while self.next_op < self.plan.ops.len() && !self.batch.rows.is_empty() {
            if work >= SLICE {
                waker.wake_by_ref();
                return Poll::Pending;
            }
            work += self.advance(self.plan.ops.len())?;
        }
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        let logits = &self.buffers[self.plan.logits];
        // SAFETY: `self` is borrowed exclusively for as long as the slice lives.
        unsafe { &mut logits.row_mut(output)[..logits.width] }
    }

    fn handover(&self) -> Vec<Vec<f32>> {
        self.plan.handover.iter().map(|&buffer| self.read(buffer)).collect()
    }

    fn copy_out(&mut self, slots: &[Slot]) -> Result<()> {
        self.copies = slots.iter().map(|&slot| Ok(self.regions(slot)?.concat())).collect::<Result<_>>()?;
        Ok(())
    }

    fn copies(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.copies)
    }

    fn copy_in(&mut self, slot: Slot, mut bytes: &[u8]) -> Result<()> {
        let regions = self.regions(slot)?;
        ensure_whole_copy(bytes.len() == regions.iter().map(|region| region.len()).sum())?;
        for region in regions {
            region.copy_from_slice(&bytes[..region.len()]);
            bytes = &bytes[region.len()..];
        }
        Ok(())
    }

    fn cache_bytes(&self) -> u64 {
        self.cache.bytes() + self.states.bytes()
    }
}
