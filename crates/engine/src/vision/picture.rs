//! A picture as an encoder takes it: resized, cut into tiles, and set among the model's marker tokens. The
//! `minnow-image` crate makes these, so that a page that shows the model no picture never fetches that code.

use alloc::{string::String, vec::Vec};

/// GGUF's `clip.projector_type`, which names a family of encoders and its preprocessing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProjectorType {
    /// SmolVLM.
    Idefics3,
    Lfm2,
    Gemma3,
    Gemma4,
    /// Qwen3-VL and Qwen3.5.
    Qwen3Vl,
}

/// What preprocessing must know of an encoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preprocessing {
    pub projector: ProjectorType,
    /// `clip.vision.image_size`: the side of a tile, for the encoders that take only one size.
    pub image_size: usize,
    pub patch_size: usize,
    /// A square of this many patches on a side becomes one token.
    pub merge_size: usize,
    /// `clip.vision.preproc_image_size`: the longest side before tiling, or 0 if the file names none.
    pub longest_edge: usize,
    /// The most tokens for all of a picture's tiles. One tile of a fixed size is allowed even if it has more.
    pub max_tokens: usize,
}

/// Pixels that the encoder takes in one pass. Both sides are multiples of `patch_size × merge_size`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tile {
    pub width: usize,
    pub height: usize,
    /// `[height, width, 3]`.
    pub rgb: Vec<u8>,
    /// A hash of the size and the pixels.
    pub digest: [u8; 32],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    /// The model's own text, which may name special tokens.
    Marker(String),
    Tile(Tile),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Picture {
    /// The special token that a chat template writes for an image, such as `<image>`.
    pub placeholder: String,
    /// What replaces it in the prompt.
    pub pieces: Vec<Piece>,
}
