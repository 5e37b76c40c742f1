//! A sandboxed Jinja interpreter with Python's values and errors, set up as Hugging Face transformers sets up
//! Jinja2.
//!
//! [`parse`] turns source into a [`Template`] (`lexer`, then `statements` and `expressions`, giving an `ast`), and
//! [`render`] walks that tree. Neither the template nor its input is trusted, which leads to two features:
//!
//! - **Resource limits.** All work and all memory is charged to a [`Budget`].
//! - **Taint tracking.** Every byte of a [`Text`] records whether it came from the input or from the template,
//!   through every filter and method. The caller can then give special meaning only to the template's own text.

mod access;
mod arguments;
mod ast;
mod budget;
mod date;
mod error;
mod expressions;
mod filters;
mod float;
mod formatting;
mod lexer;
mod methods;
mod operators;
mod predicates;
mod print;
mod render;
mod sequence_filters;
mod statements;
mod text;
mod value;

pub use ast::Template;
pub use budget::Budget;
pub use error::{Error, ErrorKind, Result};
use error::{fail, failure};
pub use render::render;
pub use statements::{MAX_SOURCE_BYTES, parse};
pub use text::{Text, TextBuilder};
pub use value::{Collection, Value};
