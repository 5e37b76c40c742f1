//! One of the server's models with its requests: starts them, batches them continuously, and sends each client its
//! output.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use hyper::body::Bytes;
use minnow_engine::{Error, Result, generation::Constraint, speech::Window};
use minnow_native::{
    audio::AudioFile,
    grammars::{Grammar, LocalCompiler},
    pictures::PicturePreparer,
    system::now_ms,
};
use minnow_runtime::{
    Admitted, Event, Model, Request, RequestId,
    openai::{Endpoint, ModelKind, Responder, SearchEndpoint, SearchResponder, Stamp},
};
use serde_json::Value;
use tokio::sync::{
    mpsc::{UnboundedSender, unbounded_channel},
    oneshot,
};

use super::{engine_loop::Output, metrics::Counters, transcription::Transcription, work_queue::WorkQueue};
use crate::flag_names;

const GRAMMAR_THREADS: usize = 8;
/// Few, since a decoded picture may take hundreds of megabytes.
const PICTURE_THREADS: usize = 2;
const AUDIO_THREADS: usize = 2;

type Client = oneshot::Sender<Output>;

enum Active {
    /// Its response has not begun: it is not streamed, or its pictures or its grammar are being prepared.
    Text(Responder, Client),
    Stream(Responder, UnboundedSender<String>),
    Search(SearchResponder, Client),
    Speech(Box<Transcription>, Client),
}

impl Active {
    fn is_abandoned(&self) -> bool {
        match self {
            Self::Text(_, client) | Self::Search(_, client) | Self::Speech(_, client) => client.is_closed(),
            Self::Stream(_, events) => events.is_closed(),
        }
    }
}

pub struct ServedModel {
    /// What requests and responses call it.
    pub name: String,
    pub counters: Counters,
    model: Model,
    active: HashMap<RequestId, Active>,
    pictures: WorkQueue<RequestId, Request>,
    windows: WorkQueue<RequestId, (AudioFile, Window)>,
    grammars: WorkQueue<(RequestId, Admitted), Grammar>,
    compiler: LocalCompiler,
    vocabulary: Arc<Vec<u8>>,
    last_id: RequestId,
}

impl ServedModel {
    pub fn new(model: Model, name: String) -> Self {
        Self {
            name,
            active: HashMap::new(),
            pictures: WorkQueue::new("images to be decoded", PICTURE_THREADS),
            windows: WorkQueue::new("audio to be decoded", AUDIO_THREADS),
            grammars: WorkQueue::new("grammars to be compiled", GRAMMAR_THREADS),
            compiler: LocalCompiler::default(),
            vocabulary: model.grammar_vocabulary().into(),
            model,
            last_id: 0,
            counters: Counters::default(),
        }
    }

    pub fn kind(&self) -> ModelKind {
        ModelKind::of(&self.model.loaded)
    }

    pub fn takes_images(&self) -> bool {
        self.model.loaded.text_spec.is_some()
    }

    pub fn stats(&self) -> Value {
        self.model.stats()
    }

    pub fn is_idle(&self) -> bool {
        self.model.is_idle()
    }

    pub fn is_preparing(&self) -> bool {
        !(self.pictures.is_idle() && self.windows.is_idle() && self.grammars.is_idle())
    }

    /// Cancels the requests whose clients have disconnected.
    pub fn cancel_abandoned(&mut self) {
        for (id, _) in self.active.extract_if(|_, active| active.is_abandoned()) {
            self.model.cancel(id);
            self.counters.cancelled += 1;
        }
    }

    /// Does a short piece of work, if there is any. Fails only if the GPU is lost.
    pub fn step(&mut self) -> Result<()> {
        for (id, request) in self.pictures.poll(|id| self.active.contains_key(id)) {
            self.admit(id, request);
        }
        for (id, window) in self.windows.poll(|id| self.active.contains_key(id)) {
            if let Some(Active::Speech(transcription, _)) = self.active.get_mut(&id)
                && let Err(error) =
                    window.and_then(|window| transcription.start_window(&mut self.model, id, window))
            {
                self.deliver(Event::Done(id, Err(error)));
            }
        }
        for ((id, admitted), grammar) in self.grammars.poll(|(id, _)| self.active.contains_key(id)) {
            self.enqueue(id, admitted, grammar.map(|grammar| Some(Box::new(grammar) as _)));
        }
        for event in self.model.step() {
            match event {
                Event::DeviceLost(error) => return Err(error),
                event => self.deliver(event),
            }
        }
        Ok(())
    }

    pub fn accept(&mut self, endpoint: Endpoint, body: &Value, file: Bytes, client: Client) {
        self.last_id = self.last_id.wrapping_add(1);
        let id = self.last_id;
        match endpoint {
            Endpoint::Text(endpoint) => {
                let stamp =
                    Stamp { random: RandomState::new().hash_one(id), created: (now_ms() / 1000.0) as u64 };
                match Responder::read(endpoint, body, &self.name, stamp) {
                    Ok((responder, request)) => {
                        self.active.insert(id, Active::Text(responder, client));
                        self.prepare_pictures(id, request);
                    }
                    Err(error) => self.answer(client, Err(error)),
                }
            }
            Endpoint::Search(endpoint) => match self.start_search(id, endpoint, body) {
                Ok(responder) => drop(self.active.insert(id, Active::Search(responder, client))),
                Err(error) => self.answer(client, Err(error)),
            },
            Endpoint::Speech(endpoint) => {
                match self.windows.ensure_room().and(Transcription::read(endpoint, body)) {
                    Ok(transcription) => {
                        self.active.insert(id, Active::Speech(transcription.into(), client));
                        self.prepare_window(id, || AudioFile::from_bytes(file));
                    }
                    Err(error) => self.answer(client, Err(error)),
                }
            }
        }
    }

    fn prepare_window(&mut self, id: RequestId, open: impl FnOnce() -> Result<AudioFile> + Send + 'static) {
        let mel_bins = self.model.mel_bins();
        self.windows.push(id, move || {
            let mut audio = open()?;
            audio.window(mel_bins?).map(|window| (audio, window))
        });
    }

    fn start_search(
        &mut self,
        id: RequestId,
        endpoint: SearchEndpoint,
        body: &Value,
    ) -> Result<SearchResponder> {
        let (responder, request) = SearchResponder::read(endpoint, body, &self.model.loaded, &self.name)?;
        self.model.start_pooling(id, request).map(|()| responder)
    }

    fn prepare_pictures(&mut self, id: RequestId, request: Request) {
        match PicturePreparer::new(&self.model, &request) {
            Ok(None) => self.admit(id, Ok(request)),
            Ok(Some(preparer)) => match self.pictures.ensure_room() {
                Ok(()) => self.pictures.push(id, move || preparer.prepare(request)),
                Err(error) => self.refuse(id, error),
            },
            Err(error) => self.refuse(id, error),
        }
    }

    /// Takes a request whose pictures are ready.
    fn admit(&mut self, id: RequestId, request: Result<Request>) {
        let admitted = request.and_then(|request| {
            if request.is_constrained() {
                self.grammars.ensure_room()?;
            }
            self.model.admit(id, request)
        });
        let mut admitted = match admitted {
            Ok(admitted) => admitted,
            Err(error) => return self.refuse(id, error),
        };
        let Some(grammar) = admitted.grammar.take() else { return self.enqueue(id, admitted, Ok(None)) };
        let (compiler, vocabulary) = (self.compiler.clone(), Arc::clone(&self.vocabulary));
        self.grammars
            .push((id, admitted), move || compiler.compile_grammar(&grammar, &|| vocabulary.to_vec()));
    }

    fn refuse(&mut self, id: RequestId, error: Error) {
        if let Some(Active::Text(responder, client)) = self.active.remove(&id) {
            self.answer(client, Err(responder.explain(error)));
        }
    }

    /// Queues a request for text in the model. Its stream starts only now, so that an invalid grammar still gets an
    /// HTTP error status.
    fn enqueue(
        &mut self,
        id: RequestId,
        admitted: Admitted,
        constraint: Result<Option<Box<dyn Constraint>>>,
    ) {
        let Some(Active::Text(responder, client)) = self.active.remove(&id) else { return };
        if let Err(error) = constraint.and_then(|constraint| self.model.enqueue(admitted, constraint)) {
            return self.answer(client, Err(responder.explain(error)));
        }
        let active = if responder.is_streamed() {
            let (events, receiver) = unbounded_channel();
            drop(client.send(Output::Stream(receiver)));
            Active::Stream(responder, events)
        } else {
            Active::Text(responder, client)
        };
        self.active.insert(id, active);
    }

    /// Forwards an event of the model to the client of its request.
    fn deliver(&mut self, event: Event) {
        let Some((id, mut active)) = event.request().and_then(|id| self.active.remove_entry(&id)) else {
            return;
        };
        if let Event::Done(_, Ok(reply)) = &event {
            self.counters.count_tokens(reply);
        }
        let tokenizer = &self.model.loaded.tokenizer;
        let whole = match &mut active {
            Active::Text(responder, _) => responder.values(&event, tokenizer).pop(),
            Active::Stream(responder, events) => {
                let text = responder.server_sent_events(&event, tokenizer);
                drop((!text.is_empty()).then(|| events.send(text)));
                None
            }
            Active::Search(..) | Active::Speech(..) => None,
        };
        match (active, event) {
            (Active::Stream(..), Event::Done(_, outcome)) => self.counters.count_end(outcome.is_ok()),
            (Active::Text(responder, client), Event::Done(_, outcome)) => {
                self.answer(client, outcome.map(|_| whole.into()).map_err(|error| responder.explain(error)));
            }
            (Active::Search(_, client) | Active::Speech(_, client), Event::Done(_, Err(error))) => {
                self.answer(client, Err(error))
            }
            (Active::Search(responder, client), Event::Pooled(_, results)) => {
                self.answer(client, Ok(responder.finish(&results)));
            }
            (Active::Speech(mut transcription, client), Event::Transcribed(_, result)) => {
                match transcription.advance(*result) {
                    Err(error) => self.answer(client, Err(error)),
                    Ok(Some(audio)) => {
                        self.active.insert(id, Active::Speech(transcription, client));
                        self.prepare_window(id, || Ok(audio));
                    }
                    Ok(None) => {
                        self.counters.count_end(true);
                        drop(client.send(transcription.response()));
                    }
                }
            }
            (active, _) => drop(self.active.insert(id, active)),
        }
    }

    /// Ends a request whose response has not begun.
    fn answer(&mut self, client: Client, outcome: Result<Value>) {
        self.counters.count_end(outcome.is_ok());
        let fail = |error: Error| Output::Failed(flag_names::explain(error, "serve"));
        drop(client.send(outcome.map_or_else(fail, Output::Json)));
    }
}
