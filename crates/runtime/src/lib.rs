//! Loads a model, renders chats and drives the loop. The host does the I/O and supplies the clock.
//!
//! Options arrive as JSON, so that the npm package and the command share one set of checks.

mod active;
mod chat;
mod embedding;
mod fields;
pub mod hub;
mod hybrid;
mod lark;
mod latency;
mod layout;
mod loader;
mod memory;
mod model;
pub mod openai;
mod options;
mod pace;
mod placement;
mod prompt;
mod reply;
mod request;
mod sampling;
mod saved;
mod screen;
mod speculation;
mod tools;
pub mod urls;

pub use chat::{ChatTemplate, Conversation, Message, ToolCall};
pub use fields::{Fields, parse_json};
pub use layout::Compiler;
pub use loader::{Loader, Parts, Read};
pub use memory::MemoryPlan;
pub use model::{Admitted, Clock, Event, Model, RequestId};
pub use options::{BackendChoice, Drafting, EmbedOptions, LoadOptions, TokenizeOptions};
pub use placement::{Devices, MakeCpu, MakeGpu, Placement};
pub use reply::Reply;
pub use request::{Input, Request, Shape};
pub use saved::{Storage, is_cache_file};
pub use screen::Screen;
