//! The bindings for running requests on a loaded model.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Wake,
};

use minnow_engine::{Error, Token, error, vision::Picture};
use minnow_runtime::{
    EmbedOptions, Event, Input, LoadOptions, LoadedModel, Model, PoolingRequest, Request, RequestId,
    ScoreKind, ScoreRequest, TokenizeOptions, parse_json,
};
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use crate::{
    Thrown,
    grammars::{CompilerProxy, Grammars},
    openai::Completions,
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

pub fn clock() -> f64 {
    TIME_ORIGIN.with(|origin| origin + now())
}

/// The waker's flag, set when more work can be done at once. Otherwise the worker waits for the GPU.
#[derive(Default)]
pub struct WakeFlag(AtomicBool);

impl WakeFlag {
    /// Clears the flag, and returns whether it was set.
    pub fn take(&self) -> bool {
        self.0.swap(false, Relaxed)
    }
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[wasm_bindgen]
pub struct Engine {
    pub(crate) model: Model,
    pub(crate) completions: Completions,
    woken: Arc<WakeFlag>,
    /// Staged for the next call that takes an input.
    pictures: Vec<Picture>,
}

impl Engine {
    pub(crate) fn new(loaded: LoadedModel, options: &LoadOptions) -> Self {
        let mut model = Model::new(loaded, options, clock);
        let woken = Arc::<WakeFlag>::default();
        model.waker = Arc::clone(&woken).into();
        Self { model, completions: Completions::default(), woken, pictures: Vec::new() }
    }

    /// Takes the staged pictures, even if it fails.
    fn request(&mut self, input: &str, options: &str) -> Result<Request, Thrown> {
        let pictures = mem::take(&mut self.pictures);
        Ok(Request { pictures, ..Request::from_json(&parse_json(input)?, &parse_json(options)?, random())? })
    }

    /// Starts nothing, and returns false, if the request needs grammars and there are none yet.
    pub(crate) fn start_request(&mut self, id: RequestId, request: Request) -> Result<bool, Thrown> {
        if request.is_constrained() && self.model.compiler.is_none() {
            return Ok(false);
        }
        self.model.start(id, request)?;
        Ok(true)
    }
}

#[wasm_bindgen]
impl Engine {
    pub fn info(&self) -> String {
        let loaded = &self.model.loaded;
        let placement = &self.model.loaded.placement;
        let info = json!({
            "architecture": loaded.architecture,
            "parameters": loaded.parameters,
            "fingerprint": loaded.fingerprints.iter().map(|hash| format!("{hash:016x}")).collect::<String>(),
            "takesAudio": self.model.mel_bins().is_ok(),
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

    /// What `image.wasm` needs to prepare a picture. The call that takes the picture checks `image_tokens`.
    pub fn preprocessing(&self, image_tokens: Option<f64>) -> Result<Vec<u8>, Thrown> {
        Ok(self.model.preprocessing(image_tokens.map(|tokens| tokens as usize))?.to_bytes())
    }

    /// Stages a picture from `image.wasm`. The next call that takes an input uses up all the staged ones, whatever
    /// its outcome.
    #[wasm_bindgen(js_name = addPicture)]
    pub fn add_picture(&mut self, bytes: &[u8]) -> Result<(), Thrown> {
        let Some(picture) = Picture::from_bytes(bytes) else {
            self.pictures.clear();
            return Err(error!(Internal, "a prepared picture is damaged").into());
        };
        self.pictures.push(picture);
        Ok(())
    }

    #[wasm_bindgen(js_name = countTokens)]
    pub fn count_tokens(&mut self, input: &str, options: &str) -> Result<usize, Thrown> {
        let request = self.request(input, options)?;
        Ok(self.model.prompt(&request)?.len())
    }

    #[wasm_bindgen(js_name = renderPrompt)]
    pub fn render_prompt(&mut self, input: &str, options: &str) -> Result<String, Thrown> {
        let request = self.request(input, options)?;
        Ok(self.model.render_prompt(&request)?)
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
        match endpoint {
            Some(endpoint) => {
                let pictures = mem::take(&mut self.pictures);
                self.start_openai(id, (input, pictures), options, &endpoint)
            }
            None => self.request(input, options).and_then(|request| self.start_request(id, request)),
        }
    }

    /// Makes the reply of a request that has just started begin with `tokens`. Returns messages as `step` does.
    pub fn replay(&mut self, id: RequestId, seed: f64, tokens: &[Token]) -> Result<String, Thrown> {
        let events = self.model.replay(id, seed as u64, tokens).inspect_err(|_| self.cancel(id))?;
        Ok(self.messages(events))
    }

    /// A reply's tokens after the first `skipped`, or nothing once it has ended.
    #[wasm_bindgen(js_name = generatedTokens)]
    pub fn generated_tokens(&self, id: RequestId, skipped: usize) -> Option<Vec<Token>> {
        self.model.generated_tokens(id).map(|tokens| tokens.get(skipped..).unwrap_or_default().into())
    }

    #[wasm_bindgen(js_name = startSaving)]
    pub fn start_saving(
        &mut self,
        id: RequestId,
        input: &str,
        options: &str,
        file: File,
    ) -> Result<(), Thrown> {
        let request = self.request(input, options)?;
        Ok(self.model.start_saving(id, &request, Box::new(file))?)
    }

    #[wasm_bindgen(js_name = startRestoring)]
    pub fn start_restoring(&mut self, id: RequestId, file: File) {
        self.model.start_restoring(id, Box::new(file));
    }

    /// Starts `rerank` if there is a `query`, and otherwise `embed`. With `first_index`, the `texts` are
    /// the part of a longer list from there on, and an error says which text it is about.
    #[wasm_bindgen(js_name = startPooling)]
    pub fn start_pooling(
        &mut self,
        id: RequestId,
        query: Option<String>,
        texts: Vec<String>,
        options: &str,
        first_index: Option<usize>,
    ) -> Result<(), Thrown> {
        let options = EmbedOptions::from_json(&parse_json(options)?)?;
        let noun = if query.is_some() { "document" } else { "text" };
        let name = |error: Error, index: usize| match first_index {
            Some(first) => error.within(&format!("{noun} {}", first.saturating_add(index))),
            None => error,
        };
        let loaded = &self.model.loaded;
        let request = match &query {
            Some(query) => PoolingRequest::rerank(loaded, (query, &texts), options.truncate, &name)?,
            None => PoolingRequest::embed(loaded, &texts, options, &name)?,
        };
        Ok(self.model.start_pooling(id, request)?)
    }

    /// Starts `classify` if the texts `are_labels`, and otherwise `score`.
    #[wasm_bindgen(js_name = startScoring)]
    pub fn start_scoring(
        &mut self,
        id: RequestId,
        input: &str,
        texts: &str,
        options: &str,
        are_labels: bool,
    ) -> Result<(), Thrown> {
        self.pictures.clear();
        let kind = if are_labels { ScoreKind::Classify } else { ScoreKind::Score };
        let request =
            ScoreRequest::from_json(kind, &parse_json(input)?, &parse_json(texts)?, &parse_json(options)?)?;
        Ok(self.model.start_scoring(id, request)?)
    }

    /// Frees the model, and lets the pool's worker threads return.
    pub fn dispose(self) {
        threads::shut_down();
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.model.cancel(id);
        self.completions.remove(id);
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
        self.woken.take();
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
        let tokenizer = &self.model.loaded.tokenizer;
        let messages = events.into_iter().flat_map(|event| self.completions.messages(event, tokenizer));
        messages.collect::<Value>().to_string()
    }
}

pub fn random() -> u64 {
    (js_sys::Math::random() * (1u64 << 53) as f64) as u64
}

pub fn result_message(id: RequestId, value: Value) -> Value {
    let mut message = json!({ "type": "result", "id": id });
    // Moved in, since `json!` would copy it.
    message["value"] = value;
    message
}

pub fn to_message(event: Event) -> Value {
    match event {
        Event::Token(id, text) => json!({ "type": "text", "id": id, "text": text }),
        Event::Reasoning(id, text) => json!({ "type": "reasoning", "id": id, "text": text }),
        Event::ToolCall { id, index, call_id, name, arguments } => {
            let piece = json!({ "index": index, "id": call_id, "name": name, "arguments": arguments });
            json!({ "type": "tool-call", "id": id, "piece": piece })
        }
        Event::KvTransferDone(id, _) => json!({ "type": "copied", "id": id }),
        Event::Done(id, Ok(reply)) => result_message(id, reply.to_json()),
        Event::Pooled(id, results) => result_message(id, results.into()),
        Event::Scored(id, value) => result_message(id, value),
        Event::Transcribed(id, result) => result_message(id, result.to_json()),
        Event::Done(id, Err(error)) => {
            json!({ "type": "error", "id": id, "code": error.code.as_str(), "message": error.message })
        }
        Event::DeviceLost(_) => json!({ "type": "lost" }),
    }
}
