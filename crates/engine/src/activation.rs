//! Element-wise activation functions: SiLU, GELU, squared ReLU, sigmoid, scaling and soft-capping.

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Activation {
    /// Multiplies by a constant.
    Scale(f32),
    Silu,
    /// GELU's tanh approximation, which is within 0.0005 of the exact function.
    Gelu,
    SquaredRelu,
    Sigmoid,
    /// Soft-capping, as in Gemma 2: `limit × tanh(x / limit)`.
    Softcap(f32),
}

/// The coefficients of `(square × x² + slope × x + height) × sigmoid(linear × x + cubic × x³) + floor`.
/// Every activation can be written in this form, so a back end needs one kernel for them all.
#[derive(Clone, Copy, Default)]
pub struct ActivationCoefficients {
    pub square: f32,
    pub slope: f32,
    pub height: f32,
    pub linear: f32,
    pub cubic: f32,
    pub floor: f32,
}

/// √(2 / π).
const GELU_LINEAR: f32 = 0.797_884_6;
const GELU_CUBIC: f32 = 0.044_715 * GELU_LINEAR;

/// So steep a sigmoid is a step, to within f32's precision.
const STEP_LINEAR: f32 = 1e12;

pub fn sigmoid(x: f32) -> f32 {
    (1.0 + libm::expf(-x)).recip()
}

/// `ln(1 + eˣ)`.
pub fn softplus(x: f32) -> f32 {
    let small = libm::expf(-x.abs());
    // Adding 1 would round most of a tiny value away, and a scan's time steps are often tiny.
    x.max(0.0)
        + if small < 0.01 { small * (1.0 - small * (0.5 - small / 3.0)) } else { libm::logf(1.0 + small) }
}

impl Activation {
    pub const IDENTITY: Self = Self::Scale(1.0);
    pub const TANH: Self = Self::Softcap(1.0);

    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Scale(factor) => factor * x,
            Self::Silu => x * sigmoid(x),
            Self::Gelu => 0.5 * x * (1.0 + libm::tanhf(x * (GELU_LINEAR + GELU_CUBIC * x * x))),
            Self::SquaredRelu => x.max(0.0) * x.max(0.0),
            Self::Sigmoid => sigmoid(x),
            Self::Softcap(limit) => limit * libm::tanhf(x / limit),
        }
    }

    pub fn coefficients(self) -> ActivationCoefficients {
        let flat = ActivationCoefficients::default();
        match self {
            Self::Scale(factor) => ActivationCoefficients { slope: 2.0 * factor, ..flat },
            Self::Silu => ActivationCoefficients { slope: 1.0, linear: 1.0, ..flat },
            Self::Gelu => ActivationCoefficients {
                slope: 1.0,
                linear: 2.0 * GELU_LINEAR,
                cubic: 2.0 * GELU_CUBIC,
                ..flat
            },
            Self::SquaredRelu => ActivationCoefficients { square: 1.0, linear: STEP_LINEAR, ..flat },
            Self::Sigmoid => ActivationCoefficients { height: 1.0, linear: 1.0, ..flat },
            Self::Softcap(limit) => {
                ActivationCoefficients { height: 2.0 * limit, linear: 2.0 / limit, floor: -limit, ..flat }
            }
        }
    }
}
