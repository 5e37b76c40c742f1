//! The sizes that the processors choose. Each size is `[width, height]`. The arithmetic is in f64 and in the
//! processors' order, since a size that differs by a rounding gives another grid.

use std::ops::RangeInclusive;

pub type Size = [usize; 2];

/// Scales the longer side to `longest`, and rounds the shorter one down, and then up to a multiple.
pub fn with_longest_side([width, height]: Size, longest: usize, multiple: usize) -> Size {
    let aspect = width as f64 / height as f64;
    let rounded = |side: f64| (side as usize).next_multiple_of(multiple).max(1);
    if width >= height {
        [longest, rounded(longest as f64 / aspect)]
    } else {
        [rounded(longest as f64 * aspect), longest]
    }
}

/// The nearest grid of tokens, where a token is `unit` pixels on a side. A side may be zero.
pub fn nearest_grid(size: Size, unit: usize) -> Size {
    size.map(|side| (side as f64 / unit as f64).round_ties_even() as usize)
}

/// Qwen2-VL's `smart_resize`: `nearest` if it has a number of tokens in that range, and otherwise a grid of the
/// picture's shape with about the nearest such number.
pub fn grid_within(size: Size, nearest: Size, unit: usize, tokens: RangeInclusive<usize>) -> Size {
    let [width, height, unit] = [size[0], size[1], unit].map(|length| length as f64);
    let [least, most] = [*tokens.start(), *tokens.end()].map(|count| count as f64 * unit * unit);
    let grid = match nearest[0] * nearest[1] {
        count if count > *tokens.end() => {
            [width, height].map(|side| (side / (width * height / most).sqrt() / unit) as usize)
        }
        count if count < *tokens.start() => {
            [width, height].map(|side| (side * (least / (width * height)).sqrt() / unit).ceil() as usize)
        }
        _ => nearest,
    };
    shortened(grid, *tokens.end())
}

/// The largest grid of the picture's shape that has at most so many tokens.
pub fn largest_grid([width, height]: Size, unit: usize, tokens: usize) -> Size {
    let [width, height, unit] = [width, height, unit].map(|length| length as f64);
    let scale = (tokens as f64 * unit * unit / (width * height)).sqrt();
    shortened([width, height].map(|side| (scale * side / unit) as usize), tokens)
}

/// Gives each side at least one token, and shortens the longer side until the grid has at most `tokens`. Where
/// this matters, as for a very wide picture, most processors would go over their limit or refuse.
fn shortened(grid: Size, tokens: usize) -> Size {
    let [columns, rows] = grid.map(|side| side.clamp(1, tokens));
    if columns >= rows { [columns.min(tokens / rows), rows] } else { [columns, rows.min(tokens / columns)] }
}

/// The grid of 2 to `most` square tiles whose shape is nearest to the picture's. Of two such, the one with more
/// tiles wins if the picture would fill half of it.
pub fn tile_grid([width, height]: Size, side: usize, most: usize) -> Option<Size> {
    let error = |[columns, rows]: Size| (width as f64 / height as f64 - columns as f64 / rows as f64).abs();
    let is_half_full = |[columns, rows]: Size| {
        2.0 * width as f64 * height as f64 > (columns * rows) as f64 * side as f64 * side as f64
    };
    let of_count = |count: usize| {
        (1..=count)
            .filter(move |&columns| count.is_multiple_of(columns))
            .map(move |columns| [columns, count / columns])
    };
    (2..=most).flat_map(of_count).reduce(|best, grid| {
        if error(grid) < error(best) || error(grid) == error(best) && is_half_full(grid) {
            grid
        } else {
            best
        }
    })
}
