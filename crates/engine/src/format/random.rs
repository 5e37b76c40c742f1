//! Random weights in any type, for benchmarks and tests.

use alloc::{vec, vec::Vec};

use half::f16;

use super::{Float, FormatVisitor, PART, Quant, TensorType};
use crate::generation::Random;

impl TensorType {
    /// `count` weights, which fill whole blocks, with a root mean square near `size`. Every code occurs.
    pub fn random(self, count: usize, size: f32, random: &mut Random) -> Vec<u8> {
        self.visit(Fill { kind: self, count, size, random })
    }
}

struct Fill<'a> {
    kind: TensorType,
    count: usize,
    size: f32,
    random: &'a mut Random,
}

impl FormatVisitor for Fill<'_> {
    type Output = Vec<u8>;

    fn float<F: Float>(self) -> Vec<u8> {
        let widest = self.size * libm::sqrtf(3.0);
        let values: Vec<f32> =
            (0..self.count).map(|_| (2.0 * self.random.unit() as f32 - 1.0) * widest).collect();
        let mut bytes = Vec::new();
        self.kind.encode(&values, &mut bytes).expect("floats of this size can be written");
        bytes
    }

    fn quant<Q: Quant>(self) -> Vec<u8> {
        let mut bytes = vec![0; self.kind.bytes(self.count)];
        bytes
            .chunks_mut(8)
            .for_each(|word| word.copy_from_slice(&self.random.bits().to_le_bytes()[..word.len()]));
        // Formats with a minimum get one in the middle of their codes.
        let set_scale = |block: &mut [u8], scale: f32| {
            let scales = [scale, scale * ((1 << Q::BITS) - 1) as f32 / 2.0]
                .map(|scale| f16::from_f32(scale).to_le_bytes());
            let scales = &scales.as_flattened()[..2 + 2 * usize::from(Q::HAS_MIN)];
            block[Q::SCALE_AT..][..scales.len()].copy_from_slice(scales);
        };
        let mut sample = [0.0; PART];
        let sampled = bytes.chunks_exact_mut(Q::BYTES).take(16).map(|block| {
            set_scale(block, 1.0);
            // Every part, since each has a factor of its own.
            let squares = (0..Q::PARTS).map(|part| {
                Q::decode_part(block, part, &mut sample);
                sample.iter().map(|value| value * value).sum::<f32>()
            });
            squares.sum::<f32>() / (Q::PARTS * PART) as f32
        });
        let (total, blocks) =
            sampled.fold((1.0, 0.0), |(total, blocks), square| (total + square, blocks + 1.0));
        let scale = self.size / libm::sqrtf(total / blocks);
        for block in bytes.chunks_exact_mut(Q::BYTES) {
            let sign = if Q::HAS_MIN || self.random.bits() & 1 == 0 { 1.0 } else { -1.0 };
            set_scale(block, sign * scale * (0.5 + self.random.unit() as f32));
        }
        bytes
    }
}
