//! Reads an audio file a window at a time, so that it holds 30 seconds of it however long it is.

use std::{
    fs::File,
    io::{self, Cursor, Read, Seek},
    path::Path,
};

use minnow_audio::{Decoder, next_window};
use minnow_engine::{
    Result,
    speech::{WINDOW_SAMPLES, Window},
};

use crate::files::io_error;

/// It holds nothing of a model, so another thread can do its work.
pub struct AudioFile {
    decoder: Decoder,
    /// From the start of the next window.
    samples: Vec<f32>,
    has_ended: bool,
}

impl AudioFile {
    /// `-` is standard input. A pipe is first copied to a temporary file, since some formats are read from their end.
    pub fn open(path: &Path) -> Result<Self> {
        let copy = |pipe: &mut dyn Read| {
            let mut file = tempfile::tempfile()?;
            io::copy(pipe, &mut file)?;
            file.rewind().map(|()| file)
        };
        let open = || {
            let file = match path.to_str() {
                Some("-") => copy(&mut io::stdin())?,
                _ if path.metadata()?.is_file() => File::open(path)?,
                _ => copy(&mut File::open(path)?)?,
            };
            file.metadata().map(|metadata| (file, metadata.len()))
        };
        let (file, bytes) = open().map_err(io_error("read", path))?;
        Decoder::new(file, bytes).map(Self::new)
    }

    pub fn from_bytes(file: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        let bytes = file.as_ref().len() as u64;
        Decoder::new(Cursor::new(file), bytes).map(Self::new)
    }

    fn new(decoder: Decoder) -> Self {
        Self { decoder, samples: Vec::new(), has_ended: false }
    }

    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    /// The window at the current place.
    pub fn window(&mut self, mel_bins: usize) -> Result<Window> {
        while !self.has_ended && self.samples.len() <= WINDOW_SAMPLES {
            self.has_ended = !self.decoder.read(&mut self.samples)?;
        }
        next_window(&self.samples, self.has_ended, mel_bins)
    }

    /// Moves on by part or all of the last window. Returns whether any audio is left.
    pub fn advance(&mut self, samples: usize) -> bool {
        self.samples.drain(..samples);
        !self.samples.is_empty()
    }
}
