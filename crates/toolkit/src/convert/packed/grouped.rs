//! Matrices whose weights are `scale × (code − zero)`, with a scale and a zero for each group of columns.
//! The formats differ only in where they keep each of those.

use minnow_engine::Result;
use safetensors::Dtype;

use super::{Part, Parts};
use crate::convert::checkpoint::{Row, Tensor};

/// The slot of each of eight columns in one of AWQ's words.
const AWQ_SLOTS: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// One of the codes that fill a run of words from their low bits up. A code may span two words.
fn code(bits: usize, index: usize, word: impl Fn(usize) -> u32) -> i32 {
    let (at, shift) = (index * bits / 32, index * bits % 32);
    let rest = if shift + bits > 32 { word(at + 1) << (32 - shift) } else { 0 };
    ((word(at) >> shift | rest) & ((1 << bits) - 1)) as i32
}

/// The width of the codes, if `count` of them take `words`.
fn width(words: usize, count: usize) -> Option<usize> {
    [4, 8, 2, 3].into_iter().find(|bits| (count * bits).div_ceil(32) == words)
}

/// Each column's group. Without a list, the groups are runs of one length.
fn membership(list: Option<Part>, scales: &Part, columns: usize, groups: usize) -> Result<Vec<usize>> {
    let Some(list) = list else {
        scales.require(columns.is_multiple_of(groups))?;
        return Ok((0..columns).map(|column| column / (columns / groups)).collect());
    };
    let members: Vec<_> = list.words()?.iter().map(|&word| u32::from_le_bytes(word) as usize).collect();
    list.require(members.len() == columns && members.iter().all(|&group| group < groups)).map(|()| members)
}

/// `code` takes a row and a column. `group` takes a row and a group, and gives its scale and its zero.
fn matrix<'a>(
    [rows, groups]: [usize; 2],
    members: Vec<usize>,
    code: impl Fn(usize, usize) -> i32 + 'a,
    group: impl Fn(usize, usize) -> (f32, i32) + 'a,
) -> Tensor<'a> {
    Tensor::packed([rows, members.len()], move |row, out: &mut Row| {
        let groups: Vec<_> = (0..groups).map(|at| group(row, at)).collect();
        for (column, &member) in members.iter().enumerate() {
            let (scale, zero) = groups[member];
            (out.values[column], out.steps[column]) = (scale * (code(row, column) - zero) as f32, scale);
        }
    })
}

pub fn gptq<'a>(parts: &mut Parts<'a>, module: &str, lowers_zeros: bool) -> Result<Tensor<'a>> {
    let [weights, zeros, scales] = ["qweight", "qzeros", "scales"].map(|ending| parts.take(module, ending));
    let (weights, zeros, scales) = (weights?, zeros?, scales?);
    let ([groups, rows], [zero_rows, across], [down, weight_rows]) =
        (scales.sides()?, zeros.sides()?, weights.sides()?);
    let bits = width(across, rows).filter(|_| zero_rows == groups).ok_or_else(|| zeros.misfit())?;
    weights.require(weight_rows == rows)?;
    let members = membership(parts.optional(module, "g_idx"), &scales, down * 32 / bits, groups)?;
    let (weights, zeros, scales) = (weights.words()?, zeros.words()?, scales.floats()?);
    // The one was taken from whole words, so a zero of 0 has borrowed from its neighbour. Codes that span
    // words were lowered one by one.
    let (from_words, from_codes) = match (lowers_zeros, bits) {
        (false, _) => (0, 0),
        (true, 3) => (0, 1),
        (true, _) => (u32::MAX / ((1 << bits) - 1), 0),
    };
    Ok(matrix(
        [rows, groups],
        members,
        move |row, column| code(bits, column, |at| u32::from_le_bytes(weights[at * rows + row])),
        move |row, group| {
            let word = |at| u32::from_le_bytes(zeros[group * across + at]).wrapping_add(from_words);
            (scales[group * rows + row], (code(bits, row, word) + from_codes) % (1 << bits))
        },
    ))
}

pub fn awq<'a>(parts: &mut Parts<'a>, module: &str) -> Result<Tensor<'a>> {
    let [weights, zeros, scales] = ["qweight", "qzeros", "scales"].map(|ending| parts.take(module, ending));
    let (weights, zeros, scales) = (weights?, zeros?, scales?);
    let ([groups, rows], [columns, across]) = (scales.sides()?, weights.sides()?);
    weights.require(across * 8 == rows)?;
    zeros.require(zeros.sides()? == [groups, across])?;
    let members = membership(None, &scales, columns, groups)?;
    let (weights, zeros, scales) = (weights.words()?, zeros.words()?, scales.floats()?);
    let nibble = move |words: &[[u8; 4]], line: usize, row: usize| {
        code(4, AWQ_SLOTS[row % 8], |_| u32::from_le_bytes(words[line * across + row / 8]))
    };
    Ok(matrix(
        [rows, groups],
        members,
        move |row, column| nibble(weights, column, row),
        move |row, group| (scales[group * rows + row], nibble(zeros, group, row)),
    ))
}

pub fn compressed<'a>(parts: &mut Parts<'a>, module: &str) -> Result<Tensor<'a>> {
    let [weights, scales, shape] =
        ["weight_packed", "weight_scale", "weight_shape"].map(|ending| parts.take(module, ending));
    let (weights, scales, shape) = (weights?, scales?, shape?);
    let size = if shape.raw.dtype == Dtype::I64 { 8 } else { 4 };
    shape.require(matches!(shape.raw.dtype, Dtype::I64 | Dtype::I32) && shape.raw.bytes.len() == 2 * size)?;
    let columns = u32::from_le_bytes(shape.raw.bytes[size..].as_chunks().0[0]) as usize;
    let [rows, across] = weights.sides()?;
    // Versions differ in how they pack a width that does not divide a word.
    let bits = width(across, columns).filter(|bits| 32 % bits == 0).ok_or_else(|| weights.misfit())?;
    let [scale_rows, groups] = scales.sides()?;
    scales.require(scale_rows == rows)?;
    let members = membership(parts.optional(module, "weight_g_idx"), &scales, columns, groups)?;
    let zeros = parts.optional(module, "weight_zero_point").map(|zeros| {
        zeros.require(zeros.sides()? == [(rows * bits).div_ceil(32), groups]).and_then(|()| zeros.words())
    });
    let (weights, zeros, scales) = (weights.words()?, zeros.transpose()?, scales.floats()?);
    Ok(matrix(
        [rows, groups],
        members,
        move |row, column| code(bits, column, |at| u32::from_le_bytes(weights[row * across + at])),
        move |row, group| {
            let zero =
                zeros.map(|zeros| code(bits, row, |at| u32::from_le_bytes(zeros[at * groups + group])));
            (scales[row * groups + group], zero.unwrap_or(1 << (bits - 1)))
        },
    ))
}
