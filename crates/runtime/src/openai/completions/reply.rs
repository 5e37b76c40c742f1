//! Writes a completion in OpenAI's format, either as one object or as a stream of chunks.

use minnow_engine::{Token, generation::TokenLogprobs, tokenizer::Tokenizer};
use serde_json::{Map, Value, json};

use crate::{Event, Reply, ToolCall, chat::openai_tool_call, openai::responder::Heading};

pub struct CompletionWriter {
    is_chat: bool,
    streams_usage: bool,
    begun_calls: usize,
    has_begun: bool,
}

/// Each token with its log-probability and its alternatives.
pub fn token_logprobs(all: &[TokenLogprobs], tokenizer: &Tokenizer) -> Value {
    let entry = |&(token, logprob): &(Token, f32)| {
        let bytes = tokenizer.piece(token);
        json!({ "token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes })
    };
    let with_top = |chosen: &TokenLogprobs| {
        let mut value = entry(&(chosen.token, chosen.logprob));
        value["top_logprobs"] = chosen.top.iter().map(entry).collect();
        value
    };
    all.iter().map(with_top).collect()
}

fn chat_logprobs(all: &[TokenLogprobs], tokenizer: &Tokenizer) -> Value {
    json!({ "content": token_logprobs(all, tokenizer), "refusal": null })
}

fn text_logprobs(all: &[TokenLogprobs], tokenizer: &Tokenizer) -> Value {
    let text = |token| String::from_utf8_lossy(tokenizer.piece(token)).into_owned();
    // In reverse, so that when two tokens have the same text, the likelier one keeps the key.
    let top = |chosen: &TokenLogprobs| {
        let entries = chosen.top.iter().rev().map(|&(token, logprob)| (text(token), logprob.into()));
        Value::Object(entries.collect::<Map<_, _>>())
    };
    let mut end = 0;
    let offset = |chosen: &TokenLogprobs| {
        let start = end;
        end += tokenizer.piece(chosen.token).iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        start
    };
    json!({
        "tokens": all.iter().map(|chosen| text(chosen.token)).collect::<Value>(),
        "token_logprobs": all.iter().map(|chosen| chosen.logprob).collect::<Value>(),
        "top_logprobs": all.iter().map(top).collect::<Value>(),
        "text_offset": all.iter().map(offset).collect::<Value>(),
    })
}

impl CompletionWriter {
    pub fn new(is_chat: bool, streams_usage: bool) -> Self {
        Self { is_chat, streams_usage, begun_calls: 0, has_begun: false }
    }

    fn envelope(&self, heading: &Heading, choice: Option<Value>) -> Value {
        let object = match (self.is_chat, heading.is_streamed) {
            (true, true) => "chat.completion.chunk",
            (true, false) => "chat.completion",
            (false, _) => "text_completion",
        };
        let choices = Value::from_iter(choice);
        let Heading { stamp, model, .. } = heading;
        let id = format!("{}cmpl-{:016x}", if self.is_chat { "chat" } else { "" }, stamp.random);
        json!({ "id": id, "object": object, "created": stamp.created, "model": model, "choices": choices })
    }

    /// Wraps a message, or a delta of one, as a choice.
    fn choice(&mut self, heading: &Heading, mut message: Value) -> Value {
        let mut choice = json!({ "index": 0, "logprobs": null, "finish_reason": null });
        if !self.is_chat {
            choice["text"] = message["content"].as_str().unwrap_or_default().into();
            return choice;
        }
        if !std::mem::replace(&mut self.has_begun, true) {
            message["role"] = "assistant".into();
        }
        choice[if heading.is_streamed { "delta" } else { "message" }] = message;
        choice
    }

    /// The stream's chunk for an event, if it needs one.
    pub fn chunk(&mut self, heading: &Heading, event: &Event) -> Option<Value> {
        let delta = match event {
            _ if !heading.is_streamed => return None,
            Event::Token(_, text) if !text.is_empty() => json!({ "content": text }),
            Event::Reasoning(_, text) if !text.is_empty() => json!({ "reasoning_content": text }),
            Event::ToolCall { index, call_id, name, arguments, .. } => {
                // Clients concatenate the pieces of a name too, so it is sent only once.
                let is_new = std::mem::replace(&mut self.begun_calls, index + 1) <= *index;
                let mut piece = match is_new {
                    true => openai_tool_call(call_id, name, arguments[..].into()),
                    false => json!({ "function": { "arguments": arguments } }),
                };
                piece["index"] = (*index).into();
                json!({ "tool_calls": [piece] })
            }
            _ => return None,
        };
        let choice = self.choice(heading, delta);
        Some(self.envelope(heading, Some(choice)))
    }

    fn message(reply: &Reply) -> Value {
        let mut message = json!({ "content": reply.text, "refusal": null });
        reply.reasoning.iter().for_each(|reasoning| message["reasoning_content"] = reasoning[..].into());
        if !reply.tool_calls.is_empty() {
            let to_openai =
                |call: &ToolCall| openai_tool_call(&call.id, &call.name, call.arguments.to_string().into());
            message["tool_calls"] = reply.tool_calls.iter().map(to_openai).collect();
            message["content"] = (!reply.text.is_empty()).then_some(&reply.text[..]).into();
        }
        message
    }

    /// The whole completion, or a stream's last chunks. The chunk with the finish reason has every
    /// log-probability.
    pub fn finish(&mut self, heading: &Heading, reply: &Reply, tokenizer: &Tokenizer) -> Vec<Value> {
        // A client counts the log-probabilities in a choice's first chunk twice, so an empty chunk goes
        // first.
        let opening = (heading.is_streamed && !self.has_begun && self.is_chat).then(|| {
            let choice = self.choice(heading, json!({ "content": "" }));
            self.envelope(heading, Some(choice))
        });
        let mut choice =
            self.choice(heading, if heading.is_streamed { json!({}) } else { Self::message(reply) });
        choice["finish_reason"] = reply.finish_name().into();
        let describe = if self.is_chat { chat_logprobs } else { text_logprobs };
        choice["logprobs"] = reply.logprobs.as_ref().map(|all| describe(all, tokenizer)).into();
        let mut values = Vec::from_iter(opening);
        values.push(self.envelope(heading, Some(choice)));
        if heading.is_streamed && self.streams_usage {
            values.push(self.envelope(heading, None));
        }
        if let Some(last) = values.last_mut().filter(|_| !heading.is_streamed || self.streams_usage) {
            last["usage"] = json!({
                "prompt_tokens": reply.prompt_tokens,
                "completion_tokens": reply.tokens.len(),
                "total_tokens": reply.prompt_tokens + reply.tokens.len(),
                "prompt_tokens_details": { "cached_tokens": reply.cached_tokens },
            });
        }
        values
    }
}
