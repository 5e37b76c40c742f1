//! One request for text, from its body to its last event.

use minnow_engine::{Error, Result, tokenizer::Tokenizer};
use serde_json::Value;

use super::{
    ApiError, TextEndpoint,
    completions::{self, CompletionWriter},
    options::Names,
    responses::{self, ResponseWriter},
};
use crate::{Event, Fields, Request, option_names::rename_options};

/// What tells a response from others to the same request. All that a [`Responder`] writes follows from this, the
/// body and the events, so a host can write it again.
#[derive(Clone, Copy)]
pub struct Stamp {
    /// Makes the ids.
    pub random: u64,
    /// Seconds since 1970.
    pub created: u64,
}

/// What every format's writer needs to know.
pub(super) struct Heading {
    pub stamp: Stamp,
    pub model: String,
    pub is_streamed: bool,
}

enum Writer {
    Completion(CompletionWriter),
    Response(ResponseWriter),
}

pub struct Responder {
    heading: Heading,
    writer: Writer,
    names: Names,
}

impl Responder {
    /// `model` is the model's name if the body has none. The stamp also seeds the reply unless the body does. An
    /// unsupported field is an error that names it.
    pub fn read(endpoint: TextEndpoint, body: &Value, model: &str, stamp: Stamp) -> Result<(Self, Request)> {
        let mut fields = Fields::new(body, "the request", "field")?;
        let model = fields.text("model")?.unwrap_or(model).into();
        let heading = Heading { stamp, model, is_streamed: fields.flag("stream")?.unwrap_or(false) };
        let streams_usage = fields.raw("stream_options").is_some_and(|given| given["include_usage"] == true);
        let completion = |is_chat| Writer::Completion(CompletionWriter::new(is_chat, streams_usage));
        let (names, writer, read) = match endpoint {
            TextEndpoint::ChatCompletions => {
                (completions::names(body), completion(true), completions::read_chat(&mut fields))
            }
            TextEndpoint::Completions => {
                (completions::names(body), completion(false), completions::read_text(&mut fields))
            }
            TextEndpoint::Responses => (
                responses::names(body),
                Writer::Response(ResponseWriter::new(body)),
                responses::read(&mut fields),
            ),
        };
        let responder = Self { heading, writer, names };
        let request = read.and_then(|(input, options)| {
            fields.finish()?;
            Request::from_json(&input, &options, stamp.random)
        });
        let request = request.map_err(|error| responder.explain(error))?;
        Ok((responder, request))
    }

    pub fn is_streamed(&self) -> bool {
        self.heading.is_streamed
    }

    /// For a host that starts a request again, and must give the response its first identity. Call it before any event.
    pub fn restamp(&mut self, stamp: Stamp) {
        self.heading.stamp = stamp;
    }

    /// Rewrites an error of the runtime, so that it names fields as the caller spells them.
    pub fn explain(&self, error: Error) -> Error {
        rename_options(error, &self.names)
    }

    /// What the client gets for an event: a stream's next chunks, or at the end the whole response. A failure gives
    /// nothing.
    pub fn values(&mut self, event: &Event, tokenizer: &Tokenizer) -> Vec<Value> {
        let heading = &self.heading;
        match (&mut self.writer, event) {
            (_, Event::Done(_, Err(_))) => Vec::new(),
            (Writer::Completion(writer), Event::Done(_, Ok(reply))) => {
                writer.finish(heading, reply, tokenizer)
            }
            (Writer::Completion(writer), event) => Vec::from_iter(writer.chunk(heading, event)),
            (Writer::Response(writer), Event::Done(_, Ok(reply))) => writer.finish(heading, reply, tokenizer),
            (Writer::Response(writer), event) => writer.advance(heading, event),
        }
    }

    /// A stream's [`values`](Self::values) as server-sent events, which may be none. They also report the stream's end,
    /// or its failure.
    pub fn server_sent_events(&mut self, event: &Event, tokenizer: &Tokenizer) -> String {
        let mut values = self.values(event, tokenizer);
        if let Event::Done(_, Err(error)) = event {
            let error = ApiError::from(self.explain(error.clone()));
            values = match &mut self.writer {
                Writer::Completion(_) => vec![error.body()],
                Writer::Response(writer) => writer.fail(&self.heading, &error),
            };
        }
        let frame = |value: &Value| match value["type"].as_str() {
            Some(name) => format!("event: {name}\ndata: {value}\n\n"),
            None => format!("data: {value}\n\n"),
        };
        let is_done = matches!((&self.writer, event), (Writer::Completion(_), Event::Done(_, Ok(_))));
        values.iter().map(frame).chain(is_done.then(|| "data: [DONE]\n\n".into())).collect()
    }
}
