//! Walks the plan, one operation at a time.

use std::task::{Poll, Waker};

use minnow_engine::{
    Result,
    backend::{Backend, Batch},
    plan::{BufferId, Op, Plan},
    rope::{self, Rope},
    try_filled,
    weights::WeightId,
};

use crate::{
    Isa, Pool,
    attention::{Attention, Task},
    cache::Cache,
    kernels::rowwise::{Add, Gate, Norm},
    matmul::MatMul,
    matrix::Matrix,
    memory::Rows,
    simd::MAX_LANES,
};

/// `poll` returns after about this many multiplications, so that the host can look for an abort.
const SLICE: u64 = 500_000_000;

/// Fewer rows than this are not worth handing to another thread.
const ROW_GRAIN: usize = 2;

enum Stored {
    Matrix(Matrix),
    /// Padded like a row.
    Vector(Vec<f32>),
}

struct Weights(Vec<Stored>);

impl Weights {
    fn matrix(&self, id: WeightId) -> &Matrix {
        match &self.0[id] {
            Stored::Matrix(matrix) => matrix,
            Stored::Vector(_) => unreachable!("the plan multiplies only by matrices"),
        }
    }

    fn vector(&self, id: WeightId) -> &[f32] {
        match &self.0[id] {
            Stored::Vector(values) => values,
            Stored::Matrix(_) => unreachable!("the plan scales only by vectors"),
        }
    }
}

/// The rotations of the batch's rows, which every layer with the same settings shares.
#[derive(Default)]
struct Rotations {
    rope: Option<Rope>,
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
    rotations: Rotations,
    batch: Batch,
    next_op: usize,
}

impl Cpu {
    pub fn new(plan: Plan, isa: Isa, pool: Pool) -> Result<Self> {
        let shapes: Vec<_> = plan.weights.iter().copied().filter(|weight| weight.is_matrix).collect();
        let mut matrices = Matrix::allocate_all(&shapes)?.into_iter();
        let mut weights = Vec::new();
        for weight in &plan.weights {
            weights.push(match weight.is_matrix.then(|| matrices.next()).flatten() {
                Some(matrix) => Stored::Matrix(matrix),
                None => Stored::Vector(try_filled(0.0, weight.columns.next_multiple_of(MAX_LANES))?),
            });
        }
        Ok(Self {
            isa,
            weights: Weights(weights),
            buffers: plan.buffers.iter().map(|&width| Rows::new(width)).collect::<Result<_>>()?,
            cache: Cache::new(&plan.caches),
            matmul: MatMul::new(isa)?,
            attention: Attention::new(isa, pool.threads())?,
            rotations: Rotations::default(),
            batch: Batch::default(),
            next_op: plan.ops.len(),
            pool,
            plan,
        })
    }

    /// Runs `body` on each row of `target`, with the row's index and the same row of `source`.
    fn for_rows(
        pool: &mut Pool,
        rows: usize,
        target: &Rows,
        source: &Rows,
        body: impl Fn(&mut [f32], &[f32]) + Sync,
    ) {
        assert!(!std::ptr::eq(target, source), "the buffers must differ");
        pool.for_each(rows, ROW_GRAIN, &|rows, _| {
            // SAFETY: each row goes to one thread, and the two buffers differ.
            rows.for_each(|row| unsafe { body(target.row_mut(row), source.row(row)) });
        });
    }

    /// Runs `body` on each row of `target`, without its padding.
    fn for_own_rows(pool: &mut Pool, rows: usize, target: &Rows, body: impl Fn(usize, &mut [f32]) + Sync) {
        pool.for_each(rows, ROW_GRAIN, &|rows, _| {
            // SAFETY: each row goes to one thread.
            rows.for_each(|row| body(row, unsafe { &mut target.row_mut(row)[..target.width] }));
        });
    }

    /// Runs the next operation, and any that fuse with it. Returns how many multiplications they took.
    fn advance(&mut self) -> Result<u64> {
        let op = self.plan.ops[self.next_op];
        let rows = self.batch.rows.len();
        if let Some(out) = op.writes() {
            self.buffers[out].reserve(rows)?;
        }
        let Self { isa, pool, weights, buffers, cache, batch, .. } = self;
        let isa = *isa;
        let mut work = 0;
        match op {
            Op::Embed { table, out } => Self::for_own_rows(pool, rows, &buffers[out], |row, out| {
                weights.matrix(table).decode_row(isa, batch.rows[row].token as usize, out);
            }),
            Op::Receive { index, out } => Self::for_own_rows(pool, rows, &buffers[out], |row, out| {
                out.copy_from_slice(&batch.inputs[index][row * out.len()..][..out.len()]);
            }),
            Op::Norm { input, norm, out } => {
                let (gains, width, epsilon) =
                    (weights.vector(norm.weight), buffers[input].width, norm.epsilon);
                Self::for_rows(pool, rows, &buffers[out], &buffers[input], |out, input| {
                    // SAFETY: this kernel works on slices.
                    unsafe { isa.run(Norm { input, gains, width, epsilon, out }) }
                });
            }
            Op::MatMul { input, .. } => return self.multiply(input),
            Op::Rope { buffer, head_size, rope } => {
                let table = self.rotations.of(rope, weights, batch);
                Self::for_own_rows(pool, rows, &buffers[buffer], |row, heads| {
                    let rotations = &table[row * rope.dimensions / 2..][..rope.dimensions / 2];
                    heads.chunks_exact_mut(head_size).for_each(|head| rope::rotate(head, rotations));
                });
            }
            Op::CacheWrite { cache: layer, key, value } => {
                // By heads, because the positions of a page share cache lines.
                let heads = cache.heads(layer).key_value;
                pool.for_each(heads, if rows > ROW_GRAIN { 1 } else { heads }, &|heads, _| {
                    for (head, (index, row)) in
                        heads.flat_map(|head| batch.rows.iter().enumerate().map(move |row| (head, row)))
                    {
                        let place = batch.locate(row.sequence, row.position as usize);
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
            Op::KeepOutputRows { buffers: kept } => {
                let outputs = batch.rows.iter().enumerate().filter(|(_, row)| row.wants_logits);
                for (to, (from, _)) in outputs.enumerate().filter(|(to, (from, _))| to != from) {
                    // SAFETY: no other thread is working, and the two rows differ.
                    kept.iter().for_each(|&id| unsafe {
                        buffers[id].row_mut(to).copy_from_slice(buffers[id].row(from))
                    });
                }
                batch.rows.retain(|row| row.wants_logits);
                self.rotations.table.clear();
            }
            Op::Attention { cache: layer, query, out } => {
                assert!(query != out, "the buffers must differ");
                // SAFETY: no other work is under way, and the buffers differ.
                unsafe {
                    self.attention.run(
                        pool,
                        &Task { cache, layer, batch, query: &buffers[query], out: &buffers[out] },
                    )?
                };
                // A float multiplication takes about four times as long as an integer one.
                work = batch
                    .rows
                    .iter()
                    .map(|row| 8 * u64::from(row.position) * buffers[query].width as u64)
                    .sum();
            }
            Op::GatedActivation { gate, up } => {
                // SAFETY: this kernel works on slices.
                Self::for_rows(pool, rows, &buffers[gate], &buffers[up], |gate, up| unsafe {
                    isa.run(Gate { gate, up })
                });
            }
            Op::Add { input, sum } => {
                // SAFETY: this kernel works on slices.
                Self::for_rows(pool, rows, &buffers[sum], &buffers[input], |sum, input| unsafe {
                    isa.run(Add { input, sum })
                });
            }
        }
        self.next_op += 1;
        Ok(work)
    }

    /// Runs the next products of `input` together, so that they share its quantisation and one barrier.
    fn multiply(&mut self, input: BufferId) -> Result<u64> {
        let rows = self.batch.rows.len();
        let mut group: Vec<(WeightId, BufferId)> = Vec::new();
        while let Some(&Op::MatMul { input: next, weight, out }) = self.plan.ops.get(self.next_op)
            && next == input
            && group.iter().all(|&(_, other)| other != out)
        {
            assert!(out != input, "the buffers must differ");
            self.buffers[out].reserve(rows)?;
            group.push((weight, out));
            self.next_op += 1;
        }
        let products: Vec<_> =
            group.iter().map(|&(weight, out)| (self.weights.matrix(weight), &self.buffers[out])).collect();
        // SAFETY: the buffers all differ, as just checked, and no other work is under way.
        unsafe { self.matmul.run(&mut self.pool, &self.buffers[input], rows, &products)? };
        Ok(products
            .iter()
            .map(|(matrix, _)| rows as u64 * matrix.weight.rows as u64 * matrix.weight.columns as u64)
            .sum())
    }
}

impl Rotations {
    fn of(&mut self, rope: Rope, weights: &Weights, batch: &Batch) -> &[[f32; 2]] {
        if self.rope.replace(rope) != Some(rope) {
            self.frequencies = rope.frequencies(rope.divisors.map(|id| weights.vector(id)));
            self.table.clear();
        }
        if self.table.is_empty() {
            for row in &batch.rows {
                self.table.extend(
                    self.frequencies.iter().map(|&frequency| rope::rotation(frequency, row.position)),
                );
            }
        }
        &self.table
    }
}

impl Backend for Cpu {
    fn load(&mut self, id: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        match &mut self.weights.0[id] {
            Stored::Matrix(matrix) => matrix.load(&mut self.pool, first_row, bytes),
            Stored::Vector(values) => self.plan.weights[id].decode_vector(bytes, values),
        }
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        self.next_op = self.plan.ops.len();
        self.cache.reserve(batch.pages_spanned())?;
        self.rotations.table.clear();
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
            work += self.advance()?;
        }
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        let logits = &self.buffers[self.plan.logits];
        // SAFETY: `self` is borrowed exclusively for as long as the slice lives.
        unsafe { &mut logits.row_mut(output)[..logits.width] }
    }

    fn cache_bytes(&self) -> u64 {
        self.cache.bytes()
    }
}
