//! Loads a model, renders chats and drives the loop. The host does the I/O and supplies the clock.
//!
//! Options arrive as JSON, so that the npm package and the command share one set of checks.

mod chat;
mod fields;
pub mod hub;
mod loader;
mod memory;
mod model;
mod options;
mod reply;
mod screen;

pub use chat::{ChatTemplate, Message};
pub use fields::parse_json;
pub use hub::shard_urls;
pub use loader::{Loader, MakeBackend, Parts, Read};
pub use memory::MemoryPlan;
pub use model::{Clock, Event, Model, RequestId};
pub use options::{Input, LoadOptions, Request, TokenizeOptions};
pub use reply::Reply;
pub use screen::Screen;
