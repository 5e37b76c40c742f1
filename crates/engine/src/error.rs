//! The error type that every crate shares, and the macros that make one.

use alloc::{string::String, vec::Vec};

pub type Result<T> = core::result::Result<T, Error>;

/// The stable part of an error: programs branch on it, people read the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum ErrorCode {
    Network,
    Http,
    NotGguf,
    CorruptModel,
    UnsupportedModel,
    Integrity,
    Quota,
    OutOfMemory,
    BackendUnavailable,
    DeviceLost,
    ContextOverflow,
    Template,
    Schema,
    InvalidArgument,
    Busy,
    Internal,
}

impl ErrorCode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Network => "network",
            Self::Http => "http",
            Self::NotGguf => "not-gguf",
            Self::CorruptModel => "corrupt-model",
            Self::UnsupportedModel => "unsupported-model",
            Self::Integrity => "integrity",
            Self::Quota => "quota",
            Self::OutOfMemory => "out-of-memory",
            Self::BackendUnavailable => "backend-unavailable",
            Self::DeviceLost => "device-lost",
            Self::ContextOverflow => "context-overflow",
            Self::Template => "template",
            Self::Schema => "schema",
            Self::InvalidArgument => "invalid-argument",
            Self::Busy => "busy",
            Self::Internal => "internal",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Error {
    pub code: ErrorCode,
    pub message: String,
}

impl Error {
    /// Prefixes the message with where the error arose, such as a file or a tensor.
    #[must_use]
    pub fn within(self, place: &str) -> Self {
        Self { code: self.code, message: alloc::format!("{place}: {}", self.message) }
    }
}

/// Makes an [`Error`] from an [`ErrorCode`] variant and a format string.
#[macro_export]
macro_rules! error {
    ($code:ident, $($message:tt)+) => {
        $crate::Error { code: $crate::ErrorCode::$code, message: $crate::__format!($($message)+) }
    };
}

/// Returns an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error!($($error)+))
    };
}

/// Returns an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($error)+);
        }
    };
}

/// A fallible `vec![value; len]`, for sizes that come from a model, so that running out of memory is an
/// error.
pub fn try_filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| {
        let megabytes = (len as u64).saturating_mul(size_of::<T>() as u64).div_ceil(1_000_000);
        error!(OutOfMemory, "could not allocate {megabytes} MB more; use a smaller model or context")
    })?;
    items.resize(len, value);
    Ok(items)
}
