//! The back end that the GPU's own wasm module runs.

use std::task::{Poll, Waker};

use minnow_engine::{
    Error, Result, Token,
    backend::{Backend, Batch, Selection},
    error,
    pages::Slot,
    weights::WeightId,
};
use minnow_runtime::MakeGpu;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(typescript_type = "import('./gpu.js').Device")]
    pub type Device;
    #[wasm_bindgen(method, catch)]
    fn start(this: &Device, job: &[u8]) -> std::result::Result<Handle, JsValue>;

    type Handle;
    #[wasm_bindgen(method, catch)]
    fn facts(this: &Handle) -> std::result::Result<Vec<u8>, JsValue>;
    #[wasm_bindgen(method, catch)]
    fn load(this: &Handle, weight: usize, first_row: usize, bytes: &[u8])
    -> std::result::Result<(), JsValue>;
    #[wasm_bindgen(method, catch)]
    fn submit(this: &Handle, batch: &[u8]) -> std::result::Result<(), JsValue>;
    #[wasm_bindgen(method, catch)]
    fn poll(this: &Handle) -> std::result::Result<Option<Vec<Token>>, JsValue>;
    #[wasm_bindgen(method)]
    fn logits(this: &Handle, output: usize) -> Vec<f32>;
    #[wasm_bindgen(method, catch, js_name = copyOut)]
    fn copy_out(this: &Handle, slots: &[u8]) -> std::result::Result<(), JsValue>;
    #[wasm_bindgen(method)]
    fn copies(this: &Handle) -> Vec<js_sys::Uint8Array>;
    #[wasm_bindgen(method, catch, js_name = copyIn)]
    fn copy_in(this: &Handle, slot: &[u8], bytes: &[u8]) -> std::result::Result<(), JsValue>;
    #[wasm_bindgen(method, catch)]
    fn free(this: &Handle) -> std::result::Result<(), JsValue>;
}

/// Anything but an encoded error is a trap, which is as good as a lost device.
fn to_error(thrown: JsValue) -> Error {
    let encoded =
        thrown.dyn_ref::<js_sys::Uint8Array>().and_then(|bytes| postcard::from_bytes(&bytes.to_vec()).ok());
    encoded.unwrap_or_else(|| error!(DeviceLost, "the GPU's wasm module crashed"))
}

fn garbled(_: postcard::Error) -> Error {
    error!(BackendUnavailable, "the GPU's wasm module is from another version of the package")
}

struct Remote {
    handle: Handle,
    selection: Selection,
    cache_bytes: u64,
    chosen: Vec<Token>,
    logits: Vec<f32>,
}

pub fn on_gpu(device: Device) -> MakeGpu {
    Box::new(move |job| {
        let handle = device.start(&postcard::to_allocvec(&job).map_err(garbled)?).map_err(to_error)?;
        let (selection, cache_bytes) =
            postcard::from_bytes(&handle.facts().map_err(to_error)?).map_err(garbled)?;
        Ok(Box::new(Remote { handle, selection, cache_bytes, chosen: Vec::new(), logits: Vec::new() }))
    })
}

impl Drop for Remote {
    fn drop(&mut self) {
        // After a trap there is nothing more to do for it.
        drop(self.handle.free());
    }
}

impl Backend for Remote {
    fn load(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        self.handle.load(weight, first_row, bytes).map_err(to_error)
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        self.handle.submit(&postcard::to_allocvec(&batch).map_err(garbled)?).map_err(to_error)
    }

    /// That module wakes the worker itself.
    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        let Some(chosen) = self.handle.poll().map_err(to_error)? else { return Poll::Pending };
        self.chosen = chosen;
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        self.logits = self.handle.logits(output);
        &mut self.logits
    }

    fn selection(&self) -> Selection {
        self.selection
    }

    fn chosen(&self) -> &[Token] {
        &self.chosen
    }

    fn copy_out(&mut self, slots: &[Slot]) -> Result<()> {
        self.handle.copy_out(&postcard::to_allocvec(slots).map_err(garbled)?).map_err(to_error)
    }

    fn copies(&mut self) -> Vec<Vec<u8>> {
        self.handle.copies().iter().map(js_sys::Uint8Array::to_vec).collect()
    }

    fn copy_in(&mut self, slot: Slot, bytes: &[u8]) -> Result<()> {
        self.handle.copy_in(&postcard::to_allocvec(&slot).map_err(garbled)?, bytes).map_err(to_error)
    }

    fn cache_bytes(&self) -> u64 {
        self.cache_bytes
    }
}
