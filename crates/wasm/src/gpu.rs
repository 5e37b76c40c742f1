//! A proxy for the GPU back end, which is a separate wasm module. Plans and batches cross to it as postcard
//! bytes.

use std::task::{Poll, Waker};

use minnow_engine::{
    Error, Result,
    backend::{Backend, SamplingSupport},
    batch::Batch,
    error,
    kv_cache::CacheSlot,
    sampling::Sample,
    tuning::{GpuTuner, GpuTuning, TuningJob},
    weights::WeightId,
};
use minnow_runtime::GpuFactory;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(typescript_type = "import('./gpu.js').Device")]
    pub type Device;
    #[wasm_bindgen(method, catch)]
    fn start(this: &Device, job: &[u8]) -> std::result::Result<Handle, JsValue>;
    #[wasm_bindgen(method, catch)]
    fn tune(this: &Device, job: &[u8]) -> std::result::Result<Tuner, JsValue>;

    type Tuner;
    #[wasm_bindgen(method, catch)]
    fn hurry(this: &Tuner) -> std::result::Result<(), JsValue>;
    #[wasm_bindgen(method, catch)]
    fn poll(this: &Tuner) -> std::result::Result<Option<Vec<u8>>, JsValue>;
    #[wasm_bindgen(method, catch)]
    fn free(this: &Tuner) -> std::result::Result<(), JsValue>;

    type Handle;
    #[wasm_bindgen(method, catch, js_name = samplingSupport)]
    fn sampling_support(this: &Handle) -> std::result::Result<Vec<u8>, JsValue>;
    #[wasm_bindgen(method, catch, js_name = cacheBytes)]
    fn cache_bytes(this: &Handle) -> std::result::Result<f64, JsValue>;
    #[wasm_bindgen(method, catch)]
    fn load(this: &Handle, weight: usize, first_row: usize, bytes: &[u8])
    -> std::result::Result<(), JsValue>;
    #[wasm_bindgen(method, catch)]
    fn submit(this: &Handle, batch: &[u8]) -> std::result::Result<(), JsValue>;
    #[wasm_bindgen(method, catch)]
    fn poll(this: &Handle) -> std::result::Result<Option<Vec<u8>>, JsValue>;
    #[wasm_bindgen(method, catch, js_name = fetchLogits)]
    fn fetch_logits(this: &Handle) -> std::result::Result<(), JsValue>;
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

/// Anything thrown other than an encoded error is a trap, which is treated as a lost device.
fn to_error(thrown: JsValue) -> Error {
    let encoded =
        thrown.dyn_ref::<js_sys::Uint8Array>().and_then(|bytes| postcard::from_bytes(&bytes.to_vec()).ok());
    encoded.unwrap_or_else(|| error!(DeviceLost, "the GPU's wasm module crashed"))
}

fn version_mismatch(_: postcard::Error) -> Error {
    error!(BackendUnavailable, "the GPU's wasm module is from another version of the package")
}

struct TunerProxy(Tuner);

pub fn start_tuner(device: &Device, job: &TuningJob) -> Result<Box<dyn GpuTuner>> {
    Ok(Box::new(TunerProxy(
        device.tune(&postcard::to_allocvec(job).map_err(version_mismatch)?).map_err(to_error)?,
    )))
}

impl GpuTuner for TunerProxy {
    /// A trap here shows in the next poll.
    fn hurry(&mut self) {
        drop(self.0.hurry());
    }

    fn poll(&mut self, _: &Waker) -> Poll<Result<GpuTuning>> {
        let Some(found) = self.0.poll().map_err(to_error)? else { return Poll::Pending };
        Poll::Ready(postcard::from_bytes(&found).map_err(version_mismatch))
    }
}

impl Drop for TunerProxy {
    fn drop(&mut self) {
        drop(self.0.free());
    }
}

struct GpuProxy {
    handle: Handle,
    sampling_support: SamplingSupport,
    samples: Vec<Sample>,
    logits: Vec<f32>,
}

pub fn gpu_factory(device: Device) -> GpuFactory {
    Box::new(move |job| {
        let handle =
            device.start(&postcard::to_allocvec(&job).map_err(version_mismatch)?).map_err(to_error)?;
        let sampling_support =
            postcard::from_bytes(&handle.sampling_support().map_err(to_error)?).map_err(version_mismatch)?;
        Ok(Box::new(GpuProxy { handle, sampling_support, samples: Vec::new(), logits: Vec::new() }))
    })
}

impl Drop for GpuProxy {
    fn drop(&mut self) {
        // After a trap there is nothing more to do for it.
        drop(self.handle.free());
    }
}

impl Backend for GpuProxy {
    fn load(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        self.handle.load(weight, first_row, bytes).map_err(to_error)
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        self.handle.submit(&postcard::to_allocvec(&batch).map_err(version_mismatch)?).map_err(to_error)
    }

    /// The waker is unused, because the GPU's module wakes the worker itself.
    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        let Some(samples) = self.handle.poll().map_err(to_error)? else { return Poll::Pending };
        self.samples = postcard::from_bytes(&samples).map_err(version_mismatch)?;
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        self.logits = self.handle.logits(output);
        &mut self.logits
    }

    fn sampling_support(&self) -> SamplingSupport {
        self.sampling_support
    }

    fn samples(&self) -> &[Sample] {
        &self.samples
    }

    fn fetch_logits(&mut self) -> Result<()> {
        self.handle.fetch_logits().map_err(to_error)
    }

    fn copy_out(&mut self, slots: &[CacheSlot]) -> Result<()> {
        self.handle.copy_out(&postcard::to_allocvec(slots).map_err(version_mismatch)?).map_err(to_error)
    }

    fn copies(&mut self) -> Vec<Vec<u8>> {
        self.handle.copies().iter().map(js_sys::Uint8Array::to_vec).collect()
    }

    fn copy_in(&mut self, slot: CacheSlot, bytes: &[u8]) -> Result<()> {
        self.handle.copy_in(&postcard::to_allocvec(&slot).map_err(version_mismatch)?, bytes).map_err(to_error)
    }

    fn cache_bytes(&self) -> u64 {
        self.handle.cache_bytes().map_or(0, |bytes| bytes as u64)
    }
}
