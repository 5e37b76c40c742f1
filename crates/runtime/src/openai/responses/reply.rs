//! Writes a response, either as one object or as a stream of events. Both are built from the same output items.

use std::mem;

use minnow_engine::{generation::FinishReason, tokenizer::Tokenizer};
use serde_json::{Value, json};

use super::REASONING_PREFIX;
use crate::{
    Event, Reply,
    openai::{ApiError, completions::token_logprobs, responder::Heading},
};

#[derive(PartialEq)]
enum ItemKind {
    /// It is returned whole as the item's summary, which is the only part that most clients read.
    Reasoning,
    Message,
    Call {
        call_id: String,
        name: String,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    InProgress,
    Completed,
    Incomplete,
}

impl Status {
    fn name(self) -> &'static str {
        match self {
            Self::InProgress => "in_progress",
            Self::Completed => "completed",
            Self::Incomplete => "incomplete",
        }
    }
}

struct Item {
    id: String,
    kind: ItemKind,
    /// The text so far, or a call's arguments.
    text: String,
    logprobs: Value,
    status: Status,
}

/// A JSON object. Unlike `json!`, this adds little code for each use, and every page downloads it.
fn object<const N: usize>(fields: [(&str, Value); N]) -> Value {
    let mut object = Value::Null;
    extend(&mut object, &mut fields.into_iter());
    object
}

fn extend(object: &mut Value, fields: &mut dyn Iterator<Item = (&str, Value)>) {
    fields.for_each(|(name, value)| object[name] = value);
}

impl Item {
    /// The one part of a message or of reasoning.
    fn part(&self) -> Value {
        let text = ("text", self.text[..].into());
        if self.kind == ItemKind::Reasoning {
            return object([("type", "summary_text".into()), text]);
        }
        object([
            ("type", "output_text".into()),
            text,
            ("annotations", json!([])),
            ("logprobs", self.logprobs.clone()),
        ])
    }

    fn to_json(&self) -> Value {
        let has_part = self.status != Status::InProgress || !self.text.is_empty();
        let parts = || Value::from_iter(has_part.then(|| self.part()));
        let mut item = match &self.kind {
            ItemKind::Reasoning => object([("type", "reasoning".into()), ("summary", parts())]),
            ItemKind::Message => {
                object([("type", "message".into()), ("role", "assistant".into()), ("content", parts())])
            }
            ItemKind::Call { call_id, name } => object([
                ("type", "function_call".into()),
                ("call_id", call_id[..].into()),
                ("name", name[..].into()),
                ("arguments", self.text[..].into()),
            ]),
        };
        item["id"] = self.id[..].into();
        item["status"] = self.status.name().into();
        item
    }

    /// What the events about the item's text are called, and those about its part.
    fn event_names(&self) -> (&'static str, Option<&'static str>) {
        match self.kind {
            ItemKind::Reasoning => ("reasoning_summary_text", Some("reasoning_summary_part")),
            ItemKind::Message => ("output_text", Some("content_part")),
            ItemKind::Call { .. } => ("function_call_arguments", None),
        }
    }
}

pub struct ResponseWriter {
    /// The fields of the request that a response repeats.
    echoed: Value,
    items: Vec<Item>,
    /// The events that have not been taken yet.
    events: Vec<Value>,
    event_count: usize,
    sampled_tokens: usize,
    reasoning_tokens: usize,
}

impl ResponseWriter {
    pub fn new(body: &Value) -> Self {
        let mut echoed = object([
            ("tools", json!([])),
            ("tool_choice", "auto".into()),
            ("parallel_tool_calls", true.into()),
            ("text", object([("format", object([("type", "text".into())]))])),
            ("truncation", "disabled".into()),
            ("metadata", json!({})),
        ]);
        for name in
            ["instructions", "max_output_tokens", "max_tool_calls", "reasoning", "temperature", "top_p"]
        {
            echoed[name] = Value::Null;
        }
        for (name, value) in echoed.as_object_mut().into_iter().flatten() {
            if !body[name].is_null() {
                *value = body[name].clone();
            }
        }
        Self {
            echoed,
            items: Vec::new(),
            events: Vec::new(),
            event_count: 0,
            sampled_tokens: 0,
            reasoning_tokens: 0,
        }
    }

    fn response(&self, heading: &Heading, status: &str) -> Value {
        let mut response = self.echoed.clone();
        let fields = [
            ("id", format!("resp_{:016x}", heading.stamp.random).into()),
            ("object", "response".into()),
            ("created_at", heading.stamp.created.into()),
            ("model", heading.model[..].into()),
            ("status", status.into()),
            ("output", self.items.iter().map(Item::to_json).collect()),
            ("store", false.into()),
            ("error", Value::Null),
            ("incomplete_details", Value::Null),
            ("usage", Value::Null),
        ];
        extend(&mut response, &mut fields.into_iter());
        response
    }

    fn emit(&mut self, name: &str, mut event: Value) {
        event["type"] = name.into();
        event["sequence_number"] = self.event_count.into();
        self.event_count += 1;
        self.events.push(event);
    }

    /// Emits an event about the text or the part of an item.
    fn emit_within(&mut self, index: usize, subject: &str, stage: &str, mut event: Value) {
        let item = &self.items[index];
        event["item_id"] = item.id[..].into();
        event["output_index"] = index.into();
        match item.kind {
            ItemKind::Reasoning => event["summary_index"] = 0.into(),
            ItemKind::Message => event["content_index"] = 0.into(),
            ItemKind::Call { .. } => {}
        }
        self.emit(&format!("response.{subject}.{stage}"), event);
    }

    fn emit_item(&mut self, index: usize, name: &str) {
        self.emit(name, object([("output_index", index.into()), ("item", self.items[index].to_json())]));
    }

    fn emit_part(&mut self, index: usize, stage: &str) {
        if let (_, Some(subject)) = self.items[index].event_names() {
            self.emit_within(index, subject, stage, object([("part", self.items[index].part())]));
        }
    }

    fn take_events(&mut self, heading: &Heading) -> Vec<Value> {
        let events = mem::take(&mut self.events);
        if heading.is_streamed { events } else { Vec::new() }
    }

    fn ensure_begun(&mut self, heading: &Heading) {
        if self.event_count == 0 {
            for name in ["response.created", "response.in_progress"] {
                self.emit(name, object([("response", self.response(heading, Status::InProgress.name()))]));
            }
        }
    }

    /// The index of the open item of this kind, which is added if need be. That closes earlier text, but not earlier
    /// calls: clients run a call once it is closed, and only the reply says whether it is valid.
    fn open(&mut self, heading: &Heading, kind: ItemKind) -> usize {
        let is_open = |item: &Item| item.status == Status::InProgress;
        if let Some(index) = self.items.iter().rposition(|item| is_open(item) && item.kind == kind) {
            return index;
        }
        let is_text = |item: &Item| !matches!(item.kind, ItemKind::Call { .. });
        if let Some(index) = self.items.iter().rposition(|item| is_open(item) && is_text(item)) {
            self.close(index, Status::Completed);
        }
        let prefix = match kind {
            ItemKind::Reasoning => REASONING_PREFIX,
            ItemKind::Message => "msg_",
            ItemKind::Call { .. } => "fc_",
        };
        let index = self.items.len();
        let id = format!("{prefix}{:016x}{index}", heading.stamp.random);
        self.items.push(Item {
            id,
            kind,
            text: String::new(),
            logprobs: json!([]),
            status: Status::InProgress,
        });
        self.emit_item(index, "response.output_item.added");
        self.emit_part(index, "added");
        index
    }

    fn append(&mut self, heading: &Heading, kind: ItemKind, text: &str) {
        let mut event = object([("delta", text.into())]);
        if kind == ItemKind::Message {
            event["logprobs"] = json!([]);
        }
        let index = self.open(heading, kind);
        self.items[index].text.push_str(text);
        if !text.is_empty() {
            self.emit_within(index, self.items[index].event_names().0, "delta", event);
        }
    }

    fn close(&mut self, index: usize, status: Status) {
        let item = &mut self.items[index];
        item.status = status;
        let text = Value::from(&item.text[..]);
        let event = match &item.kind {
            ItemKind::Reasoning => object([("text", text)]),
            ItemKind::Message => object([("text", text), ("logprobs", item.logprobs.clone())]),
            ItemKind::Call { name, .. } => object([("name", name[..].into()), ("arguments", text)]),
        };
        let (subject, _) = item.event_names();
        self.emit_within(index, subject, "done", event);
        self.emit_part(index, "done");
        self.emit_item(index, "response.output_item.done");
    }

    /// Adds an event of the model to the output, and returns the stream's events for it.
    pub fn advance(&mut self, heading: &Heading, event: &Event) -> Vec<Value> {
        self.ensure_begun(heading);
        match event {
            Event::Reasoning(_, text) => {
                // The event of the token that added this text comes next.
                self.reasoning_tokens = self.sampled_tokens + 1;
                self.append(heading, ItemKind::Reasoning, text);
            }
            Event::Token(_, text) => {
                self.sampled_tokens += 1;
                if !text.is_empty() {
                    self.append(heading, ItemKind::Message, text);
                }
            }
            Event::ToolCall { call_id, name, arguments, .. } => {
                self.append(
                    heading,
                    ItemKind::Call { call_id: call_id.clone(), name: name.clone() },
                    arguments,
                );
            }
            _ => {}
        }
        self.take_events(heading)
    }

    /// The whole response, or a stream's last events. The last message has every log-probability.
    pub fn finish(&mut self, heading: &Heading, reply: &Reply, tokenizer: &Tokenizer) -> Vec<Value> {
        self.ensure_begun(heading);
        if self.items.is_empty() {
            self.open(heading, ItemKind::Message);
        }
        let message = self.items.iter_mut().rfind(|item| item.kind == ItemKind::Message);
        if let Some((message, logprobs)) = message.zip(reply.logprobs.as_ref()) {
            message.logprobs = token_logprobs(logprobs, tokenizer);
        }
        let status =
            if reply.finish_reason == FinishReason::Length { Status::Incomplete } else { Status::Completed };
        for index in 0..self.items.len() {
            let is_whole = |call_id: &String| reply.tool_calls.iter().any(|call| call.id == *call_id);
            match &self.items[index] {
                item if item.status != Status::InProgress => {}
                Item { kind: ItemKind::Call { call_id, .. }, .. } => {
                    self.close(index, if is_whole(call_id) { Status::Completed } else { Status::Incomplete });
                }
                _ => self.close(index, status),
            }
        }
        let mut response = self.response(heading, status.name());
        if status == Status::Incomplete {
            response["incomplete_details"]["reason"] = "max_output_tokens".into();
        }
        response["output_text"] = reply.text[..].into();
        response["usage"] = self.usage(reply);
        if !heading.is_streamed {
            return vec![response];
        }
        self.emit(&format!("response.{}", status.name()), object([("response", response)]));
        self.take_events(heading)
    }

    fn usage(&self, reply: &Reply) -> Value {
        let written = reply.prompt_tokens - reply.cached_tokens;
        let cached =
            object([("cached_tokens", reply.cached_tokens.into()), ("cache_write_tokens", written.into())]);
        let reasoning = object([("reasoning_tokens", self.reasoning_tokens.min(reply.tokens.len()).into())]);
        object([
            ("input_tokens", reply.prompt_tokens.into()),
            ("input_tokens_details", cached),
            ("output_tokens", reply.tokens.len().into()),
            ("output_tokens_details", reasoning),
            ("total_tokens", (reply.prompt_tokens + reply.tokens.len()).into()),
        ])
    }

    /// The last events of a stream that has failed.
    pub fn fail(&mut self, heading: &Heading, error: &ApiError) -> Vec<Value> {
        self.ensure_begun(heading);
        // The specification has the error's fields in the event itself, but OpenAI's clients throw only if they find
        // them under `error`.
        let mut event = error.body();
        for name in ["code", "message", "param"] {
            event[name] = event["error"][name].clone();
        }
        self.emit("error", event);
        let mut response = self.response(heading, "failed");
        response["error"] = object([("code", "server_error".into()), ("message", error.message[..].into())]);
        self.emit("response.failed", object([("response", response)]));
        self.take_events(heading)
    }
}
