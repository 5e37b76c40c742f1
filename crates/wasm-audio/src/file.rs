//! The exports that decode a file. It stays with the host, so memory does not grow with its length.

use std::{
    cell::RefCell,
    io::{self, Read, Seek, SeekFrom},
};

use minnow_audio::Decoder;
use minnow_engine::{Result, error, speech::SAMPLE_RATE};
use minnow_wasm_buffer::with_buffer;

use crate::to_bytes;

const PIECE_SAMPLES: usize = 10 * SAMPLE_RATE;

/// In a browser each read takes about a millisecond, whatever its size.
const READ_BYTES: usize = 1 << 20;

#[link(wasm_import_module = "host")]
unsafe extern "C" {
    /// Writes up to `length` bytes of the file to `address`, and returns how many.
    fn read_file(offset: f64, address: *mut u8, length: usize) -> usize;
}

struct HostFile {
    position: u64,
    bytes: u64,
}

impl Read for HostFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the host writes at most `buffer.len()` bytes, from the buffer's start.
        let count = unsafe { read_file(self.position as f64, buffer.as_mut_ptr(), buffer.len()) };
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for HostFile {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.bytes.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

thread_local! {
    static DECODER: RefCell<Option<Decoder>> = RefCell::default();
}

/// Gives the file's length in seconds as one f32, or nothing if the file does not state it.
#[unsafe(no_mangle)]
pub extern "C" fn open_file(bytes: f64) -> bool {
    with_buffer(|_| {
        let file = HostFile { position: 0, bytes: bytes as u64 };
        let decoder = Decoder::new(io::BufReader::with_capacity(READ_BYTES, file), bytes as u64)?;
        let seconds = decoder.duration().map(|seconds| seconds as f32);
        DECODER.set(Some(decoder));
        Ok(to_bytes(seconds.as_slice()))
    })
}

/// Gives the file's next samples, as 16 kHz mono, or none at its end.
#[unsafe(no_mangle)]
pub extern "C" fn decode() -> bool {
    with_decoder(|decoder| {
        let mut samples = Vec::new();
        while samples.len() < PIECE_SAMPLES && decoder.read(&mut samples)? {}
        Ok(to_bytes(&samples))
    })
}

/// Fails if the file that has been decoded was cut short or damaged.
#[unsafe(no_mangle)]
pub extern "C" fn ensure_whole() -> bool {
    with_decoder(|decoder| decoder.ensure_whole().map(|()| Vec::new()))
}

fn with_decoder(work: impl FnOnce(&mut Decoder) -> Result<Vec<u8>>) -> bool {
    with_buffer(|_| {
        DECODER.with_borrow_mut(|decoder| {
            work(decoder.as_mut().ok_or_else(|| error!(Internal, "no file is open"))?)
        })
    })
}
