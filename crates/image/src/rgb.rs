//! RGB pixels, and resizing them to the same bytes as torchvision does. A general image library would round
//! differently, and an encoder's output shows that.

use std::f64::consts::PI;

use minnow_engine::{Result, ensure, try_filled, vision::Tile};
use sha2::{Digest, Sha256};

use crate::MAX_PIXELS;

#[derive(Clone, Copy)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    /// The distance at which the weight falls to zero for good.
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let x = distance.abs();
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { libm::sin(PI * x) / (PI * x) };
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            // Catmull-Rom.
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// The convolution that resizes one axis.
struct Kernel {
    /// For each output, its first input and the weights from there on.
    taps: Vec<(usize, Vec<i16>)>,
    /// The weights' fraction bits: as many as the largest leaves room for.
    precision: u32,
}

impl Kernel {
    fn new(filter: Filter, inputs: usize, outputs: usize) -> Self {
        let scale = inputs as f64 / outputs as f64;
        // When shrinking, the filter widens, which antialiases.
        let radius = filter.radius() * scale.max(1.0);
        let narrowing = scale.max(1.0).recip();
        let exact: Vec<(usize, Vec<f64>)> = (0..outputs)
            .map(|output| {
                let centre = scale * (output as f64 + 0.5);
                let reach = (centre - radius + 0.5) as usize..inputs.min((centre + radius + 0.5) as usize);
                let weight = |input: usize| filter.weight((input as f64 - centre + 0.5) * narrowing);
                let total: f64 = reach.clone().map(weight).sum();
                (reach.start, reach.map(|input| weight(input) / total).collect())
            })
            .collect();
        let largest = exact.iter().flat_map(|(_, weights)| weights).copied().fold(0.0, f64::max);
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round();
        let precision = (0..22).find(|bits| fixed(largest, bits + 1) > f64::from(i16::MAX)).unwrap_or(22);
        let taps = exact.into_iter().map(|(first, weights)| {
            (first, weights.into_iter().map(|weight| fixed(weight, precision) as i16).collect())
        });
        Self { taps: taps.collect(), precision }
    }

    fn to_byte(&self, sum: i32) -> u8 {
        ((sum + (1 << self.precision >> 1)) >> self.precision).clamp(0, 255) as u8
    }
}

#[derive(Clone)]
pub struct Rgb {
    pub width: usize,
    pub height: usize,
    /// `[height, width, 3]`.
    bytes: Vec<u8>,
}

impl Rgb {
    fn black(width: usize, height: usize) -> Result<Self> {
        ensure!(
            (1..=MAX_PIXELS).contains(&(width as u64).saturating_mul(height as u64)),
            InvalidArgument,
            "the projector would need the image at {width} by {height} pixels; use fewer imageTokens"
        );
        Ok(Self { width, height, bytes: try_filled(0, 3 * width * height)? })
    }

    pub fn on_white(rgba: &[u8], width: usize, height: usize) -> Result<Self> {
        let mut image = Self::black(width, height)?;
        for (out, &[red, green, blue, alpha]) in
            image.bytes.as_chunks_mut().0.iter_mut().zip(rgba.as_chunks().0)
        {
            let ink = |value: u8| (u32::from(255 - value) * u32::from(alpha) + 127) / 255;
            *out = [red, green, blue].map(|value| 255 - ink(value) as u8);
        }
        Ok(image)
    }

    /// The width changes first, and the result is rounded to bytes in between.
    pub fn resized(self, [width, height]: [usize; 2], filter: Filter) -> Result<Self> {
        let image = if width == self.width { self } else { self.with_width(width, filter)? };
        if height == image.height { Ok(image) } else { image.with_height(height, filter) }
    }

    fn with_width(self, width: usize, filter: Filter) -> Result<Self> {
        let mut image = Self::black(width, self.height)?;
        let kernel = Kernel::new(filter, self.width, width);
        let rows = self.bytes.as_chunks::<3>().0.chunks_exact(self.width);
        for (out, row) in image.bytes.as_chunks_mut().0.chunks_exact_mut(width).zip(rows) {
            for (out, (first, weights)) in out.iter_mut().zip(&kernel.taps) {
                let mut sums = [0; 3];
                for (pixel, &weight) in row[*first..].iter().zip(weights) {
                    for (sum, &value) in sums.iter_mut().zip(pixel) {
                        *sum += i32::from(value) * i32::from(weight);
                    }
                }
                *out = sums.map(|sum| kernel.to_byte(sum));
            }
        }
        Ok(image)
    }

    fn with_height(self, height: usize, filter: Filter) -> Result<Self> {
        let mut image = Self::black(self.width, height)?;
        let kernel = Kernel::new(filter, self.height, height);
        let row_bytes = 3 * self.width;
        let mut sums = vec![0; row_bytes];
        for (out, (first, weights)) in image.bytes.chunks_exact_mut(row_bytes).zip(&kernel.taps) {
            sums.fill(0);
            for (row, &weight) in self.bytes[first * row_bytes..].chunks_exact(row_bytes).zip(weights) {
                for (sum, &value) in sums.iter_mut().zip(row) {
                    *sum += i32::from(value) * i32::from(weight);
                }
            }
            out.iter_mut().zip(&sums).for_each(|(out, &sum)| *out = kernel.to_byte(sum));
        }
        Ok(image)
    }

    /// One square of a grid of them.
    pub fn square(&self, side: usize, row: usize, column: usize) -> Self {
        let rows = self.bytes.chunks_exact(3 * self.width).skip(row * side).take(side);
        let parts: Vec<_> = rows.map(|row| &row[3 * column * side..][..3 * side]).collect();
        Self { width: side, height: side, bytes: parts.concat() }
    }

    pub fn into_tile(self) -> Tile {
        // With the number of bytes, the width fixes the height.
        let hash = Sha256::new().chain_update((self.width as u32).to_le_bytes()).chain_update(&self.bytes);
        Tile { width: self.width, height: self.height, rgb: self.bytes, digest: hash.finalize().into() }
    }
}
