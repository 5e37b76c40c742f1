//! The few shapes that the block formats unpack to. Kernels and shaders know shapes, and not formats.

/// Weights in a [`Part`](super::Part).
pub const PART: usize = 32;

/// Where a part's scale, and its minimum if it has one, come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    /// Each part has its own, in f16.
    Half,
    /// Each part has its own, in bf16.
    Brain,
    /// Eight parts share them, and each multiplies them by small integers.
    Factors,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The width of a code.
    pub bits: usize,
    /// The width of the value that a code stands for. If it is greater, the format's table gives the value.
    pub width: usize,
    /// Weights that share a scale: a part, or half of one.
    pub group: usize,
    pub has_min: bool,
    pub scales: Scales,
}

impl Shape {
    pub const fn has_factors(self) -> bool {
        matches!(self.scales, Scales::Factors)
    }

    pub const fn has_table(self) -> bool {
        self.width > self.bits
    }

    /// Parts in a block.
    pub const fn parts(self) -> usize {
        if self.has_factors() { 8 } else { 1 }
    }

    /// Groups in a part.
    pub const fn groups(self) -> usize {
        PART / self.group
    }

    /// Whether each half of a part has a minimum. Its four factors are then no wider than four bits.
    pub const fn splits_min(self) -> bool {
        self.has_min && self.groups() > 1
    }

    /// The most that a back end takes for a block: its codes, and its scales or two bytes of factors a part.
    pub const fn loaded_bytes(self) -> usize {
        let scales = 1 + self.has_min as usize;
        if self.has_factors() {
            self.parts() * (4 * self.bits + 2) + 4 * scales
        } else {
            4 * self.bits + 2 * scales
        }
    }

    /// Values are unsigned, and this one stands for zero.
    pub const fn offset(self) -> u32 {
        if self.has_min { 0 } else { 1 << (self.width - 1) }
    }
}

/// A [`Shape`] as a type, for generic code.
pub trait Quant: 'static {
    const SHAPE: Shape;
    /// A shape with the same groups and minima, and values at least as wide. Once unpacked, the two are
    /// multiplied by one kernel.
    type Like: Quant;
}

macro_rules! shapes {
    ($($name:ident like $like:ident: $bits:literal to $width:literal, $group:literal, $has_min:literal, $scales:ident;)+) => {$(
        pub struct $name;

        impl Quant for $name {
            const SHAPE: Shape =
                Shape { bits: $bits, width: $width, group: $group, has_min: $has_min, scales: Scales::$scales };
            type Like = $like;
        }

        const _: () = assert!($like::SHAPE.width >= $width && $like::SHAPE.group == $group && $like::SHAPE.has_min == $has_min);
    )+};
}

// The widths of codes and of values, the group, whether there is a minimum, and the scales.
shapes! {
    Plain4 like Plain4: 4 to 4, 32, false, Half;
    Plain5 like Plain5: 5 to 5, 32, false, Half;
    Plain8 like Plain8: 8 to 8, 32, false, Half;
    Min4 like Min4: 4 to 4, 32, true, Half;
    Min5 like Min5: 5 to 5, 32, true, Half;
    Table4 like Plain8: 4 to 8, 32, false, Half;
    BrainTable4 like Plain5: 4 to 5, 32, false, Brain;
    BlockMin4 like Min4: 4 to 4, 32, true, Factors;
    BlockMin5 like Min5: 5 to 5, 32, true, Factors;
    BlockTable4 like Plain8: 4 to 8, 32, false, Factors;
    HalvesMin2 like HalvesMin2: 2 to 2, 16, true, Factors;
    Halves3 like Halves6: 3 to 3, 16, false, Factors;
    Halves6 like Halves6: 6 to 6, 16, false, Factors;
    HalvesTable3 like HalvesTable3: 3 to 7, 16, false, Factors;
}
