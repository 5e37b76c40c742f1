//! The format of `/v1/chat/completions` and `/v1/completions`.

mod reply;
mod request;

pub use self::{
    reply::{CompletionWriter, token_logprobs},
    request::{names, read_chat, read_text},
};
