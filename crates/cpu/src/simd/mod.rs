//! The SIMD abstraction: one small trait that every instruction set implements, so that each kernel is
//! written once, and [`Isa`], which dispatches between them at run time. The trait is our own because no
//! portable SIMD crate has an int8 dot product.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(not(target_arch = "wasm32"))]
mod portable;
#[cfg(target_arch = "wasm32")]
mod wasm;
#[cfg(target_arch = "x86_64")]
mod x86;

/// The most 32-bit lanes in any vector.
pub const MAX_LANES: usize = 16;

/// How an instruction set multiplies 8-bit codes. Narrower codes mean the same to all of them.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "each target uses only some")]
pub enum ByteCodes {
    Unsigned,
    Signed,
    /// Two products of an unsigned code would overflow. So the activation's magnitude multiplies a signed code,
    /// whose bits are flipped if the activation is negative. Flipping gives `−code − 1`, which even −128 survives,
    /// and the sums start from the magnitudes of the negative activations to make up for it.
    SignMoved,
}

/// A register tile: a block of outputs that is accumulated in registers, `vectors` wide and `rows` high.
#[derive(Clone, Copy)]
pub struct Tile {
    pub vectors: usize,
    pub rows: usize,
}

/// Vectors of 32-bit lanes. A value of the type proves that the processor has the instructions.
///
/// Code that calls these must be `#[inline(always)]` all the way up to [`enter`](Self::enter), and
/// not in a closure: otherwise it is compiled without the instructions, and each one becomes a call.
pub trait Simd: Copy {
    const LANES: usize;
    const FLOAT_TILE: Tile;
    const BYTE_CODES: ByteCodes;
    /// Whether `dot` keeps two 16-bit sums in a lane: of the first two bytes, and of the last two.
    const NARROW_SUMS: bool = false;

    type V: Copy;
    /// Four activations, as they are stored.
    type Quad: Copy;
    /// Four bytes a lane, in the form that `dot` takes.
    type Operand: Copy;

    /// Runs a kernel in a function of its own that is compiled for this instruction set.
    ///
    /// # Safety
    /// As the kernel states.
    unsafe fn enter<K: Kernel>(self, kernel: K) -> K::Output;

    fn splat(self, bits: u32) -> Self::V;
    fn and(self, a: Self::V, b: Self::V) -> Self::V;
    fn xor(self, a: Self::V, b: Self::V) -> Self::V;
    fn shl(self, a: Self::V, bits: u32) -> Self::V;
    fn shr(self, a: Self::V, bits: u32) -> Self::V;
    fn add_i32(self, a: Self::V, b: Self::V) -> Self::V;
    fn max_i32(self, a: Self::V, b: Self::V) -> Self::V;
    fn to_f32(self, a: Self::V) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a × b + c`.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;

    /// Sixteen bytes, in the form that `look_up` takes.
    fn splat_table(self, table: &[u8; 16]) -> Self::V;
    /// Replaces each byte, which is below 16, with that entry of the table.
    fn look_up(self, table: Self::V, bytes: Self::V) -> Self::V;

    fn codes(self, bytes: Self::V) -> Self::Operand;
    fn splat_quad(self, quad: &Self::Quad) -> Self::Operand;
    /// The int8 dot product: adds to each lane the products of its four codes and four activations. Sums
    /// wrap.
    fn dot(self, sums: Self::V, codes: Self::Operand, activations: Self::Operand) -> Self::V;

    /// `xor`, for operands. Only [`ByteCodes::SignMoved`] needs it.
    #[inline(always)]
    fn xor_operands(self, _a: Self::Operand, _b: Self::Operand) -> Self::Operand {
        unreachable!("this instruction set multiplies 8-bit codes directly")
    }

    /// Initial accumulators: a word in the form that `dot` keeps, times 2 to the `shift`.
    #[inline(always)]
    fn start_sums(self, word: u32, shift: u32) -> Self::V {
        self.shl(self.splat(word), shift)
    }

    /// What `dot` has summed, as one i32 a lane.
    #[inline(always)]
    fn finish_sums(self, sums: Self::V) -> Self::V {
        sums
    }

    /// Accumulates a whole sub-block of 4-bit codes from its packed words, if that beats eight calls of
    /// [`Simd::dot`].
    #[inline(always)]
    fn dot_nibbles(self, _sums: Self::V, _words: [Self::V; 4], _quads: &[Self::Quad; 8]) -> Option<Self::V> {
        None
    }

    /// As [`dot_nibbles`](Self::dot_nibbles), for 2-bit codes.
    #[inline(always)]
    fn dot_two_bits(self, _sums: Self::V, _words: [Self::V; 2], _quads: &[Self::Quad; 8]) -> Option<Self::V> {
        None
    }

    /// # Safety
    /// `at` has `LANES` readable values, as for the other widening loads.
    unsafe fn load_i8(self, at: *const u8) -> Self::V;

    /// # Safety
    /// See [`load_i8`](Self::load_i8).
    unsafe fn load_i16(self, at: *const u8) -> Self::V;

    /// Exact for finite values.
    ///
    /// # Safety
    /// See [`load_i8`](Self::load_i8).
    #[inline(always)]
    unsafe fn load_f16(self, at: *const u8) -> Self::V {
        // SAFETY: the caller's promise.
        let halves = unsafe { self.load_i16(at) };
        // With its fields moved into place, an f16 is an f32 that is 2^112 times too small.
        let small = self.and(self.shl(halves, 13), self.constant(0x8fff_e000));
        self.mul(small, self.constant((127 + 112) << 23))
    }

    /// Stores each lane, an i32 from −127 to 127, as activations `first..first + LANES`.
    ///
    /// # Safety
    /// `quads` has room for them.
    unsafe fn store_activations(self, quads: *mut Self::Quad, first: usize, values: Self::V);

    /// Asks for a cache line that will be read soon, if the instruction set can. Any address will do.
    #[inline(always)]
    fn prefetch(self, _at: *const u8) {}

    /// Brings a cache line in, even with no prefetch instruction. A load that misses soon stalls what follows it, so
    /// this suits only a steady walk, which the processor's own prefetcher runs ahead of.
    ///
    /// # Safety
    /// `at` is readable.
    #[inline(always)]
    unsafe fn touch(self, at: *const u8) {
        // SAFETY: the caller's promise.
        unsafe { at.read_volatile() };
    }

    /// A `splat` of one of the few constants that inner loops need, which wasm keeps in registers.
    #[inline(always)]
    fn constant(self, bits: u32) -> Self::V {
        self.splat(bits)
    }

    /// A word of ones. Unrolled steps that each test one of its bits stay in order, on an instruction set whose
    /// compiler would otherwise do all their loads first, and spill.
    #[inline(always)]
    fn ones_to_keep_order(self) -> u32 {
        u32::MAX
    }

    #[inline(always)]
    fn splat_f32(self, value: f32) -> Self::V {
        self.splat(value.to_bits())
    }

    /// # Safety
    /// `at` has a vector's worth of readable bytes.
    #[inline(always)]
    unsafe fn load<T>(self, at: *const T) -> Self::V {
        // SAFETY: the caller's promise.
        unsafe { at.cast::<Self::V>().read_unaligned() }
    }

    /// # Safety
    /// `at` has a vector's worth of writable bytes.
    #[inline(always)]
    unsafe fn store<T>(self, at: *mut T, vector: Self::V) {
        // SAFETY: the caller's promise.
        unsafe { at.cast::<Self::V>().write_unaligned(vector) }
    }

    /// The lanes, and then zeros.
    #[inline(always)]
    fn lanes(self, vector: Self::V) -> [u32; MAX_LANES] {
        let mut lanes = [0; MAX_LANES];
        // SAFETY: no vector is larger than the array.
        unsafe { self.store(lanes.as_mut_ptr(), vector) };
        lanes
    }
}

/// Work that is generic over the instruction set.
pub trait Kernel {
    type Output;

    /// # Safety
    /// Each kernel's type states what its pointers must cover.
    unsafe fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// Implements safe methods of [`Simd`] from the intrinsics that they stand for.
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty = $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            #[allow(unused_unsafe, reason = "some intrinsics are safe on some targets")]
            // SAFETY: `self` exists only where the processor has these instructions.
            unsafe { $body }
        }
    )+};
}
use operations;

/// Implements [`Simd::enter`] for the given target features.
macro_rules! enter_with {
    ($($features:literal)?) => {
        #[inline(always)]
        unsafe fn enter<K: Kernel>(self, kernel: K) -> K::Output {
            #[inline(never)]
            $(#[target_feature(enable = $features)])?
            unsafe fn enter<S: Simd + LoadConstants, K: Kernel>(simd: S, kernel: K) -> K::Output {
                // SAFETY: the caller's promise.
                unsafe { kernel.run(simd.load_constants()) }
            }
            // SAFETY: `self` proves the features, and the caller vouches for the kernel.
            unsafe { enter(self, kernel) }
        }
    };
}
use enter_with;

/// Lets an instruction set prepare its constants at the top of each kernel.
trait LoadConstants: Sized {
    #[inline(always)]
    fn load_constants(self) -> Self {
        self
    }
}

macro_rules! instruction_sets {
    ($($(#[$condition:meta])? $variant:ident($simd:ty) = $name:literal,)+) => {
        #[derive(Clone, Copy)]
        enum AnySimd {
            $($(#[$condition])? $variant($simd),)+
        }

        impl Isa {
            /// Every instruction set that this build can use on this processor, fastest first.
            pub fn available() -> Vec<Self> {
                let mut found = Vec::new();
                $($(#[$condition])? found.extend(<$simd>::detect().map(|simd| Self(AnySimd::$variant(simd))));)+
                found
            }

            pub fn name(self) -> &'static str {
                match self.0 {
                    $($(#[$condition])? AnySimd::$variant(_) => $name,)+
                }
            }

            /// # Safety
            /// As the kernel states.
            #[inline]
            pub(crate) unsafe fn run<K: Kernel>(self, kernel: K) -> K::Output {
                match self.0 {
                    // SAFETY: the caller's promise.
                    $($(#[$condition])? AnySimd::$variant(simd) => unsafe { simd.enter(kernel) },)+
                }
            }
        }
    };
}

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Isa(AnySimd);

instruction_sets! {
    #[cfg(target_arch = "x86_64")] Avx512(x86::Avx512) = "avx512-vnni",
    #[cfg(target_arch = "x86_64")] AvxVnni(x86::AvxVnni) = "avx-vnni",
    #[cfg(target_arch = "x86_64")] Avx2(x86::Avx2) = "avx2",
    #[cfg(target_arch = "aarch64")] NeonDot(neon::NeonDot) = "neon-dotprod",
    #[cfg(target_arch = "aarch64")] Neon(neon::Neon) = "neon",
    #[cfg(all(target_arch = "wasm32", feature = "relaxed"))] Unsigned(wasm::RelaxedUnsigned) = "relaxed-u8",
    #[cfg(all(target_arch = "wasm32", feature = "relaxed"))] Signed(wasm::RelaxedSigned) = "relaxed-i8",
    #[cfg(all(target_arch = "wasm32", feature = "relaxed"))] Narrow(wasm::RelaxedNarrow) = "relaxed-i16",
    #[cfg(all(target_arch = "wasm32", not(feature = "relaxed")))] Simd128(wasm::Simd128) = "simd128",
    #[cfg(not(target_arch = "wasm32"))] Portable(portable::Portable<4, true>) = "portable",
    #[cfg(feature = "emulation")] Wide(portable::Portable<16, false>) = "emulated-512",
}

impl Isa {
    pub fn best() -> Self {
        // The last entry for each target needs nothing, so there is always one.
        Self::available()[0]
    }
}
