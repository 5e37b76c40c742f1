//! A scalar fallback, with vectors as plain arrays: for processors that have none of the other instruction
//! sets, and so that tests can run the kernels at a vector width that the machine lacks.

use std::array;

use super::{ByteCodes, Kernel, LoadConstants, Simd, Tile, enter_with, operations};

#[derive(Clone, Copy)]
pub struct Portable<const N: usize, const SIGNED: bool>;

impl<const N: usize, const SIGNED: bool> Portable<N, SIGNED> {
    pub fn detect() -> Option<Self> {
        Some(Self)
    }
}

impl<const N: usize, const SIGNED: bool> LoadConstants for Portable<N, SIGNED> {}

#[inline(always)]
fn ints<const N: usize>(a: [u32; N], b: [u32; N], operation: impl Fn(u32, u32) -> u32) -> [u32; N] {
    array::from_fn(|lane| operation(a[lane], b[lane]))
}

#[inline(always)]
fn floats<const N: usize>(a: [u32; N], b: [u32; N], operation: impl Fn(f32, f32) -> f32) -> [u32; N] {
    ints(a, b, |a, b| operation(f32::from_bits(a), f32::from_bits(b)).to_bits())
}

#[inline(always)]
fn dot(codes: u32, activations: u32, signed: bool) -> i32 {
    let code = |byte: u8| if signed { i32::from(byte as i8) } else { i32::from(byte) };
    let codes = codes.to_le_bytes();
    let activations = activations.to_le_bytes();
    (0..4).map(|byte| code(codes[byte]) * i32::from(activations[byte] as i8)).sum()
}

/// Inlined, this would be most of every kernel that uses it.
#[inline(never)]
fn look_up<const N: usize>(table: [u32; N], bytes: [u32; N]) -> [u32; N] {
    let table = table.map(u32::to_le_bytes);
    let entry = |byte: u8| table.as_flattened()[usize::from(byte % 16)];
    bytes.map(|lane| u32::from_le_bytes(lane.to_le_bytes().map(entry)))
}

impl<const N: usize, const SIGNED: bool> Simd for Portable<N, SIGNED> {
    const LANES: usize = N;
    const FLOAT_TILE: Tile =
        if N == 16 { Tile { vectors: 4, rows: 6 } } else { Tile { vectors: 2, rows: 4 } };
    const BYTE_CODES: ByteCodes = if SIGNED { ByteCodes::Signed } else { ByteCodes::Unsigned };

    type V = [u32; N];
    type Quad = u32;
    type Operand = [u32; N];

    enter_with!();

    operations! {
        fn splat(bits: u32) -> [u32; N] = [bits; N];
        fn and(a: [u32; N], b: [u32; N]) -> [u32; N] = ints(a, b, |a, b| a & b);
        fn xor(a: [u32; N], b: [u32; N]) -> [u32; N] = ints(a, b, |a, b| a ^ b);
        fn shl(a: [u32; N], bits: u32) -> [u32; N] = a.map(|a| a << bits);
        fn shr(a: [u32; N], bits: u32) -> [u32; N] = a.map(|a| a >> bits);
        fn add_i32(a: [u32; N], b: [u32; N]) -> [u32; N] = ints(a, b, u32::wrapping_add);
        fn max_i32(a: [u32; N], b: [u32; N]) -> [u32; N] = ints(a, b, |a, b| (a as i32).max(b as i32) as u32);
        fn to_f32(a: [u32; N]) -> [u32; N] = a.map(|a| (a as i32 as f32).to_bits());
        fn add(a: [u32; N], b: [u32; N]) -> [u32; N] = floats(a, b, |a, b| a + b);
        fn mul(a: [u32; N], b: [u32; N]) -> [u32; N] = floats(a, b, |a, b| a * b);
        fn div(a: [u32; N], b: [u32; N]) -> [u32; N] = floats(a, b, |a, b| a / b);
        fn max(a: [u32; N], b: [u32; N]) -> [u32; N] = floats(a, b, f32::max);
        fn mul_add(a: [u32; N], b: [u32; N], c: [u32; N]) -> [u32; N] = floats(floats(a, b, |a, b| a * b), c, |a, b| a + b);
        fn splat_table(table: &[u8; 16]) -> [u32; N] = array::from_fn(|lane| u32::from_le_bytes(table.as_chunks().0[lane % 4]));
        fn look_up(table: [u32; N], bytes: [u32; N]) -> [u32; N] = look_up(table, bytes);
        fn codes(bytes: [u32; N]) -> [u32; N] = bytes;
        fn splat_quad(quad: &u32) -> [u32; N] = [*quad; N];
        fn dot(sums: [u32; N], a: [u32; N], b: [u32; N]) -> [u32; N] =
            array::from_fn(|lane| sums[lane].wrapping_add_signed(dot(a[lane], b[lane], SIGNED)));
    }

    #[inline(always)]
    unsafe fn load_i8(self, at: *const u8) -> [u32; N] {
        // SAFETY: the caller's promise.
        unsafe { at.cast::<[i8; N]>().read() }.map(|value| value as u32)
    }

    #[inline(always)]
    unsafe fn load_i16(self, at: *const u8) -> [u32; N] {
        // SAFETY: the caller's promise.
        unsafe { at.cast::<[i16; N]>().read_unaligned() }.map(|value| value as u32)
    }

    #[inline(always)]
    unsafe fn store_activations(self, quads: *mut u32, first: usize, values: [u32; N]) {
        // SAFETY: the caller's promise.
        unsafe { quads.cast::<u8>().add(first).cast::<[u8; N]>().write(values.map(|value| value as u8)) }
    }
}
