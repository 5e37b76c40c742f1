//! The GPU back end as a wasm module of its own. A page without a GPU never fetches it, and a trap in it leaves
//! the engine running.
//!
//! The engine's module calls it through `gpu.rs` there. Jobs, batches and errors cross as postcard bytes.

#![cfg(target_arch = "wasm32")]

use std::{
    cell::RefCell,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use minnow_engine::{Error, Token, backend::Backend as _, error};
use minnow_gpu::{Features, Gpu};
use wasm_bindgen::prelude::*;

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

struct Worker;

impl Wake for Worker {
    fn wake(self: Arc<Self>) {
        ON_WAKE.with_borrow(|wake| wake.as_ref().map(|wake| drop(wake.call0(&JsValue::NULL))));
    }
}

fn waker() -> Waker {
    Arc::new(Worker).into()
}

/// The worker polls, with no executor, so that a trap reaches it and not some callback.
#[wasm_bindgen]
pub struct Opening(Pin<Box<dyn Future<Output = minnow_engine::Result<minnow_gpu::Device>>>>);

#[wasm_bindgen]
impl Opening {
    /// From now on, `wake` is called whenever a poll of anything here is worthwhile.
    #[wasm_bindgen(constructor)]
    pub fn new(packed_dot: bool, wake: js_sys::Function) -> Self {
        ON_WAKE.set(Some(wake));
        Self(Box::pin(minnow_gpu::Device::open(Features { packed_dot, ..Features::ALL }, true)))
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
}

#[wasm_bindgen]
pub struct Backend(Gpu);

#[wasm_bindgen]
impl Backend {
    /// Its selection, and the bytes of its cache.
    pub fn facts(&self) -> Result<Vec<u8>, Thrown> {
        Ok(postcard::to_allocvec(&(self.0.selection(), self.0.cache_bytes()))?)
    }

    pub fn load(&mut self, weight: usize, first_row: usize, bytes: &[u8]) -> Result<(), Thrown> {
        Ok(self.0.load(weight, first_row, bytes)?)
    }

    pub fn submit(&mut self, batch: &[u8]) -> Result<(), Thrown> {
        Ok(self.0.submit(postcard::from_bytes(batch)?)?)
    }

    /// Once it is ready, the tokens that were chosen.
    pub fn poll(&mut self) -> Result<Option<Vec<Token>>, Thrown> {
        Ok(self.0.poll(&waker())?.is_ready().then(|| self.0.chosen().to_vec()))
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
