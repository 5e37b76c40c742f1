//! The result of a finished generation request.

use minnow_engine::{
    Token,
    generation::{FinishReason, TokenLogprobs},
};
use serde_json::{Value, json};

use crate::ToolCall;

/// How many draft tokens speculative decoding verified for a request, and how many of them it accepted.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpeculationStats {
    pub drafted: usize,
    pub accepted: usize,
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub text: String,
    /// The parsed text, if it was constrained by a schema and is complete.
    pub json: Option<Value>,
    pub reasoning: Option<String>,
    /// Only the complete calls.
    pub tool_calls: Vec<ToolCall>,
    /// Without the end token.
    pub tokens: Vec<Token>,
    pub finish_reason: FinishReason,
    pub logprobs: Option<Vec<TokenLogprobs>>,
    pub prompt_tokens: usize,
    /// How many prompt tokens were found in the prefix cache.
    pub cached_tokens: usize,
    /// How many of the oldest messages, after the system messages, were dropped to fit the context.
    pub dropped_messages: usize,
    /// How many tokens of a raw prompt were dropped to fit the context.
    pub dropped_tokens: usize,
    /// Present if the model was loaded with speculative decoding.
    pub speculation: Option<SpeculationStats>,
    /// The time to first token, including any time in the queue.
    pub first_token_ms: f64,
    /// Counts only the prompt tokens that were not cached.
    pub prefill_tokens_per_second: f64,
    /// Counts the tokens after the first, and is zero if there were none.
    pub decode_tokens_per_second: f64,
}

impl Reply {
    /// The reply as the conversation's next message.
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
            ("droppedTokens", (self.dropped_tokens > 0).then(|| self.dropped_tokens.into())),
            ("droppedMessages", (self.dropped_messages > 0).then(|| self.dropped_messages.into())),
            (
                "speculation",
                self.speculation
                    .map(|stats| json!({ "draftedTokens": stats.drafted, "acceptedTokens": stats.accepted })),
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
