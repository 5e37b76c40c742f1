//! The model's thread: the continuous batching loop. Between steps it accepts new requests from the HTTP thread, and
//! cancels those whose client has disconnected.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use minnow_engine::{Error, Result, generation::Constraint};
use minnow_native::system::now_ms;
use minnow_runtime::{
    Admitted, EmbedOptions, Event, Model, RequestId,
    openai::{Completion, Embeddings},
};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use super::{grammar_queue::GrammarQueue, metrics::Counters};

/// How often an idle model checks whether a grammar has finished compiling.
const COMPILE_POLL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    ChatCompletions,
    Completions,
    Embeddings,
    Metrics,
}

/// A message to the HTTP thread. Every variant but `StreamStart` and `Chunk` ends the response.
pub enum JobOutput {
    Json(Value),
    Metrics(String),
    StreamStart,
    Chunk(Value),
    StreamEnd,
    Failed(Error),
}

/// A request from the HTTP thread.
pub struct Job {
    pub endpoint: Endpoint,
    pub body: Value,
    /// Closed when the client disconnects.
    pub client: UnboundedSender<JobOutput>,
}

enum RequestState {
    Completion(Completion),
    /// With the vectors so far. Texts are embedded one at a time, so that a long list cannot starve other requests.
    Embeddings(Embeddings, Vec<Vec<f32>>),
}

pub struct EngineLoop {
    /// The model's name in responses.
    pub name: String,
    model: Model,
    active: HashMap<RequestId, (RequestState, UnboundedSender<JobOutput>)>,
    grammars: GrammarQueue<(RequestId, Admitted)>,
    last_id: RequestId,
    counters: Counters,
}

impl EngineLoop {
    pub fn new(model: Model, name: String) -> Self {
        let grammars = GrammarQueue::new(&model);
        Self { name, model, active: HashMap::new(), grammars, last_id: 0, counters: Counters::default() }
    }

    /// Returns when no more jobs can come, or the GPU is lost.
    pub fn run(mut self, jobs: &Receiver<Job>) -> Result<()> {
        loop {
            if self.model.is_idle() {
                match jobs.recv_timeout(if self.grammars.is_idle() { Duration::MAX } else { COMPILE_POLL }) {
                    Ok(job) => self.accept(job),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            }
            for (id, _) in self.active.extract_if(|_, (_, client)| client.is_closed()) {
                self.model.cancel(id);
                self.counters.cancelled += 1;
            }
            // A few at a time, so that a flood of jobs cannot stall the replies that are under way.
            jobs.try_iter().take(16).for_each(|job| self.accept(job));
            for ((id, admitted), grammar) in self.grammars.poll(|(id, _)| self.active.contains_key(id)) {
                self.enqueue(id, admitted, grammar.map(|grammar| Some(Box::new(grammar) as _)));
            }
            for event in self.model.step() {
                match event {
                    Event::DeviceLost(error) => return Err(error),
                    event => self.deliver(event),
                }
            }
        }
    }

    /// Parses a request. An embedding starts at once. A completion is validated, and returned for the caller to queue.
    fn begin(
        &mut self,
        id: RequestId,
        endpoint: Endpoint,
        body: &Value,
    ) -> Result<(RequestState, Option<Admitted>)> {
        if endpoint == Endpoint::Embeddings {
            let embeddings = Embeddings::read(body, &self.name)?;
            self.model.start_embedding(id, &embeddings.texts[0], EmbedOptions::default())?;
            return Ok((RequestState::Embeddings(embeddings, Vec::new()), None));
        }
        let random = RandomState::new().hash_one(id);
        let now = (now_ms() / 1000.0) as u64;
        let (completion, request) =
            Completion::read(endpoint == Endpoint::ChatCompletions, body, &self.name, random, now)?;
        if request.is_constrained() {
            self.grammars.ensure_room()?;
        }
        Ok((RequestState::Completion(completion), Some(self.model.admit(id, request)?)))
    }

    fn accept(&mut self, Job { endpoint, body, client }: Job) {
        if endpoint == Endpoint::Metrics {
            return drop(client.send(JobOutput::Metrics(self.counters.render(&self.model.stats()))));
        }
        self.last_id = self.last_id.wrapping_add(1);
        let id = self.last_id;
        let (state, admitted) = match self.begin(id, endpoint, &body) {
            Ok(begun) => begun,
            Err(error) => {
                self.counters.failed += 1;
                return drop(client.send(JobOutput::Failed(error)));
            }
        };
        self.active.insert(id, (state, client));
        if let Some(mut admitted) = admitted {
            match admitted.grammar.take() {
                Some(grammar) => self.grammars.push((id, admitted), grammar),
                None => self.enqueue(id, admitted, Ok(None)),
            }
        }
    }

    /// Queues a completion in the model. Its stream starts only now, so that an invalid grammar still gets an HTTP
    /// error status.
    fn enqueue(
        &mut self,
        id: RequestId,
        admitted: Admitted,
        constraint: Result<Option<Box<dyn Constraint>>>,
    ) {
        let Some((state, client)) = self.active.get(&id) else { return };
        match constraint.and_then(|constraint| self.model.enqueue(admitted, constraint)) {
            Ok(()) if matches!(state, RequestState::Completion(completion) if completion.is_streamed) => {
                drop(client.send(JobOutput::StreamStart));
            }
            Ok(()) => {}
            Err(error) => self.deliver(Event::Done(id, Err(error))),
        }
    }

    /// Forwards an event of the model to the client of its request.
    fn deliver(&mut self, event: Event) {
        let Some((id, (state, client))) =
            event.request().and_then(|id| Some((id, self.active.get_mut(&id)?)))
        else {
            return;
        };
        let last = match (state, event) {
            (_, Event::Done(_, Err(error))) => Err(error),
            (RequestState::Completion(completion), Event::Done(_, Ok(reply))) => {
                self.counters.prompt_tokens += reply.prompt_tokens;
                self.counters.cached_tokens += reply.cached_tokens;
                self.counters.completion_tokens += reply.tokens.len();
                let mut values = completion.finish(&reply, &self.model.loaded.tokenizer);
                if completion.is_streamed {
                    values.drain(..).for_each(|chunk| drop(client.send(JobOutput::Chunk(chunk))));
                }
                Ok(values.pop().map_or(JobOutput::StreamEnd, JobOutput::Json))
            }
            (RequestState::Completion(completion), event) => {
                return drop(completion.chunk(&event).map(|chunk| client.send(JobOutput::Chunk(chunk))));
            }
            (RequestState::Embeddings(embeddings, vectors), Event::Embedded(_, vector)) => {
                vectors.push(vector);
                match embeddings.texts.get(vectors.len()) {
                    None => embeddings.finish(vectors, &self.model.loaded.tokenizer).map(JobOutput::Json),
                    Some(text) => match self.model.start_embedding(id, text, EmbedOptions::default()) {
                        Ok(()) => return,
                        Err(error) => Err(error.within(&format!("input[{}]", vectors.len()))),
                    },
                }
            }
            (RequestState::Embeddings(..), _) => return,
        };
        *if last.is_ok() { &mut self.counters.finished } else { &mut self.counters.failed } += 1;
        drop(client.send(last.unwrap_or_else(JobOutput::Failed)));
        self.active.remove(&id);
    }
}
