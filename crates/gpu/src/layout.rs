//! How a matrix's row is laid out on the GPU: in planes, each aligned to 16 bytes, with an entry for each part.
//!
//! ```text
//! nibbles   16 bytes: code i in the low half of byte i, and code 16 + i in the high half
//! the rest  4 bytes for each bit past four. 8-bit codes are plain bytes, 16 in each of these two planes
//! parts     2 bytes: the scale, or in a larger block the part's two factors
//! blocks    4 bytes for each larger block: its two scales
//! ```
//!
//! So a row is about as large as in the file, and neighbouring threads read neighbouring words. Floats have a
//! plane for every 16 bytes of a part.

use minnow_engine::{
    format::{Float, FloatKind, FormatVisitor, PART, Quant},
    weights::Weight,
};
use minnow_shaders::{FLOAT, QUANT, Shader};

const VECTOR: usize = 16;

#[derive(Clone, Copy)]
pub struct Layout {
    pub row_bytes: usize,
    pub is_quantised: bool,
    /// Whether f16 holds its codes or weights exactly.
    pub fits_f16: bool,
    pub has_min: bool,
    parts: usize,
    bits: usize,
    offset: usize,
    block_parts: usize,
    part_plane: usize,
    block_plane: usize,
    /// Packs a row into zeros, and says whether its values are finite.
    pack: fn(&Self, &[u8], &mut [u8]) -> bool,
}

struct Measure {
    parts: usize,
}

impl FormatVisitor for Measure {
    type Output = Layout;

    fn float<F: Float>(self) -> Layout {
        Layout {
            row_bytes: self.parts * PART * F::BYTES,
            is_quantised: false,
            fits_f16: F::KIND == FloatKind::F16,
            parts: self.parts,
            bits: 8 * F::BYTES,
            offset: 0,
            has_min: false,
            block_parts: 1,
            part_plane: 0,
            block_plane: 0,
            pack: Layout::pack_floats::<F>,
        }
    }

    fn quant<Q: Quant>(self) -> Layout {
        const {
            assert!(matches!(Q::BITS, 4 | 5 | 6 | 8), "quant.wgsl has no planes for this width");
            assert!(!Q::HAS_MIN || Q::PARTS > 1 && Q::GROUP == PART, "there is no room for this minimum");
        };
        let part_plane = (self.parts * 4 * Q::BITS).next_multiple_of(VECTOR);
        let block_plane = part_plane + (self.parts * 2).next_multiple_of(VECTOR);
        let block_bytes = if Q::PARTS > 1 { self.parts / Q::PARTS * 4 } else { 0 };
        Layout {
            row_bytes: block_plane + block_bytes.next_multiple_of(VECTOR),
            is_quantised: true,
            fits_f16: true,
            parts: self.parts,
            bits: Q::BITS,
            offset: Q::OFFSET as usize,
            has_min: Q::HAS_MIN,
            block_parts: Q::PARTS,
            part_plane,
            block_plane,
            pack: Layout::pack_codes::<Q>,
        }
    }
}

impl Layout {
    pub fn of(weight: &Weight) -> Self {
        weight.kind.visit(Measure { parts: weight.columns.div_ceil(PART) })
    }

    /// Appends a row of the file to `out`. Returns whether its values are finite.
    pub fn pack(&self, row: &[u8], out: &mut Vec<u8>) -> bool {
        let start = out.len();
        out.resize(start + self.row_bytes, 0);
        (self.pack)(self, row, &mut out[start..])
    }

    fn pack_floats<F: Float>(&self, row: &[u8], out: &mut [u8]) -> bool {
        for (part, bytes) in row.chunks(PART * F::BYTES).enumerate() {
            for (plane, vector) in bytes.chunks(VECTOR).enumerate() {
                out[(plane * self.parts + part) * VECTOR..][..vector.len()].copy_from_slice(vector);
            }
        }
        row.chunks_exact(F::BYTES).fold(true, |finite, bytes| finite & F::decode(bytes).is_finite())
    }

    fn pack_codes<Q: Quant>(&self, row: &[u8], out: &mut [u8]) -> bool {
        let mut put = |at: usize, bytes: &[u8]| out[at..at + bytes.len()].copy_from_slice(bytes);
        let (rest_words, mut finite) = (Q::BITS - 4, true);
        for (index, block) in row.chunks_exact(Q::BYTES).enumerate() {
            let scales = Q::scales(block);
            finite &= scales.iter().all(|scale| scale.is_finite());
            let scales = scales.map(|scale| scale.to_le_bytes());
            if Q::PARTS > 1 {
                put(self.block_plane + 4 * index, scales.as_flattened());
            }
            for within in 0..Q::PARTS {
                let (part, at) = (Q::part(block, within), index * Q::PARTS + within);
                let words = split_planes(Q::BITS, part.quads).map(u32::to_le_bytes);
                put(at * VECTOR, words[..4].as_flattened());
                put(self.parts * VECTOR + at * 4 * rest_words, words[4..Q::BITS].as_flattened());
                let factors = [part.factors[0], if Q::HAS_MIN { part.min_factor } else { part.factors[1] }];
                put(
                    self.part_plane + 2 * at,
                    &if Q::PARTS > 1 { factors.map(|x| x as u8) } else { scales[0] },
                );
            }
        }
        finite
    }

    /// Adds the functions that read this layout, as the shader's matrix number `slot`.
    pub fn include(&self, shader: &mut Shader, slot: usize) {
        shader
            .size(format_args!("row_size{slot}"), self.row_bytes / VECTOR)
            .size(format_args!("part_plane{slot}"), self.part_plane / VECTOR)
            .size(format_args!("block_plane{slot}"), self.block_plane / VECTOR)
            .constant(format_args!("BITS{slot}"), self.bits)
            .constant(format_args!("OFFSET{slot}"), self.offset)
            .constant(format_args!("BLOCK_PARTS{slot}"), self.block_parts)
            .flag(format_args!("HAS_MIN{slot}"), self.has_min)
            .flag(format_args!("IS_BF16{slot}"), self.bits == 16 && !self.fits_f16)
            .include_as(if self.is_quantised { QUANT } else { FLOAT }, slot);
    }
}

/// Four words of nibbles, and then a word for each further bit.
#[inline]
fn split_planes(bits: usize, quads: [u32; 8]) -> [u32; 8] {
    if bits == 8 {
        return quads;
    }
    let mut words = [0; 8];
    for (index, quad) in quads.into_iter().enumerate() {
        words[index % 4] |= (quad & 0x0f0f_0f0f) << (index / 4 * 4);
        let place = index * (bits - 4);
        words[4 + place / 8] |= ((quad >> 4) & 0x0f0f_0f0f) << (place % 8);
    }
    words
}
