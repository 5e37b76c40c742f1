//! The bindings for requests in OpenAI's format.

use minnow_engine::tokenizer::Tokenizer;
use minnow_runtime::{
    Event, RequestId,
    openai::{Completion, Embeddings},
    parse_json,
};
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use crate::{
    Thrown,
    engine::{Engine, clock, random, to_message},
};

/// The running requests that came in OpenAI's format.
#[derive(Default)]
pub struct Completions(Vec<(RequestId, Completion)>);

impl Completions {
    pub fn remove(&mut self, id: RequestId) {
        self.0.retain(|(other, _)| *other != id);
    }

    /// The worker's messages for an event, in the format of the request that it belongs to.
    pub fn messages(&mut self, event: Event, tokenizer: &Tokenizer) -> Vec<Value> {
        let Some(at) = self.0.iter().position(|(id, _)| Some(*id) == event.request()) else {
            return vec![to_message(event)];
        };
        let (id, completion) = &mut self.0[at];
        let values = match &event {
            Event::Done(_, Ok(reply)) => completion.finish(reply, tokenizer),
            other => completion.chunk(other).into_iter().collect(),
        };
        let mut messages: Vec<_> =
            values.into_iter().map(|value| json!({ "type": "openai", "id": id, "value": value })).collect();
        if let Event::Done(..) = event {
            self.0.swap_remove(at);
            messages.push(to_message(event));
        }
        messages
    }
}

impl Engine {
    /// Like [`start`](Self::start), for the whole `body` of a request to `endpoint`.
    pub(crate) fn start_openai(
        &mut self,
        id: RequestId,
        body: &str,
        _options: &str,
        endpoint: &str,
    ) -> Result<bool, Thrown> {
        let name = &self.model.loaded.architecture;
        let now = clock() / 1000.0;
        let (completion, request) =
            Completion::read(endpoint == "chat", &parse_json(body)?, name, random(), now as u64)?;
        let has_started = self.start_request(id, request)?;
        self.completions.0.extend(has_started.then_some((id, completion)));
        Ok(has_started)
    }
}

#[wasm_bindgen]
impl Engine {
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
}
