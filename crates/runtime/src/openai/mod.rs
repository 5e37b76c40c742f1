//! The OpenAI-compatible API (chat completions, text completions and embeddings), which the npm package and
//! the command's server share.

mod embeddings;
mod reply;
mod request;

pub use self::{embeddings::Embeddings, reply::Completion};
use crate::Fields;

/// Accepts the fields that describe the caller or the billing, which change no answer.
fn ignore_bookkeeping(fields: &mut Fields) {
    for name in ["user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"] {
        fields.raw(name);
    }
}
