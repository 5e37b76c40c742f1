//! OpenAI's request and reply shapes, for the npm package and `minnow serve` alike.

mod embeddings;
mod reply;
mod request;

pub use self::{embeddings::Embeddings, reply::Completion};
use crate::Fields;

/// They describe the caller or the billing, and change no answer.
fn ignore_bookkeeping(fields: &mut Fields) {
    for name in ["user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"] {
        fields.raw(name);
    }
}
