//! Waits for submitted work: for the errors that it raised, and for the bytes that it sends back.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Waker, ready},
};

use minnow_engine::{Error, Result, ensure, error};
use wgpu::{Buffer, ErrorFilter};

use crate::Device;

/// What a scope caught, once the device has said.
pub type Caught = Pin<Box<dyn Future<Output = Option<wgpu::Error>>>>;

/// Runs `work`, catching errors of these kinds. They are reported in this order.
pub fn catching<T>(device: &Device, kinds: &[ErrorFilter], work: impl FnOnce() -> T) -> (T, Vec<Caught>) {
    let scopes: Vec<_> =
        kinds.iter().rev().map(|&kind| device.handles.device.push_error_scope(kind)).collect();
    let result = work();
    (result, scopes.into_iter().rev().map(|scope| Box::pin(scope.pop()) as Caught).collect())
}

#[derive(Default)]
struct Mapping {
    has_succeeded: Option<bool>,
    waker: Option<Waker>,
}

fn lock(mapping: &Mutex<Mapping>) -> MutexGuard<'_, Mapping> {
    mapping.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Dropping it abandons the result, and frees its buffer for the next.
pub struct Receipt {
    buffer: Buffer,
    bytes: u64,
    submission: Option<wgpu::SubmissionIndex>,
    mapping: Arc<Mutex<Mapping>>,
    pub caught: Vec<Caught>,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if lock(&self.mapping).has_succeeded != Some(false) {
            self.buffer.unmap();
        }
    }
}

fn lost() -> Error {
    error!(DeviceLost, "the GPU device was lost")
}

impl Receipt {
    /// Submits commands that leave `bytes` in `buffer`.
    pub fn submit(device: &Device, commands: wgpu::CommandBuffer, buffer: &Buffer, bytes: u64) -> Self {
        let submission = device.handles.queue.submit([commands]);
        let mapping = Arc::<Mutex<Mapping>>::default();
        let shared = Arc::clone(&mapping);
        buffer.map_async(wgpu::MapMode::Read, ..bytes, move |result| {
            lock(&shared).has_succeeded = Some(result.is_ok());
            let waker = lock(&shared).waker.take();
            waker.into_iter().for_each(Waker::wake);
        });
        Self { buffer: buffer.clone(), bytes, submission, mapping, caught: Vec::new() }
    }

    /// Natively this blocks. `read` gets the bytes only if nothing went wrong.
    pub fn poll(&mut self, device: &Device, waker: &Waker, read: impl FnOnce(&[u8])) -> Poll<Result<()>> {
        if cfg!(not(target_arch = "wasm32")) && lock(&self.mapping).has_succeeded.is_none() {
            let wait = wgpu::PollType::Wait { submission_index: self.submission.clone(), timeout: None };
            if device.handles.device.poll(wait).is_err() {
                lock(&self.mapping).has_succeeded.get_or_insert(false);
            }
        }
        while let Some(caught) = self.caught.first_mut() {
            let caught = ready!(caught.as_mut().poll(&mut Context::from_waker(waker)));
            drop(self.caught.remove(0));
            match caught {
                None => {}
                Some(wgpu::Error::OutOfMemory { .. }) => {
                    return Poll::Ready(Err(error!(OutOfMemory, "the GPU has too little memory")));
                }
                Some(cause) => return Poll::Ready(Err(error!(Internal, "WebGPU refused the work: {cause}"))),
            }
        }
        let mut mapping = lock(&self.mapping);
        let Some(has_succeeded) = mapping.has_succeeded else {
            mapping.waker = Some(waker.clone());
            return Poll::Pending;
        };
        drop(mapping);
        Poll::Ready(self.finish(device, has_succeeded, read))
    }

    fn finish(&self, device: &Device, has_succeeded: bool, read: impl FnOnce(&[u8])) -> Result<()> {
        // A valid request to map fails for no other reason.
        if !has_succeeded {
            return Err(lost());
        }
        let fault = device.handles.fault.get();
        ensure!(fault.is_none(), DeviceLost, "the GPU device failed: {}", fault.map_or("", String::as_str));
        read(&self.buffer.get_mapped_range(..self.bytes).map_err(|_| lost())?);
        Ok(())
    }
}
