//! Image encoders, as llama.cpp's `mmproj` files describe them.
//!
//! An [`Encoder`] turns a [`Tile`] of pixels into rows of embeddings, which take the place of tokens in a prompt.
//! It is a few more plans for the same back ends as the language model's.

mod encoder;
mod patches;
mod picture;
mod spec;

pub use self::{encoder::Encoder, picture::*, spec::*};
pub use crate::arch::clip::describe;
