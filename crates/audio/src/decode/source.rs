//! The bytes that symphonia reads.
//!
//! A recorder writes a WAV file's sizes last. If it was stopped before that, they are 0, or are those of an earlier
//! moment, and symphonia would leave out the rest. So they are read as "unknown", as they are in a file from a pipe.

use std::io::{self, Read, Seek, SeekFrom};

use symphonia::core::io::MediaSource;

const RIFF_SIZE_AT: u64 = 4;

/// Real files have a handful of chunks before their samples.
const MAX_CHUNKS: usize = 64;

pub struct Source<R> {
    reader: R,
    bytes: u64,
    position: u64,
    /// Where an unfinished WAV file has the size of its samples.
    data_size_at: Option<u64>,
}

impl<R: Read + Seek> Source<R> {
    /// `bytes` is the length of the file.
    pub fn new(mut reader: R, bytes: u64) -> io::Result<Self> {
        let data_size_at = find_stale_data_size(&mut reader);
        reader.rewind()?;
        Ok(Self { reader, bytes, position: 0, data_size_at })
    }
}

/// The size is stale if what follows the `data` chunk is neither another chunk nor an ID3 tag.
fn find_stale_data_size(reader: &mut (impl Read + Seek)) -> Option<u64> {
    let mut word_at = |offset| {
        let mut word = [0; 4];
        reader.seek(SeekFrom::Start(offset)).and_then(|_| reader.read_exact(&mut word)).ok().map(|()| word)
    };
    if word_at(0)? != *b"RIFF" || word_at(8)? != *b"WAVE" {
        return None;
    }
    let mut chunk = 12;
    for _ in 0..MAX_CHUNKS {
        let size = u64::from(u32::from_le_bytes(word_at(chunk + 4)?));
        let next = chunk + 8 + size.next_multiple_of(2);
        if word_at(chunk)? == *b"data" {
            let is_named =
                word_at(next)?[..3].iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
            return (!is_named).then_some(chunk + 4);
        }
        chunk = next;
    }
    None
}

impl<R: Read> Read for Source<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        let range = self.position..self.position + count as u64;
        let sizes = self.data_size_at.into_iter().flat_map(|at| [RIFF_SIZE_AT, at]);
        for offset in sizes.flat_map(|at| at..at + 4).filter(|offset| range.contains(offset)) {
            buffer[(offset - range.start) as usize] = 0xff;
        }
        self.position = range.end;
        Ok(count)
    }
}

impl<R: Seek> Seek for Source<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = self.reader.seek(to)?;
        Ok(self.position)
    }
}

impl<R: Read + Seek + Send + Sync> MediaSource for Source<R> {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.bytes)
    }
}
