//! Errors from parsing and rendering. The caller words the final message, from the kind and the line.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum ErrorKind {
    /// The source is longer than [`MAX_SOURCE_BYTES`](crate::MAX_SOURCE_BYTES).
    SourceTooLarge,
    /// Rendering used up its [`Budget`](crate::Budget).
    BudgetExceeded,
    /// A syntax error, a type error or a call of `raise_exception`, with its message.
    Other(String),
}

/// Boxed, because nearly every function returns a `Result`, and a pointer takes the least code to pass on.
#[derive(Debug)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    line: Option<u32>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind) -> Self {
        Self(Box::new(Details { kind, line: None }))
    }

    pub(crate) fn at_line(mut self, line: u32) -> Self {
        self.0.line = Some(line);
        self
    }

    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// The line of the template, counted from 1, if the error arose in one.
    pub fn line(&self) -> Option<u32> {
        self.0.line
    }
}

/// An error whose message is `parts` joined. It is no macro, because formatting code at each of its many uses
/// would add to the wasm module.
#[inline(never)]
pub fn failure(parts: &[&str]) -> Error {
    Error::new(ErrorKind::Other(parts.concat()))
}

pub fn fail<T>(parts: &[&str]) -> Result<T> {
    Err(failure(parts))
}
