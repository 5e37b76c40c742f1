//! How a matrix's row is laid out on the GPU: in planes, each aligned to 16 bytes, with an entry for each part.
//!
//! ```text
//! nibbles   16 bytes: code i in the low half of byte i, and code 16 + i in the high half
//! the rest  8 bytes for two more bits, then 4 bytes for one more. Codes under four bits have only these.
//!           8-bit codes are plain bytes, 16 in each of the two planes
//! parts     2 bytes: the scale, or in a larger block the part's factors. 4 bytes for a scale and a minimum
//! blocks    4 bytes for each larger block: its scale as f32, or that and its minimum's as f16
//! ```
//!
//! So a row is about as large as in the file, unless that stores points of a grid, and neighbouring threads read
//! neighbouring words. Floats have a plane for every 16 bytes of a part.

use minnow_engine::{
    format::{Blocks, Float, FloatKind, Format, FormatVisitor, PART, Scales, Shape},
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
    is_bf16: bool,
    format: Option<&'static Format>,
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
            is_bf16: F::KIND == FloatKind::BF16,
            format: None,
            has_min: false,
            part_plane: 0,
            block_plane: 0,
            pack: Layout::pack_floats::<F>,
        }
    }

    fn quant<B: Blocks>(self) -> Layout {
        const {
            let shape = B::FORMAT.shape;
            let block =
                shape.parts() * (4 * shape.bits + own_bytes(shape)) + 4 * shape.has_factors() as usize;
            assert!(block <= shape.loaded_bytes(), "memory is planned for less");
            assert!(matches!(shape.bits, 2..=6 | 8), "quant.wgsl has no planes for this width");
        };
        let shape = B::FORMAT.shape;
        let part_plane = (self.parts * 4 * shape.bits).next_multiple_of(VECTOR);
        let block_plane = part_plane + (self.parts * own_bytes(shape)).next_multiple_of(VECTOR);
        let block_bytes = if shape.has_factors() { self.parts / shape.parts() * 4 } else { 0 };
        Layout {
            row_bytes: block_plane + block_bytes.next_multiple_of(VECTOR),
            is_quantised: true,
            fits_f16: true,
            parts: self.parts,
            bits: shape.bits,
            is_bf16: shape.scales == Scales::Brain,
            format: Some(B::FORMAT),
            has_min: shape.has_min,
            part_plane,
            block_plane,
            pack: Layout::pack_codes::<B>,
        }
    }
}

/// The size of an entry in the plane of parts.
const fn own_bytes(shape: Shape) -> usize {
    if shape.has_min && !shape.has_factors() { 4 } else { 2 }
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

    fn pack_codes<B: Blocks>(&self, row: &[u8], out: &mut [u8]) -> bool {
        let mut put = |at: usize, bytes: &[u8]| out[at..at + bytes.len()].copy_from_slice(bytes);
        let (format, shape, mut finite) = (B::FORMAT, B::FORMAT.shape, true);
        for (index, block) in row.chunks_exact(format.bytes).enumerate() {
            let shorts = format.short_scales(block);
            finite &= format.are_finite(shorts);
            let both = (u32::from(shorts[0]) | u32::from(shorts[1]) << 16).to_le_bytes();
            if shape.has_factors() {
                let scales = if shape.has_min { both } else { format.widen(shorts[0]).to_le_bytes() };
                put(self.block_plane + 4 * index, &scales);
            }
            for within in 0..shape.parts() {
                let (part, at) = ((B::FORMAT.part)(block, within), index * shape.parts() + within);
                let words = split_planes(shape.bits, part.quads).map(u32::to_le_bytes);
                // A plane has a word for each of its bits.
                let mut done = 0;
                for bits in plane_bits(shape.bits) {
                    put(4 * (self.parts * done + at * bits), words[done..done + bits].as_flattened());
                    done += bits;
                }
                let factors = part.factor_bytes(shape);
                let own = if shape.has_factors() { &factors } else { &both[..own_bytes(shape)] };
                put(self.part_plane + own.len() * at, own);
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
            .flag(format_args!("HAS_MIN{slot}"), self.has_min)
            .flag(
                format_args!("SPLITS_MIN{slot}"),
                self.format.is_some_and(|format| format.shape.splits_min()),
            )
            .flag(format_args!("IS_BF16{slot}"), self.is_bf16);
        if let Some(format @ Format { shape, .. }) = self.format {
            shader
                .constant(format_args!("WIDTH{slot}"), shape.width)
                .constant(format_args!("OFFSET{slot}"), shape.offset() as usize)
                .constant(format_args!("BLOCK_PARTS{slot}"), shape.parts());
            let table = if shape.has_table() { format.table() } else { [0; 16] };
            let [a, b, c, d] = [0, 1, 2, 3].map(|word| u32::from_le_bytes(table.as_chunks().0[word]));
            shader.line(format_args!("const TABLE{slot} = vec4u({a}, {b}, {c}, {d});"));
        }
        shader.include_as(if self.is_quantised { QUANT } else { FLOAT }, slot);
    }
}

/// How many bits of a code each plane has, lowest first. Some have none.
#[inline(always)]
const fn plane_bits(bits: usize) -> [usize; 3] {
    if bits == 8 { [4, 4, 0] } else { [bits & 4, bits & 2, bits & 1] }
}

/// The words of each plane in turn.
#[inline(always)]
fn split_planes(bits: usize, quads: [u32; 8]) -> [u32; 8] {
    if bits == 8 {
        return quads;
    }
    let (mut words, mut done) = ([0; 8], 0);
    for bits in plane_bits(bits) {
        for (index, quad) in quads.into_iter().enumerate() {
            let (word, shift) =
                if bits == 4 { (index % 4, index / 4 * 4) } else { (index * bits / 8, index * bits % 8) };
            words[done + word] |= ((quad >> done) & (((1 << bits) - 1) * 0x0101_0101)) << shift;
        }
        done += bits;
    }
    words
}
