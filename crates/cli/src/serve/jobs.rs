//! The model's side of the server: it takes orders between steps, and drops those whose client has left.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use minnow_engine::{Error, Result, generation::Constraint};
use minnow_runtime::{
    Admitted, EmbedOptions, Event, Model, RequestId,
    openai::{Completion, Embeddings},
};
use minnow_toolkit::system::now_ms;
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use super::{compiling::Compiling, metrics::Totals};

/// How often an idle model looks for a grammar that has been compiled.
const COMPILE_POLL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Chat,
    Complete,
    Embed,
    Metrics,
}

/// Any but `Streaming` and `Chunk` is the last.
pub enum Answer {
    Whole(Value),
    Metrics(String),
    Streaming,
    Chunk(Value),
    End,
    Failed(Error),
}

pub struct Order {
    pub task: Task,
    pub body: Value,
    pub client: UnboundedSender<Answer>,
}

enum Work {
    Completion(Completion),
    /// One text is in the model at a time, so that a long list holds up nobody.
    Embeddings(Embeddings, Vec<Vec<f32>>),
}

pub struct Jobs {
    pub name: String,
    model: Model,
    open: HashMap<RequestId, (Work, UnboundedSender<Answer>)>,
    compiling: Compiling<(RequestId, Admitted)>,
    last_id: RequestId,
    totals: Totals,
}

impl Jobs {
    pub fn new(model: Model, name: String) -> Self {
        let compiling = Compiling::new(&model);
        Self { name, model, open: HashMap::new(), compiling, last_id: 0, totals: Totals::default() }
    }

    /// Returns when no more orders can come, or the GPU is lost.
    pub fn run(mut self, orders: &Receiver<Order>) -> Result<()> {
        loop {
            if self.model.is_idle() {
                match orders.recv_timeout(if self.compiling.is_idle() { Duration::MAX } else { COMPILE_POLL })
                {
                    Ok(order) => self.take(order),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            }
            for (id, _) in self.open.extract_if(|_, (_, client)| client.is_closed()) {
                self.model.cancel(id);
                self.totals.cancelled += 1;
            }
            // A few at a time, so that a flood of orders cannot stall the replies that are under way.
            orders.try_iter().take(16).for_each(|order| self.take(order));
            for ((id, admitted), grammar) in self.compiling.poll(|(id, _)| self.open.contains_key(id)) {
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

    /// A completion comes with its request, which the model has checked and not yet queued.
    fn begin(&mut self, id: RequestId, task: Task, body: &Value) -> Result<(Work, Option<Admitted>)> {
        if task == Task::Embed {
            let embeddings = Embeddings::read(body, &self.name)?;
            self.model.start_embedding(id, &embeddings.texts[0], EmbedOptions::default())?;
            return Ok((Work::Embeddings(embeddings, Vec::new()), None));
        }
        let (random, now) = (RandomState::new().hash_one(id), (now_ms() / 1000.0) as u64);
        let (completion, request) = Completion::read(task == Task::Chat, body, &self.name, random, now)?;
        if request.is_constrained() {
            self.compiling.ensure_room()?;
        }
        Ok((Work::Completion(completion), Some(self.model.admit(id, request)?)))
    }

    fn take(&mut self, Order { task, body, client }: Order) {
        if task == Task::Metrics {
            return drop(client.send(Answer::Metrics(self.totals.render(&self.model.stats()))));
        }
        self.last_id = self.last_id.wrapping_add(1);
        let id = self.last_id;
        let (work, admitted) = match self.begin(id, task, &body) {
            Ok(begun) => begun,
            Err(error) => {
                self.totals.failed += 1;
                return drop(client.send(Answer::Failed(error)));
            }
        };
        self.open.insert(id, (work, client));
        if let Some(mut admitted) = admitted {
            match admitted.grammar.take() {
                Some(grammar) => self.compiling.push((id, admitted), grammar),
                None => self.enqueue(id, admitted, Ok(None)),
            }
        }
    }

    /// A stream starts only here, so that a grammar that is refused still gets an HTTP status.
    fn enqueue(
        &mut self,
        id: RequestId,
        admitted: Admitted,
        constraint: Result<Option<Box<dyn Constraint>>>,
    ) {
        let Some((work, client)) = self.open.get(&id) else { return };
        match constraint.and_then(|constraint| self.model.enqueue(admitted, constraint)) {
            Ok(()) if matches!(work, Work::Completion(completion) if completion.is_streamed) => {
                drop(client.send(Answer::Streaming));
            }
            Ok(()) => {}
            Err(error) => self.deliver(Event::Done(id, Err(error))),
        }
    }

    fn deliver(&mut self, event: Event) {
        let Some((id, (work, client))) = event.request().and_then(|id| Some((id, self.open.get_mut(&id)?)))
        else {
            return;
        };
        let last = match (work, event) {
            (_, Event::Done(_, Err(error))) => Err(error),
            (Work::Completion(completion), Event::Done(_, Ok(reply))) => {
                self.totals.prompt_tokens += reply.prompt_tokens;
                self.totals.cached_tokens += reply.cached_tokens;
                self.totals.completion_tokens += reply.tokens.len();
                let mut values = completion.finish(&reply, &self.model.parts.tokenizer);
                if completion.is_streamed {
                    values.drain(..).for_each(|chunk| drop(client.send(Answer::Chunk(chunk))));
                }
                Ok(values.pop().map_or(Answer::End, Answer::Whole))
            }
            (Work::Completion(completion), event) => {
                return drop(completion.chunk(&event).map(|chunk| client.send(Answer::Chunk(chunk))));
            }
            (Work::Embeddings(embeddings, vectors), Event::Embedded(_, vector)) => {
                vectors.push(vector);
                match embeddings.texts.get(vectors.len()) {
                    None => embeddings.finish(vectors, &self.model.parts.tokenizer).map(Answer::Whole),
                    Some(text) => match self.model.start_embedding(id, text, EmbedOptions::default()) {
                        Ok(()) => return,
                        Err(error) => Err(error.within(&format!("input[{}]", vectors.len()))),
                    },
                }
            }
            (Work::Embeddings(..), _) => return,
        };
        *if last.is_ok() { &mut self.totals.finished } else { &mut self.totals.failed } += 1;
        drop(client.send(last.unwrap_or_else(Answer::Failed)));
        self.open.remove(&id);
    }
}
