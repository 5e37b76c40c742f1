//! Times each kernel, and measures the GPU's copy bandwidth to compare them with, for `minnow bench`.

use minnow_engine::Result;
use wgpu::BufferUsages;

use crate::{
    Device, Gpu,
    buffers::OwnedBuffer,
    timer::{Clock, Timer},
};

/// Work is repeated until a submission takes this long, so that the overhead of submitting is negligible.
const MIN_MS: f64 = 50.0;

/// The total time of one kernel's dispatches in a step.
pub struct KernelTime {
    pub name: String,
    pub dispatches: usize,
    /// The size of the weights that they read, as laid out on the GPU.
    pub bytes: u64,
    pub seconds: f64,
}

/// The seconds for one repeat of some work, as the better of two runs. `run` gives the milliseconds for so many.
async fn seconds_each(mut run: impl AsyncFnMut(usize) -> Result<f64>) -> Result<f64> {
    let mut repeats = 1;
    while repeats < 1 << 12 && run(repeats).await? < MIN_MS {
        repeats *= 4;
    }
    Ok(run(repeats).await?.min(run(repeats).await?) / 1e3 / repeats as f64)
}

impl Device {
    /// Bytes read plus bytes written per second, by copies far larger than any hardware cache.
    pub async fn copy_bandwidth(&self, clock: Clock) -> Result<f64> {
        const PAIRS: usize = 4;
        const BYTES: u64 = 128 << 20;
        let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffers =
            [[(); 2]; PAIRS].map(|pair| pair.map(|()| OwnedBuffer::new(self, "copies", BYTES, usage)));
        let timer = Timer::new(self, clock);
        let run = async |repeats: usize| {
            let elapsed = timer.time(false, |encoder, _| {
                for [from, to] in buffers.iter().cycle().take(PAIRS * repeats) {
                    encoder.copy_buffer_to_buffer(&from.0, 0, &to.0, 0, None);
                }
                Ok(())
            });
            Ok(elapsed.await?.wall_ms)
        };
        Ok((2 * PAIRS as u64 * BYTES) as f64 / seconds_each(run).await?)
    }
}

impl Gpu {
    /// Times each kernel of the last batch, with its dispatches for all layers in one pass. Weights therefore
    /// come from memory, as in a real step, and each figure includes the barrier before it. This leaves
    /// garbage in the KV cache.
    pub async fn profile(&mut self, clock: Clock) -> Result<Vec<KernelTime>> {
        let runner = &mut self.runner;
        let mut groups: Vec<(KernelTime, Vec<_>)> = Vec::new();
        for step @ (index, _) in runner.steps() {
            let kernel = &runner.program.dispatches[index].kernel;
            let at = groups.iter().position(|(time, _)| time.name == kernel.name).unwrap_or(groups.len());
            if at == groups.len() {
                groups.push((
                    KernelTime { name: kernel.name.clone(), dispatches: 0, bytes: 0, seconds: 0.0 },
                    vec![],
                ));
            }
            let (time, steps) = &mut groups[at];
            time.dispatches += 1;
            time.bytes += kernel.bytes;
            steps.push(step);
        }
        let timer = Timer::new(&runner.device, clock);
        for (time, steps) in &mut groups {
            let run = async |repeats: usize| {
                let repeated = steps.repeat(repeats);
                let elapsed =
                    timer.time(true, |encoder, writes| runner.encode(encoder, &repeated, writes)).await?;
                Ok(elapsed.busy_ms.unwrap_or(elapsed.wall_ms))
            };
            time.seconds = seconds_each(run).await?;
        }
        Ok(groups.into_iter().map(|(time, _)| time).collect())
    }
}
