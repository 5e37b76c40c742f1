//! WebAssembly: plain simd128, and relaxed SIMD in each of the ways that engines implement it.

use std::arch::wasm32::*;

use super::{ByteCodes, Kernel, LoadConstants, Simd, Tile, enter_with, operations};

/// What inner loops pass to [`Simd::constant`].
const CONSTANT_BITS: [u32; 23] = [
    0x0000_000f,
    0x0001_0001,
    0x000f_000f,
    0x00f0_00f0,
    0x0101_0101,
    0x0202_0202,
    0x0303_0303,
    0x0707_0707,
    0x0804_0201,
    0x0c0c_0c0c,
    0x0f00_0f00,
    0x00ff_00ff,
    0x0f0f_0f0f,
    0x1c1c_1c1c,
    0x1f1f_1f1f,
    0x2001_2001,
    0x3f3f_3f3f,
    0x4002_4002,
    0x8040_2010,
    0x8080_8080,
    0x8fff_e000,
    (127 + 112) << 23,
    (-16f32).to_bits(),
];

/// The compiler moves a vector literal to each place that uses it, and browsers then build it there
/// with several instructions. A value that was loaded stays in a register.
#[derive(Clone, Copy)]
struct Constants([v128; CONSTANT_BITS.len()]);

impl Constants {
    #[inline(always)]
    fn load() -> Self {
        static TABLE: [u32; CONSTANT_BITS.len()] = CONSTANT_BITS;
        let table = std::hint::black_box(&TABLE);
        Self(std::array::from_fn(|index| u32x4_splat(table[index])))
    }

    #[inline(always)]
    fn get(self, bits: u32) -> v128 {
        for index in 0..CONSTANT_BITS.len() {
            if CONSTANT_BITS[index] == bits {
                return self.0[index];
            }
        }
        u32x4_splat(bits)
    }
}

macro_rules! instruction_set {
    ($(#[$doc:meta])* $simd:ident if $usable:expr, { $($items:tt)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $simd(Constants);

        impl $simd {
            pub fn detect() -> Option<Self> {
                $usable.then(|| Self(Constants::load()))
            }
        }

        impl LoadConstants for $simd {
            #[inline(always)]
            fn load_constants(self) -> Self {
                Self(Constants::load())
            }
        }

        impl Simd for $simd {
            const LANES: usize = 4;

            type V = v128;

            $($items)+

            operations! {
                fn splat(bits: u32) -> v128 = u32x4_splat(bits);
                fn and(a: v128, b: v128) -> v128 = v128_and(a, b);
                fn xor(a: v128, b: v128) -> v128 = v128_xor(a, b);
                fn shl(a: v128, bits: u32) -> v128 = u32x4_shl(a, bits);
                fn shr(a: v128, bits: u32) -> v128 = u32x4_shr(a, bits);
                fn add_i32(a: v128, b: v128) -> v128 = i32x4_add(a, b);
                fn max_i32(a: v128, b: v128) -> v128 = i32x4_max(a, b);
                fn to_f32(a: v128) -> v128 = f32x4_convert_i32x4(a);
                fn add(a: v128, b: v128) -> v128 = f32x4_add(a, b);
                fn mul(a: v128, b: v128) -> v128 = f32x4_mul(a, b);
                fn div(a: v128, b: v128) -> v128 = f32x4_div(a, b);
                fn max(a: v128, b: v128) -> v128 = f32x4_pmax(a, b);
                fn splat_table(table: &[u8; 16]) -> v128 = v128_load(table.as_ptr().cast());
            }

            #[inline(always)]
            fn constant(self, bits: u32) -> v128 {
                self.0.get(bits)
            }

            #[inline(always)]
            fn ones_to_keep_order(self) -> u32 {
                std::hint::black_box(u32::MAX)
            }

            #[inline(always)]
            unsafe fn load_i8(self, at: *const u8) -> v128 {
                // SAFETY: the caller's promise.
                i32x4_extend_low_i16x8(i16x8_extend_low_i8x16(unsafe { v128_load32_zero(at.cast()) }))
            }

            #[inline(always)]
            unsafe fn load_i16(self, at: *const u8) -> v128 {
                // SAFETY: the caller's promise.
                unsafe { i32x4_load_extend_i16x4(at.cast()) }
            }
        }
    };
}

#[cfg(not(feature = "relaxed"))]
instruction_set! {
    /// simd128 has no 8-bit dot product, so the even and the odd bytes of a lane are multiplied as 16-bit
    /// pairs.
    Simd128 if true, {
        const FLOAT_TILE: Tile = Tile { vectors: 2, rows: 4 };
        const BYTE_CODES: ByteCodes = ByteCodes::Unsigned;

        type Quad = [u32; 2];
        type Operand = [v128; 2];

        enter_with!();

        operations! {
            fn mul_add(a: v128, b: v128, c: v128) -> v128 = f32x4_add(f32x4_mul(a, b), c);
            fn look_up(table: v128, bytes: v128) -> v128 = i8x16_swizzle(table, bytes);
            fn splat_quad(quad: &[u32; 2]) -> [v128; 2] = [u32x4_splat(quad[0]), u32x4_splat(quad[1])];
            fn dot(sums: v128, a: [v128; 2], b: [v128; 2]) -> v128 =
                i32x4_add(i32x4_add(sums, i32x4_dot_i16x8(a[0], b[0])), i32x4_dot_i16x8(a[1], b[1]));
        }

        /// Three of a pair's four nibbles are multiplied where they lie, and their sums are shifted once.
        #[inline(always)]
        fn dot_nibbles(self, sums: v128, words: [v128; 4], quads: &[[u32; 2]; 8]) -> Option<v128> {
            let mut ones = sums;
            let mut by_16 = i32x4_splat(0);
            let mut by_256 = i32x4_splat(0);
            for index in 0..4 {
                let [low, high] = [self.splat_quad(&quads[2 * index]), self.splat_quad(&quads[2 * index + 1])];
                let masked = |mask| v128_and(words[index], self.constant(mask));
                ones = self.dot(ones, [masked(0x000f_000f), u16x8_shr(words[index], 12)], [low[0], high[1]]);
                by_16 = i32x4_add(by_16, i32x4_dot_i16x8(masked(0x00f0_00f0), high[0]));
                by_256 = i32x4_add(by_256, i32x4_dot_i16x8(masked(0x0f00_0f00), low[1]));
            }
            Some(i32x4_add(ones, i32x4_add(i32x4_shr(by_16, 4), i32x4_shr(by_256, 8))))
        }

        #[inline(always)]
        fn codes(self, bytes: v128) -> [v128; 2] {
            [v128_and(bytes, self.constant(0x00ff_00ff)), u16x8_shr(bytes, 8)]
        }

        #[inline(always)]
        unsafe fn store_activations(self, quads: *mut [u32; 2], first: usize, values: v128) {
            let even_then_odd = i16x8_shuffle::<0, 4, 2, 6, 0, 4, 2, 6>(values, values);
            // SAFETY: the caller's promise.
            unsafe { v128_store64_lane::<0>(even_then_odd, quads.add(first / 4).cast()) }
        }
    }
}

#[cfg(feature = "relaxed")]
macro_rules! relaxed {
    ($(#[$doc:meta])* $simd:ident if $usable:expr, { $($items:tt)+ }) => {
        instruction_set! {
            $(#[$doc])*
            $simd if $usable, {
                const FLOAT_TILE: Tile = Tile { vectors: 2, rows: 4 };

                type Quad = u32;
                type Operand = v128;

                enter_with!("relaxed-simd");

                $($items)+

                operations! {
                    fn mul_add(a: v128, b: v128, c: v128) -> v128 = f32x4_relaxed_madd(a, b, c);
                    fn look_up(table: v128, bytes: v128) -> v128 = i8x16_relaxed_swizzle(table, bytes);
                    fn codes(bytes: v128) -> v128 = bytes;
                    fn splat_quad(quad: &u32) -> v128 = u32x4_splat(*quad);
                }

                /// Every other quad is multiplied where it lies, and their sum is shifted once.
                #[inline(always)]
                fn dot_two_bits(self, mut ones: v128, words: [v128; 2], quads: &[u32; 8]) -> Option<v128> {
                    let mut by_4 = i32x4_splat(0);
                    for pair in 0..4 {
                        let nibbles = u32x4_shr(words[pair / 2], pair as u32 % 2 * 4);
                        let low = self.splat_quad(&quads[2 * pair]);
                        let high = self.splat_quad(&quads[2 * pair + 1]);
                        ones = self.dot(ones, v128_and(nibbles, self.constant(0x0303_0303)), low);
                        by_4 = self.dot(by_4, v128_and(nibbles, self.constant(0x0c0c_0c0c)), high);
                    }
                    Some(if Self::NARROW_SUMS {
                        i16x8_add(ones, i16x8_shr(by_4, 2))
                    } else {
                        i32x4_add(ones, i32x4_shr(by_4, 2))
                    })
                }

                #[inline(always)]
                unsafe fn store_activations(self, quads: *mut u32, first: usize, values: v128) {
                    let words = i16x8_narrow_i32x4(values, values);
                    // SAFETY: the caller's promise.
                    unsafe { v128_store32_lane::<0>(i8x16_narrow_i16x8(words, words), quads.add(first / 4)) }
                }
            }
        }
    };
}

/// This engine's relaxed dot product of four 127s with four bytes of 0xc0, which is 192 or −64.
///
/// The specification leaves open how a top bit is read and whether pairs saturate, but fixes the
/// choice for an engine. The answer also shows which instruction is underneath, and so which is fastest.
#[cfg(feature = "relaxed")]
#[target_feature(enable = "relaxed-simd")]
fn probe() -> i32 {
    let [activations, codes] = std::hint::black_box([u8x16_splat(127), u8x16_splat(0xc0)]);
    i32x4_extract_lane::<0>(i32x4_relaxed_dot_i8x16_i7x16_add(activations, codes, i32x4_splat(0)))
}

#[cfg(feature = "relaxed")]
relaxed! {
    /// x86 with VNNI.
    RelaxedUnsigned if probe() == 4 * 127 * 192, {
        const BYTE_CODES: ByteCodes = ByteCodes::Unsigned;

        operations! {
            fn dot(sums: v128, codes: v128, activations: v128) -> v128 =
                i32x4_relaxed_dot_i8x16_i7x16_add(activations, codes, sums);
        }
    }
}

#[cfg(feature = "relaxed")]
relaxed! {
    /// ARM.
    RelaxedSigned if probe() == 4 * 127 * -64, {
        const BYTE_CODES: ByteCodes = ByteCodes::Signed;

        operations! {
            fn dot(sums: v128, codes: v128, activations: v128) -> v128 =
                i32x4_relaxed_dot_i8x16_i7x16_add(activations, codes, sums);
        }
    }
}

#[cfg(feature = "relaxed")]
relaxed! {
    /// Exact everywhere, since no unsigned operand has its top bit set. It is the fastest on x86 without VNNI.
    RelaxedNarrow if true, {
        const BYTE_CODES: ByteCodes = ByteCodes::SignMoved;
        const NARROW_SUMS: bool = true;

        operations! {
            fn dot(sums: v128, codes: v128, activations: v128) -> v128 =
                i16x8_add(sums, i16x8_relaxed_dot_i8x16_i7x16(activations, codes));
            fn start_sums(word: u32, shift: u32) -> v128 = i16x8_shl(u32x4_splat(word), shift);
            fn xor_operands(a: v128, b: v128) -> v128 = v128_xor(a, b);
        }

        /// Not `extadd_pairwise`, for which V8 fetches these ones every time.
        #[inline(always)]
        fn finish_sums(self, sums: v128) -> v128 {
            i32x4_dot_i16x8(sums, self.constant(0x0001_0001))
        }
    }
}
