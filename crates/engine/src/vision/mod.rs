//! Image encoders, as llama.cpp's `mmproj` files describe them.

mod picture;

pub use picture::*;
