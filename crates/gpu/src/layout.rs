//! The layout of a matrix on the GPU, and the repacking of GGUF rows into it.
//!
//! A matrix is a series of panels of four rows, which a thread multiplies together. A panel is a structure of
//! arrays. Each array is a plane, with an entry for each sub-block of 32 weights, and each entry has the four
//! rows side by side. Neighbouring threads therefore read neighbouring 16 bytes. A quantised panel has:
//!
//! ```text
//! codes       a plane of one word for each bit of a code. Four planes hold the low nibbles: code i in the low
//!             half of byte i, and code 16 + i in the high half. Two planes hold two more bits, and one holds
//!             one more. 8-bit codes are plain bytes
//! sub-blocks  2 bytes a row: the sub-scales, or in a shape that has none each block's scale. 4 for a scale
//!             and a min
//! blocks      4 bytes a row for each super-block: its scale as f32, or its scale and min as f16
//! factors     an f32 for each row, which multiplies all of its weights
//! ```
//!
//! A row takes about as many bytes as in the file, unless the format stores indexes into a grid or digits in
//! base 3, which are expanded. A panel of floats has a plane for each word of a sub-block.

use minnow_engine::{
    format::{BlockFormat, Float, FloatKind, Format, FormatVisitor, QuantShape, SUB_BLOCK, ScaleKind},
    weights::Weight,
};
use minnow_shaders::{FLOAT, MATRIX, QUANT, Shader};

pub const PANEL_ROWS: usize = 4;

/// The size of a `vec4u`, in which shaders read a matrix.
const VEC4_BYTES: usize = 16;

/// Multiplying by 2¹⁰ makes every subnormal f16 normal.
const BOOST_BITS: u16 = 10;
/// The bits of 64.0, the least f16 that this would overflow.
const MIN_UNBOOSTED: u16 = 0x5400;
const F16_SIGN: u16 = 0x8000;

/// The layout of one matrix's panels.
#[derive(Clone, Copy)]
pub struct Layout {
    pub panel_bytes: usize,
    sub_blocks: usize,
    bits: usize,
    is_bf16: bool,
    format: Option<&'static Format>,
    /// Where the two planes of scales start in a panel, in bytes.
    sub_block_plane: usize,
    block_plane: usize,
    /// Repacks a row into a zeroed panel, as the row with that index. Returns whether its values are finite.
    pack_row: fn(&Self, &[u8], usize, &mut [u8]) -> bool,
}

struct LayoutVisitor {
    sub_blocks: usize,
}

impl FormatVisitor for LayoutVisitor {
    type Output = Layout;

    fn float<F: Float>(self) -> Layout {
        Layout {
            panel_bytes: PANEL_ROWS * self.sub_blocks * SUB_BLOCK * F::BYTES,
            sub_blocks: self.sub_blocks,
            bits: 8 * F::BYTES,
            is_bf16: F::KIND == FloatKind::BF16,
            format: None,
            sub_block_plane: 0,
            block_plane: 0,
            pack_row: Layout::pack_floats::<F>,
        }
    }

    fn quant<B: BlockFormat>(self) -> Layout {
        const {
            let shape = B::FORMAT.shape;
            let block = 4 * shape.bits * shape.sub_blocks()
                + sub_block_plane_bytes(shape)
                + 4 * shape.has_sub_scales() as usize;
            assert!(block <= shape.loaded_bytes(), "memory is planned for less");
            assert!(matches!(shape.bits, 1..=6 | 8), "quant.wgsl has no planes for this width");
        };
        let shape = B::FORMAT.shape;
        let sub_block_plane = self.sub_blocks * shape.bits * VEC4_BYTES;
        let blocks = self.sub_blocks / shape.sub_blocks();
        let block_plane = sub_block_plane
            + (blocks * PANEL_ROWS * sub_block_plane_bytes(shape)).next_multiple_of(VEC4_BYTES);
        let super_blocks = if shape.has_sub_scales() { blocks } else { 0 };
        Layout {
            panel_bytes: block_plane + (super_blocks + 1) * VEC4_BYTES,
            sub_blocks: self.sub_blocks,
            bits: shape.bits,
            is_bf16: shape.scales == ScaleKind::BF16,
            format: Some(B::FORMAT),
            sub_block_plane,
            block_plane,
            pack_row: Layout::pack_codes::<B>,
        }
    }
}

/// What one block of one row takes in the sub-block plane.
const fn sub_block_plane_bytes(shape: QuantShape) -> usize {
    2 * if shape.has_sub_scale_bytes() { shape.sub_blocks() } else { 1 + shape.has_min as usize }
}

/// Multiplies an f16 under 64 by 2¹⁰, exactly.
fn boost(bits: u16) -> u16 {
    let magnitude = bits & !F16_SIGN;
    let boosted = match magnitude {
        0 => 0,
        // A subnormal's leading one becomes the implicit bit, which adds one to the exponent.
        1..0x400 => (magnitude << (10 - magnitude.ilog2())) + ((magnitude.ilog2() as u16) << 10),
        _ => magnitude + (BOOST_BITS << 10),
    };
    bits & F16_SIGN | boosted
}

impl Layout {
    pub fn of(weight: &Weight) -> Self {
        weight.kind.visit(LayoutVisitor { sub_blocks: weight.columns.div_ceil(SUB_BLOCK) })
    }

    /// Repacks rows of the file, which start a panel, into `out`. Returns whether their values are finite.
    pub fn pack(&self, rows: &[u8], row_bytes: usize, out: &mut Vec<u8>) -> bool {
        out.clear();
        out.resize(rows.len().div_ceil(PANEL_ROWS * row_bytes) * self.panel_bytes, 0);
        rows.chunks_exact(row_bytes).enumerate().all(|(index, row)| {
            let panel = &mut out[index / PANEL_ROWS * self.panel_bytes..][..self.panel_bytes];
            (self.pack_row)(self, row, index % PANEL_ROWS, panel)
        })
    }

    /// Where a row's word of a plane of codes or floats is in a panel.
    fn word_offset(&self, plane: usize, sub_block: usize, row: usize) -> usize {
        (plane * self.sub_blocks + sub_block) * VEC4_BYTES + 4 * row
    }

    fn pack_floats<F: Float>(&self, bytes: &[u8], row: usize, panel: &mut [u8]) -> bool {
        for (sub_block, weights) in bytes.chunks(SUB_BLOCK * F::BYTES).enumerate() {
            let (words, rest) = weights.as_chunks::<4>();
            for (plane, word) in words.iter().enumerate() {
                panel[self.word_offset(plane, sub_block, row)..][..4].copy_from_slice(word);
            }
            if !rest.is_empty() {
                panel[self.word_offset(words.len(), sub_block, row)..][..rest.len()].copy_from_slice(rest);
            }
        }
        bytes.chunks_exact(F::BYTES).fold(true, |finite, bytes| finite & F::decode(bytes).is_finite())
    }

    fn pack_codes<B: BlockFormat>(&self, bytes: &[u8], row: usize, panel: &mut [u8]) -> bool {
        let mut put = |at: usize, bytes: &[u8]| panel[at..at + bytes.len()].copy_from_slice(bytes);
        let format = B::FORMAT;
        let shape = B::FORMAT.shape;
        let blocks = bytes.chunks_exact(format.bytes);
        // A shader may flush subnormal f16 scales to zero, and avoiding that costs it several instructions for
        // each. So they are made normal here. Beside a scale too large for that, a subnormal one is negligible.
        let is_small = |block| format.scale_bits(block).iter().all(|bits| bits & !F16_SIGN < MIN_UNBOOSTED);
        let is_boosted = (shape.has_min || shape.scales == ScaleKind::F16) && blocks.clone().all(is_small);
        let factor = if is_boosted { 1.0 / f32::from(1u16 << BOOST_BITS) } else { 1.0 };
        put(self.panel_bytes - VEC4_BYTES + 4 * row, &factor.to_le_bytes());

        let mut finite = true;
        for (index, block) in blocks.enumerate() {
            let scale_bits = format.scale_bits(block);
            finite &= format.are_finite(scale_bits);
            let [scale, min] =
                scale_bits.map(|bits| if is_boosted { boost(bits) } else { bits }.to_le_bytes());
            let plane = if shape.has_sub_scales() { self.block_plane } else { self.sub_block_plane };
            if shape.has_min {
                put(plane + index * VEC4_BYTES + 2 * row, &scale);
                put(plane + index * VEC4_BYTES + 2 * (PANEL_ROWS + row), &min);
            } else if shape.has_sub_scales() {
                put(plane + index * VEC4_BYTES + 4 * row, &format.scale_to_f32(scale_bits[0]).to_le_bytes());
            } else if shape.scales != ScaleKind::Float8 {
                put(plane + 2 * (index * PANEL_ROWS + row), &scale);
            }
            for within in 0..shape.sub_blocks() {
                let sub_block = (B::FORMAT.unpack)(block, within);
                let at = index * shape.sub_blocks() + within;
                for (plane, word) in
                    split_planes(shape.bits, sub_block.codes)[..shape.bits].iter().enumerate()
                {
                    put(self.word_offset(plane, at, row), &word.to_le_bytes());
                }
                if shape.has_sub_scale_bytes() {
                    for (half, byte) in sub_block.sub_scale_bytes(shape).into_iter().enumerate() {
                        put(self.sub_block_plane + (2 * at + half) * PANEL_ROWS + row, &[byte]);
                    }
                }
            }
        }
        finite
    }

    /// How many groups of weights in a sub-block have a scale of their own.
    pub fn groups(&self) -> usize {
        self.format.map_or(1, |format| format.shape.groups())
    }

    /// Adds the constants and functions that read this layout. `has_signed_bytes` says which packed dot product
    /// `read_bytes` is for.
    pub fn include(&self, shader: &mut Shader, has_signed_bytes: bool) {
        shader
            .param_u32("sub_blocks", self.sub_blocks)
            .param_u32("panel_vec4s", self.panel_bytes / VEC4_BYTES)
            .constant("BITS", self.bits)
            .constant("GROUPS", self.groups())
            .flag("HAS_MIN", self.format.is_some_and(|format| format.shape.has_min))
            .flag("IS_BF16", self.is_bf16)
            .include(MATRIX);
        let Some(format @ Format { shape, .. }) = self.format else {
            shader.include(FLOAT);
            return;
        };
        shader
            .param_u32("sub_block_plane", self.sub_block_plane / VEC4_BYTES)
            .param_u32("block_plane", self.block_plane / VEC4_BYTES)
            .constant("VALUE_BITS", shape.value_bits)
            .constant("OFFSET", shape.offset() as usize)
            .constant("SUB_BLOCKS_PER_BLOCK", shape.sub_blocks())
            .flag("HAS_SUB_SCALES", shape.has_sub_scale_bytes())
            .flag("IS_FLOAT8", shape.scales == ScaleKind::Float8)
            .flag("HAS_SIGNED_BYTES", has_signed_bytes)
            .enable_if("has_signed_bytes", has_signed_bytes)
            .include(QUANT);
        if shape.has_table() {
            let table = format.table();
            let [a, b, c, d] = [0, 1, 2, 3].map(|word| u32::from_le_bytes(table.as_chunks().0[word]));
            shader.enable("has_table").line(format_args!("const TABLE = vec4u({a}, {b}, {c}, {d});"));
        }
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
