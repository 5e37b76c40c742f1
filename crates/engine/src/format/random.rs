//! Random weights in any type, for benchmarks and tests.

use alloc::{vec, vec::Vec};

use super::{BlockFormat, Float, Format, FormatVisitor, ScaleKind, TensorType};
use crate::random::Random;

impl TensorType {
    /// `count` weights, which fill whole blocks, with a root mean square near `rms`. Every code occurs.
    pub fn random(self, count: usize, rms: f32, random: &mut Random) -> Vec<u8> {
        self.visit(Fill { kind: self, count, rms, random })
    }
}

struct Fill<'a> {
    kind: TensorType,
    count: usize,
    rms: f32,
    random: &'a mut Random,
}

impl FormatVisitor for Fill<'_> {
    type Output = Vec<u8>;

    fn float<F: Float>(self) -> Vec<u8> {
        let widest = self.rms * libm::sqrtf(3.0);
        let values: Vec<f32> =
            (0..self.count).map(|_| (2.0 * self.random.uniform() as f32 - 1.0) * widest).collect();
        let mut bytes = Vec::new();
        self.kind.encode(&values, &mut bytes).expect("floats of this size can be written");
        bytes
    }

    fn quant<B: BlockFormat>(self) -> Vec<u8> {
        self.blocks(B::FORMAT)
    }
}

impl Fill<'_> {
    fn blocks(self, format: &Format) -> Vec<u8> {
        let shape = format.shape;
        let mut bytes = vec![0; self.kind.bytes(self.count)];
        bytes
            .chunks_mut(8)
            .for_each(|word| word.copy_from_slice(&self.random.next_u64().to_le_bytes()[..word.len()]));
        // Formats with a minimum get one in the middle of their codes.
        let set_scale = |block: &mut [u8], scale: f32| {
            format.set_scales(block, scale, scale * ((1 << shape.bits) - 1) as f32 / 2.0);
        };
        let mut sample = vec![0.0; shape.block_size];
        let sampled = bytes.chunks_exact_mut(format.bytes).take(16).map(|block| {
            set_scale(block, 1.0);
            format.decode(block, &mut sample);
            sample.iter().map(|value| value * value).sum::<f32>() / sample.len() as f32
        });
        let (total, blocks) =
            sampled.fold((1.0, 0.0), |(total, blocks), square| (total + square, blocks + 1.0));
        let scale = self.rms / libm::sqrtf(total / blocks);
        for block in bytes.chunks_exact_mut(format.bytes) {
            let sign = if shape.has_min || self.random.next_u64() & 1 == 0 { 1.0 } else { -1.0 };
            set_scale(block, sign * scale * (0.5 + self.random.uniform() as f32));
            if shape.scales == ScaleKind::Float8 {
                // Each group gets a mantissa of its own.
                let scales = &mut block[format.scale_at..][..shape.block_size / shape.group_size];
                scales.iter_mut().for_each(|scale| *scale ^= self.random.next_u64() as u8 & 3);
            }
        }
        bytes
    }
}
