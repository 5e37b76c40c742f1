//! Shares out the products of one input with several matrices, as one parallel loop.

use std::{marker::PhantomData, ops::Range};

use minnow_engine::{
    Result,
    format::{Float, FormatVisitor, PART, Quant},
};

use crate::{
    Isa, Pool,
    kernels::{
        PANEL, float, quant,
        quantize::{ActivationsBytes, Quantize},
    },
    matrix::Matrix,
    memory::{Allocation, Rows},
};

/// Less work than this, in weights times rows, is not worth handing to another thread.
const GRAIN: usize = 48 << 10;

/// Threads take panels in pairs, which is the most that one integer tile covers.
const UNIT: usize = 2;

pub struct MatMul {
    isa: Isa,
    quantised: Allocation,
}

impl MatMul {
    pub fn new(isa: Isa) -> Result<Self> {
        Ok(Self { isa, quantised: Allocation::zeroed(0)? })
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
        products: &[(&Matrix, &Rows)],
    ) -> Result<()> {
        let isa = self.isa;
        for (matrix, out) in products {
            assert!(matrix.is_loaded(), "weights must be loaded");
            assert!(
                matrix.weight.columns == input.width && matrix.weight.rows == out.width,
                "shapes must agree"
            );
        }
        if products.iter().any(|(matrix, _)| matrix.weight.kind.block().0 > 1) {
            // SAFETY: this kernel only gives a size.
            let row_bytes = input.width / PART * unsafe { isa.run(ActivationsBytes) };
            self.quantised.reserve(rows as u64 * row_bytes as u64)?;
            let quantised = &self.quantised;
            pool.for_each(rows, 2, &|rows, _| {
                for row in rows {
                    // SAFETY: each row has its own part of the room just reserved.
                    unsafe {
                        isa.run(Quantize {
                            values: input.row(row),
                            out: quantised.start().add(row * row_bytes),
                        })
                    };
                }
            });
        }

        let units = |matrix: &Matrix| matrix.panels().div_ceil(UNIT);
        let count = products.iter().map(|(matrix, _)| units(matrix)).sum();
        let grain = (GRAIN / (UNIT * PANEL * input.width)).div_ceil(rows).max(1);
        let quantised = &self.quantised;
        pool.for_each(count, grain, &|mut share, _| {
            for &(matrix, out) in products {
                let panels = UNIT * share.start..matrix.panels().min(UNIT * share.end);
                if !panels.is_empty() {
                    matrix.weight.kind.visit(Share { isa, matrix, panels, input, quantised, rows, out });
                }
                share = share.start.saturating_sub(units(matrix))..share.end.saturating_sub(units(matrix));
            }
        });
        Ok(())
    }
}

/// Some panels of one product, which no other thread has.
struct Share<'a> {
    isa: Isa,
    matrix: &'a Matrix,
    panels: Range<usize>,
    input: &'a Rows,
    quantised: &'a Allocation,
    rows: usize,
    out: &'a Rows,
}

impl Share<'_> {
    fn out(&self) -> *mut f32 {
        self.out.at(0, self.rows).wrapping_add(self.panels.start * PANEL)
    }
}

impl FormatVisitor for Share<'_> {
    type Output = ();

    fn float<F: Float>(self) {
        let panels = float::Panels {
            starts: &[self.matrix.at(self.panels.clone())],
            panel_step: 0,
            piece_step: 0,
            panel_bytes: self.matrix.panel_bytes,
            count: self.panels.len(),
            pieces: 1,
            depth: self.input.width,
        };
        // SAFETY: `run` has checked the shapes, and the two `at`s check the ranges.
        unsafe {
            self.isa.run(float::Product::<F> {
                panels,
                input: self.input.at(0, self.rows),
                input_stride: self.input.stride,
                rows: self.rows,
                out: self.out(),
                out_stride: self.out.stride,
                format: PhantomData,
            });
        }
    }

    fn quant<Q: Quant>(self) {
        // SAFETY: as for floats; and `run` has quantised these rows on this instruction set.
        unsafe {
            self.isa.run(quant::Product::<Q> {
                weights: self.matrix.at(self.panels.clone()),
                panels: self.panels.len(),
                blocks: self.input.width / (Q::PARTS * PART),
                input: self.quantised.start(),
                rows: self.rows,
                out: self.out(),
                out_stride: self.out.stride,
                format: PhantomData,
            });
        }
    }
}
