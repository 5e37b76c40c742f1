//! A model as data. Architectures fill it in; the plan is made from it alone.

use alloc::vec::Vec;

use crate::{
    rope::Rope,
    weights::{Weight, WeightId},
};

#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub architecture: &'static str,
    /// The longest context that the model was trained for.
    pub context_length: usize,
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub width: usize,
    pub embedding: WeightId,
    pub layers: Vec<Layer>,
    pub output_norm: Norm,
    pub output: WeightId,
    pub weights: Vec<Weight>,
}

#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub attention: Attention,
    pub feed_forward: FeedForward,
}

/// Root-mean-square normalisation.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Norm {
    pub weight: WeightId,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub norm: Norm,
    pub query: WeightId,
    pub key: WeightId,
    pub value: WeightId,
    pub output: WeightId,
    pub heads: Heads,
    pub rope: Rope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub size: usize,
}

impl Heads {
    /// How many query heads share each key and value head.
    pub fn group(&self) -> usize {
        self.query / self.key_value
    }

    /// What attention scores are multiplied by.
    pub fn scale(&self) -> f32 {
        libm::sqrtf(self.size as f32).recip()
    }
}

/// `down(silu(gate(x)) × up(x))`.
#[derive(Clone, Copy, Debug)]
pub struct FeedForward {
    pub norm: Norm,
    pub gate: WeightId,
    pub up: WeightId,
    pub down: WeightId,
}
