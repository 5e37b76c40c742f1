//! From samples to text. The command's tests run a real model.

mod audio;
mod decoding;
mod scripted;
