use minnow_engine::{
    Token,
    generation::{FinishReason, TokenLogprobs},
};
use serde_json::{Value, json};

use crate::ToolCall;

#[derive(Clone, Copy, Debug, Default)]
pub struct Guesses {
    pub checked: usize,
    pub right: usize,
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub text: String,
    /// The text's value, if a schema shaped it and it is whole.
    pub json: Option<Value>,
    pub reasoning: Option<String>,
    /// Those that are whole.
    pub tool_calls: Vec<ToolCall>,
    /// Without the end token.
    pub tokens: Vec<Token>,
    pub finish_reason: FinishReason,
    pub logprobs: Option<Vec<TokenLogprobs>>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// The oldest ones after the system's, to make room.
    pub dropped_messages: usize,
    /// If the model has a draft.
    pub guesses: Option<Guesses>,
    /// From the request to its first token, with any time in the queue.
    pub first_token_ms: f64,
    /// Of the prompt tokens that were computed.
    pub prefill_tokens_per_second: f64,
    /// Of the tokens after the first. Zero if there were none.
    pub decode_tokens_per_second: f64,
}

impl Reply {
    /// As the conversation's next message.
    pub fn to_message(&self) -> Value {
        let mut message = json!({ "role": "assistant", "content": self.text });
        self.reasoning.iter().for_each(|reasoning| message["reasoning"] = reasoning[..].into());
        if !self.tool_calls.is_empty() {
            message["toolCalls"] = self.tool_calls.iter().map(ToolCall::to_json).collect();
        }
        message
    }

    pub fn finish_name(&self) -> &'static str {
        match self.finish_reason {
            FinishReason::End if !self.tool_calls.is_empty() => "tool_calls",
            FinishReason::End | FinishReason::Stop => "stop",
            FinishReason::Length => "length",
        }
    }

    /// The `Reply` of the npm package.
    pub fn to_json(&self) -> Value {
        let mut reply = json!({
            "text": self.text,
            "tokens": self.tokens,
            "finishReason": self.finish_name(),
            "usage": {
                "promptTokens": self.prompt_tokens,
                "cachedTokens": self.cached_tokens,
                "completionTokens": self.tokens.len(),
            },
            "timings": {
                "firstTokenMs": self.first_token_ms,
                "prefillTokensPerSecond": self.prefill_tokens_per_second,
                "decodeTokensPerSecond": self.decode_tokens_per_second,
            },
        });
        let calls = || self.tool_calls.iter().map(ToolCall::to_json).collect();
        let optional = [
            ("json", self.json.clone()),
            ("reasoning", self.reasoning.as_deref().map(Value::from)),
            ("toolCalls", (!self.tool_calls.is_empty()).then(calls)),
            ("droppedMessages", (self.dropped_messages > 0).then(|| self.dropped_messages.into())),
            (
                "speculation",
                self.guesses.map(|it| json!({ "draftedTokens": it.checked, "acceptedTokens": it.right })),
            ),
        ];
        for (name, value) in optional {
            value.into_iter().for_each(|value| reply[name] = value);
        }
        if let Some(logprobs) = &self.logprobs {
            let entry = |&(token, logprob): &(Token, f32)| json!({ "token": token, "logprob": logprob });
            let with_top = |chosen: &TokenLogprobs| {
                let mut value = entry(&(chosen.token, chosen.logprob));
                value["top"] = chosen.top.iter().map(entry).collect();
                value
            };
            reply["logprobs"] = logprobs.iter().map(with_top).collect();
        }
        reply
    }
}
