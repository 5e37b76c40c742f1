//! Times each kernel, and measures the GPU's copy bandwidth to compare them with, for `minnow bench`.

use std::time::Instant;

use minnow_engine::{Result, backend::block_on};
use wgpu::BufferUsages;

use crate::{Device, Gpu, memory::Allocator, readback::PendingReadback};

/// Work is repeated until a submission takes this long, so that the overhead of submitting is negligible.
const MIN_SECONDS: f64 = 0.05;

/// The total time of one kernel's dispatches in a step.
pub struct KernelTime {
    pub name: String,
    pub dispatches: usize,
    /// The size of the weights that they read, as laid out on the GPU.
    pub bytes: u64,
    pub seconds: f64,
}

impl Device {
    /// The seconds for one repeat of the commands that `encode` records, as the better of two runs.
    fn time(&self, mut encode: impl FnMut(&mut wgpu::CommandEncoder, usize)) -> Result<f64> {
        let mut allocator = Allocator::new(self);
        let source = allocator.storage("timing", 1, 4)?;
        let readback = allocator.buffer("timing", 4, BufferUsages::MAP_READ);
        let mut run = |repeats: usize| {
            let mut encoder = self.handles.device.create_command_encoder(&Default::default());
            encode(&mut encoder, repeats);
            encoder.copy_buffer_to_buffer(&source, 0, &readback, 0, 4);
            let commands = encoder.finish();
            let began = Instant::now();
            let mut pending = PendingReadback::submit(self, commands, &readback, 4);
            block_on(|waker| pending.poll(self, waker, |_| ())).map(|()| began.elapsed().as_secs_f64())
        };
        let mut repeats = 1;
        while repeats < 1 << 12 && run(repeats)? < MIN_SECONDS {
            repeats *= 4;
        }
        Ok(run(repeats)?.min(run(repeats)?) / repeats as f64)
    }

    /// Bytes read plus bytes written per second, by copies far larger than any hardware cache.
    pub fn copy_bandwidth(&self) -> Result<f64> {
        const PAIRS: usize = 4;
        const BYTES: usize = 128 << 20;
        let mut allocator = Allocator::new(self);
        let buffers: Vec<_> = (0..2 * PAIRS)
            .map(|_| allocator.storage("the bandwidth test's buffers", 1, BYTES))
            .collect::<Result<_>>()?;
        let seconds = self.time(|encoder, repeats| {
            for [from, to] in buffers.as_chunks().0.iter().cycle().take(PAIRS * repeats) {
                encoder.copy_buffer_to_buffer(from, 0, to, 0, None);
            }
        })?;
        Ok((2 * PAIRS * BYTES) as f64 / seconds)
    }
}

impl Gpu {
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Times each kernel of the last batch, with its dispatches for all layers in one pass. Weights therefore
    /// come from memory, as in a real step, and each figure includes the barrier before it. This leaves
    /// garbage in the KV cache.
    pub fn profile(&self) -> Result<Vec<KernelTime>> {
        let mut groups: Vec<(&str, Vec<_>)> = Vec::new();
        for dispatch in
            self.program.dispatches.iter().filter(|dispatch| dispatch.grid(&self.batch_sizes).is_some())
        {
            match groups.iter_mut().find(|group| group.0 == dispatch.name) {
                Some(group) => group.1.push(dispatch),
                None => groups.push((&dispatch.name, vec![dispatch])),
            }
        }
        let time = |(name, dispatches): (&str, Vec<&crate::kernels::Dispatch>)| {
            let seconds = self.device.time(|encoder, repeats| {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                for dispatch in dispatches.iter().cycle().take(dispatches.len() * repeats) {
                    dispatch.encode(&mut pass, &self.batch_sizes);
                }
            })?;
            let bytes = dispatches.iter().map(|dispatch| dispatch.bytes).sum();
            Ok(KernelTime { name: name.into(), dispatches: dispatches.len(), bytes, seconds })
        };
        groups.into_iter().map(time).collect()
    }
}
