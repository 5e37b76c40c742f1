//! Times work on the GPU: by the host's clock, and by the GPU's own timestamps where it has them.

use std::future::poll_fn;

use minnow_engine::Result;
use wgpu::BufferUsages;

use crate::{
    Device,
    buffers::OwnedBuffer,
    readback::{ALL_ERRORS, PendingReadback, with_error_scopes},
};

/// Two timestamps.
const BYTES: u64 = 16;

/// Milliseconds, never going back.
pub type Clock = fn() -> f64;

#[derive(Clone, Copy, Debug, Default)]
pub struct Elapsed {
    /// From the start of encoding until the result was back.
    pub wall_ms: f64,
    /// The longer of the GPU's time and the host's time to encode, which overlap in a stream of steps. `None`
    /// without timestamps.
    pub busy_ms: Option<f64>,
}

pub struct Timer {
    device: Device,
    clock: Clock,
    queries: Option<wgpu::QuerySet>,
    resolved: OwnedBuffer,
    readback: OwnedBuffer,
}

impl Timer {
    pub fn new(device: &Device, clock: Clock) -> Self {
        let handle = &device.handles.device;
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
        let has_timestamps = handle.features().contains(wgpu::Features::TIMESTAMP_QUERY);
        Self {
            device: device.clone(),
            clock,
            queries: has_timestamps.then(|| handle.create_query_set(&descriptor)),
            resolved: OwnedBuffer::new(
                device,
                "timing",
                BYTES,
                BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC,
            ),
            readback: OwnedBuffer::for_readback(device, BYTES),
        }
    }

    /// Submits what `encode` records, and waits for it. With `has_pass`, that is one compute pass, which is given
    /// any timestamps to write.
    pub async fn time(
        &self,
        has_pass: bool,
        encode: impl FnOnce(&mut wgpu::CommandEncoder, Option<wgpu::ComputePassTimestampWrites>) -> Result<()>,
    ) -> Result<Elapsed> {
        let handles = &self.device.handles;
        let queries = self.queries.as_ref().filter(|_| has_pass);
        let began = (self.clock)();
        let (pending, errors) = with_error_scopes(&handles.device, &ALL_ERRORS, || {
            let mut encoder = handles.device.create_command_encoder(&Default::default());
            let writes = queries.map(|query_set| wgpu::ComputePassTimestampWrites {
                query_set,
                beginning_of_pass_write_index: Some(0),
                end_of_pass_write_index: Some(1),
            });
            encode(&mut encoder, writes)?;
            queries.inspect(|queries| encoder.resolve_query_set(queries, 0..2, &self.resolved.0, 0));
            encoder.copy_buffer_to_buffer(&self.resolved.0, 0, &self.readback.0, 0, BYTES);
            Result::Ok(PendingReadback::submit(&self.device, encoder.finish(), &self.readback.0, BYTES))
        });
        let encode_ms = (self.clock)() - began;
        let mut pending = pending?;
        pending.pending_errors = errors;
        let mut ticks = [0u64; 2];
        poll_fn(|context| {
            pending.poll(&self.device, context.waker(), |bytes| {
                bytemuck::bytes_of_mut(&mut ticks).copy_from_slice(bytes)
            })
        })
        .await?;
        // Some drivers leave a timestamp out, or reset their counter between the two.
        let gpu_ticks = ticks[1].checked_sub(ticks[0]).filter(|_| queries.is_some() && ticks[0] > 0);
        let gpu_ms =
            gpu_ticks.map(|ticks| ticks as f64 * f64::from(handles.queue.get_timestamp_period()) / 1e6);
        Ok(Elapsed { wall_ms: (self.clock)() - began, busy_ms: gpu_ms.map(|ms| ms.max(encode_ms)) })
    }
}
