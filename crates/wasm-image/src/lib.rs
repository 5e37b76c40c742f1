//! Picture preprocessing as a wasm module of its own, which is fetched with the first picture. The feature
//! `decode` is for Node, which has no image decoder.
//!
//! An instance serves one picture. Its input in `minnow-wasm-buffer` is the encoded `Preprocessing`, and then the image.

#![cfg(target_arch = "wasm32")]
#![expect(unsafe_code, reason = "exports need fixed names")]

use minnow_engine::{Result, error, vision::Preprocessing};
use minnow_wasm_buffer::with_buffer;
use minnow_wasm_heap::Heap;

#[global_allocator]
static ALLOCATOR: Heap = Heap;

fn split(buffer: &[u8]) -> Result<(Preprocessing, &[u8])> {
    Preprocessing::from_bytes(buffer).ok_or_else(|| error!(Internal, "the preprocessing is malformed"))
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
