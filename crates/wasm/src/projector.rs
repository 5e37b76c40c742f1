//! The bindings for loading a projector, which the worker feeds as it does a model's loader.
//!
//! `#[inline(never)]` puts a function in the engine's second wasm file: see scripts/lib/media-code.js.

use wasm_bindgen::prelude::*;

use crate::{
    Thrown,
    engine::Engine,
    loader::{Devices, Options, describe_read, is_ready},
};

#[wasm_bindgen]
pub struct ProjectorLoader {
    loader: minnow_runtime::ProjectorLoader,
    window: Vec<u8>,
}

#[wasm_bindgen]
impl ProjectorLoader {
    #[wasm_bindgen(constructor)]
    #[inline(never)]
    pub fn new(size: f64, engine: &Engine, options: &Options, devices: Devices) -> Result<Self, Thrown> {
        let loader = minnow_runtime::ProjectorLoader::new(
            size as u64,
            &engine.model.loaded,
            options.0.clone(),
            devices.0,
        )?;
        Ok(Self { loader, window: Vec::new() })
    }

    #[inline(never)]
    pub fn poll(&mut self) -> Result<bool, Thrown> {
        is_ready(&mut |waker| self.loader.poll(waker))
    }

    #[inline(never)]
    pub fn wanted(&mut self) -> Result<Vec<f64>, Thrown> {
        describe_read(self.loader.wanted(), &mut self.window)
    }

    #[inline(never)]
    pub fn feed(&mut self, bytes: usize) -> Result<(), Thrown> {
        Ok(self.loader.feed(&self.window[..bytes.min(self.window.len())])?)
    }

    #[inline(never)]
    pub fn finish(self, engine: &mut Engine) -> Result<(), Thrown> {
        Ok(self.loader.finish(&mut engine.model)?)
    }
}
