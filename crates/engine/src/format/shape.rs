//! The few shapes that the quantised formats unpack to. Kernels and shaders are specialised by shape, and not
//! by format.

/// The weights in a [`SubBlock`](super::SubBlock).
pub const SUB_BLOCK: usize = 32;

/// Where a sub-block's scale, and its minimum if it has one, come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleKind {
    /// Each block has an f16. In most formats, a block is one sub-block.
    F16,
    /// Each block is one sub-block, with its own bf16.
    BF16,
    /// Eight sub-blocks share those of a super-block, and multiply them by small integer sub-scales, as in
    /// the K-quants.
    SubScales,
    /// Each group has an 8-bit float in place of a sub-scale, and the block has no scale. The float is an f16
    /// without its sign or its last seven bits, and is never subnormal.
    Float8,
}

/// What a kernel needs to know of a quantised format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuantShape {
    /// The bits in a code: the quantised integer that is stored for each weight.
    pub bits: usize,
    /// The bits in the value that a code stands for. If this is above `bits`, the format's lookup table maps
    /// codes to values, except that a 1-bit code is simply doubled.
    pub value_bits: usize,
    /// The weights that share a scale: 32 or 16.
    pub group_size: usize,
    /// The weights in a block.
    pub block_size: usize,
    pub has_min: bool,
    pub scales: ScaleKind,
}

impl QuantShape {
    pub const fn has_sub_scales(self) -> bool {
        matches!(self.scales, ScaleKind::SubScales)
    }

    /// Whether sub-blocks have [bytes of their own](super::SubBlock::sub_scale_bytes) for their scales.
    pub const fn has_sub_scale_bytes(self) -> bool {
        matches!(self.scales, ScaleKind::SubScales | ScaleKind::Float8)
    }

    /// The bytes of each of a repacked block's scales. Those of 256 weights are widened to f32, which costs
    /// little there.
    pub const fn loaded_scale_bytes(self) -> usize {
        match self.scales {
            ScaleKind::Float8 => 0,
            _ if self.block_size == 256 => 4,
            _ => 2,
        }
    }

    pub const fn has_table(self) -> bool {
        self.value_bits > self.bits && self.bits > 1
    }

    /// The sub-blocks in a block.
    pub const fn sub_blocks(self) -> usize {
        self.block_size / SUB_BLOCK
    }

    /// The groups in a sub-block.
    pub const fn groups(self) -> usize {
        SUB_BLOCK / self.group_size
    }

    /// Whether each half of a sub-block has its own minimum. Its two sub-scales and two sub-minimums then
    /// have at most four bits each.
    pub const fn has_min_per_half(self) -> bool {
        self.has_min && self.groups() > 1
    }

    /// The most memory that a repacked block takes: its codes, its scales, and any sub-scales, which take two
    /// bytes for each sub-block.
    pub const fn loaded_bytes(self) -> usize {
        self.sub_blocks() * (4 * self.bits + 2 * self.has_sub_scale_bytes() as usize)
            + self.loaded_scale_bytes() * (1 + self.has_min as usize)
    }

    /// The zero point: values are unsigned, and this one stands for zero. The binary and ternary formats
    /// start from −1.
    pub const fn offset(self) -> u32 {
        match self.value_bits {
            _ if self.has_min => 0,
            2 => 1,
            bits => 1 << (bits - 1),
        }
    }
}

/// A [`QuantShape`] as a type, for generic code.
pub trait Quant: 'static {
    const SHAPE: QuantShape;
    /// A shape with the same group size and minimums, and values at least as wide. Once unpacked, the two
    /// share a matmul kernel.
    type Unpacked: Quant;
}

macro_rules! shapes {
    ($(
        $name:ident like $like:ident: $bits:literal to $value_bits:literal,
        $group_size:literal of $block_size:literal, $has_min:literal, $scales:ident;
    )+) => {$(
        pub struct $name;

        impl Quant for $name {
            const SHAPE: QuantShape = QuantShape {
                bits: $bits,
                value_bits: $value_bits,
                group_size: $group_size,
                block_size: $block_size,
                has_min: $has_min,
                scales: ScaleKind::$scales,
            };
            type Unpacked = $like;
        }

        const _: () = assert!($like::SHAPE.value_bits >= $value_bits && $like::SHAPE.group_size == $group_size && $like::SHAPE.has_min == $has_min);
    )+};
}

// Each line has the `Unpacked` shape, the bits of codes and of values, the sizes of a group and of a block,
// whether there is a minimum, and the kind of scale.
shapes! {
    Plain1 like Plain4: 1 to 2, 32 of 128, false, F16;
    Plain2 like Plain4: 2 to 2, 32 of 256, false, F16;
    Plain4 like Plain4: 4 to 4, 32 of 32, false, F16;
    Plain5 like Plain5: 5 to 5, 32 of 32, false, F16;
    Plain8 like Plain8: 8 to 8, 32 of 32, false, F16;
    Min4 like Min4: 4 to 4, 32 of 32, true, F16;
    Min5 like Min5: 5 to 5, 32 of 32, true, F16;
    Table4 like Plain8: 4 to 8, 32 of 32, false, F16;
    Bf16Table4 like Plain5: 4 to 5, 32 of 32, false, BF16;
    SuperMin4 like Min4: 4 to 4, 32 of 256, true, SubScales;
    SuperMin5 like Min5: 5 to 5, 32 of 256, true, SubScales;
    SuperTable4 like Plain8: 4 to 8, 32 of 256, false, SubScales;
    Group16Min2 like Group16Min2: 2 to 2, 16 of 256, true, SubScales;
    Group16Plain3 like Group16Plain6: 3 to 3, 16 of 256, false, SubScales;
    Group16Plain6 like Group16Plain6: 6 to 6, 16 of 256, false, SubScales;
    Group16Table3 like Group16Table3: 3 to 7, 16 of 256, false, SubScales;
    Group16Table4 like Group16Plain6: 4 to 5, 16 of 64, false, Float8;
}
