//! The named mixes of tensor types, which follow llama.cpp's in size.

use minnow_engine::{
    arch::Role,
    format::{
        PART,
        TensorType::{self, *},
    },
    gguf::TensorInfo,
    spec::{Head, ModelSpec},
};

use crate::convert::EXACT_ROLES;

/// The types that can be written, in rising order of size.
pub const TYPES: [TensorType; 12] = [Q2K, Q3K, IQ4XS, Q4_0, IQ4NL, Q4K, Q4_1, Q5_0, Q5K, Q5_1, Q6K, Q8_0];

#[derive(Clone, Copy, Debug)]
pub struct Mix {
    pub name: &'static str,
    /// GGUF's `general.file_type`.
    pub file_type: u32,
    pub usual: TensorType,
    /// The type of a sensitive matrix, from its role, its layer and the number of layers.
    raised: fn(Role, usize, usize) -> Option<TensorType>,
}

const fn even(name: &'static str, file_type: u32, usual: TensorType) -> Mix {
    Mix { name, file_type, usual, raised: |_, _, _| None }
}

/// The first and the last eighth of the layers, and every third between.
fn medium(role: Role, layer: usize, layers: usize) -> Option<TensorType> {
    let is_chosen = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
    (is_chosen && matches!(role, Role::Value | Role::Down)).then_some(Q6K)
}

fn small(role: Role, layer: usize, layers: usize) -> Option<TensorType> {
    (role == Role::Value && layer < 4 || role == Role::Down && layer < layers / 8).then_some(Q5K)
}

fn three_bits(role: Role, layer: usize, layers: usize) -> Option<TensorType> {
    Some(if role == Role::Value && layer < 2 || role == Role::Down && layer < layers / 16 {
        Q5K
    } else {
        Q4K
    })
    .filter(|_| RAISED.contains(&role))
}

const RAISED: [Role; 3] = [Role::Value, Role::AttentionOutput, Role::Down];

pub const MIXES: [Mix; 11] = [
    even("Q4_0", 2, Q4_0),
    even("Q8_0", 7, Q8_0),
    even("Q6_K", 18, Q6K),
    Mix { raised: medium, ..even("Q5_K_M", 17, Q5K) },
    even("Q5_0", 8, Q5_0),
    Mix { raised: medium, ..even("Q4_K_M", 15, Q4K) },
    Mix { raised: small, ..even("Q4_K_S", 14, Q4K) },
    even("IQ4_NL", 25, IQ4NL),
    even("IQ4_XS", 30, IQ4XS),
    Mix { raised: three_bits, ..even("Q3_K_M", 12, Q3K) },
    Mix { raised: |role, _, _| RAISED.contains(&role).then_some(Q3K), ..even("Q2_K", 10, Q2K) },
];

/// GGUF's `general.file_type`, for tensors that follow no named mix.
pub fn commonest_file_type(tensors: &[TensorInfo]) -> u32 {
    let weights_in =
        |kind| tensors.iter().filter(|it| it.kind == kind).map(TensorInfo::elements).sum::<u64>();
    let known = MIXES.iter().map(|mix| (mix.usual, mix.file_type)).chain([(F16, 1)]);
    known.max_by_key(|&(kind, _)| weights_in(kind)).map_or(1, |(_, file_type)| file_type)
}

/// The layer in a tensor's name.
pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

/// Whether the tensor is a matrix that the model uses and that may be rounded.
pub fn is_rounded(tensor: &TensorInfo, spec: &ModelSpec) -> bool {
    let mut weights = spec.weights.iter().zip(&spec.sources);
    weights.any(|(weight, source)| weight.is_matrix && source.tensor == tensor.name)
        && EXACT_ROLES.iter().all(|role| role.name(layer_of(&tensor.name).unwrap_or(0)) != tensor.name)
}

/// The nearest type whose blocks fill a row.
fn fitting(kind: TensorType, columns: u64) -> TensorType {
    match kind {
        _ if columns.is_multiple_of(kind.block().0 as u64) => kind,
        _ if !columns.is_multiple_of(PART as u64) => F16,
        Q4K => Q5_0,
        Q5K => Q5_1,
        Q6K => Q8_0,
        _ => IQ4NL,
    }
}

impl Mix {
    pub fn named(name: &str) -> Option<Self> {
        MIXES.into_iter().find(|mix| mix.name.eq_ignore_ascii_case(name))
    }

    /// For a tensor that [is rounded](is_rounded).
    pub fn type_of(&self, tensor: &TensorInfo, spec: &ModelSpec) -> TensorType {
        let head = if let Head::Logits { weight, .. } = spec.head { weight } else { spec.input.tokens };
        let raised = layer_of(&tensor.name).and_then(|layer| {
            let alike = [(Role::QueryKeyValue, Role::Value), (Role::ExpertDowns, Role::Down)];
            let mut roles = RAISED.map(|role| (role, role)).into_iter().chain(alike);
            (self.raised)(
                roles.find(|(role, _)| role.name(layer) == tensor.name)?.1,
                layer,
                spec.layers.len(),
            )
        });
        // The head's errors reach the logits directly.
        let is_head = spec.sources[head].tensor == tensor.name && self.usual != Q8_0;
        fitting(if is_head { Q6K } else { raised.unwrap_or(self.usual) }, tensor.shape[0])
    }
}
