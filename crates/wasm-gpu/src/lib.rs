//! The GPU back end as a wasm module of its own. A page without a GPU never fetches it, and a trap in it
//! leaves the engine running.
//!
//! The engine's module calls it through `gpu.rs` in `crates/wasm`. Jobs, batches and errors are serialised
//! with postcard to cross between the two.

#![cfg(target_arch = "wasm32")]

use std::{
    cell::RefCell,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use minnow_engine::{Error, backend::Backend as _, error, tuning::GpuTuner as _};
use minnow_gpu::{Features, Gpu};
use minnow_wasm_heap::Heap;
use wasm_bindgen::prelude::*;

#[global_allocator]
static ALLOCATOR: Heap = Heap;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_namespace = performance)]
    fn now() -> f64;
}

/// An error that is thrown to JavaScript as postcard bytes.
pub struct Thrown(Error);

impl From<Error> for Thrown {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<postcard::Error> for Thrown {
    fn from(_: postcard::Error) -> Self {
        Self(error!(BackendUnavailable, "the GPU's wasm module is from another version of the package"))
    }
}

impl From<Thrown> for JsValue {
    fn from(Thrown(error): Thrown) -> Self {
        js_sys::Uint8Array::from(&postcard::to_allocvec(&error).unwrap_or_default()[..]).into()
    }
}

thread_local! {
    static ON_WAKE: RefCell<Option<js_sys::Function>> = const { RefCell::new(None) };
}

/// A waker that calls the worker's `wake` function.
struct JsWaker;

impl Wake for JsWaker {
    fn wake(self: Arc<Self>) {
        ON_WAKE.with_borrow(|wake| wake.as_ref().map(|wake| drop(wake.call0(&JsValue::NULL))));
    }
}

fn waker() -> Waker {
    Arc::new(JsWaker).into()
}

/// A device that is being opened. The worker polls it directly, with no executor, so that a trap reaches the
/// worker's own code instead of a promise callback.
#[wasm_bindgen]
pub struct Opening(Pin<Box<dyn Future<Output = minnow_engine::Result<minnow_gpu::Device>>>>);

#[wasm_bindgen]
impl Opening {
    /// From now on, `wake` is called whenever anything in this module should be polled again. `losses` is how
    /// many devices the worker has lost.
    #[wasm_bindgen(constructor)]
    pub fn new(packed_dot: bool, losses: u32, wake: js_sys::Function) -> Self {
        ON_WAKE.set(Some(wake));
        let opening = minnow_gpu::Device::open(Features { packed_dot, ..Features::ALL }, true);
        Self(Box::pin(async move { Ok(opening.await?.after_losses(losses)) }))
    }

    pub fn poll(&mut self) -> Result<Option<Device>, JsError> {
        match self.0.as_mut().poll(&mut Context::from_waker(&waker())) {
            Poll::Pending => Ok(None),
            Poll::Ready(device) => {
                device.map(|device| Some(Device(device))).map_err(|error| JsError::new(&error.message))
            }
        }
    }
}

#[wasm_bindgen]
pub struct Device(minnow_gpu::Device);

#[wasm_bindgen]
impl Device {
    pub fn start(&self, job: &[u8]) -> Result<Backend, Thrown> {
        Ok(Backend(Gpu::start(&self.0, postcard::from_bytes(job)?)?))
    }

    pub fn tune(&self, job: &[u8]) -> Result<Tuner, Thrown> {
        Ok(Tuner(minnow_gpu::Tuner::start(&self.0, postcard::from_bytes(job)?, now)))
    }

    /// All that this module knows of what stored tuning depends on.
    pub fn identity(&self) -> String {
        self.0.identity()
    }
}

#[wasm_bindgen]
pub struct Tuner(minnow_gpu::Tuner);

#[wasm_bindgen]
impl Tuner {
    pub fn hurry(&mut self) {
        self.0.hurry();
    }

    /// What it found, serialised, once it has finished.
    pub fn poll(&mut self) -> Result<Option<Vec<u8>>, Thrown> {
        let Poll::Ready(found) = self.0.poll(&waker())? else { return Ok(None) };
        Ok(Some(postcard::to_allocvec(&found)?))
    }
}

#[wasm_bindgen]
pub struct Backend(Gpu);

#[wasm_bindgen]
impl Backend {
    #[wasm_bindgen(js_name = samplingSupport)]
    pub fn sampling_support(&self) -> Result<Vec<u8>, Thrown> {
        Ok(postcard::to_allocvec(&self.0.sampling_support())?)
    }

    #[wasm_bindgen(js_name = cacheBytes)]
    pub fn cache_bytes(&self) -> f64 {
        self.0.cache_bytes() as f64
    }

    pub fn load(&mut self, weight: usize, first_row: usize, bytes: &[u8]) -> Result<(), Thrown> {
        Ok(self.0.load(weight, first_row, bytes)?)
    }

    pub fn submit(&mut self, batch: &[u8]) -> Result<(), Thrown> {
        Ok(self.0.submit(postcard::from_bytes(batch)?)?)
    }

    /// The samples, serialised, once the oldest batch has finished.
    pub fn poll(&mut self) -> Result<Option<Vec<u8>>, Thrown> {
        Ok(self.0.poll(&waker())?.is_ready().then(|| postcard::to_allocvec(self.0.samples())).transpose()?)
    }

    #[wasm_bindgen(js_name = fetchLogits)]
    pub fn fetch_logits(&mut self) -> Result<(), Thrown> {
        Ok(self.0.fetch_logits()?)
    }

    #[wasm_bindgen(js_name = copyOut)]
    pub fn copy_out(&mut self, slots: &[u8]) -> Result<(), Thrown> {
        Ok(self.0.copy_out(&postcard::from_bytes::<Vec<_>>(slots)?)?)
    }

    pub fn copies(&mut self) -> Vec<js_sys::Uint8Array> {
        self.0.copies().iter().map(|bytes| bytes[..].into()).collect()
    }

    #[wasm_bindgen(js_name = copyIn)]
    pub fn copy_in(&mut self, slot: &[u8], bytes: &[u8]) -> Result<(), Thrown> {
        Ok(self.0.copy_in(postcard::from_bytes(slot)?, bytes)?)
    }

    pub fn logits(&mut self, output: usize) -> Vec<f32> {
        self.0.logits(output).to_vec()
    }
}
