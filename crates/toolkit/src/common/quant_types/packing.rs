//! Packs quantized codes and sub-block scales into the bytes of a ggml block.
//!
//! Each layout is derived from the engine's unpacker, by setting one bit at a time and seeing which field changes.
//! So a layout is written down only once.

use std::ops::RangeInclusive;

use minnow_engine::format::{Format, SUB_BLOCK};

pub const MAX_BLOCK: usize = 8 * SUB_BLOCK;
const MAX_GROUPS: usize = 16;

/// An unpacked block, a byte for each field: the codes, then each group's sub-block scale (from `SUB_SCALES`), then
/// each group's sub-block minimum (from `SUB_MINS`).
pub type Fields = [u8; MAX_BLOCK + 2 * MAX_GROUPS];
pub const SUB_SCALES: usize = MAX_BLOCK;
pub const SUB_MINS: usize = SUB_SCALES + MAX_GROUPS;

/// Adjacent bits of a field that are adjacent in a byte too.
struct BitRun {
    field: usize,
    field_shift: u32,
    byte: usize,
    byte_shift: u32,
    mask: u8,
}

pub struct Packing {
    runs: Vec<BitRun>,
    /// The fields of a block whose bytes are all zero. A field is stored as its difference from this.
    zero: Fields,
}

fn unpack(format: &Format, block: &[u8]) -> Fields {
    let mut fields = [0; _];
    let groups = format.shape.groups();
    for index in 0..format.shape.sub_blocks() {
        let sub_block = (format.unpack)(block, index);
        fields[index * SUB_BLOCK..][..SUB_BLOCK]
            .copy_from_slice(sub_block.codes.map(u32::to_le_bytes).as_flattened());
        for half in 0..groups {
            fields[SUB_SCALES + index * groups + half] = sub_block.sub_scales[half] as u8;
            fields[SUB_MINS + index * groups + half] = sub_block.sub_mins[half] as u8;
        }
    }
    fields
}

impl Packing {
    /// For a format in which each bit belongs to one field, or to the scales.
    pub fn derive(format: &Format) -> Self {
        let mut block = vec![0; format.bytes];
        let mut runs = Vec::<BitRun>::new();
        let zero = unpack(format, &block);
        for (byte, byte_shift) in (0..format.bytes).flat_map(|byte| (0..8).map(move |bit| (byte, bit))) {
            block[byte] = 1 << byte_shift;
            let fields = unpack(format, &block);
            block[byte] = 0;
            let Some(field) = (0..fields.len()).find(|&field| fields[field] != zero[field]) else { continue };
            let field_shift = fields[field].wrapping_sub(zero[field]).trailing_zeros();
            match runs.last_mut() {
                Some(run)
                    if (run.field, run.byte, run.field_shift + run.mask.count_ones())
                        == (field, byte, field_shift) =>
                {
                    run.mask = run.mask << 1 | 1;
                }
                _ => runs.push(BitRun { field, field_shift, byte, byte_shift, mask: 1 }),
            }
        }
        Self { runs, zero }
    }

    /// The values that a sub-block scale can take.
    pub fn range(&self, field: usize) -> RangeInclusive<i8> {
        let bits: u32 =
            self.runs.iter().filter(|run| run.field == field).map(|run| run.mask.count_ones()).sum();
        let lowest = if bits == 8 { i8::MIN } else { self.zero[field] as i8 };
        lowest..=lowest.wrapping_add(((1u32 << bits) - 1) as i8)
    }

    /// `block` starts as zeros, apart from its scales.
    pub fn pack(&self, fields: &Fields, block: &mut [u8]) {
        for run in &self.runs {
            let stored = fields[run.field].wrapping_sub(self.zero[run.field]);
            block[run.byte] |= (stored >> run.field_shift & run.mask) << run.byte_shift;
        }
    }
}
