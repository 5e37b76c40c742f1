//! The model's side of the server: it takes orders between steps, and drops those whose client has left.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::mpsc::Receiver,
};

use minnow_engine::{Error, Result};
use minnow_runtime::{
    EmbedOptions, Event, Model, RequestId,
    openai::{Completion, Embeddings},
};
use minnow_toolkit::system::now_ms;
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use super::metrics::Totals;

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
    last_id: RequestId,
    totals: Totals,
}

impl Jobs {
    pub fn new(model: Model, name: String) -> Self {
        Self { name, model, open: HashMap::new(), last_id: 0, totals: Totals::default() }
    }

    /// Returns when no more orders can come, or the GPU is lost.
    pub fn run(mut self, orders: &Receiver<Order>) -> Result<()> {
        loop {
            if self.model.is_idle() {
                let Ok(order) = orders.recv() else { return Ok(()) };
                self.take(order);
            }
            for (id, _) in self.open.extract_if(|_, (_, client)| client.is_closed()) {
                self.model.cancel(id);
                self.totals.cancelled += 1;
            }
            // A few at a time, so that a flood of orders cannot stall the replies that are under way.
            orders.try_iter().take(16).for_each(|order| self.take(order));
            for event in self.model.step() {
                match event {
                    Event::DeviceLost(error) => return Err(error),
                    event => self.deliver(event),
                }
            }
        }
    }

    fn begin(&mut self, id: RequestId, task: Task, body: &Value) -> Result<Work> {
        if task == Task::Embed {
            let embeddings = Embeddings::read(body, &self.name)?;
            self.model.start_embedding(id, &embeddings.texts[0], EmbedOptions::default())?;
            return Ok(Work::Embeddings(embeddings, Vec::new()));
        }
        let (random, now) = (RandomState::new().hash_one(id), (now_ms() / 1000.0) as u64);
        let (completion, request) = Completion::read(task == Task::Chat, body, &self.name, random, now)?;
        self.model.start(id, request).map(|()| Work::Completion(completion))
    }

    fn take(&mut self, Order { task, body, client }: Order) {
        if task == Task::Metrics {
            return drop(client.send(Answer::Metrics(self.totals.render(&self.model.stats()))));
        }
        self.last_id = self.last_id.wrapping_add(1);
        match self.begin(self.last_id, task, &body) {
            Ok(work) => {
                if matches!(&work, Work::Completion(completion) if completion.is_streamed) {
                    drop(client.send(Answer::Streaming));
                }
                self.open.insert(self.last_id, (work, client));
            }
            Err(error) => {
                self.totals.failed += 1;
                drop(client.send(Answer::Failed(error)));
            }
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
