//! Weight matrices, repacked as they load into panels of [`PANEL`] interleaved rows.
//!
//! A float matrix `[rows, columns]` becomes `[rows / PANEL][columns][PANEL]`. For quantised panels, see
//! [`layout`].

use std::{
    ops::Range,
    slice,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use minnow_engine::{
    Result, ensure,
    format::{BlockFormat, Float, FloatKind, FormatVisitor},
    weights::{Weight, ensure_finite},
};

use crate::{
    Pool,
    kernels::{
        PANEL,
        layout::{self, Layout},
    },
    memory::Allocation,
};

/// Matrices share allocations of up to this size: large enough for huge pages, and far below the
/// 2 GiB at which one allocation stops in wasm.
const SLAB_BYTES: u64 = 256 << 20;

pub struct Matrix {
    pub weight: Weight,
    pub panel_bytes: usize,
    slab: Arc<Allocation>,
    offset: usize,
    /// Rows are loaded in order, and a matrix is used only when it has them all.
    loaded_rows: usize,
}

fn panel_bytes(weight: &Weight) -> usize {
    let (weights, bytes) = weight.kind.block();
    let block_bytes =
        weight.kind.format().map_or(PANEL * bytes, |format| Layout::of(format.shape).block_bytes);
    weight.columns / weights * block_bytes
}

fn packed_bytes(weight: &Weight) -> u64 {
    (panel_bytes(weight) as u64 * weight.rows.div_ceil(PANEL) as u64).next_multiple_of(64)
}

impl Matrix {
    pub fn allocate_all(mut weights: &[Weight]) -> Result<Vec<Self>> {
        let total: u64 = weights.iter().map(packed_bytes).sum();
        ensure!(
            usize::try_from(total).is_ok(),
            OutOfMemory,
            "the weights need {} MB, and WebAssembly can address only 4 GiB; use the GPU, or a smaller file",
            total.div_ceil(1_000_000)
        );
        let mut matrices = Vec::new();
        while !weights.is_empty() {
            let mut count = 0;
            let mut bytes = 0;
            while let Some(next) = weights.get(count).map(packed_bytes)
                && (count == 0 || bytes + next <= SLAB_BYTES)
            {
                count += 1;
                bytes += next;
            }
            let slab = Arc::new(Allocation::uninitialised(bytes)?);
            let mut offset = 0;
            for &weight in &weights[..count] {
                let panel_bytes = panel_bytes(&weight);
                matrices.push(Self { weight, panel_bytes, slab: Arc::clone(&slab), offset, loaded_rows: 0 });
                offset += packed_bytes(&weight) as usize;
            }
            weights = &weights[count..];
        }
        Ok(matrices)
    }

    /// A view of some whole panels of a loaded matrix, such as one MoE expert.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(self.is_loaded() && rows.end <= self.weight.rows, "the rows must be loaded");
        assert!(rows.start.is_multiple_of(PANEL), "the rows must start a panel");
        Self {
            weight: Weight { rows: rows.len(), ..self.weight },
            slab: Arc::clone(&self.slab),
            offset: self.offset + rows.start / PANEL * self.panel_bytes,
            loaded_rows: rows.len(),
            ..*self
        }
    }

    pub fn panels(&self) -> usize {
        self.weight.rows.div_ceil(PANEL)
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded_rows == self.weight.rows
    }

    /// The start of some panels, after checking that they exist.
    pub fn at(&self, panels: Range<usize>) -> *mut u8 {
        assert!(
            panels.start <= panels.end && panels.end <= self.panels(),
            "panels must be inside the matrix"
        );
        self.slab.start().wrapping_add(self.offset + panels.start * self.panel_bytes)
    }

    /// Repacks the next rows from the file. Training starts again from the first, with new values.
    pub fn load(&mut self, pool: &mut Pool, first_row: usize, bytes: &[u8]) -> Result<()> {
        let row_bytes = self.weight.row_bytes();
        let end = first_row + bytes.len() / row_bytes;
        ensure!(
            [0, self.loaded_rows].contains(&first_row)
                && first_row.is_multiple_of(PANEL)
                && end <= self.weight.rows,
            Internal,
            "weights arrived out of order"
        );
        let finite = AtomicBool::new(true);
        pool.for_each((end - first_row).div_ceil(PANEL), 1, &|panels, _| {
            for (rows, panel) in bytes.chunks(PANEL * row_bytes).skip(panels.start).zip(panels) {
                let panel = first_row / PANEL + panel;
                let start = self.at(panel..panel + 1);
                // SAFETY: the panel is inside the slab, and only this thread has it. The zeros
                // initialise it, and are the weights of rows past the end.
                let panel = unsafe {
                    start.write_bytes(0, self.panel_bytes);
                    slice::from_raw_parts_mut(start, self.panel_bytes)
                };
                if !self.weight.kind.visit(Pack { rows, row_bytes, panel }) {
                    finite.store(false, Relaxed);
                }
            }
        });
        ensure_finite(finite.into_inner())?;
        self.loaded_rows = end;
        Ok(())
    }

    /// Dequantises one row, for an embedding lookup.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        struct Decode<'a>(&'a [u8], usize, &'a mut [f32]);
        impl FormatVisitor for Decode<'_> {
            type Output = ();
            fn float<F: Float>(self) {
                let Self(panel, row, out) = self;
                for (out, step) in out.iter_mut().zip(panel.chunks_exact(PANEL * F::BYTES)) {
                    *out = F::decode(&step[row * F::BYTES..]);
                }
            }
            fn quant<B: BlockFormat>(self) {
                layout::decode_row(B::FORMAT, self.0, self.1, self.2);
            }
        }
        assert!(self.is_loaded(), "weights must be loaded");
        // SAFETY: a loaded panel is initialised, and only `load` writes it again.
        let panel = unsafe { slice::from_raw_parts(self.at(row / PANEL..row / PANEL + 1), self.panel_bytes) };
        self.weight.kind.visit(Decode(panel, row % PANEL, &mut out[..self.weight.columns]));
    }
}

/// Interleaves up to `PANEL` rows into a panel. Returns whether their values are all finite.
struct Pack<'a> {
    rows: &'a [u8],
    row_bytes: usize,
    panel: &'a mut [u8],
}

impl FormatVisitor for Pack<'_> {
    type Output = bool;

    fn float<F: Float>(self) -> bool {
        let exponent: u16 = if F::KIND == FloatKind::F16 { 0x7c00 } else { 0x7f80 };
        let mut finite = true;
        for (row, values) in self.rows.chunks_exact(self.row_bytes).enumerate().take(PANEL) {
            for (value, step) in
                values.chunks_exact(F::BYTES).zip(self.panel.chunks_exact_mut(PANEL * F::BYTES))
            {
                step[row * F::BYTES..][..F::BYTES].copy_from_slice(value);
                finite &=
                    u16::from_le_bytes([value[F::BYTES - 2], value[F::BYTES - 1]]) & exponent != exponent;
            }
        }
        finite
    }

    fn quant<B: BlockFormat>(self) -> bool {
        self.blocks(layout::pack_row::<B>)
    }
}

impl Pack<'_> {
    #[inline(never)]
    fn blocks(self, pack_row: fn(&[u8], &mut [u8], usize) -> bool) -> bool {
        let rows = self.rows.chunks_exact(self.row_bytes).enumerate();
        rows.fold(true, |finite, (row, source)| finite & pack_row(source, self.panel, row))
    }
}
