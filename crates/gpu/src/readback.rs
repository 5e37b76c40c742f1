//! Waits for submitted work: for the errors that WebGPU reports asynchronously, and for the mapping of the
//! buffer that holds the result.

use std::{
    fmt::Display,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Waker, ready},
};

use minnow_engine::{Error, Result, ensure, error};
use wgpu::{Buffer, ErrorFilter};

use crate::Device;

/// The result of an error scope, which resolves once the device has checked the work in it.
pub type PendingError = Pin<Box<dyn Future<Output = Result<()>>>>;

/// A failed allocation invalidates everything that uses it, so it is reported first, as the cause.
pub const ALL_ERRORS: [ErrorFilter; 3] =
    [ErrorFilter::OutOfMemory, ErrorFilter::Internal, ErrorFilter::Validation];

pub fn refusal(cause: &dyn Display) -> Error {
    error!(Internal, "WebGPU refused the work: {cause}")
}

pub fn to_result(error: Option<wgpu::Error>) -> Result<()> {
    match error {
        None => Ok(()),
        Some(wgpu::Error::OutOfMemory { .. }) => Err(error!(OutOfMemory, "the GPU has too little memory")),
        Some(cause) => Err(refusal(&cause)),
    }
}

/// Ready with the first error, or when there has been none.
pub fn poll_errors(pending: &mut Vec<PendingError>, waker: &Waker) -> Poll<Result<()>> {
    while let Some(scope) = pending.first_mut() {
        let outcome = ready!(scope.as_mut().poll(&mut Context::from_waker(waker)));
        drop(pending.remove(0));
        outcome?;
    }
    Poll::Ready(Ok(()))
}

/// Runs `work` inside an error scope of each kind. Their results come in the same order as `kinds`.
pub fn with_error_scopes<T>(
    device: &wgpu::Device,
    kinds: &[ErrorFilter],
    work: impl FnOnce() -> T,
) -> (T, Vec<PendingError>) {
    let scopes: Vec<_> = kinds.iter().rev().map(|&kind| device.push_error_scope(kind)).collect();
    let result = work();
    let pop = |scope: wgpu::ErrorScopeGuard| {
        let error = scope.pop();
        Box::pin(async { to_result(error.await) }) as PendingError
    };
    (result, scopes.into_iter().rev().map(pop).collect())
}

/// Shared with the callback of `map_async`.
#[derive(Default)]
struct MapState {
    has_succeeded: Option<bool>,
    waker: Option<Waker>,
}

fn lock(mapping: &Mutex<MapState>) -> MutexGuard<'_, MapState> {
    mapping.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A submission whose result has yet to be read. Dropping it abandons the result, and unmaps the buffer for
/// reuse.
pub struct PendingReadback {
    buffer: Buffer,
    bytes: u64,
    submission: Option<wgpu::SubmissionIndex>,
    mapping: Arc<Mutex<MapState>>,
    pub pending_errors: Vec<PendingError>,
}

impl Drop for PendingReadback {
    fn drop(&mut self) {
        if lock(&self.mapping).has_succeeded != Some(false) {
            self.buffer.unmap();
        }
    }
}

fn device_lost() -> Error {
    error!(DeviceLost, "the GPU device was lost")
}

impl PendingReadback {
    /// Submits commands that write `bytes` bytes to `buffer`, and starts to map it.
    pub fn submit(device: &Device, commands: wgpu::CommandBuffer, buffer: &Buffer, bytes: u64) -> Self {
        let submission = device.handles.queue.submit([commands]);
        let mapping = Arc::<Mutex<MapState>>::default();
        let shared = Arc::clone(&mapping);
        buffer.map_async(wgpu::MapMode::Read, ..bytes, move |result| {
            lock(&shared).has_succeeded = Some(result.is_ok());
            let waker = lock(&shared).waker.take();
            waker.into_iter().for_each(Waker::wake);
        });
        Self { buffer: buffer.clone(), bytes, submission, mapping, pending_errors: Vec::new() }
    }

    /// Calls `read` with the bytes once they are mapped, unless there was an error. Natively this blocks.
    pub fn poll(&mut self, device: &Device, waker: &Waker, read: impl FnOnce(&[u8])) -> Poll<Result<()>> {
        if cfg!(not(target_arch = "wasm32")) && lock(&self.mapping).has_succeeded.is_none() {
            let wait = wgpu::PollType::Wait { submission_index: self.submission.clone(), timeout: None };
            if device.handles.device.poll(wait).is_err() {
                lock(&self.mapping).has_succeeded.get_or_insert(false);
            }
        }
        ready!(poll_errors(&mut self.pending_errors, waker))?;
        let mut mapping = lock(&self.mapping);
        let Some(has_succeeded) = mapping.has_succeeded else {
            mapping.waker = Some(waker.clone());
            return Poll::Pending;
        };
        drop(mapping);
        Poll::Ready(self.finish(device, has_succeeded, read))
    }

    fn finish(&self, device: &Device, has_succeeded: bool, read: impl FnOnce(&[u8])) -> Result<()> {
        // A valid request to map a buffer fails only if the device was lost.
        if !has_succeeded {
            return Err(device_lost());
        }
        let uncaptured_error = device.handles.uncaptured_error.get();
        ensure!(
            uncaptured_error.is_none(),
            DeviceLost,
            "the GPU device failed: {}",
            uncaptured_error.map_or("", String::as_str)
        );
        read(&self.buffer.get_mapped_range(..self.bytes).map_err(|_| device_lost())?);
        Ok(())
    }
}
