use minnow_engine::{
    Token,
    generation::{FinishReason, TokenLogprobs},
};
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Reply {
    pub text: String,
    /// Without the end token.
    pub tokens: Vec<Token>,
    pub finish_reason: FinishReason,
    pub logprobs: Option<Vec<TokenLogprobs>>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// From the request to its first token, with any time in the queue.
    pub first_token_ms: f64,
    /// Of the prompt tokens that were computed.
    pub prefill_tokens_per_second: f64,
    /// Of the tokens after the first. Zero if there were none.
    pub decode_tokens_per_second: f64,
}

impl Reply {
    /// The `Reply` of the npm package.
    pub fn to_json(&self) -> Value {
        let mut reply = json!({
            "text": self.text,
            "tokens": self.tokens,
            "finishReason": match self.finish_reason {
                FinishReason::Stop => "stop",
                FinishReason::Length => "length",
            },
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
