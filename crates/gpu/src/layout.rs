//! The layout of a matrix on the GPU, and the repacking of GGUF rows into it.
//!
//! A row is a structure of arrays. Each array is a plane, and the planes of scales are aligned to 16 bytes. A
//! quantised row has these, with an entry for each sub-block of 32 weights, except in the last:
//!
//! ```text
//! nibbles     16 bytes: code i in the low half of byte i, and code 16 + i in the high half
//! other bits  8 bytes for two more bits, then 4 bytes for one more. Codes under four bits have only these.
//!             8-bit codes are plain bytes, 16 in each of two planes
//! sub-blocks  2 bytes: the scale, or in a super-block the integer sub-scales. 4 bytes for a scale and a min
//! blocks      4 bytes for each super-block: its scale as f32, or its scale and min as f16
//! ```
//!
//! Neighbouring threads therefore read neighbouring words. A row takes about as many bytes as in the file,
//! unless the format stores indexes into a grid, which are expanded. A row of floats has a plane for every 16
//! bytes of a sub-block.

use minnow_engine::{
    format::{BlockFormat, Float, FloatKind, Format, FormatVisitor, QuantShape, SUB_BLOCK, ScaleKind},
    weights::Weight,
};
use minnow_shaders::{FLOAT, QUANT, Shader};

/// The size of a `vec4u`, in which shaders read a matrix.
const VEC4_BYTES: usize = 16;

/// The layout of one matrix's rows.
#[derive(Clone, Copy)]
pub struct Layout {
    pub row_bytes: usize,
    pub is_quantised: bool,
    /// Whether f16 holds its codes or weights exactly.
    pub fits_f16: bool,
    pub has_min: bool,
    sub_blocks: usize,
    bits: usize,
    is_bf16: bool,
    format: Option<&'static Format>,
    /// Where the two planes of scales start in a row, in bytes.
    sub_block_plane: usize,
    block_plane: usize,
    /// Repacks a row into a zeroed slice, and returns whether its values are finite.
    pack: fn(&Self, &[u8], &mut [u8]) -> bool,
}

struct LayoutVisitor {
    sub_blocks: usize,
}

impl FormatVisitor for LayoutVisitor {
    type Output = Layout;

    fn float<F: Float>(self) -> Layout {
        Layout {
            row_bytes: self.sub_blocks * SUB_BLOCK * F::BYTES,
            is_quantised: false,
            fits_f16: F::KIND == FloatKind::F16,
            sub_blocks: self.sub_blocks,
            bits: 8 * F::BYTES,
            is_bf16: F::KIND == FloatKind::BF16,
            format: None,
            has_min: false,
            sub_block_plane: 0,
            block_plane: 0,
            pack: Layout::pack_floats::<F>,
        }
    }

    fn quant<B: BlockFormat>(self) -> Layout {
        const {
            let shape = B::FORMAT.shape;
            let block = shape.sub_blocks() * (4 * shape.bits + sub_block_entry_bytes(shape))
                + 4 * shape.has_sub_scales() as usize;
            assert!(block <= shape.loaded_bytes(), "memory is planned for less");
            assert!(matches!(shape.bits, 2..=6 | 8), "quant.wgsl has no planes for this width");
        };
        let shape = B::FORMAT.shape;
        let sub_block_plane = (self.sub_blocks * 4 * shape.bits).next_multiple_of(VEC4_BYTES);
        let block_plane =
            sub_block_plane + (self.sub_blocks * sub_block_entry_bytes(shape)).next_multiple_of(VEC4_BYTES);
        let block_bytes = if shape.has_sub_scales() { self.sub_blocks / shape.sub_blocks() * 4 } else { 0 };
        Layout {
            row_bytes: block_plane + block_bytes.next_multiple_of(VEC4_BYTES),
            is_quantised: true,
            fits_f16: true,
            sub_blocks: self.sub_blocks,
            bits: shape.bits,
            is_bf16: shape.scales == ScaleKind::BF16,
            format: Some(B::FORMAT),
            has_min: shape.has_min,
            sub_block_plane,
            block_plane,
            pack: Layout::pack_codes::<B>,
        }
    }
}

/// The size of an entry in the sub-block plane.
const fn sub_block_entry_bytes(shape: QuantShape) -> usize {
    if shape.has_min && !shape.has_sub_scales() { 4 } else { 2 }
}

impl Layout {
    pub fn of(weight: &Weight) -> Self {
        weight.kind.visit(LayoutVisitor { sub_blocks: weight.columns.div_ceil(SUB_BLOCK) })
    }

    /// Repacks a row of the file, and appends it to `out`. Returns whether its values are finite.
    pub fn pack(&self, row: &[u8], out: &mut Vec<u8>) -> bool {
        let start = out.len();
        out.resize(start + self.row_bytes, 0);
        (self.pack)(self, row, &mut out[start..])
    }

    fn pack_floats<F: Float>(&self, row: &[u8], out: &mut [u8]) -> bool {
        for (sub_block, bytes) in row.chunks(SUB_BLOCK * F::BYTES).enumerate() {
            for (plane, vector) in bytes.chunks(VEC4_BYTES).enumerate() {
                out[(plane * self.sub_blocks + sub_block) * VEC4_BYTES..][..vector.len()]
                    .copy_from_slice(vector);
            }
        }
        row.chunks_exact(F::BYTES).fold(true, |finite, bytes| finite & F::decode(bytes).is_finite())
    }

    fn pack_codes<B: BlockFormat>(&self, row: &[u8], out: &mut [u8]) -> bool {
        let mut put = |at: usize, bytes: &[u8]| out[at..at + bytes.len()].copy_from_slice(bytes);
        let format = B::FORMAT;
        let shape = B::FORMAT.shape;
        let mut finite = true;
        for (index, block) in row.chunks_exact(format.bytes).enumerate() {
            let scale_bits = format.scale_bits(block);
            finite &= format.are_finite(scale_bits);
            let scale_and_min = (u32::from(scale_bits[0]) | u32::from(scale_bits[1]) << 16).to_le_bytes();
            if shape.has_sub_scales() {
                let scales = if shape.has_min {
                    scale_and_min
                } else {
                    format.scale_to_f32(scale_bits[0]).to_le_bytes()
                };
                put(self.block_plane + 4 * index, &scales);
            }
            for within in 0..shape.sub_blocks() {
                let sub_block = (B::FORMAT.unpack)(block, within);
                let at = index * shape.sub_blocks() + within;
                let words = split_planes(shape.bits, sub_block.codes).map(u32::to_le_bytes);
                // A plane of n-bit fields has n words for each sub-block.
                let mut done = 0;
                for bits in plane_bits(shape.bits) {
                    put(4 * (self.sub_blocks * done + at * bits), words[done..done + bits].as_flattened());
                    done += bits;
                }
                let sub_scales = sub_block.sub_scale_bytes(shape);
                let entry = if shape.has_sub_scales() {
                    &sub_scales
                } else {
                    &scale_and_min[..sub_block_entry_bytes(shape)]
                };
                put(self.sub_block_plane + entry.len() * at, entry);
            }
        }
        finite
    }

    /// Adds the constants and functions that read this layout, as the shader's matrix number `slot`.
    pub fn include(&self, shader: &mut Shader, slot: usize) {
        shader
            .param_u32(format_args!("row_vec4s{slot}"), self.row_bytes / VEC4_BYTES)
            .param_u32(format_args!("sub_block_plane{slot}"), self.sub_block_plane / VEC4_BYTES)
            .param_u32(format_args!("block_plane{slot}"), self.block_plane / VEC4_BYTES)
            .constant(format_args!("BITS{slot}"), self.bits)
            .flag(format_args!("HAS_MIN{slot}"), self.has_min)
            .flag(
                format_args!("HAS_MIN_PER_HALF{slot}"),
                self.format.is_some_and(|format| format.shape.has_min_per_half()),
            )
            .flag(format_args!("IS_BF16{slot}"), self.is_bf16);
        if let Some(format @ Format { shape, .. }) = self.format {
            shader
                .constant(format_args!("VALUE_BITS{slot}"), shape.value_bits)
                .constant(format_args!("OFFSET{slot}"), shape.offset() as usize)
                .constant(format_args!("SUB_BLOCKS_PER_BLOCK{slot}"), shape.sub_blocks());
            let table = if shape.has_table() { format.table() } else { [0; 16] };
            let [a, b, c, d] = [0, 1, 2, 3].map(|word| u32::from_le_bytes(table.as_chunks().0[word]));
            shader.line(format_args!("const TABLE{slot} = vec4u({a}, {b}, {c}, {d});"));
        }
        shader.include_as(if self.is_quantised { QUANT } else { FLOAT }, slot);
    }
}

/// How many bits of a code each plane holds, lowest first. An unused plane has 0.
#[inline(always)]
const fn plane_bits(bits: usize) -> [usize; 3] {
    if bits == 8 { [4, 4, 0] } else { [bits & 4, bits & 2, bits & 1] }
}

/// Splits 32 codes, one in each byte, into bit planes. Returns the words of each plane in turn.
#[inline(always)]
fn split_planes(bits: usize, codes: [u32; 8]) -> [u32; 8] {
    if bits == 8 {
        return codes;
    }
    let mut words = [0; 8];
    let mut done = 0;
    for bits in plane_bits(bits) {
        for (index, word_of_codes) in codes.into_iter().enumerate() {
            let (word, shift) =
                if bits == 4 { (index % 4, index / 4 * 4) } else { (index * bits / 8, index * bits % 8) };
            words[done + word] |= ((word_of_codes >> done) & (((1 << bits) - 1) * 0x0101_0101)) << shift;
        }
        done += bits;
    }
    words
}
