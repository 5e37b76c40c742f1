//! Errors as HTTP statuses and bodies.

use minnow_engine::{Error, ErrorCode};
use serde_json::{Value, json};

/// An error response, in OpenAI's shape.
#[derive(Debug)]
pub struct ApiError {
    pub status: u16,
    pub code: String,
    pub message: String,
}

impl ApiError {
    pub fn new(status: u16, code: &str, message: impl Into<String>) -> Self {
        Self { status, code: code.into(), message: message.into() }
    }

    /// For one of Minnow's error codes, by its name.
    pub fn from_code(code: &str, message: String) -> Self {
        use ErrorCode::*;
        let is = |known: ErrorCode| known.as_str() == code;
        let status = match code {
            // Clients act on OpenAI's name for this one.
            _ if is(ContextOverflow) => return Self::new(400, "context_length_exceeded", message),
            _ if [InvalidArgument, Schema, Template, UnsupportedModel].into_iter().any(is) => 400,
            _ if is(Busy) => 429,
            _ => 500,
        };
        Self::new(status, code, message)
    }

    pub fn body_too_large(limit: usize) -> Self {
        Self::new(413, ErrorCode::InvalidArgument.as_str(), format!("the body is over {limit} bytes"))
    }

    pub fn body(&self) -> Value {
        let kind = if self.status >= 500 { "server_error" } else { "invalid_request_error" };
        json!({ "error": { "message": self.message, "type": kind, "param": null, "code": self.code } })
    }
}

impl From<Error> for ApiError {
    fn from(Error { code, message }: Error) -> Self {
        Self::from_code(code.as_str(), message)
    }
}
