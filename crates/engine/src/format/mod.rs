//! The one table of tensor types, and how each decodes.

mod blocks;
mod encode;
mod random;

use half::{bf16, f16};

pub use blocks::{PART, Part, Q4_0, Q4K, Q5_0, Q6K, Q8_0, Quant};

use crate::{Result, bail};

/// A format that stores one float for each weight.
pub trait Float: 'static {
    const KIND: FloatKind;
    const BYTES: usize;
    fn decode(bytes: &[u8]) -> f32;
}

pub struct F32;
pub struct F16;
pub struct BF16;

impl Float for F32 {
    const KIND: FloatKind = FloatKind::F32;
    const BYTES: usize = 4;
    #[inline]
    fn decode(bytes: &[u8]) -> f32 {
        f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
    }
}

impl Float for F16 {
    const KIND: FloatKind = FloatKind::F16;
    const BYTES: usize = 2;
    #[inline]
    fn decode(bytes: &[u8]) -> f32 {
        f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
    }
}

impl Float for BF16 {
    const KIND: FloatKind = FloatKind::BF16;
    const BYTES: usize = 2;
    #[inline]
    fn decode(bytes: &[u8]) -> f32 {
        bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
    }
}

/// Runs generic code on the format behind a [`TensorType`], so that no other crate lists the formats.
pub trait FormatVisitor {
    type Output;
    fn float<F: Float>(self) -> Self::Output;
    fn quant<Q: Quant>(self) -> Self::Output;
}

/// Tells the float formats apart where their bit layout matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatKind {
    F32,
    F16,
    BF16,
}

macro_rules! tensor_types {
    (floats { $($float:ident = $float_id:literal,)+ } quants { $($quant:ident = $id:literal $name:literal,)+ }) => {
        /// A tensor type that Minnow runs. The discriminant is its number in a GGUF file.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum TensorType {
            $($float = $float_id,)+
            $($quant = $id,)+
        }

        impl TensorType {
            pub const ALL: &[Self] = &[$(Self::$float,)+ $(Self::$quant,)+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$float => stringify!($float),)+
                    $(Self::$quant => $name,)+
                }
            }

            /// The weights and the bytes in one block.
            pub fn block(self) -> (usize, usize) {
                match self {
                    $(Self::$float => (1, $float::BYTES),)+
                    $(Self::$quant => ($quant::PARTS * PART, $quant::BYTES),)+
                }
            }

            #[inline]
            pub fn visit<V: FormatVisitor>(self, visitor: V) -> V::Output {
                match self {
                    $(Self::$float => visitor.float::<$float>(),)+
                    $(Self::$quant => visitor.quant::<$quant>(),)+
                }
            }
        }
    };
}

tensor_types! {
    floats {
        F32 = 0,
        F16 = 1,
        BF16 = 30,
    }
    quants {
        Q4_0 = 2 "Q4_0",
        Q5_0 = 6 "Q5_0",
        Q8_0 = 8 "Q8_0",
        Q4K = 12 "Q4_K",
        Q6K = 14 "Q6_K",
    }
}

/// Types that exist in published files and that Minnow does not run, so that an error can name them.
const OTHER_TYPES: &[(u32, &str)] = &[
    (3, "Q4_1"),
    (7, "Q5_1"),
    (10, "Q2_K"),
    (11, "Q3_K"),
    (13, "Q5_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (20, "IQ4_NL"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (23, "IQ4_XS"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
];

impl TensorType {
    pub fn from_id(id: u32) -> Result<Self> {
        if let Some(&known) = Self::ALL.iter().find(|&&known| known as u32 == id) {
            return Ok(known);
        }
        let name = OTHER_TYPES.iter().find(|other| other.0 == id).map_or("unknown", |other| other.1);
        let supported = Self::ALL.iter().map(|known| known.name()).collect::<alloc::vec::Vec<_>>().join(", ");
        bail!(UnsupportedModel, "tensor type {id} ({name}) is not supported; use a file made of {supported}")
    }

    /// Finds a type by its name, in either case.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|known| known.name().eq_ignore_ascii_case(name))
    }

    /// The size of `weights` values, which fill whole blocks.
    pub fn bytes(self, weights: usize) -> usize {
        let (per_block, bytes) = self.block();
        weights / per_block * bytes
    }

    /// Decodes whole blocks. This defines the value of every weight.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        struct Decode<'a>(&'a [u8], &'a mut [f32]);
        impl FormatVisitor for Decode<'_> {
            type Output = ();
            fn float<F: Float>(self) {
                for (value, bytes) in self.1.iter_mut().zip(self.0.chunks_exact(F::BYTES)) {
                    *value = F::decode(bytes);
                }
            }
            fn quant<Q: Quant>(self) {
                for (index, values) in self.1.as_chunks_mut::<PART>().0.iter_mut().enumerate() {
                    Q::decode_part(
                        &self.0[index / Q::PARTS * Q::BYTES..][..Q::BYTES],
                        index % Q::PARTS,
                        values,
                    );
                }
            }
        }
        self.visit(Decode(bytes, out));
    }
}
