//! Matmuls of one input with several weight matrices, as one parallel loop over their panels.
//!
//! input: `[rows, in]`; weights: `[out, in]`; output: `[rows, out]`. For quantised weights the input is first
//! quantised to int8, once for them all. Then a few rows (decode) take the matvec kernel, and more (prefill)
//! take the tiled kernels.

use std::{marker::PhantomData, ops::Range};

use minnow_engine::{
    Result,
    format::{BlockFormat, Float, Format, FormatVisitor, SUB_BLOCK},
};

use crate::{
    Isa, Pool,
    kernels::{
        PANEL, float_matmul, lookup,
        quant_matmul::{MatVec, STREAMS},
        quantize::{Quantize, TILE_ROWS, tiled_rows},
        tiling::{Kernels, QuantMatMul},
    },
    matrix::Matrix,
    memory::{Allocation, Rows},
};

/// Less work than this, in weights times rows, is not worth handing to another thread.
const GRAIN: usize = 48 << 10;

pub struct MatMul {
    isa: Isa,
    /// Whether the matvec reads several streams of weights: see [`Interleaving`](crate::Interleaving).
    pub interleaves: bool,
    /// The input as int8: in the usual form, and with its signs apart.
    quantised: [Allocation; 2],
    /// The [`lookup`] tables of the rows that are in no tile.
    input_tables: Allocation,
}

impl MatMul {
    pub fn new(isa: Isa) -> Result<Self> {
        let empty = || Allocation::zeroed(0);
        Ok(Self { isa, interleaves: true, quantised: [empty()?, empty()?], input_tables: empty()? })
    }

    /// Multiplies the first `rows` of `input` by each matrix, into its output.
    ///
    /// # Safety
    /// The input and the outputs are all different, and nothing else uses them meanwhile.
    pub unsafe fn run(
        &mut self,
        pool: &mut Pool,
        input: &Rows,
        rows: usize,
        matmuls: &[(&Matrix, &Rows)],
    ) -> Result<()> {
        let isa = self.isa;
        for (matrix, out) in matmuls {
            assert!(matrix.is_loaded(), "weights must be loaded");
            assert!(
                matrix.weight.columns == input.width && matrix.weight.rows == out.width,
                "shapes must agree"
            );
        }
        let mut is_needed = [false; 2];
        for kernels in matmuls.iter().filter_map(|(matrix, _)| matrix.weight.kind.visit(FindKernels)) {
            let sizes = kernels.sizes(&isa);
            let row_bytes = input.width / SUB_BLOCK * sizes.activations_bytes;
            is_needed[usize::from(sizes.moves_signs)] = true;
            self.quantised[usize::from(sizes.moves_signs)].reserve(rows as u64 * row_bytes as u64)?;
        }
        let quantised = &self.quantised;
        for moves_signs in [false, true].into_iter().filter(|&form| is_needed[usize::from(form)]) {
            // By tiles, whose rows share cache lines.
            pool.for_each(rows.div_ceil(TILE_ROWS), 4 / TILE_ROWS, &|tiles, _| {
                let out = quantised[usize::from(moves_signs)].start();
                for row in TILE_ROWS * tiles.start..rows.min(TILE_ROWS * tiles.end) {
                    // SAFETY: each row has its own parts of the room just reserved.
                    unsafe { isa.run(Quantize { values: input.row(row), row, rows, moves_signs, out }) };
                }
            });
        }
        #[cfg(target_arch = "wasm32")]
        if matmuls
            .iter()
            .filter_map(|(matrix, _)| matrix.weight.kind.format())
            .any(|format| lookup::is_used_for(format.shape))
        {
            let sub_blocks = tiled_rows(rows) * input.width / SUB_BLOCK..rows * input.width / SUB_BLOCK;
            self.input_tables.reserve((sub_blocks.len() * lookup::TABLES_BYTES) as u64)?;
            // SAFETY: such a shape takes the usual form of activations, and the room was just reserved.
            unsafe {
                isa.run(lookup::BuildTables {
                    input: quantised[0].start(),
                    sub_blocks,
                    out: self.input_tables.start(),
                })
            };
        }
        let input_tables = &self.input_tables;

        // A work unit is `streams` panels. Several threads already keep enough memory streams in flight, and
        // gain more from small units.
        let streams = match pool.active_threads() {
            _ if !self.interleaves && tiled_rows(rows) == 0 => 1,
            1 => STREAMS,
            _ => STREAMS / 2,
        };
        let units = |matrix: &Matrix| matrix.panels().div_ceil(streams);
        let count = matmuls.iter().map(|(matrix, _)| units(matrix)).sum();
        let grain = (GRAIN / (streams * PANEL * input.width)).div_ceil(rows).max(1);
        pool.for_each(count, grain, &|mut claimed, _| {
            for &(matrix, out) in matmuls {
                let own_units = claimed.start..claimed.end.min(units(matrix));
                if !own_units.is_empty() {
                    matrix.weight.kind.visit(MatMulTask {
                        isa,
                        matrix,
                        units: own_units,
                        streams,
                        input,
                        quantised,
                        input_tables,
                        rows,
                        out,
                    });
                }
                claimed =
                    claimed.start.saturating_sub(units(matrix))..claimed.end.saturating_sub(units(matrix));
            }
        });
        Ok(())
    }
}

/// Finds the kernels of a quantised type.
struct FindKernels;

impl FormatVisitor for FindKernels {
    type Output = Option<&'static Kernels>;

    fn float<F: Float>(self) -> Self::Output {
        None
    }

    fn quant<B: BlockFormat>(self) -> Self::Output {
        Some(&const { Kernels::of::<B::Quant>() })
    }
}

/// Some work units of one matmul, which no other thread has.
struct MatMulTask<'a> {
    isa: Isa,
    matrix: &'a Matrix,
    units: Range<usize>,
    /// The panels in a unit.
    streams: usize,
    input: &'a Rows,
    quantised: &'a [Allocation; 2],
    input_tables: &'a Allocation,
    rows: usize,
    out: &'a Rows,
}

impl MatMulTask<'_> {
    /// The units as adjacent panels.
    fn panels(&self) -> Range<usize> {
        self.streams * self.units.start..self.matrix.panels().min(self.streams * self.units.end)
    }

    fn out(&self, panel: usize) -> *mut f32 {
        self.out.at(0, self.rows).wrapping_add(panel * PANEL)
    }

    /// With too few rows for a tile, memory bandwidth is the limit. The matrix is then cut into `streams` parts,
    /// and a unit is one panel from each, so that each sequential stream continues into the next unit.
    fn matvecs(&self, format: &Format, kernels: &Kernels, input: *const u8, row_bytes: usize) {
        let panels = self.matrix.panels();
        let table = format.table();
        let blocks = self.blocks(format);
        let tables_bytes = self.input.width / SUB_BLOCK * lookup::TABLES_BYTES;
        let panel_step = panels.div_ceil(self.streams);
        for first in self.units.clone() {
            for row in 0..self.rows {
                // SAFETY: as in `multiply`; and no two units have a panel in common.
                unsafe {
                    let matvec = MatVec {
                        first: self.matrix.at(first..panels),
                        table,
                        panels: (panels - first).div_ceil(panel_step),
                        panel_step,
                        blocks,
                        input: input.add(row * row_bytes),
                        input_tables: self.input_tables.start().wrapping_add(row * tables_bytes),
                        out: self.out(first).add(row * self.out.stride),
                    };
                    (kernels.matvec)(&self.isa, &matvec);
                }
            }
        }
    }

    fn blocks(&self, format: &Format) -> usize {
        self.input.width / format.shape.block_size
    }

    #[inline(never)]
    fn multiply(&self, format: &Format, kernels: &Kernels) {
        let sizes = kernels.sizes(&self.isa);
        let input = self.quantised[usize::from(sizes.moves_signs)].start();
        if tiled_rows(self.rows) == 0 {
            return self.matvecs(
                format,
                kernels,
                input,
                self.input.width / SUB_BLOCK * sizes.activations_bytes,
            );
        }
        let matmul = QuantMatMul {
            format,
            weights: self.matrix.at(self.panels()),
            panels: self.panels().len(),
            readable_panels: self.matrix.panels() - self.panels().start,
            blocks: self.blocks(format),
            input,
            input_tables: self.input_tables.start(),
            rows: self.rows,
            out: self.out(self.panels().start),
            out_stride: self.out.stride,
        };
        // SAFETY: `run` has checked the shapes and quantised these rows on this instruction set, and the two
        // `at`s check the ranges.
        unsafe { matmul.run(&self.isa, kernels) }
    }
}

impl FormatVisitor for MatMulTask<'_> {
    type Output = ();

    fn float<F: Float>(self) {
        let panels = float_matmul::Panels {
            starts: &[self.matrix.at(self.panels())],
            panel_step: 0,
            piece_step: 0,
            panel_bytes: self.matrix.panel_bytes,
            count: self.panels().len(),
            pieces: 1,
            depth: self.input.width,
        };
        // SAFETY: `run` has checked the shapes, and the two `at`s check the ranges.
        unsafe {
            self.isa.run(float_matmul::FloatMatMul::<F> {
                panels,
                input: self.input.at(0, self.rows),
                input_stride: self.input.stride,
                rows: self.rows,
                out: self.out(self.panels().start),
                out_stride: self.out.stride,
                format: PhantomData,
            });
        }
    }

    fn quant<B: BlockFormat>(self) {
        self.multiply(B::FORMAT, &const { Kernels::of::<B::Quant>() });
    }
}
