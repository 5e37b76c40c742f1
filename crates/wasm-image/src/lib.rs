//! Picture preprocessing as a wasm module of its own, which is fetched with the first picture. The feature
//! `decode` is for Node, which has no image decoder.
//!
//! An instance serves one picture, so that its memory is freed with it. That needs plain C exports. Bytes go in
//! and out through one buffer. It starts with the encoded `Preprocessing`, and the image follows. A result of
//! false is a failure, and the buffer then holds its code, a space and its message.

#![cfg(target_arch = "wasm32")]
#![expect(unsafe_code, reason = "exports need fixed names")]

use std::cell::RefCell;

use minnow_engine::{Result, error, try_filled, vision::Preprocessing};
use minnow_wasm_heap::Heap;

#[global_allocator]
static ALLOCATOR: Heap = Heap;

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::default();
}

/// Replaces the buffer with what `work` makes of it, or with its error.
fn with_buffer(work: impl FnOnce(&[u8]) -> Result<Vec<u8>>) -> bool {
    let result = work(&BUFFER.take());
    let is_ok = result.is_ok();
    BUFFER.set(
        result.unwrap_or_else(|error| format!("{} {}", error.code.as_str(), error.message).into_bytes()),
    );
    is_ok
}

fn split(buffer: &[u8]) -> Result<(Preprocessing, &[u8])> {
    Preprocessing::from_bytes(buffer).ok_or_else(|| error!(Internal, "the preprocessing is malformed"))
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

#[unsafe(no_mangle)]
pub extern "C" fn check_size(width: usize, height: usize) -> bool {
    with_buffer(|_| minnow_image::ensure_size(width, height).map(|()| Vec::new()))
}

/// Refuses a file by the size in its header, before the browser spends time and memory on it. A header that
/// this cannot read is left to the browser.
#[cfg(not(feature = "decode"))]
#[unsafe(no_mangle)]
pub extern "C" fn check_file() -> bool {
    with_buffer(|buffer| {
        if let Ok(size) = imagesize::blob_size(split(buffer)?.1) {
            minnow_image::ensure_size(size.width, size.height)?;
        }
        Ok(Vec::new())
    })
}

/// Turns RGBA pixels into an encoded `Picture`.
#[unsafe(no_mangle)]
pub extern "C" fn prepare(width: usize, height: usize) -> bool {
    with_buffer(|buffer| {
        let (preprocessing, rgba) = split(buffer)?;
        Ok(minnow_image::prepare(rgba, width, height, &preprocessing)?.to_bytes())
    })
}

/// Turns a file into an encoded `Picture`.
#[cfg(feature = "decode")]
#[unsafe(no_mangle)]
pub extern "C" fn prepare_file() -> bool {
    with_buffer(|buffer| {
        let (preprocessing, file) = split(buffer)?;
        Ok(minnow_image::prepare_file(file, &preprocessing)?.to_bytes())
    })
}
