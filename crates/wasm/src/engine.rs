//! The bindings for loading one model and running requests on it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Poll, Wake},
};

use minnow_cpu::{Cpu, Isa};
use minnow_engine::{Token, error, try_filled};
use minnow_runtime::{
    BackendChoice, Devices, EmbedOptions, Event, Input, LoadOptions, Model, Request, RequestId,
    TokenizeOptions,
    openai::{Completion, Embeddings},
    parse_json,
};
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use crate::{
    Thrown, gpu,
    grammars::{CompilerProxy, Grammars},
    storage::File,
    threads,
};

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

/// The waker's flag, set when more work can be done at once. Otherwise the worker waits for the GPU.
#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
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

    #[wasm_bindgen(js_name = forDraft)]
    pub fn for_draft(&self, engine: &Engine) -> Self {
        Self(self.0.for_draft(engine.model.loaded.placement.context_length))
    }

    /// Pins the context length, for loading the engine's model again after a lost device.
    #[wasm_bindgen(js_name = keepContext)]
    pub fn keep_context(&mut self, engine: &Engine) {
        self.0.context_length = Some(engine.model.loaded.placement.context_length);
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
    /// Without a `device`, `no_device` says why.
    #[wasm_bindgen(constructor)]
    pub fn new(
        sizes: &[f64],
        options: &Options,
        threads: usize,
        device: Option<gpu::Device>,
        no_device: &str,
    ) -> Result<Self, Thrown> {
        let devices = Devices {
            cpu: Box::new(move |plan| Ok(Box::new(Cpu::new(plan, Isa::best(), threads::pool(threads))?))),
            gpu: device.map(gpu::gpu_factory).ok_or_else(|| error!(BackendUnavailable, "{no_device}")),
        };
        let sizes = sizes.iter().map(|&size| size as u64).collect();
        let loader = minnow_runtime::Loader::new(sizes, options.0.clone(), devices)?;
        Ok(Self { loader, options: options.0.clone(), window: Vec::new() })
    }

    /// Whether it is ready for `wanted`. If not, it is waiting for the GPU.
    pub fn poll(&mut self) -> Result<bool, Thrown> {
        let woken = Arc::<WakeFlag>::default();
        loop {
            match self.loader.poll(&Arc::clone(&woken).into())? {
                Poll::Pending if woken.0.swap(false, Relaxed) => {}
                outcome => return Ok(outcome.is_ready()),
            }
        }
    }

    /// `[shard, offset, length, address of the window]`. Empty once everything has been read.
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
        let mut model = Model::new(self.loader.finish()?, &self.options, clock);
        let woken = Arc::<WakeFlag>::default();
        model.waker = Arc::clone(&woken).into();
        Ok(Engine { model, woken, completions: Vec::new() })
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

#[wasm_bindgen]
pub struct Engine {
    model: Model,
    woken: Arc<WakeFlag>,
    /// The running requests that came in OpenAI's format.
    completions: Vec<(RequestId, Completion)>,
}

#[wasm_bindgen]
impl Engine {
    pub fn info(&self) -> String {
        let loaded = &self.model.loaded;
        let placement = &self.model.loaded.placement;
        let info = json!({
            "architecture": loaded.architecture,
            "parameters": loaded.parameters,
            "contextLength": placement.context_length,
            "backend": placement.name(),
            "gpuLayers": placement.gpu_layers,
            "fallbackReason": placement.fallback_reason,
        });
        info.to_string()
    }

    /// Whether the load's warm-up gave NaN or infinity.
    #[wasm_bindgen(js_name = hasOverflowed)]
    pub fn has_overflowed(&self) -> bool {
        self.model.loaded.has_overflowed
    }

    /// The most bytes of text in a prompt.
    #[wasm_bindgen(js_name = textLimit)]
    pub fn text_limit(&self) -> usize {
        self.model.text_limit()
    }

    pub fn stats(&self) -> String {
        self.model.stats().to_string()
    }

    pub fn tokenize(&self, text: &str, options: &str) -> Result<Vec<Token>, Thrown> {
        Ok(self.model.tokenize(text, TokenizeOptions::from_json(&parse_json(options)?)?))
    }

    pub fn detokenize(&self, tokens: &str) -> Result<String, Thrown> {
        Ok(self.model.loaded.tokenizer.decode(&Input::token_ids(&parse_json(tokens)?)?)?)
    }

    #[wasm_bindgen(js_name = countTokens)]
    pub fn count_tokens(&self, input: &str, options: &str) -> Result<usize, Thrown> {
        Ok(self.model.prompt(&request(input, options)?)?.len())
    }

    #[wasm_bindgen(js_name = useGrammars)]
    pub fn use_grammars(&mut self, grammars: Grammars) {
        self.model.compiler = Some(Box::new(CompilerProxy(grammars.into())));
    }

    /// Starts nothing, and returns false, if the request needs grammars and there are none yet.
    ///
    /// With an `endpoint` of OpenAI's, `input` is the whole body.
    pub fn start(
        &mut self,
        id: RequestId,
        input: &str,
        options: &str,
        endpoint: Option<String>,
    ) -> Result<bool, Thrown> {
        let (completion, request) = match endpoint {
            Some(endpoint) => {
                let body = parse_json(input)?;
                let name = &self.model.loaded.architecture;
                let now = clock() / 1000.0;
                let (completion, request) =
                    Completion::read(endpoint == "chat", &body, name, random(), now as u64)?;
                (Some((id, completion)), request)
            }
            None => (None, request(input, options)?),
        };
        if request.is_constrained() && self.model.compiler.is_none() {
            return Ok(false);
        }
        self.model.start(id, request)?;
        self.completions.extend(completion);
        Ok(true)
    }

    /// The texts in an OpenAI embeddings request.
    #[wasm_bindgen(js_name = textsToEmbed)]
    pub fn texts_to_embed(&self, body: &str) -> Result<Vec<String>, Thrown> {
        Ok(Embeddings::read(&parse_json(body)?, "")?.texts)
    }

    /// The reply to that request. `joined` has its texts' vectors, one after another.
    #[wasm_bindgen(js_name = embeddingsReply)]
    pub fn embeddings_reply(&self, body: &str, joined: &[f32]) -> Result<String, Thrown> {
        let request = Embeddings::read(&parse_json(body)?, self.model.loaded.architecture)?;
        let vectors: Vec<_> =
            joined.chunks((joined.len() / request.texts.len()).max(1)).map(Vec::from).collect();
        Ok(request.finish(&vectors, &self.model.loaded.tokenizer)?.to_string())
    }

    #[wasm_bindgen(js_name = startSaving)]
    pub fn start_saving(
        &mut self,
        id: RequestId,
        input: &str,
        options: &str,
        file: File,
    ) -> Result<(), Thrown> {
        Ok(self.model.start_saving(id, &request(input, options)?, Box::new(file))?)
    }

    #[wasm_bindgen(js_name = startRestoring)]
    pub fn start_restoring(&mut self, id: RequestId, file: File) {
        self.model.start_restoring(id, Box::new(file));
    }

    #[wasm_bindgen(js_name = startEmbedding)]
    pub fn start_embedding(&mut self, id: RequestId, text: &str, options: &str) -> Result<(), Thrown> {
        Ok(self.model.start_embedding(id, text, EmbedOptions::from_json(&parse_json(options)?)?)?)
    }

    /// Frees the model, and lets the pool's worker threads return.
    pub fn dispose(self) {
        threads::shut_down();
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.model.cancel(id);
        self.completions.retain(|(other, _)| *other != id);
    }

    #[wasm_bindgen(js_name = isIdle)]
    pub fn is_idle(&self) -> bool {
        self.model.is_idle()
    }

    /// Whether the last step ended in a wait for the GPU.
    #[wasm_bindgen(js_name = isWaiting)]
    pub fn is_waiting(&self) -> bool {
        !self.woken.0.load(Relaxed)
    }

    /// Runs one step, and returns its events as a JSON array of messages for the worker.
    pub fn step(&mut self) -> String {
        self.woken.0.store(false, Relaxed);
        let events = self.model.step();
        self.messages(events)
    }

    /// Fails every request, because a lost device could not be replaced. Returns messages as `step` does.
    pub fn abandon(&mut self, cause: &str) -> String {
        let error =
            error!(DeviceLost, "the GPU device was lost, and the model could not be loaded again: {cause}");
        let events = self.model.abandon(&error);
        self.messages(events)
    }

    fn messages(&mut self, events: Vec<Event>) -> String {
        let mut messages = Vec::new();
        for event in events {
            let Some(at) = self.completions.iter().position(|(id, _)| Some(*id) == event.request()) else {
                messages.push(to_message(event));
                continue;
            };
            let (id, completion) = &mut self.completions[at];
            let values = match &event {
                Event::Done(_, Ok(reply)) => completion.finish(reply, &self.model.loaded.tokenizer),
                other => completion.chunk(other).into_iter().collect(),
            };
            messages.extend(
                values.into_iter().map(|value| json!({ "type": "openai", "id": id, "value": value })),
            );
            if let Event::Done(..) = event {
                self.completions.swap_remove(at);
                messages.push(to_message(event));
            }
        }
        Value::Array(messages).to_string()
    }
}

fn random() -> u64 {
    (js_sys::Math::random() * (1u64 << 53) as f64) as u64
}

fn request(input: &str, options: &str) -> Result<Request, Thrown> {
    Ok(Request::from_json(&parse_json(input)?, &parse_json(options)?, random())?)
}

fn to_message(event: Event) -> Value {
    match event {
        Event::Token(id, text) => json!({ "type": "text", "id": id, "text": text }),
        Event::Reasoning(id, text) => json!({ "type": "reasoning", "id": id, "text": text }),
        Event::ToolCall { id, index, call_id, name, arguments } => {
            let piece = json!({ "index": index, "id": call_id, "name": name, "arguments": arguments });
            json!({ "type": "tool-call", "id": id, "piece": piece })
        }
        Event::KvTransferDone(id, _) => json!({ "type": "copied", "id": id }),
        Event::Done(id, Ok(reply)) => json!({ "type": "result", "id": id, "value": reply.to_json() }),
        Event::Embedded(id, vector) => json!({ "type": "result", "id": id, "value": vector }),
        Event::Done(id, Err(error)) => {
            json!({ "type": "error", "id": id, "code": error.code.as_str(), "message": error.message })
        }
        Event::DeviceLost(_) => json!({ "type": "lost" }),
    }
}
