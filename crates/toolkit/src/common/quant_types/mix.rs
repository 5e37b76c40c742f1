//! The named quantization mixes, such as Q4_K_M: a base type, and a wider one for sensitive tensors. They follow
//! llama.cpp's file types in size.

use minnow_engine::{
    arch::TensorRole,
    format::{
        SUB_BLOCK,
        TensorType::{self, *},
    },
    gguf::TensorInfo,
    spec::{ModelSpec, OutputHead},
};

use super::{F32_ROLES, layer_of};

/// The quantized types that can be written, smallest first.
pub const WRITABLE_TYPES: [TensorType; 12] =
    [Q2K, Q3K, IQ4XS, Q4_0, IQ4NL, Q4K, Q4_1, Q5_0, Q5K, Q5_1, Q6K, Q8_0];

#[derive(Clone, Copy, Debug)]
pub struct Mix {
    pub name: &'static str,
    /// GGUF's `general.file_type`.
    pub file_type: u32,
    pub base_type: TensorType,
    /// The wider type of a sensitive matrix, from its role, its layer and the number of layers.
    upgrade: fn(TensorRole, usize, usize) -> Option<TensorType>,
}

const fn uniform(name: &'static str, file_type: u32, base_type: TensorType) -> Mix {
    Mix { name, file_type, base_type, upgrade: |_, _, _| None }
}

/// The `_M` mixes, as in llama.cpp's `use_more_bits`: the first and the last eighth of the layers, and every third
/// layer between.
fn medium(role: TensorRole, layer: usize, layers: usize) -> Option<TensorType> {
    let is_chosen = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
    (is_chosen && matches!(role, TensorRole::Value | TensorRole::Down)).then_some(Q6K)
}

fn small(role: TensorRole, layer: usize, layers: usize) -> Option<TensorType> {
    (role == TensorRole::Value && layer < 4 || role == TensorRole::Down && layer < layers / 8).then_some(Q5K)
}

fn three_bits(role: TensorRole, layer: usize, layers: usize) -> Option<TensorType> {
    Some(if role == TensorRole::Value && layer < 2 || role == TensorRole::Down && layer < layers / 16 {
        Q5K
    } else {
        Q4K
    })
    .filter(|_| SENSITIVE_ROLES.contains(&role))
}

const SENSITIVE_ROLES: [TensorRole; 3] = [TensorRole::Value, TensorRole::AttentionOutput, TensorRole::Down];

pub const MIXES: [Mix; 11] = [
    uniform("Q4_0", 2, Q4_0),
    uniform("Q8_0", 7, Q8_0),
    uniform("Q6_K", 18, Q6K),
    Mix { upgrade: medium, ..uniform("Q5_K_M", 17, Q5K) },
    uniform("Q5_0", 8, Q5_0),
    Mix { upgrade: medium, ..uniform("Q4_K_M", 15, Q4K) },
    Mix { upgrade: small, ..uniform("Q4_K_S", 14, Q4K) },
    uniform("IQ4_NL", 25, IQ4NL),
    uniform("IQ4_XS", 30, IQ4XS),
    Mix { upgrade: three_bits, ..uniform("Q3_K_M", 12, Q3K) },
    Mix { upgrade: |role, _, _| SENSITIVE_ROLES.contains(&role).then_some(Q3K), ..uniform("Q2_K", 10, Q2K) },
];

/// GGUF's `general.file_type`, for tensors that follow no named mix.
pub fn dominant_file_type(tensors: &[TensorInfo]) -> u32 {
    let weights_in =
        |kind| tensors.iter().filter(|it| it.kind == kind).map(TensorInfo::elements).sum::<u64>();
    let known = MIXES.iter().map(|mix| (mix.base_type, mix.file_type)).chain([(F16, 1)]);
    known.max_by_key(|&(kind, _)| weights_in(kind)).map_or(1, |(_, file_type)| file_type)
}

/// Whether the tensor is a matrix that the model uses and that may be quantized.
pub fn is_quantizable(tensor: &TensorInfo, spec: &ModelSpec) -> bool {
    let mut weights = spec.weights.iter().zip(&spec.sources);
    weights.any(|(weight, source)| weight.is_matrix && source.tensor == tensor.name)
        && F32_ROLES.iter().all(|role| role.name(layer_of(&tensor.name).unwrap_or(0)) != tensor.name)
}

/// `kind` if its block size divides the row length, or else the nearest type that fits.
fn fitting_type(kind: TensorType, columns: u64) -> TensorType {
    match kind {
        _ if columns.is_multiple_of(kind.block().0 as u64) => kind,
        _ if !columns.is_multiple_of(SUB_BLOCK as u64) => F16,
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

    /// The type of a tensor that [`is_quantizable`].
    pub fn type_of(&self, tensor: &TensorInfo, spec: &ModelSpec) -> TensorType {
        let head = if let OutputHead::Logits { weight, .. } = spec.head { weight } else { spec.input.tokens };
        let upgrade = layer_of(&tensor.name).and_then(|layer| {
            let equivalents =
                [(TensorRole::QueryKeyValue, TensorRole::Value), (TensorRole::ExpertDowns, TensorRole::Down)];
            let mut roles = SENSITIVE_ROLES.map(|role| (role, role)).into_iter().chain(equivalents);
            (self.upgrade)(
                roles.find(|(role, _)| role.name(layer) == tensor.name)?.1,
                layer,
                spec.layers.len(),
            )
        });
        // The LM head's errors reach the logits directly.
        let is_head = spec.sources[head].tensor == tensor.name && self.base_type != Q8_0;
        fitting_type(if is_head { Q6K } else { upgrade.unwrap_or(self.base_type) }, tensor.shape[0])
    }
}
