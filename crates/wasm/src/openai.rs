//! The bindings for requests in OpenAI's format.

use minnow_engine::{error, tokenizer::Tokenizer, vision::Picture};
use minnow_runtime::{
    Event, RequestId,
    openai::{
        ApiError, Endpoint, MAX_AUDIO_BODY, ModelKind, ModelList, Responder, Route, SearchResponder, Stamp,
        default_max_body, parse_body,
    },
    parse_json,
};
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use crate::{
    Thrown,
    engine::{Engine, clock, random, result_message, to_message},
};

struct Running {
    id: RequestId,
    responder: Responder,
    /// Whether its values are the text of server-sent events, with a null after the last.
    is_event_stream: bool,
}

/// The running requests that came in OpenAI's format.
#[derive(Default)]
pub struct Completions {
    texts: Vec<Running>,
    searches: Vec<(RequestId, SearchResponder)>,
}

impl Completions {
    pub fn remove(&mut self, id: RequestId) {
        self.texts.retain(|running| running.id != id);
        self.searches.retain(|search| search.0 != id);
    }

    /// The worker's messages for an event, in the format of the request that it belongs to.
    pub fn messages(&mut self, event: Event, tokenizer: &Tokenizer) -> Vec<Value> {
        if let Some(at) = self.searches.iter().position(|search| Some(search.0) == event.request()) {
            let (id, responder) = self.searches.swap_remove(at);
            if let Event::Pooled(_, results) = &event {
                return vec![result_message(id, responder.finish(results))];
            }
        }
        let Some(at) = self.texts.iter().position(|running| Some(running.id) == event.request()) else {
            return vec![to_message(event)];
        };
        let Running { id, responder, is_event_stream } = &mut self.texts[at];
        let values = if *is_event_stream {
            let text = Some(responder.server_sent_events(&event, tokenizer)).filter(|text| !text.is_empty());
            let end = matches!(event, Event::Done(..)).then_some(Value::Null);
            text.map(Value::from).into_iter().chain(end).collect()
        } else {
            responder.values(&event, tokenizer)
        };
        let mut messages: Vec<_> =
            values.into_iter().map(|value| json!({ "type": "openai", "id": id, "value": value })).collect();
        if let Event::Done(id, outcome) = event {
            let Running { responder, .. } = self.texts.swap_remove(at);
            messages.push(to_message(Event::Done(id, outcome.map_err(|error| responder.explain(error)))));
        }
        messages
    }
}

fn http_response(status: u16, body: &Value) -> String {
    json!({ "status": status, "body": body.to_string() }).to_string()
}

impl Engine {
    fn models(&self) -> ModelList {
        let loaded = &self.model.loaded;
        ModelList(vec![(loaded.architecture.into(), ModelKind::of(loaded))])
    }

    fn read_body(&self, endpoint: Endpoint, body: &str) -> Result<Value, Thrown> {
        let body = parse_body(body.as_bytes())?;
        self.models().ensure_serves(endpoint)?;
        Ok(body)
    }

    /// Like [`start`](Self::start), for the whole `body` of a request to `endpoint`. If `options` has
    /// `serverSentEvents`, a stream comes in that form.
    pub(crate) fn start_openai(
        &mut self,
        id: RequestId,
        (body, pictures): (&str, Vec<Picture>),
        options: &str,
        endpoint: &str,
    ) -> Result<bool, Thrown> {
        let Some(Endpoint::Text(endpoint)) = Endpoint::named(endpoint) else {
            return Err(error!(InvalidArgument, "no endpoint for text is named \"{endpoint}\"").into());
        };
        let body = self.read_body(Endpoint::Text(endpoint), body)?;
        let stamp = Stamp { random: random(), created: (clock() / 1000.0) as u64 };
        let (responder, mut request) =
            Responder::read(endpoint, &body, self.model.loaded.architecture, stamp)?;
        request.pictures = pictures;
        let is_event_stream = responder.is_streamed() && parse_json(options)?["serverSentEvents"] == true;
        let has_started =
            self.start_request(id, request).map_err(|Thrown(error)| responder.explain(error))?;
        self.completions.texts.extend(has_started.then_some(Running { id, responder, is_event_stream }));
        Ok(has_started)
    }
}

#[wasm_bindgen]
impl Engine {
    /// Sets what the ids and the time of a response are made from, so that it can be written again elsewhere. Call it
    /// straight after `start`. It does nothing for a request that is not in OpenAI's format.
    pub fn identify(&mut self, id: RequestId, random: f64, created: f64) {
        if let Some(running) = self.completions.texts.iter_mut().find(|running| running.id == id) {
            running.responder.restamp(Stamp { random: random as u64, created: created as u64 });
        }
    }

    /// The name of the endpoint that an HTTP request is for, or else its whole response. Both are JSON.
    pub fn route(&self, method: &str, path: &str, body_bytes: f64) -> String {
        let route = Route::find(method, path, &self.models());
        let max_body = match route {
            Ok(Route::Endpoint(Endpoint::Speech(_))) => MAX_AUDIO_BODY,
            _ => default_max_body(self.model.loaded.text_spec.is_some()),
        };
        let error = match route {
            Ok(Route::Answered(body)) => return http_response(200, &body),
            Ok(_) if body_bytes > max_body as f64 => ApiError::body_too_large(max_body),
            Ok(Route::Endpoint(endpoint)) => return Value::from(endpoint.name()).to_string(),
            Err(error) => error,
        };
        http_response(error.status, &error.body())
    }

    /// The HTTP response for one of Minnow's errors.
    #[wasm_bindgen(js_name = errorResponse)]
    pub fn error_response(&self, code: &str, message: String) -> String {
        let error = ApiError::from_code(code, message);
        http_response(error.status, &error.body())
    }

    /// Starts a request for embeddings or reranking. Its result is the response's body.
    #[wasm_bindgen(js_name = startSearch)]
    pub fn start_search(&mut self, id: RequestId, endpoint: &str, body: &str) -> Result<(), Thrown> {
        let Some(Endpoint::Search(endpoint)) = Endpoint::named(endpoint) else {
            return Err(error!(InvalidArgument, "no endpoint for search is named \"{endpoint}\"").into());
        };
        let body = self.read_body(Endpoint::Search(endpoint), body)?;
        let loaded = &self.model.loaded;
        let (responder, request) = SearchResponder::read(endpoint, &body, loaded, loaded.architecture)?;
        self.model.start_pooling(id, request)?;
        self.completions.searches.push((id, responder));
        Ok(())
    }
}
