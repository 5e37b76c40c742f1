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

// These bytes only cross between the wasm modules of one build, and are never stored. Numbers are little-endian
// u32s. Each module links just one direction, which is smaller than serde's code for it.

impl Preprocessing {
    pub fn to_bytes(&self) -> Vec<u8> {
        let &Self { projector, image_size, patch_size, merge_size, longest_edge, max_tokens } = self;
        let mut bytes = Vec::new();
        for number in [projector as usize, image_size, patch_size, merge_size, longest_edge, max_tokens] {
            put_number(&mut bytes, number);
        }
        bytes
    }

    /// Also returns the bytes that follow it.
    pub fn from_bytes(mut bytes: &[u8]) -> Option<(Self, &[u8])> {
        use ProjectorType::*;
        let mut next = || take_number(&mut bytes);
        let id = next()?;
        let preprocessing = Self {
            projector: [Idefics3, Lfm2, Gemma3, Gemma4, Qwen3Vl]
                .into_iter()
                .find(|&known| known as usize == id)?,
            image_size: next()?,
            patch_size: next()?,
            merge_size: next()?,
            longest_edge: next()?,
            max_tokens: next()?,
        };
        Some((preprocessing, bytes))
    }
}

impl Picture {
    /// The placeholder, and then each piece. Text is its length and its bytes. A piece starts with a width, which
    /// is 0 before a marker's text; a tile goes on with its height, its digest and its pixels.
    pub fn to_bytes(&self) -> Vec<u8> {
        let put_text = |bytes: &mut Vec<u8>, text: &str| {
            put_number(bytes, text.len());
            bytes.extend_from_slice(text.as_bytes());
        };
        let mut bytes = Vec::new();
        put_text(&mut bytes, &self.placeholder);
        for piece in &self.pieces {
            match piece {
                Piece::Marker(text) => {
                    put_number(&mut bytes, 0);
                    put_text(&mut bytes, text);
                }
                Piece::Tile(tile) => {
                    put_number(&mut bytes, tile.width);
                    put_number(&mut bytes, tile.height);
                    bytes.extend_from_slice(&tile.digest);
                    bytes.extend_from_slice(&tile.rgb);
                }
            }
        }
        bytes
    }

    #[inline(never)]
    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        let mut picture = Self { placeholder: take_text(&mut bytes)?, pieces: Vec::new() };
        while !bytes.is_empty() {
            picture.pieces.push(match take_number(&mut bytes)? {
                0 => Piece::Marker(take_text(&mut bytes)?),
                width => {
                    let height = take_number(&mut bytes)?;
                    let digest = bytes.split_off(..32)?.try_into().ok()?;
                    let rgb = bytes.split_off(..width.checked_mul(height)?.checked_mul(3)?)?.to_vec();
                    Piece::Tile(Tile { width, height, rgb, digest })
                }
            });
        }
        Some(picture)
    }
}

fn put_number(bytes: &mut Vec<u8>, number: usize) {
    bytes.extend_from_slice(&u32::try_from(number).unwrap_or(u32::MAX).to_le_bytes());
}

fn take_number(bytes: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize)
}

fn take_text(bytes: &mut &[u8]) -> Option<String> {
    let length = take_number(bytes)?;
    Some(str::from_utf8(bytes.split_off(..length)?).ok()?.into())
}
