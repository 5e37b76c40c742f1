//! Background compilation in a browser, through `createComputePipelineAsync`. The blocking form would stall the
//! browser's GPU process, and with it the drawing of every page.
//!
//! wgpu calls only the blocking form. So it is called twice, with that method replaced on the device: first to
//! start the compilation with wgpu's descriptor, and then to have wgpu wrap the finished pipeline.

use std::{
    cell::Cell,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
};

use js_sys::{Function, Promise, Reflect, futures::JsFuture};
use minnow_engine::Result;
use minnow_shaders::Shader;
use wasm_bindgen::prelude::*;

use super::{Parts, Pipeline};
use crate::readback::{ALL_ERRORS, refusal, with_error_scopes};

const BLOCKING: &str = "createComputePipeline";

fn js_device(parts: &Parts) -> js_sys::Object {
    parts.device.as_webgpu().map_or_else(js_sys::Object::new, |device| JsValue::from(device).unchecked_into())
}

/// Has wgpu create the pipeline, but with `replacement` in place of the device's method.
fn create_with(parts: &Parts, replacement: impl FnOnce(JsValue) -> JsValue + 'static) -> Pipeline {
    let device = js_device(parts);
    drop(Reflect::set(&device, &BLOCKING.into(), &Closure::once_into_js(replacement)));
    let pipeline = parts.create_pipeline();
    drop(Reflect::delete_property(&device, &BLOCKING.into()));
    pipeline
}

async fn compile(parts: Parts, started: JsValue) -> Result<Pipeline> {
    let compiled = JsFuture::from(Promise::resolve(&started)).await.map_err(|thrown| {
        refusal(
            &Reflect::get(&thrown, &"message".into())
                .ok()
                .and_then(|text| text.as_string())
                .unwrap_or_default(),
        )
    })?;
    Ok(create_with(&parts, move |_| compiled))
}

pub struct Compilation(Pin<Box<dyn Future<Output = Result<Pipeline>>>>);

impl Compilation {
    pub fn start(device: &wgpu::Device, name: &str, shader: &Shader) -> Self {
        let (parts, errors) = with_error_scopes(device, &ALL_ERRORS, || Parts::new(device, name, shader));
        let started = Rc::new(Cell::new(JsValue::UNDEFINED));
        let promise = Rc::clone(&started);
        let device = js_device(&parts);
        create_with(&parts, move |descriptor| {
            let method = Reflect::get(&device, &"createComputePipelineAsync".into());
            let outcome = method.and_then(|method| Function::from(method).call1(&device, &descriptor));
            promise.set(outcome.unwrap_or_else(|thrown| Promise::reject(&thrown).into()));
            JsValue::UNDEFINED
        });
        // The future is polled at once, so that a rejection has its handler even if no one waits for it.
        let mut compilation = Self(Box::pin(async move {
            let pipeline = compile(parts, started.take()).await;
            // An error in the source is the cause of any in the pipeline.
            for error in errors {
                error.await?;
            }
            pipeline
        }));
        drop(compilation.poll(Waker::noop()));
        compilation
    }

    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<Pipeline>> {
        self.0.as_mut().poll(&mut Context::from_waker(waker))
    }
}
