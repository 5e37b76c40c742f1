//! NEON, with and without the dot product extension.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use super::{ByteCodes, Kernel, LoadConstants, Simd, Tile, enter_with, operations};

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        Some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub struct NeonDot(());

impl NeonDot {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

impl LoadConstants for Neon {}
impl LoadConstants for NeonDot {}

/// Calls a float intrinsic on integer vectors.
macro_rules! float {
    ($intrinsic:ident($($vector:ident),+)) => { vreinterpretq_s32_f32($intrinsic($(vreinterpretq_f32_s32($vector)),+)) };
}

macro_rules! vectors {
    () => {
        const LANES: usize = 4;
        const FLOAT_TILE: Tile = Tile { vectors: 4, rows: 6 };
        const BYTE_CODES: ByteCodes = ByteCodes::Signed;

        type V = int32x4_t;
        type Quad = u32;
        type Operand = int8x16_t;

        operations! {
            fn splat(bits: u32) -> int32x4_t = vdupq_n_s32(bits as i32);
            fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t = vandq_s32(a, b);
            fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t = veorq_s32(a, b);
            fn shl(a: int32x4_t, bits: u32) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(bits as i32));
            fn shr(a: int32x4_t, bits: u32) -> int32x4_t =
                vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-(bits as i32))));
            fn add_i32(a: int32x4_t, b: int32x4_t) -> int32x4_t = vaddq_s32(a, b);
            fn max_i32(a: int32x4_t, b: int32x4_t) -> int32x4_t = vmaxq_s32(a, b);
            fn to_f32(a: int32x4_t) -> int32x4_t = vreinterpretq_s32_f32(vcvtq_f32_s32(a));
            fn add(a: int32x4_t, b: int32x4_t) -> int32x4_t = float!(vaddq_f32(a, b));
            fn mul(a: int32x4_t, b: int32x4_t) -> int32x4_t = float!(vmulq_f32(a, b));
            fn div(a: int32x4_t, b: int32x4_t) -> int32x4_t = float!(vdivq_f32(a, b));
            fn max(a: int32x4_t, b: int32x4_t) -> int32x4_t = float!(vmaxq_f32(a, b));
            fn mul_add(a: int32x4_t, b: int32x4_t, c: int32x4_t) -> int32x4_t = float!(vfmaq_f32(c, a, b));
            fn splat_table(table: &[u8; 16]) -> int32x4_t = vreinterpretq_s32_u8(vld1q_u8(table.as_ptr()));
            fn look_up(table: int32x4_t, bytes: int32x4_t) -> int32x4_t =
                vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(table), vreinterpretq_u8_s32(bytes)));
            fn codes(bytes: int32x4_t) -> int8x16_t = vreinterpretq_s8_s32(bytes);
            fn splat_quad(quad: &u32) -> int8x16_t = vreinterpretq_s8_u32(vdupq_n_u32(*quad));
        }

        #[inline(always)]
        unsafe fn load_i8(self, at: *const u8) -> int32x4_t {
            // SAFETY: the caller's promise.
            unsafe { vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(at.cast::<u32>().read_unaligned().into())))) }
        }

        #[inline(always)]
        unsafe fn load_i16(self, at: *const u8) -> int32x4_t {
            // SAFETY: the caller's promise.
            unsafe { vmovl_s16(vld1_s16(at.cast())) }
        }

        #[inline(always)]
        unsafe fn load_f16(self, at: *const u8) -> int32x4_t {
            // SAFETY: the caller's promise.
            unsafe { vreinterpretq_s32_f32(vcvt_f32_f16(vreinterpret_f16_s16(vld1_s16(at.cast())))) }
        }

        #[inline(always)]
        unsafe fn store_activations(self, quads: *mut u32, first: usize, values: int32x4_t) {
            // SAFETY: the caller's promise.
            unsafe {
                let words = vmovn_s32(values);
                let bytes = vmovn_s16(vcombine_s16(words, words));
                quads.add(first / 4).write(vget_lane_u32::<0>(vreinterpret_u32_s8(bytes)));
            }
        }
    };
}

impl Simd for Neon {
    enter_with!();
    vectors!();

    operations! {
        // Activations are never −128, so a pair of products fits 16 bits.
        fn dot(sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t =
            vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
    }
}

impl Simd for NeonDot {
    enter_with!("dotprod");
    vectors!();

    operations! {
        fn dot(sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t = sdot(sums, a, b);
    }
}

/// The intrinsic for this instruction is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: it touches only the named registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}
