//! The wasm-bindgen bindings that the npm package's worker calls. Structured values cross as JSON.
//!
//! `loader` and `projector` load a model, `engine`, `openai` and `speech` run it, and `model_files` helps to download and check one. `gpu`,
//! `grammars`, `rows` and `storage` implement the runtime's traits over JavaScript objects.

#[cfg(target_arch = "wasm32")]
mod allocator;
mod engine;
mod gpu;
mod grammars;
mod loader;
mod model_files;
mod openai;
mod projector;
mod rows;
mod speech;
mod storage;
mod threads;
mod tuning;

use minnow_engine::Error;
use wasm_bindgen::prelude::*;

/// Thrown as a JavaScript error with a `code`. Anything else that is thrown means the module is broken.
pub struct Thrown(Error);

impl From<Error> for Thrown {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<Thrown> for JsValue {
    fn from(Thrown(error): Thrown) -> Self {
        let thrown = js_sys::Error::new(&error.message);
        thrown.set_name("EngineError");
        // Setting a property of a new error cannot fail.
        drop(js_sys::Reflect::set(&thrown, &"code".into(), &error.code.as_str().into()));
        thrown.into()
    }
}
