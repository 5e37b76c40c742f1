//! Float matmul (GEMM), for F32, F16 and BF16 weights, and for attention's Q·Kᵀ and P·V.
//!
//! input: `[rows, depth]` of f32; each panel: `[depth][PANEL]`; out: `[rows, panels × PANEL]`. Depth is the
//! inner dimension, K, and a step is one index along it. Every output is summed in order of depth, whichever
//! tile computes it.

use std::{marker::PhantomData, mem::MaybeUninit};

use minnow_engine::format::{F32, Float, FloatKind};

use super::{MAX_TILE_ROWS, MAX_TILE_VECTORS, PANEL, SCRATCH_BYTES, Scratch};
use crate::simd::{Kernel, Simd};

/// # Safety
/// `at` has `LANES` readable values.
#[inline(always)]
unsafe fn load<S: Simd, F: Float>(simd: S, at: *const u8) -> S::V {
    // SAFETY: the caller's promise.
    unsafe {
        match F::KIND {
            FloatKind::F32 => simd.load(at),
            FloatKind::F16 => simd.load_f16(at),
            FloatKind::BF16 => simd.shl(simd.load_i16(at), 16),
        }
    }
}

/// Panels that need not be adjacent in memory, and whose depth may come in pieces, such as the pages of the
/// KV cache.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    /// Piece `p` of panel `c` is at `starts[c * panel_step + p * piece_step] + c * panel_bytes`.
    pub starts: &'a [*const u8],
    pub panel_step: usize,
    pub piece_step: usize,
    pub panel_bytes: usize,
    pub count: usize,
    pub pieces: usize,
    /// The depth of one piece.
    pub depth: usize,
}

impl Panels<'_> {
    /// The start of one piece of each panel that a tile covers. A tile that overhangs repeats the last panel.
    #[inline(always)]
    fn tile<S: Simd, F: Float>(
        &self,
        column: usize,
        vectors: usize,
        piece: usize,
    ) -> [*const u8; MAX_TILE_VECTORS] {
        let mut starts = [std::ptr::null(); MAX_TILE_VECTORS];
        for index in 0..(vectors * S::LANES).div_ceil(PANEL) {
            let panel = (column / PANEL + index).min(self.count - 1);
            let start = self.starts[panel * self.panel_step + piece * self.piece_step];
            starts[index] = start.wrapping_add(panel * self.panel_bytes + column % PANEL * F::BYTES);
        }
        starts
    }
}

/// # Safety
/// `starts` is from [`Panels::tile`], and `step` is inside the piece.
#[inline(always)]
unsafe fn load_step<S: Simd, F: Float>(
    simd: S,
    starts: &[*const u8; MAX_TILE_VECTORS],
    step: usize,
    vector: usize,
) -> S::V {
    let column = vector * S::LANES;
    // SAFETY: the caller's promise.
    unsafe { load::<S, F>(simd, starts[column / PANEL].add((step * PANEL + column % PANEL) * F::BYTES)) }
}

/// `out[row][column] = panels[column] · input[row]`.
///
/// The panels are readable, `input` has `rows` rows of their whole depth, and `out` has `rows` rows with
/// `count × PANEL` columns that no other thread uses.
pub struct FloatMatMul<'a, F> {
    pub panels: Panels<'a>,
    pub input: *const f32,
    pub input_stride: usize,
    pub rows: usize,
    pub out: *mut f32,
    pub out_stride: usize,
    pub format: PhantomData<F>,
}

impl<F> Clone for FloatMatMul<'_, F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<F> Copy for FloatMatMul<'_, F> {}

impl<F: Float> Kernel for FloatMatMul<'_, F> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(mut self, simd: S) {
        // SAFETY: each call takes the next of the caller's rows.
        unsafe {
            let tile_rows = S::FLOAT_TILE.rows;
            if self.rows >= 2 * tile_rows {
                simd.enter(Converted(self.take_rows(self.rows - self.rows % tile_rows)));
            }
            while self.rows > 0 {
                match self.rows {
                    1 => simd.enter(Direct::<F, 1>(self.take_rows(1))),
                    2 | 4 => simd.enter(Direct::<F, 2>(self.take_rows(2))),
                    _ => simd.enter(Direct::<F, 3>(self.take_rows(3))),
                }
            }
        }
    }
}

type Sums<S> = [[<S as Simd>::V; MAX_TILE_VECTORS]; MAX_TILE_ROWS];

impl<F> FloatMatMul<'_, F> {
    fn take_rows(&mut self, rows: usize) -> Self {
        let taken = Self { rows, ..*self };
        self.rows -= rows;
        self.input = self.input.wrapping_add(rows * self.input_stride);
        self.out = self.out.wrapping_add(rows * self.out_stride);
        taken
    }

    /// Where a vector of a tile goes, unless it overhangs.
    #[inline(always)]
    fn output<S: Simd>(&self, row: usize, column: usize, vector: usize) -> Option<*mut f32> {
        let column = column + vector * S::LANES;
        (column < self.panels.count * PANEL).then(|| self.out.wrapping_add(row * self.out_stride + column))
    }
}

/// A matmul of `ROWS` rows, which converts the panels to f32 as it reads them.
struct Direct<'a, F, const ROWS: usize>(FloatMatMul<'a, F>);

/// The width of a [`Direct`] tile. Few rows leave registers for more vectors.
const fn direct_vectors<S: Simd>(rows: usize) -> usize {
    if rows <= 2 { MAX_TILE_VECTORS } else { S::FLOAT_TILE.vectors }
}

impl<F: Float, const ROWS: usize> Kernel for Direct<'_, F, ROWS> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let FloatMatMul { panels, input, input_stride, .. } = self.0;
        let vectors = const { direct_vectors::<S>(ROWS) };
        for column in (0..panels.count * PANEL).step_by(vectors * S::LANES) {
            let mut sums: Sums<S> = [[simd.splat(0); _]; _];
            // SAFETY: steps stay inside their piece and their rows, and stores inside the output.
            unsafe {
                for piece in 0..panels.pieces {
                    let starts = panels.tile::<S, F>(column, vectors, piece);
                    let input = input.add(piece * panels.depth);
                    for step in 0..panels.depth {
                        unroll!(4, vector in direct_vectors::<S>(ROWS) => {
                            let values = load_step::<S, F>(simd, &starts, step, vector);
                            for row in 0..ROWS {
                                let factor = simd.splat_f32(*input.add(row * input_stride + step));
                                sums[row][vector] = simd.mul_add(values, factor, sums[row][vector]);
                            }
                        });
                    }
                }
                for row in 0..ROWS {
                    for vector in 0..vectors {
                        if let Some(out) = self.0.output::<S>(row, column, vector) {
                            simd.store(out, sums[row][vector]);
                        }
                    }
                }
            }
        }
    }
}

/// A matmul of whole tiles of rows, which share one conversion of the panels to f32.
struct Converted<'a, F>(FloatMatMul<'a, F>);

impl<F: Float> Kernel for Converted<'_, F> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let FloatMatMul { panels, input, input_stride, rows, out, out_stride, .. } = self.0;
        let vectors = S::FLOAT_TILE.vectors;
        let capacity = SCRATCH_BYTES / (vectors * size_of::<S::V>());
        let mut scratch = MaybeUninit::<Scratch>::uninit();
        let converted = scratch.as_mut_ptr().cast::<S::V>();
        for column in (0..panels.count * PANEL).step_by(vectors * S::LANES) {
            let mut first = 0;
            let mut filled = 0;
            for piece in 0..panels.pieces {
                let starts = panels.tile::<S, F>(column, vectors, piece);
                let mut done = 0;
                while done < panels.depth {
                    let steps = (panels.depth - done).min(capacity - filled);
                    for step in 0..steps {
                        unroll!(4, vector in S::FLOAT_TILE.vectors => {
                            // SAFETY: the step is inside its piece, and the scratch is not yet full.
                            unsafe {
                                let values = load_step::<S, F>(simd, &starts, done + step, vector);
                                converted.add((filled + step) * vectors + vector).write(values);
                            }
                        });
                    }
                    done += steps;
                    filled += steps;
                    if filled == capacity || first + filled == panels.pieces * panels.depth {
                        let matmul = FloatMatMul {
                            panels,
                            input,
                            input_stride,
                            rows,
                            out,
                            out_stride,
                            format: PhantomData,
                        };
                        // SAFETY: the scratch holds steps `first..first + filled` of the caller's matmul.
                        unsafe {
                            simd.enter(Tiles {
                                matmul,
                                column,
                                converted: converted.cast(),
                                first,
                                steps: filled,
                            })
                        };
                        first += filled;
                        filled = 0;
                    }
                }
            }
        }
    }
}

/// The micro-kernel: accumulates some converted steps of a tile's columns into every row.
struct Tiles<'a> {
    matmul: FloatMatMul<'a, F32>,
    column: usize,
    converted: *const u8,
    first: usize,
    steps: usize,
}

impl Kernel for Tiles<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let Self { matmul, column, converted, first, steps } = self;
        let tile = S::FLOAT_TILE;
        for first_row in (0..matmul.rows).step_by(tile.rows) {
            let mut sums: Sums<S> = [[simd.splat(0); _]; _];
            // SAFETY: `Converted` gives whole tiles of the caller's rows, and has filled these steps.
            unsafe {
                for row in 0..tile.rows {
                    for vector in 0..tile.vectors {
                        if let Some(out) =
                            matmul.output::<S>(first_row + row, column, vector).filter(|_| first > 0)
                        {
                            sums[row][vector] = simd.load(out);
                        }
                    }
                }
                let input = matmul.input.add(first_row * matmul.input_stride + first);
                for step in 0..steps {
                    for row in 0..tile.rows {
                        let factor = simd.splat_f32(*input.add(row * matmul.input_stride + step));
                        for vector in 0..tile.vectors {
                            let values = converted.cast::<S::V>().add(step * tile.vectors + vector).read();
                            sums[row][vector] = simd.mul_add(values, factor, sums[row][vector]);
                        }
                    }
                }
                for row in 0..tile.rows {
                    for vector in 0..tile.vectors {
                        if let Some(out) = matmul.output::<S>(first_row + row, column, vector) {
                            simd.store(out, sums[row][vector]);
                        }
                    }
                }
            }
        }
    }
}
