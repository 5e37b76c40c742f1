//! Loading and running one model.

use minnow_cpu::{Cpu, Isa};
use minnow_engine::{Token, try_filled};
use minnow_runtime::{
    Event, Input, LoadOptions, MakeBackend, Model, Request, RequestId, TokenizeOptions, parse_json,
};
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use crate::{Thrown, threads};

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_namespace = performance)]
    fn now() -> f64;
    #[wasm_bindgen(thread_local_v2, js_namespace = performance, js_name = timeOrigin)]
    static TIME_ORIGIN: f64;
}

fn clock() -> f64 {
    TIME_ORIGIN.with(|origin| origin + now())
}

#[wasm_bindgen]
pub struct Options(LoadOptions);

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

    #[wasm_bindgen(getter, js_name = automaticBackend)]
    pub fn automatic_backend(&self) -> bool {
        self.0.automatic_backend
    }
}

/// The worker fills the window that `wanted` describes, straight from the file, and calls `feed`.
#[wasm_bindgen]
pub struct Loader {
    loader: minnow_runtime::Loader,
    options: LoadOptions,
    window: Vec<u8>,
}

#[wasm_bindgen]
impl Loader {
    #[wasm_bindgen(constructor)]
    pub fn new(sizes: &[f64], options: &Options, threads: usize) -> Result<Self, Thrown> {
        let make_backend: MakeBackend =
            Box::new(move |plan| Ok(Box::new(Cpu::new(plan, Isa::best(), threads::pool(threads))?)));
        let sizes = sizes.iter().map(|&size| size as u64).collect();
        let loader = minnow_runtime::Loader::new(sizes, options.0.clone(), make_backend)?;
        Ok(Self { loader, options: options.0.clone(), window: Vec::new() })
    }

    /// The shard, the offset in it, the length, and the window's address. Empty once the model is whole.
    pub fn wanted(&mut self) -> Result<Vec<f64>, Thrown> {
        let Some(read) = self.loader.wanted() else { return Ok(Vec::new()) };
        if self.window.len() < read.bytes {
            self.window = try_filled(0, read.bytes)?;
        }
        Ok(vec![
            read.shard as f64,
            read.offset as f64,
            read.bytes as f64,
            self.window.as_mut_ptr() as usize as f64,
        ])
    }

    pub fn feed(&mut self, bytes: usize) -> Result<(), Thrown> {
        Ok(self.loader.feed(&self.window[..bytes.min(self.window.len())])?)
    }

    pub fn finish(self) -> Result<Engine, Thrown> {
        drop(self.window);
        Ok(Engine(Model::new(self.loader.finish()?, &self.options, clock)?))
    }
}

#[wasm_bindgen]
pub struct Engine(Model);

#[wasm_bindgen]
impl Engine {
    pub fn info(&self) -> String {
        let parts = &self.0.parts;
        json!({ "architecture": parts.architecture, "parameters": parts.parameters, "contextLength": parts.context_length }).to_string()
    }

    #[wasm_bindgen(js_name = cacheBytes)]
    pub fn cache_bytes(&self) -> f64 {
        self.0.parts.backend.cache_bytes() as f64
    }

    pub fn tokenize(&self, text: &str, options: &str) -> Result<Vec<Token>, Thrown> {
        Ok(self.0.tokenize(text, TokenizeOptions::from_json(&parse_json(options)?)?))
    }

    pub fn detokenize(&self, tokens: &str) -> Result<String, Thrown> {
        Ok(self.0.parts.tokenizer.decode(&Input::token_ids(&parse_json(tokens)?)?)?)
    }

    #[wasm_bindgen(js_name = countTokens)]
    pub fn count_tokens(&mut self, input: &str) -> Result<usize, Thrown> {
        Ok(self.0.prompt(&Input::from_json(&parse_json(input)?)?, None)?.len())
    }

    pub fn start(&mut self, id: RequestId, input: &str, options: &str) -> Result<(), Thrown> {
        let seed = (js_sys::Math::random() * (1u64 << 53) as f64) as u64;
        Ok(self.0.start(id, Request::from_json(&parse_json(input)?, &parse_json(options)?, seed)?)?)
    }

    /// Frees the model, and lets the helpers return.
    pub fn dispose(self) {
        threads::dismiss();
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.0.cancel(id);
    }

    #[wasm_bindgen(js_name = isIdle)]
    pub fn is_idle(&self) -> bool {
        self.0.is_idle()
    }

    /// A list of messages for the page.
    pub fn step(&mut self) -> String {
        let message = |event| match event {
            Event::Token(id, text) => json!({ "type": "text", "id": id, "text": text }),
            Event::Done(id, Ok(reply)) => json!({ "type": "result", "id": id, "value": reply.to_json() }),
            Event::Done(id, Err(error)) => {
                json!({ "type": "error", "id": id, "code": error.code.as_str(), "message": error.message })
            }
        };
        self.0.step().into_iter().map(message).collect::<Value>().to_string()
    }
}
