//! ggml's quantization types from the writer's side: which tensor gets which type ([`mix`]), which values a
//! block can hold ([`grid`]), and how its bits are laid out ([`packing`]).

pub mod grid;
pub mod mix;
pub mod packing;

use minnow_engine::arch::TensorRole;

/// Tensors that are never quantized: they are small and sensitive, and llama.cpp takes them only as F32.
pub const F32_ROLES: [TensorRole; 8] = [
    TensorRole::ShortConvWeight,
    TensorRole::SsmConv,
    TensorRole::SsmA,
    TensorRole::SsmD,
    TensorRole::SsmNorm,
    TensorRole::Router,
    TensorRole::Positions,
    TensorRole::TokenTypes,
];

/// The `N` of a tensor named `blk.N.…`.
pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}
