//! The bindings for loading a model: its options, and the loader that the worker feeds.

use std::{
    sync::Arc,
    task::{Poll, Waker},
};

use minnow_cpu::{Cpu, Isa};
use minnow_engine::{error, try_filled};
use minnow_runtime::{BackendChoice, CpuFactory, Host, LoadOptions, ReadRequest, parse_json};
use wasm_bindgen::prelude::*;

use crate::{
    Thrown,
    engine::{Engine, WakeFlag},
    gpu,
    rows::{Tables, row_reader_factory},
    threads,
};

pub fn cpu_factory(threads: usize) -> CpuFactory {
    Box::new(move |plan| Ok(Box::new(Cpu::new(plan, Isa::best(), threads::pool(threads))?)))
}

#[wasm_bindgen]
pub struct Devices(pub(crate) minnow_runtime::Devices);

#[wasm_bindgen]
impl Devices {
    /// Without a `device`, `no_device` says why.
    #[wasm_bindgen(constructor)]
    pub fn new(threads: usize, device: Option<gpu::Device>, no_device: &str) -> Self {
        let gpu = device.map(gpu::gpu_factory).ok_or_else(|| error!(BackendUnavailable, "{no_device}"));
        Self(minnow_runtime::Devices { cpu: cpu_factory(threads), gpu })
    }
}

/// Polls for as long as there is work to do at once. Returns whether the outcome is ready.
pub fn is_ready(poll: &mut dyn FnMut(&Waker) -> Poll<minnow_engine::Result<()>>) -> Result<bool, Thrown> {
    let woken = Arc::<WakeFlag>::default();
    loop {
        match poll(&Arc::clone(&woken).into())? {
            Poll::Pending if woken.take() => {}
            outcome => return Ok(outcome.is_ready()),
        }
    }
}

/// Makes room in `window` for a read. Returns `[shard, offset, length, address of the window]`, or with no read nothing.
pub fn describe_read(read: Option<ReadRequest>, window: &mut Vec<u8>) -> Result<Vec<f64>, Thrown> {
    let Some(read) = read else { return Ok(Vec::new()) };
    if window.len() < read.bytes {
        *window = try_filled(0, read.bytes)?;
    }
    Ok(vec![read.shard as f64, read.offset as f64, read.bytes as f64, window.as_mut_ptr() as usize as f64])
}

#[wasm_bindgen]
pub struct Options(pub(crate) LoadOptions);

#[wasm_bindgen]
impl Options {
    #[wasm_bindgen(constructor)]
    pub fn new(json: &str) -> Result<Self, Thrown> {
        Ok(Self(LoadOptions::from_json(&parse_json(json)?)?))
    }

    #[wasm_bindgen(getter)]
    pub fn threads(&self) -> Option<usize> {
        self.0.threads
    }

    #[wasm_bindgen(getter)]
    pub fn sha256(&self) -> Vec<String> {
        self.0.sha256.clone()
    }

    #[wasm_bindgen(getter, js_name = hasTemplate)]
    pub fn has_template(&self) -> bool {
        self.0.chat_template.is_some()
    }

    #[wasm_bindgen(getter, js_name = wantsGpu)]
    pub fn wants_gpu(&self) -> bool {
        self.0.wants_gpu()
    }

    #[wasm_bindgen(getter, js_name = needsGpu)]
    pub fn needs_gpu(&self) -> bool {
        self.0.backend == BackendChoice::Gpu
    }

    #[wasm_bindgen(getter, js_name = allowsSoftwareGpu)]
    pub fn allows_software_gpu(&self) -> bool {
        self.0.allows_software_gpu()
    }

    #[wasm_bindgen(js_name = forDraft)]
    pub fn for_draft(&self, engine: &Engine) -> Self {
        Self(self.0.for_draft(&engine.model.loaded.placement))
    }

    /// Call it before loading the engine's model again, after a lost device.
    #[wasm_bindgen(js_name = prepareReload)]
    pub fn prepare_reload(&mut self, engine: &Engine) {
        engine.model.prepare_reload(&mut self.0);
    }
}

/// The worker reads the range that `wanted` describes straight from the file into `window`, and calls `feed`.
#[wasm_bindgen]
pub struct Loader {
    loader: minnow_runtime::Loader,
    options: LoadOptions,
    window: Vec<u8>,
}

#[wasm_bindgen]
impl Loader {
    #[wasm_bindgen(constructor)]
    pub fn new(
        sizes: &[f64],
        options: &Options,
        devices: Devices,
        device_bytes: f64,
        tables: Tables,
        has_projector: bool,
    ) -> Result<Self, Thrown> {
        let host = Host {
            memory_bytes: Some(device_bytes as u64),
            row_reader: Some(row_reader_factory(tables)),
            has_projector,
        };
        let sizes = sizes.iter().map(|&size| size as u64).collect();
        let loader = minnow_runtime::Loader::new(sizes, options.0.clone(), devices.0, host)?;
        Ok(Self { loader, options: options.0.clone(), window: Vec::new() })
    }

    /// Whether it is ready for `wanted`. If not, it is waiting for the GPU or for a read.
    pub fn poll(&mut self) -> Result<bool, Thrown> {
        is_ready(&mut |waker| self.loader.poll(waker))
    }

    /// See [`describe_read`].
    pub fn wanted(&mut self) -> Result<Vec<f64>, Thrown> {
        describe_read(self.loader.wanted(), &mut self.window)
    }

    pub fn feed(&mut self, bytes: usize) -> Result<(), Thrown> {
        Ok(self.loader.feed(&self.window[..bytes.min(self.window.len())])?)
    }

    pub fn finish(self) -> Result<Engine, Thrown> {
        drop(self.window);
        Ok(Engine::new(self.loader.finish()?, &self.options))
    }

    #[wasm_bindgen(js_name = draftFor)]
    pub fn draft_for(self, engine: &mut Engine) -> Result<(), Thrown> {
        Ok(engine.model.use_draft(self.loader.finish()?)?)
    }

    /// Hands the reloaded model to an engine whose device was lost.
    pub fn restore(self, engine: &mut Engine) -> Result<(), Thrown> {
        Ok(engine.model.resume(self.loader.finish()?)?)
    }
}
