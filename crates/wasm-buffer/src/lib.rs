//! The one buffer through which the picture and audio modules take and give bytes. They have plain C exports, so that
//! the worker can make an instance whenever it likes, and free its memory with it.
//!
//! The worker fills the buffer, and calls an export. A result of false is a failure, and the buffer then holds its
//! code, a space and its message.

#![cfg(target_arch = "wasm32")]
#![expect(unsafe_code, reason = "exports need fixed names")]

use std::cell::RefCell;

use minnow_engine::{Result, try_filled};

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::default();
}

/// Replaces the buffer with what `work` makes of it, or with its error.
pub fn with_buffer(work: impl FnOnce(&[u8]) -> Result<Vec<u8>>) -> bool {
    let result = work(&BUFFER.take());
    let is_ok = result.is_ok();
    BUFFER.set(
        result.unwrap_or_else(|error| format!("{} {}", error.code.as_str(), error.message).into_bytes()),
    );
    is_ok
}

#[unsafe(no_mangle)]
pub extern "C" fn allocate(bytes: usize) -> bool {
    with_buffer(|_| try_filled(0, bytes))
}

#[unsafe(no_mangle)]
pub extern "C" fn address() -> *mut u8 {
    BUFFER.with_borrow_mut(Vec::as_mut_ptr)
}

#[unsafe(no_mangle)]
pub extern "C" fn length() -> usize {
    BUFFER.with_borrow(Vec::len)
}
