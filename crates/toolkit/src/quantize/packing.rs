//! Packs codes and factors into blocks. The layouts are learnt from the engine's unpackers, by setting one
//! bit at a time, so that each is written down once.

use std::ops::RangeInclusive;

use minnow_engine::format::{Format, PART};

pub const MAX_BLOCK: usize = 8 * PART;
const MAX_GROUPS: usize = 16;

/// A block's codes, then the factor of each group, then those of the groups' minima.
pub type Fields = [u8; MAX_BLOCK + 2 * MAX_GROUPS];
pub const FACTORS: usize = MAX_BLOCK;
pub const MIN_FACTORS: usize = FACTORS + MAX_GROUPS;

/// Adjacent bits of a field that are adjacent in a byte too.
struct Run {
    field: usize,
    field_shift: u32,
    byte: usize,
    byte_shift: u32,
    mask: u8,
}

pub struct Packing {
    runs: Vec<Run>,
    /// What a block of zeros holds. A field is stored as its difference from this.
    zero: Fields,
}

fn unpack(format: &Format, block: &[u8]) -> Fields {
    let (mut fields, groups) = ([0; _], format.shape.groups());
    for index in 0..format.shape.parts() {
        let part = (format.part)(block, index);
        fields[index * PART..][..PART].copy_from_slice(part.quads.map(u32::to_le_bytes).as_flattened());
        for half in 0..groups {
            fields[FACTORS + index * groups + half] = part.factors[half] as u8;
            fields[MIN_FACTORS + index * groups + half] = part.min_factors[half] as u8;
        }
    }
    fields
}

impl Packing {
    /// For a format in which each bit belongs to one field, or to the scales.
    pub fn learn(format: &Format) -> Self {
        let (mut block, mut runs) = (vec![0; format.bytes], Vec::<Run>::new());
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
                _ => runs.push(Run { field, field_shift, byte, byte_shift, mask: 1 }),
            }
        }
        Self { runs, zero }
    }

    /// The values that a factor can take.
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
