//! Functions of one value.

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Activation {
    /// A product with a constant.
    Times(f32),
    Silu,
    /// In its tanh form, which is within 0.0005 of the exact one.
    Gelu,
    Sigmoid,
    /// `limit × tanh(x / limit)`.
    Cap(f32),
}

/// `(slope × x + height) × sigmoid(linear × x + cubic × x³) + floor`. Every activation has this form, so
/// a back end needs one kernel for them all.
#[derive(Clone, Copy, Default)]
pub struct Curve {
    pub slope: f32,
    pub height: f32,
    pub linear: f32,
    pub cubic: f32,
    pub floor: f32,
}

/// √(2 / π).
const GELU_LINEAR: f32 = 0.797_884_6;
const GELU_CUBIC: f32 = 0.044_715 * GELU_LINEAR;

pub fn sigmoid(x: f32) -> f32 {
    (1.0 + libm::expf(-x)).recip()
}

impl Activation {
    pub const IDENTITY: Self = Self::Times(1.0);

    pub fn of(self, x: f32) -> f32 {
        match self {
            Self::Times(factor) => factor * x,
            Self::Silu => x * sigmoid(x),
            Self::Gelu => 0.5 * x * (1.0 + libm::tanhf(x * (GELU_LINEAR + GELU_CUBIC * x * x))),
            Self::Sigmoid => sigmoid(x),
            Self::Cap(limit) => limit * libm::tanhf(x / limit),
        }
    }

    pub fn curve(self) -> Curve {
        let flat = Curve::default();
        match self {
            Self::Times(factor) => Curve { slope: 2.0 * factor, ..flat },
            Self::Silu => Curve { slope: 1.0, linear: 1.0, ..flat },
            Self::Gelu => Curve { slope: 1.0, linear: 2.0 * GELU_LINEAR, cubic: 2.0 * GELU_CUBIC, ..flat },
            Self::Sigmoid => Curve { height: 1.0, linear: 1.0, ..flat },
            Self::Cap(limit) => Curve { height: 2.0 * limit, linear: 2.0 / limit, floor: -limit, ..flat },
        }
    }
}
