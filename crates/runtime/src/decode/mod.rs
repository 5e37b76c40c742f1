//! Running requests: their options, the prefill and decode loop, speculative decoding and constrained decoding.

mod active_request;
mod batch_sizer;
pub mod constraint;
mod latency;
pub mod model;
pub mod pooling;
pub mod reply;
pub mod request;
pub mod reranker;
pub mod sampling;
pub mod scores;
mod speculative;
pub mod vision;
