//! Group-wise integer quantization, as in GPTQ, AWQ and compressed-tensors: a weight is `scale × (code − zero)`,
//! with a scale and a zero point for each group of columns. The formats differ only in layout. Below, `rows` are a
//! matrix's outputs and `columns` its inputs, and a word is an i32.

use minnow_engine::Result;
use safetensors::Dtype;

use super::{Component, RemainingTensors};
use crate::convert::checkpoint::{Row, Tensor};

/// AWQ interleaves eight outputs in a word. This is the nibble of each.
const AWQ_SLOTS: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// Code `index` of a little-endian bit stream, whose words `word` reads. A code may span two words.
fn code(bits: usize, index: usize, word: impl Fn(usize) -> u32) -> i32 {
    let at = index * bits / 32;
    let shift = index * bits % 32;
    let rest = if shift + bits > 32 { word(at + 1) << (32 - shift) } else { 0 };
    ((word(at) >> shift | rest) & ((1 << bits) - 1)) as i32
}

/// The bits in a code, if `count` codes fill `words`.
fn code_bits(words: usize, count: usize) -> Option<usize> {
    [4, 8, 2, 3].into_iter().find(|bits| (count * bits).div_ceil(32) == words)
}

/// Each column's group, from `g_idx` (act-order). Without that, the groups are runs of one length.
fn group_indices(
    g_idx: Option<Component>,
    scales: &Component,
    columns: usize,
    groups: usize,
) -> Result<Vec<usize>> {
    let Some(g_idx) = g_idx else {
        scales.require(columns.is_multiple_of(groups))?;
        return Ok((0..columns).map(|column| column / (columns / groups)).collect());
    };
    let group_of: Vec<_> = g_idx.words()?.iter().map(|&word| u32::from_le_bytes(word) as usize).collect();
    g_idx
        .require(group_of.len() == columns && group_of.iter().all(|&group| group < groups))
        .map(|()| group_of)
}

/// `code` takes a row and a column. `group` takes a row and a group, and gives its scale and its zero.
fn matrix<'a>(
    [rows, groups]: [usize; 2],
    group_of: Vec<usize>,
    code: impl Fn(usize, usize) -> i32 + 'a,
    group: impl Fn(usize, usize) -> (f32, i32) + 'a,
) -> Tensor<'a> {
    Tensor::quantized([rows, group_of.len()], move |row, out: &mut Row| {
        let groups: Vec<_> = (0..groups).map(|at| group(row, at)).collect();
        for (column, &index) in group_of.iter().enumerate() {
            let (scale, zero) = groups[index];
            out.values[column] = scale * (code(row, column) - zero) as f32;
            out.steps[column] = scale;
        }
    })
}

/// qweight: `[columns × bits / 32, rows]`; qzeros: `[groups, rows × bits / 32]`; scales: `[groups, rows]`.
pub fn gptq<'a>(
    remaining: &mut RemainingTensors<'a>,
    module: &str,
    zeros_minus_one: bool,
) -> Result<Tensor<'a>> {
    let weights = remaining.take(module, "qweight")?;
    let zeros = remaining.take(module, "qzeros")?;
    let scales = remaining.take(module, "scales")?;
    let [groups, rows] = scales.dims()?;
    let [zero_rows, row_words] = zeros.dims()?;
    let [column_words, weight_rows] = weights.dims()?;
    let bits =
        code_bits(row_words, rows).filter(|_| zero_rows == groups).ok_or_else(|| zeros.shape_error())?;
    weights.require(weight_rows == rows)?;
    let group_of =
        group_indices(remaining.optional(module, "g_idx"), &scales, column_words * 32 / bits, groups)?;
    let weights = weights.words()?;
    let zeros = zeros.words()?;
    let scales = scales.floats()?;
    // The exporter subtracted the ones from whole words, so a zero point of 0 has borrowed from its neighbour. At 3
    // bits, where codes span words, it subtracted from each code.
    let (word_offset, code_offset) = match (zeros_minus_one, bits) {
        (false, _) => (0, 0),
        (true, 3) => (0, 1),
        (true, _) => (u32::MAX / ((1 << bits) - 1), 0),
    };
    Ok(matrix(
        [rows, groups],
        group_of,
        move |row, column| code(bits, column, |at| u32::from_le_bytes(weights[at * rows + row])),
        move |row, group| {
            let word = |at| u32::from_le_bytes(zeros[group * row_words + at]).wrapping_add(word_offset);
            (scales[group * rows + row], (code(bits, row, word) + code_offset) % (1 << bits))
        },
    ))
}

/// qweight: `[columns, rows / 8]`; qzeros: `[groups, rows / 8]`; scales: `[groups, rows]`.
pub fn awq<'a>(remaining: &mut RemainingTensors<'a>, module: &str) -> Result<Tensor<'a>> {
    let weights = remaining.take(module, "qweight")?;
    let zeros = remaining.take(module, "qzeros")?;
    let scales = remaining.take(module, "scales")?;
    let [groups, rows] = scales.dims()?;
    let [columns, row_words] = weights.dims()?;
    weights.require(row_words * 8 == rows)?;
    zeros.require(zeros.dims()? == [groups, row_words])?;
    let group_of = group_indices(None, &scales, columns, groups)?;
    let weights = weights.words()?;
    let zeros = zeros.words()?;
    let scales = scales.floats()?;
    let nibble = move |words: &[[u8; 4]], line: usize, row: usize| {
        code(4, AWQ_SLOTS[row % 8], |_| u32::from_le_bytes(words[line * row_words + row / 8]))
    };
    Ok(matrix(
        [rows, groups],
        group_of,
        move |row, column| nibble(weights, column, row),
        move |row, group| (scales[group * rows + row], nibble(zeros, group, row)),
    ))
}

/// weight_packed: `[rows, columns × bits / 32]`; weight_scale: `[rows, groups]`; weight_zero_point, if it is
/// asymmetric: `[rows × bits / 32, groups]`.
pub fn compressed<'a>(remaining: &mut RemainingTensors<'a>, module: &str) -> Result<Tensor<'a>> {
    let weights = remaining.take(module, "weight_packed")?;
    let scales = remaining.take(module, "weight_scale")?;
    let shape = remaining.take(module, "weight_shape")?;
    let size = if shape.raw.dtype == Dtype::I64 { 8 } else { 4 };
    shape.require(matches!(shape.raw.dtype, Dtype::I64 | Dtype::I32) && shape.raw.bytes.len() == 2 * size)?;
    let columns = u32::from_le_bytes(shape.raw.bytes[size..].as_chunks().0[0]) as usize;
    let [rows, row_words] = weights.dims()?;
    // Versions differ in how they pack a width that does not divide a word.
    let bits =
        code_bits(row_words, columns).filter(|bits| 32 % bits == 0).ok_or_else(|| weights.shape_error())?;
    let [scale_rows, groups] = scales.dims()?;
    scales.require(scale_rows == rows)?;
    let group_of = group_indices(remaining.optional(module, "weight_g_idx"), &scales, columns, groups)?;
    let zeros = remaining.optional(module, "weight_zero_point").map(|zeros| {
        zeros.require(zeros.dims()? == [(rows * bits).div_ceil(32), groups]).and_then(|()| zeros.words())
    });
    let weights = weights.words()?;
    let zeros = zeros.transpose()?;
    let scales = scales.floats()?;
    Ok(matrix(
        [rows, groups],
        group_of,
        move |row, column| code(bits, column, |at| u32::from_le_bytes(weights[row * row_words + at])),
        move |row, group| {
            let zero =
                zeros.map(|zeros| code(bits, row, |at| u32::from_le_bytes(zeros[at * groups + group])));
            (scales[row * groups + group], zero.unwrap_or(1 << (bits - 1)))
        },
    ))
}
