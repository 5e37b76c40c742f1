//! The Jinja of chat templates, with Python's values and errors, as transformers sets it up.
//!
//! A template comes from a stranger's file and its input from a user. So all work and memory is paid for from
//! a [`Budget`], and every byte of a [`Text`] remembers whether it came from the input.

mod access;
mod arguments;
mod budget;
mod checks;
mod date;
mod expressions;
mod filters;
mod formatting;
mod lexer;
mod methods;
mod operators;
mod print;
mod render;
mod sequences;
mod statements;
mod syntax;
mod text;
mod value;

pub use budget::Budget;
pub use render::render;
pub use statements::parse;
pub use syntax::Template;
pub use text::{Text, Writer};
pub use value::{Shape, Value};

use minnow_engine::{Error, ErrorCode, Result};

/// Not a macro, since a copy at each of its many uses would add to the wasm module.
#[inline(never)]
fn failure(parts: &[&str]) -> Error {
    Error { code: ErrorCode::Template, message: parts.concat() }
}

fn fail<T>(parts: &[&str]) -> Result<T> {
    Err(failure(parts))
}

fn at_line(cause: &Error, line: u32) -> Error {
    failure(&["the chat template failed at line ", &line.to_string(), ": ", &cause.message])
}
