//! Writes a completion in OpenAI's format, either as one object or as a stream of chunks.

use minnow_engine::{Token, generation::TokenLogprobs, tokenizer::Tokenizer};
use serde_json::{Map, Value, json};

use crate::{Event, Reply, ToolCall, chat::openai_tool_call};

pub struct Completion {
    pub is_streamed: bool,
    pub(super) is_chat: bool,
    pub(super) id: String,
    pub(super) model: String,
    pub(super) created: u64,
    pub(super) streams_usage: bool,
    /// Tool calls beyond this number are left out.
    pub(super) max_calls: usize,
    pub(super) begun_calls: usize,
    pub(super) has_begun: bool,
}

fn chat_logprobs(all: &[TokenLogprobs], tokenizer: &Tokenizer) -> Value {
    let entry = |&(token, logprob): &(Token, f32)| {
        let bytes = tokenizer.piece(token);
        json!({ "token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes })
    };
    let with_top = |chosen: &TokenLogprobs| {
        let mut value = entry(&(chosen.token, chosen.logprob));
        value["top_logprobs"] = chosen.top.iter().map(entry).collect();
        value
    };
    json!({ "content": all.iter().map(with_top).collect::<Value>(), "refusal": null })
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

impl Completion {
    fn envelope(&self, choice: Option<Value>) -> Value {
        let object = match (self.is_chat, self.is_streamed) {
            (true, true) => "chat.completion.chunk",
            (true, false) => "chat.completion",
            (false, _) => "text_completion",
        };
        let choices = Value::from_iter(choice);
        json!({ "id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices })
    }

    /// Wraps a message, or a delta of one, as a choice.
    fn choice(&mut self, mut message: Value) -> Value {
        let mut choice = json!({ "index": 0, "logprobs": null, "finish_reason": null });
        if !self.is_chat {
            choice["text"] = message["content"].as_str().unwrap_or_default().into();
            return choice;
        }
        if !std::mem::replace(&mut self.has_begun, true) {
            message["role"] = "assistant".into();
        }
        choice[if self.is_streamed { "delta" } else { "message" }] = message;
        choice
    }

    /// The stream's chunk for an event, if it needs one.
    pub fn chunk(&mut self, event: &Event) -> Option<Value> {
        let delta = match event {
            _ if !self.is_streamed => return None,
            Event::Token(_, text) if !text.is_empty() => json!({ "content": text }),
            Event::Reasoning(_, text) if !text.is_empty() => json!({ "reasoning_content": text }),
            Event::ToolCall { index, call_id, name, arguments, .. } if *index < self.max_calls => {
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
        let choice = self.choice(delta);
        Some(self.envelope(Some(choice)))
    }

    fn message(&self, reply: &Reply) -> Value {
        let mut message = json!({ "content": reply.text, "refusal": null });
        reply.reasoning.iter().for_each(|reasoning| message["reasoning_content"] = reasoning[..].into());
        if !reply.tool_calls.is_empty() {
            let to_openai =
                |call: &ToolCall| openai_tool_call(&call.id, &call.name, call.arguments.to_string().into());
            message["tool_calls"] = reply.tool_calls.iter().take(self.max_calls).map(to_openai).collect();
            message["content"] = (!reply.text.is_empty()).then_some(&reply.text[..]).into();
        }
        message
    }

    /// The whole completion, or a stream's last chunks. The chunk with the finish reason has every
    /// log-probability.
    pub fn finish(&mut self, reply: &Reply, tokenizer: &Tokenizer) -> Vec<Value> {
        // A client counts the log-probabilities in a choice's first chunk twice, so an empty chunk goes
        // first.
        let opening = (self.is_streamed && !self.has_begun && self.is_chat).then(|| {
            let choice = self.choice(json!({ "content": "" }));
            self.envelope(Some(choice))
        });
        let mut choice = self.choice(if self.is_streamed { json!({}) } else { self.message(reply) });
        choice["finish_reason"] = reply.finish_name().into();
        let describe = if self.is_chat { chat_logprobs } else { text_logprobs };
        choice["logprobs"] = reply.logprobs.as_ref().map(|all| describe(all, tokenizer)).into();
        let mut values = Vec::from_iter(opening);
        values.push(self.envelope(Some(choice)));
        if self.is_streamed && self.streams_usage {
            values.push(self.envelope(None));
        }
        if let Some(last) = values.last_mut().filter(|_| !self.is_streamed || self.streams_usage) {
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
