//! Each family's processor. The constants are those of its published `preprocessor_config.json`, which an
//! mmproj file does not carry.

use minnow_engine::{
    Result, ensure,
    vision::{Picture, Piece, Preprocessing, ProjectorType},
};

use crate::{
    MAX_SIDE,
    rgb::{Filter, Rgb},
    sizes::{self, Size},
};

/// SmolVLM has row and column markers for this many tiles on a side, and uses the smaller number by default.
const IDEFICS3_MAX_TILES: usize = 6;
const IDEFICS3_DEFAULT_TILES: usize = 4;

/// LFM2-VL's tile, in tokens on a side. A picture that is not tiled, or a thumbnail, has at most one tile's.
const LFM2_TILE: usize = 16;
const LFM2_MAX_TILES: usize = 10;

/// LFM2-VL and Qwen3-VL enlarge a picture that has fewer tokens.
const MIN_TOKENS: usize = 64;
const GEMMA4_MAX_TOKENS: usize = 1120;
const QWEN3_MAX_TOKENS: usize = 16_384;

pub fn process(image: Rgb, preprocessing: &Preprocessing) -> Result<Picture> {
    let &Preprocessing { projector, image_size, patch_size, merge_size, longest_edge, max_tokens } =
        preprocessing;
    // The side of a token, in pixels.
    let unit = patch_size.saturating_mul(merge_size);
    ensure!(
        [unit, image_size].iter().all(|&side| (1..=MAX_SIDE).contains(&(side as u64))),
        UnsupportedModel,
        "the projector's patches or images are empty or too large"
    );
    let max_tokens = max_tokens.max(1);
    let size = [image.width, image.height];
    let (placeholder, pieces) = match projector {
        ProjectorType::Idefics3 => {
            let max_tiles = max_tokens / (image_size / unit).max(1).pow(2);
            ("<image>", idefics3(image, image_size, longest_edge, max_tiles)?)
        }
        ProjectorType::Lfm2 => ("<image>", lfm2(image, unit, max_tokens)?),
        ProjectorType::Gemma3 => {
            let whole = tile(image.resized([image_size; 2], Filter::Bilinear)?);
            ("<start_of_image>", vec![marker("\n\n<start_of_image>"), whole, marker("<end_of_image>\n\n")])
        }
        ProjectorType::Gemma4 => {
            let grid = sizes::largest_grid(size, unit, max_tokens.min(GEMMA4_MAX_TOKENS));
            let whole = tile(image.resized(in_pixels(grid, unit), Filter::Bicubic)?);
            ("<|image|>", vec![marker("<|image>"), whole, marker("<image|>")])
        }
        // Its chat template writes the markers.
        ProjectorType::Qwen3Vl => {
            let tokens = max_tokens.min(MIN_TOKENS)..=max_tokens.min(QWEN3_MAX_TOKENS);
            let grid = sizes::grid_within(size, sizes::nearest_grid(size, unit), unit, tokens);
            ("<|image_pad|>", vec![tile(image.resized(in_pixels(grid, unit), Filter::Bicubic)?)])
        }
    };
    Ok(Picture { placeholder: placeholder.into(), pieces })
}

fn marker(text: &str) -> Piece {
    Piece::Marker(text.into())
}

fn tile(image: Rgb) -> Piece {
    Piece::Tile(image.into_tile())
}

fn in_pixels(grid: Size, unit: usize) -> Size {
    grid.map(|side| side * unit)
}

/// Square tiles, and then the whole picture as one more. To stay within `max_tiles`, the picture is scaled to a
/// shorter longest side, as the processor's `size` option does.
fn idefics3(image: Rgb, side: usize, longest_edge: usize, max_tiles: usize) -> Result<Vec<Piece>> {
    const AROUND: &str = "<fake_token_around_image>";
    let longest_edge = if longest_edge == 0 { IDEFICS3_DEFAULT_TILES * side } else { longest_edge };
    let sizes_for = |tiles: usize| {
        let scaled = sizes::with_longest_side([image.width, image.height], longest_edge.min(tiles * side), 2);
        let longest = scaled[0].max(scaled[1]).next_multiple_of(side);
        (scaled, sizes::with_longest_side(scaled, longest, side).map(|length| length.div_ceil(side)))
    };
    let (scaled, [columns, rows]) = (2..=IDEFICS3_MAX_TILES)
        .rev()
        .map(sizes_for)
        .find(|(_, [columns, rows])| columns * rows < max_tiles)
        .unwrap_or_else(|| (sizes_for(1).0, [1, 1]));
    let image =
        image.resized(scaled, Filter::Lanczos)?.resized(in_pixels([columns, rows], side), Filter::Lanczos)?;

    let mut pieces = Vec::new();
    let mut line_breaks = "";
    if columns * rows > 1 {
        for row in 0..rows {
            for column in 0..columns {
                let line_break = if row > 0 && column == 0 { "\n" } else { "" };
                pieces.push(marker(&format!("{line_break}{AROUND}<row_{}_col_{}>", row + 1, column + 1)));
                pieces.push(tile(image.square(side, row, column)));
            }
        }
        line_breaks = "\n\n";
    }
    let whole = tile(image.resized([side; 2], Filter::Lanczos)?);
    pieces.extend([marker(&format!("{line_breaks}{AROUND}<global-img>")), whole, marker(AROUND)]);
    Ok(pieces)
}

/// The picture at about its own size and shape. If it is large, square tiles come first, as many as the tokens
/// allow, and that is their thumbnail.
fn lfm2(image: Rgb, unit: usize, max_tokens: usize) -> Result<Vec<Piece>> {
    const TILE_TOKENS: usize = LFM2_TILE * LFM2_TILE;
    let size = [image.width, image.height];
    let nearest = sizes::nearest_grid(size, unit).map(|side| side.max(1));
    let grid =
        sizes::grid_within(size, nearest, unit, max_tokens.min(MIN_TOKENS)..=max_tokens.min(TILE_TOKENS));
    let max_tiles = LFM2_MAX_TILES.min((max_tokens - grid[0] * grid[1]) / TILE_TOKENS);
    let side = LFM2_TILE * unit;

    let mut pieces = Vec::new();
    let mut start = "<|image_start|>";
    if nearest[0] * nearest[1] > 2 * TILE_TOKENS
        && let Some([columns, rows]) = sizes::tile_grid(size, side, max_tiles)
    {
        let tiled = image.clone().resized(in_pixels([columns, rows], side), Filter::Bilinear)?;
        for row in 0..rows {
            for column in 0..columns {
                pieces.push(marker(&format!("{start}<|img_row_{}_col_{}|>", row + 1, column + 1)));
                pieces.push(tile(tiled.square(side, row, column)));
                start = "";
            }
        }
        start = "<|img_thumbnail|>";
    }
    let whole = tile(image.resized(in_pixels(grid, unit), Filter::Bilinear)?);
    pieces.extend([marker(start), whole, marker("<|image_end|>")]);
    Ok(pieces)
}
