//! What the host computes for an image encoder: a tile's patches, their position embeddings, and pooling.
//!
//! Patches go square by square, where a square is those that merge into one token. Attention does not depend on
//! their order, and this one makes a pixel shuffle a mere change of row width.

use alloc::{vec, vec::Vec};

use super::{ProjectorType, Tile, VisionSpec};

impl VisionSpec {
    /// The `[y, x]` of each of a tile's patches, in their order.
    pub(super) fn patch_grid(&self, tile: &Tile) -> Vec<[usize; 2]> {
        let span = self.span(0, tile);
        let side = self.merge_size;
        let place = |patch: usize| {
            let (token, within) = (patch / (side * side), patch % (side * side));
            [token / span.width * side + within / side, token % span.width * side + within % side]
        };
        (0..span.len() * side * side).map(place).collect()
    }

    /// Normalised pixels: `[patches, 3, patch_size, patch_size]`.
    pub(super) fn patch_pixels(&self, tile: &Tile, grid: &[[usize; 2]]) -> Vec<f32> {
        let size = self.patch_size;
        let mut values = Vec::with_capacity(tile.rgb.len());
        for [y, x] in grid {
            for line in 0..3 * size {
                let channel = line / size;
                let first = (y * size + line % size) * tile.width + x * size;
                for pixel in first..first + size {
                    let colour = f32::from(tile.rgb[3 * pixel + channel]) / 255.0;
                    values.push((colour - self.mean[channel]) / self.deviation[channel]);
                }
            }
        }
        values
    }

    /// `[patches, hidden_size]`. `table` is the bytes of [`VisionSpec::positions`].
    pub(super) fn position_embeddings(&self, tile: &Tile, grid: &[[usize; 2]], table: &[u8]) -> Vec<f32> {
        let weight = self.weights[self.positions];
        let side = weight.rows.isqrt();
        let mut sums = vec![0.0; grid.len() * self.hidden_size];
        let mut entry = vec![0.0; self.hidden_size];
        for (sum, &[y, x]) in sums.chunks_mut(self.hidden_size).zip(grid) {
            let mut add = |row: usize, factor: f32| {
                weight.kind.decode(&table[row * weight.row_bytes()..][..weight.row_bytes()], &mut entry);
                sum.iter_mut().zip(&entry).for_each(|(sum, value)| *sum += factor * value);
            };
            if self.kind == ProjectorType::Gemma4 {
                add(x, 1.0);
                add(weight.rows / 2 + y, 1.0);
                continue;
            }
            let columns = self.resize_taps(x, tile.width / self.patch_size, side);
            for (row, row_factor) in self.resize_taps(y, tile.height / self.patch_size, side) {
                columns.iter().for_each(|(column, factor)| add(row * side + column, row_factor * factor));
            }
        }
        sums
    }

    /// Linear interpolation from `side` values to `count`: the sources of one result, with their weights. Qwen
    /// aligns the corners, and SigLIP 2 aligns the edges and antialiases.
    fn resize_taps(&self, index: usize, count: usize, side: usize) -> Vec<(usize, f32)> {
        let scale = side as f32 / count as f32;
        let (centre, radius) = match self.kind {
            ProjectorType::Qwen3Vl => ((index * (side - 1)) as f32 / (count - 1).max(1) as f32, 1.0),
            _ => ((index as f32 + 0.5) * scale - 0.5, scale.max(1.0)),
        };
        let weighted = (0..side).map(|source| (source, radius - (source as f32 - centre).abs()));
        let mut taps: Vec<_> = weighted.filter(|tap| tap.1 > 0.0).collect();
        let total: f32 = taps.iter().map(|tap| tap.1).sum();
        taps.iter_mut().for_each(|tap| tap.1 /= total);
        taps
    }

    /// The mean of each square of `hidden`, which is `[patches, hidden_size]`.
    pub(super) fn pool(&self, hidden: &[f32]) -> Vec<f32> {
        let width = self.hidden_size;
        let count = self.merge_size * self.merge_size;
        let scale = if self.kind == ProjectorType::Gemma4 { libm::sqrtf(width as f32) } else { 1.0 };
        let mut means = vec![0.0; hidden.len() / count];
        for (patch, row) in hidden.chunks(width).enumerate() {
            means[patch / count * width..]
                .iter_mut()
                .zip(row)
                .for_each(|(mean, x)| *mean += x * scale / count as f32);
        }
        means
    }
}
