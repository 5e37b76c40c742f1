//! AVX2, and the two widths of VNNI, which sums four byte products in one instruction.

use std::arch::x86_64::*;

use super::{ByteCodes, Kernel, LoadConstants, Simd, Tile, enter_with, operations};

macro_rules! detect {
    ($simd:ident: $($feature:tt),+) => {
        #[derive(Clone, Copy)]
        pub struct $simd(());

        impl $simd {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&+).then_some(Self(()))
            }
        }

        impl LoadConstants for $simd {}
    };
}

detect!(Avx2: "avx2", "fma", "f16c");
detect!(AvxVnni: "avx2", "fma", "f16c", "avxvnni");
detect!(Avx512: "avx512f", "avx512bw", "avx512vl", "avx512vnni");

/// Calls a float intrinsic on integer vectors.
macro_rules! float {
    (256, $intrinsic:ident($($vector:ident),+)) => { _mm256_castps_si256($intrinsic($(_mm256_castsi256_ps($vector)),+)) };
    (512, $intrinsic:ident($($vector:ident),+)) => { _mm512_castps_si512($intrinsic($(_mm512_castsi512_ps($vector)),+)) };
}

macro_rules! vectors_256 {
    () => {
        const LANES: usize = 8;
        const FLOAT_TILE: Tile = Tile { vectors: 2, rows: 6 };

        type V = __m256i;
        type Quad = u32;
        type Operand = __m256i;

        operations! {
            fn splat(bits: u32) -> __m256i = _mm256_set1_epi32(bits as i32);
            fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
            fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
            fn shl(a: __m256i, bits: u32) -> __m256i = _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32));
            fn shr(a: __m256i, bits: u32) -> __m256i = _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32));
            fn add_i32(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
            fn max_i32(a: __m256i, b: __m256i) -> __m256i = _mm256_max_epi32(a, b);
            fn to_f32(a: __m256i) -> __m256i = _mm256_castps_si256(_mm256_cvtepi32_ps(a));
            fn add(a: __m256i, b: __m256i) -> __m256i = float!(256, _mm256_add_ps(a, b));
            fn mul(a: __m256i, b: __m256i) -> __m256i = float!(256, _mm256_mul_ps(a, b));
            fn div(a: __m256i, b: __m256i) -> __m256i = float!(256, _mm256_div_ps(a, b));
            fn max(a: __m256i, b: __m256i) -> __m256i = float!(256, _mm256_max_ps(a, b));
            fn mul_add(a: __m256i, b: __m256i, c: __m256i) -> __m256i = float!(256, _mm256_fmadd_ps(a, b, c));
            fn prefetch(at: *const u8) -> () = _mm_prefetch::<_MM_HINT_T0>(at.cast());
            fn splat_table(table: &[u8; 16]) -> __m256i = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            fn look_up(table: __m256i, bytes: __m256i) -> __m256i = _mm256_shuffle_epi8(table, bytes);
            fn codes(bytes: __m256i) -> __m256i = bytes;
            fn splat_quad(quad: &u32) -> __m256i = _mm256_set1_epi32(*quad as i32);
        }

        #[inline(always)]
        unsafe fn load_i8(self, at: *const u8) -> __m256i {
            // SAFETY: the caller's promise.
            unsafe { _mm256_cvtepi8_epi32(_mm_loadl_epi64(at.cast())) }
        }

        #[inline(always)]
        unsafe fn load_i16(self, at: *const u8) -> __m256i {
            // SAFETY: the caller's promise.
            unsafe { _mm256_cvtepi16_epi32(_mm_loadu_si128(at.cast())) }
        }

        #[inline(always)]
        unsafe fn load_f16(self, at: *const u8) -> __m256i {
            // SAFETY: the caller's promise.
            unsafe { _mm256_castps_si256(_mm256_cvtph_ps(_mm_loadu_si128(at.cast()))) }
        }

        #[inline(always)]
        unsafe fn store_activations(self, quads: *mut u32, first: usize, values: __m256i) {
            // SAFETY: the caller's promise.
            unsafe {
                let words =
                    _mm_packs_epi32(_mm256_castsi256_si128(values), _mm256_extracti128_si256::<1>(values));
                _mm_storel_epi64(quads.add(first / 4).cast(), _mm_packs_epi16(words, words));
            }
        }
    };
}

impl Simd for Avx2 {
    const BYTE_CODES: ByteCodes = ByteCodes::SignMoved;
    const NARROW_SUMS: bool = true;

    enter_with!("avx2,fma,f16c");
    vectors_256!();

    operations! {
        fn dot(sums: __m256i, codes: __m256i, activations: __m256i) -> __m256i =
            _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, activations));
        fn start_sums(word: u32, shift: u32) -> __m256i =
            _mm256_sll_epi16(_mm256_set1_epi32(word as i32), _mm_cvtsi32_si128(shift as i32));
        fn finish_sums(sums: __m256i) -> __m256i = _mm256_madd_epi16(sums, _mm256_set1_epi16(1));
        fn xor_operands(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
    }
}

impl Simd for AvxVnni {
    const BYTE_CODES: ByteCodes = ByteCodes::Unsigned;

    enter_with!("avx2,fma,f16c,avxvnni");
    vectors_256!();

    operations! {
        fn dot(sums: __m256i, codes: __m256i, activations: __m256i) -> __m256i =
            _mm256_dpbusd_avx_epi32(sums, codes, activations);
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const FLOAT_TILE: Tile = Tile { vectors: 4, rows: 6 };
    const BYTE_CODES: ByteCodes = ByteCodes::Unsigned;

    type V = __m512i;
    type Quad = u32;
    type Operand = __m512i;

    enter_with!("avx512f,avx512bw,avx512vl,avx512vnni");

    operations! {
        fn splat(bits: u32) -> __m512i = _mm512_set1_epi32(bits as i32);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn shl(a: __m512i, bits: u32) -> __m512i = _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn shr(a: __m512i, bits: u32) -> __m512i = _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn add_i32(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn max_i32(a: __m512i, b: __m512i) -> __m512i = _mm512_max_epi32(a, b);
        fn to_f32(a: __m512i) -> __m512i = _mm512_castps_si512(_mm512_cvtepi32_ps(a));
        fn add(a: __m512i, b: __m512i) -> __m512i = float!(512, _mm512_add_ps(a, b));
        fn mul(a: __m512i, b: __m512i) -> __m512i = float!(512, _mm512_mul_ps(a, b));
        fn div(a: __m512i, b: __m512i) -> __m512i = float!(512, _mm512_div_ps(a, b));
        fn max(a: __m512i, b: __m512i) -> __m512i = float!(512, _mm512_max_ps(a, b));
        fn mul_add(a: __m512i, b: __m512i, c: __m512i) -> __m512i = float!(512, _mm512_fmadd_ps(a, b, c));
        fn prefetch(at: *const u8) -> () = _mm_prefetch::<_MM_HINT_T0>(at.cast());
        fn splat_table(table: &[u8; 16]) -> __m512i = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
        fn look_up(table: __m512i, bytes: __m512i) -> __m512i = _mm512_shuffle_epi8(table, bytes);
        fn codes(bytes: __m512i) -> __m512i = bytes;
        fn splat_quad(quad: &u32) -> __m512i = _mm512_set1_epi32(*quad as i32);
        fn dot(sums: __m512i, codes: __m512i, activations: __m512i) -> __m512i =
            _mm512_dpbusd_epi32(sums, codes, activations);
    }

    #[inline(always)]
    unsafe fn load_i8(self, at: *const u8) -> __m512i {
        // SAFETY: the caller's promise.
        unsafe { _mm512_cvtepi8_epi32(_mm_loadu_si128(at.cast())) }
    }

    #[inline(always)]
    unsafe fn load_i16(self, at: *const u8) -> __m512i {
        // SAFETY: the caller's promise.
        unsafe { _mm512_cvtepi16_epi32(_mm256_loadu_si256(at.cast())) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, at: *const u8) -> __m512i {
        // SAFETY: the caller's promise.
        unsafe { _mm512_castps_si512(_mm512_cvtph_ps(_mm256_loadu_si256(at.cast()))) }
    }

    #[inline(always)]
    unsafe fn store_activations(self, quads: *mut u32, first: usize, values: __m512i) {
        // SAFETY: the caller's promise.
        unsafe { _mm_storeu_si128(quads.add(first / 4).cast(), _mm512_cvtepi32_epi8(values)) }
    }
}
