//! GGUF's tensor types (floats, the legacy quants, K-quants, I-quants, binary and ternary types, MXFP4 and
//! NVFP4), and how each is dequantised.
//!
//! Every quantised block unpacks to [`SubBlock`]s of 32 weights, in one of a few [`QuantShape`]s. So a new
//! type needs a line in the table below and an unpacker, and a new kernel only if its shape is new.

mod blocks;
mod codebook;
mod encode;
mod grids;
mod linear;
mod random;
mod shape;

use half::{bf16, f16};

pub use blocks::{BlockFormat, Format, SubBlock};
pub use shape::{Quant, QuantShape, SUB_BLOCK, ScaleKind};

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
    fn quant<B: BlockFormat>(self) -> Self::Output;
}

/// Tells the float formats apart where their bit layout matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatKind {
    F32,
    F16,
    BF16,
}

macro_rules! tensor_types {
    (
        floats { $($float:ident = $float_id:literal,)+ }
        quants {
            $($quant:ident = $id:literal $name:literal $shape:ident, $bytes:literal, $unpack:expr
                $(, $field:ident: $value:expr)*;)+
        }
    ) => {
        /// A tensor type that Minnow runs. The discriminant is its number in a GGUF file.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        pub enum TensorType {
            $($float = $float_id,)+
            $($quant = $id,)+
        }

        $(
            struct $quant;

            impl BlockFormat for $quant {
                const FORMAT: &Format =
                    &Format { $($field: $value,)* ..Format::new(shape::$shape::SHAPE, $bytes, $unpack) };
                type Quant = shape::$shape;
            }
        )+

        impl TensorType {
            pub const ALL: &[Self] = &[$(Self::$float,)+ $(Self::$quant,)+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$float => stringify!($float),)+
                    $(Self::$quant => $name,)+
                }
            }

            /// The block format of a quantised type, or `None` for a float.
            pub fn format(self) -> Option<&'static Format> {
                match self {
                    $(Self::$float)|+ => None,
                    $(Self::$quant => Some($quant::FORMAT),)+
                }
            }

            /// The weights and the bytes in one block.
            pub fn block(self) -> (usize, usize) {
                match self {
                    $(Self::$float => (1, $float::BYTES),)+
                    $(Self::$quant => (shape::$shape::SHAPE.block_size, $bytes),)+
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
    // Each line has the GGUF id and name, the shape, the bytes in a block, the unpacker, and any other
    // `Format` fields.
    quants {
        Q4_0 = 2 "Q4_0" Plain4, 18, linear::nibbles::<2>;
        Q4_1 = 3 "Q4_1" Min4, 20, linear::nibbles::<4>;
        Q5_0 = 6 "Q5_0" Plain5, 22, linear::five_bits::<2>;
        Q5_1 = 7 "Q5_1" Min5, 24, linear::five_bits::<4>;
        Q8_0 = 8 "Q8_0" Plain8, 34, linear::q8_0;
        Q1_0 = 41 "Q1_0" Plain1, 18, linear::q1_0;
        TQ1_0 = 34 "TQ1_0" Plain2, 54, linear::tq1_0, scale_at: 52;
        TQ2_0 = 35 "TQ2_0" Plain2, 66, linear::tq2_0, scale_at: 64;
        Q2K = 10 "Q2_K" Group16Min2, 84, linear::q2_k, scale_at: 80;
        Q3K = 11 "Q3_K" Group16Plain3, 110, linear::q3_k, scale_at: 108;
        Q4K = 12 "Q4_K" SuperMin4, 144, linear::q4_k;
        Q5K = 13 "Q5_K" SuperMin5, 176, linear::q5_k;
        Q6K = 14 "Q6_K" Group16Plain6, 210, linear::q6_k, scale_at: 208;
        IQ1S = 19 "IQ1_S" Group16Table3, 50, codebook::iq1_s, levels: codebook::IQ1_LEVELS, unit: 0.125;
        IQ1M = 29 "IQ1_M" Group16Table3, 56, codebook::iq1_m, levels: codebook::IQ1_LEVELS, unit: 0.125,
            scale_at: 48, has_split_scale: true;
        IQ2XXS = 16 "IQ2_XXS" Group16Table3, 66, codebook::iq2_xxs, levels: codebook::IQ2_LEVELS, unit: 0.125;
        IQ2XS = 17 "IQ2_XS" Group16Table3, 74, codebook::iq2_xs, levels: codebook::IQ2_LEVELS, unit: 0.125;
        IQ2S = 22 "IQ2_S" Group16Table3, 82, codebook::iq2_s, levels: codebook::IQ2_LEVELS, unit: 0.125;
        IQ3XXS = 18 "IQ3_XXS" SuperTable4, 98, codebook::iq3_xxs, levels: codebook::IQ3_XXS_LEVELS, unit: 0.25;
        IQ3S = 21 "IQ3_S" SuperTable4, 110, codebook::iq3_s, levels: codebook::IQ3_S_LEVELS;
        IQ4XS = 23 "IQ4_XS" SuperTable4, 136, codebook::iq4_xs, levels: codebook::IQ4_LEVELS;
        IQ4NL = 20 "IQ4_NL" Table4, 18, linear::nibbles::<2>, levels: codebook::IQ4_LEVELS;
        MXFP4 = 39 "MXFP4" Bf16Table4, 17, linear::nibbles::<1>, levels: codebook::MXFP4_LEVELS;
        NVFP4 = 40 "NVFP4" Group16Table4, 36, codebook::nvfp4, levels: codebook::MXFP4_LEVELS;
    }
}

/// Types that exist in published files and that Minnow does not run, so that an error can name them.
const OTHER_TYPES: &[(u32, &str)] = &[(42, "Q2_0")];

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

    /// The most memory that `weights` values take once a back end has repacked them, apart from padding. The
    /// IQ2 types grow by up to three quarters, the IQ1 types to over twice their size, and TQ1_0 by a quarter.
    pub fn loaded_bytes(self, weights: usize) -> usize {
        let (per_block, bytes) = self.block();
        weights / per_block * self.format().map_or(bytes, |format| format.shape.loaded_bytes())
    }

    /// Dequantises whole blocks. This defines the value of every weight.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        struct Decode<'a>(&'a [u8], &'a mut [f32]);
        impl FormatVisitor for Decode<'_> {
            type Output = ();
            fn float<F: Float>(self) {
                for (value, bytes) in self.1.iter_mut().zip(self.0.chunks_exact(F::BYTES)) {
                    *value = F::decode(bytes);
                }
            }
            fn quant<B: BlockFormat>(self) {
                B::FORMAT.decode(self.0, self.1);
            }
        }
        self.visit(Decode(bytes, out));
    }
}
