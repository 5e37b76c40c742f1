//! Finding a model's files, deciding where its layers run, and streaming its weights into a back end.

pub mod estimate;
pub mod header_validator;
pub mod hub;
mod hybrid;
pub mod loaded_model;
pub mod loader;
pub mod memory;
pub mod placement;
pub mod projector;
pub mod stored_table;
pub mod tuning;
pub mod urls;
pub mod weight_reads;
mod whisper;
