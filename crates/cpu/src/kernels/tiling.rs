//! Cache blocking for the quantised matmul: unpacks a strip of weights into the L1 cache, and runs every tile
//! of rows over it. It calls the kernels through function pointers, so one copy serves every shape and
//! instruction set.

use std::mem::MaybeUninit;

use minnow_engine::format::{Format, Quant};

use super::{
    PANEL, SCRATCH_BYTES, Scratch,
    layout::Layout,
    lookup,
    quant_matmul::{ForShape, MatVec, Measure, Sizes, TILE_VECTORS, Tiles, Unpack},
    quantize::{TILE_ROWS, tiled_rows},
};
use crate::{Isa, simd::Kernel};

/// The kernels for one `QuantShape`. Each work type states what its pointers must cover.
pub struct Kernels {
    measure: unsafe fn(&Isa, &Measure) -> Sizes,
    pub matvec: unsafe fn(&Isa, &MatVec),
    unpack: unsafe fn(&Isa, &Unpack),
    tiles: unsafe fn(&Isa, &Tiles),
}

impl Kernels {
    pub const fn of<Q: Quant>() -> Self {
        unsafe fn run<Q, Work, Output>(isa: &Isa, work: &Work) -> Output
        where
            for<'a> ForShape<'a, Q, Work>: Kernel<Output = Output>,
        {
            // SAFETY: the caller's promise.
            unsafe { isa.run(ForShape::<Q, Work>::new(work)) }
        }
        Self {
            measure: run::<Q::Unpacked, _, _>,
            matvec: run::<Q, _, _>,
            unpack: run::<Q, _, _>,
            tiles: run::<Q::Unpacked, _, _>,
        }
    }

    pub fn sizes(&self, isa: &Isa) -> Sizes {
        // SAFETY: this kernel only gives sizes.
        unsafe { (self.measure)(isa, &Measure) }
    }
}

/// `out[row][column] = weights[column] · input[row]`, for `panels × PANEL` columns.
pub struct QuantMatMul<'a> {
    pub format: &'a Format,
    pub weights: *const u8,
    pub panels: usize,
    /// The matrix has this many from `weights` on. The thread will probably go on to the next of them.
    pub readable_panels: usize,
    pub blocks: usize,
    pub input: *const u8,
    /// The [`lookup`] tables of the rows that are in no tile, if the shape uses them.
    pub input_tables: *const u8,
    pub rows: usize,
    pub out: *mut f32,
    pub out_stride: usize,
}

impl QuantMatMul<'_> {
    /// # Safety
    /// The kernels are those of the format's shape. `weights` has that many packed panels of `blocks` blocks.
    /// `input` has `rows` rows, some of them tiled, of activations to match, made on this instruction set. `out` has `rows` rows,
    /// whose columns no other thread uses.
    pub unsafe fn run(self, isa: &Isa, kernels: &Kernels) {
        let Self {
            format,
            weights,
            panels,
            readable_panels,
            blocks,
            input,
            input_tables,
            rows,
            out,
            out_stride,
        } = self;
        let Sizes { lanes, activations_bytes, unpacked_bytes, .. } = kernels.sizes(isa);
        let block_bytes = Layout::of(format.shape).block_bytes;
        let sub_blocks_per_block = format.shape.sub_blocks();
        let panel_bytes = blocks * block_bytes;
        let sub_blocks = blocks * sub_blocks_per_block;
        let table = format.table();
        let tiled_rows = tiled_rows(rows);
        let panels_at_once = (TILE_VECTORS * lanes).div_ceil(PANEL);
        let blocks_at_once = SCRATCH_BYTES / (sub_blocks_per_block * unpacked_bytes);
        let mut scratch = MaybeUninit::<Scratch>::uninit();
        let unpacked = scratch.as_mut_ptr().cast::<u8>();

        for first_panel in (0..panels).step_by(panels_at_once) {
            let end_panel = panels.min(first_panel + panels_at_once);
            let upcoming_panels = (readable_panels - end_panel).min(panels_at_once);
            let mut upcoming = weights.wrapping_add(end_panel.min(readable_panels - 1) * panel_bytes);
            let strips = ((end_panel - first_panel) * PANEL).div_ceil(TILE_VECTORS * lanes);
            let turns_per_block = sub_blocks_per_block * (tiled_rows / TILE_ROWS);
            let upcoming_step = upcoming_panels * block_bytes / (strips * turns_per_block);
            for first_column in (first_panel * PANEL..end_panel * PANEL).step_by(TILE_VECTORS * lanes) {
                // A tile that overhangs the last panel repeats the last vector.
                let columns = std::array::from_fn(|vector| {
                    (first_column + vector * lanes).min(end_panel * PANEL - lanes)
                });
                for first_block in (0..blocks).step_by(blocks_at_once) {
                    let blocks = blocks_at_once.min(blocks - first_block);
                    // SAFETY: all of these stay inside the caller's ranges, and the scratch holds `blocks`.
                    unsafe {
                        let weights = weights.add(first_block * block_bytes);
                        (kernels.unpack)(
                            isa,
                            &Unpack { weights, table, panel_bytes, columns, blocks, unpacked },
                        );
                        let tiles = Tiles {
                            unpacked,
                            sub_blocks: blocks * sub_blocks_per_block,
                            input: input
                                .add(first_block * sub_blocks_per_block * TILE_ROWS * activations_bytes),
                            row_sub_blocks: sub_blocks,
                            rows: tiled_rows,
                            out,
                            out_stride,
                            columns,
                            accumulates: first_block > 0,
                            upcoming,
                            upcoming_step,
                        };
                        (kernels.tiles)(isa, &tiles);
                        upcoming = upcoming.add(blocks * turns_per_block * upcoming_step);
                    }
                }
            }
            for row in tiled_rows..rows {
                // SAFETY: these panels and this row are the caller's.
                unsafe {
                    let matvec = MatVec {
                        first: weights.add(first_panel * panel_bytes),
                        table,
                        panels: end_panel - first_panel,
                        panel_step: 1,
                        blocks,
                        input: input.add(row * sub_blocks * activations_bytes),
                        input_tables: input_tables
                            .wrapping_add((row - tiled_rows) * sub_blocks * lookup::TABLES_BYTES),
                        out: out.add(row * out_stride + first_panel * PANEL),
                    };
                    (kernels.matvec)(isa, &matvec);
                }
            }
        }
    }
}
