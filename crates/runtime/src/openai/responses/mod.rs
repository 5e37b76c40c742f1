//! The format of `/v1/responses`. It is stateless: a request carries its whole conversation, and nothing is stored.

mod reply;
mod request;

pub use self::{
    reply::ResponseWriter,
    request::{names, read},
};

/// The start of a reasoning item's id.
const REASONING_PREFIX: &str = "rs_";
