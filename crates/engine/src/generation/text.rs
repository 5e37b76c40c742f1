//! Streaming detokenization: turns token bytes into text that is safe to show, with only whole UTF-8
//! characters and no part of a stop string.

use alloc::{string::String, vec::Vec};

pub struct TextStream {
    stops: Vec<String>,
    /// The start of a character whose last bytes are in a later token.
    partial: Vec<u8>,
    /// Text that may yet turn out to be the start of a stop string.
    held: String,
}

impl TextStream {
    /// No stop string may be empty.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, partial: Vec::new(), held: String::new() }
    }

    /// Appends to `out` whatever is now certain. Returns true at a stop string, which ends the stream.
    pub fn push(&mut self, bytes: &[u8], out: &mut String) -> bool {
        self.decode(bytes);
        if let Some(stop) = self.stops.iter().filter_map(|stop| self.held.find(stop.as_str())).min() {
            out.push_str(&self.held[..stop]);
            return true;
        }
        let could_start_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let certain =
            self.held.char_indices().map(|(at, _)| at).find(could_start_stop).unwrap_or(self.held.len());
        out.extend(self.held.drain(..certain));
        false
    }

    /// Releases held text. A character that the end cut short is dropped.
    pub fn finish(&mut self, out: &mut String) {
        out.push_str(&core::mem::take(&mut self.held));
    }

    fn decode(&mut self, bytes: &[u8]) {
        self.partial.extend_from_slice(bytes);
        let mut unfinished = 0;
        let mut chunks = self.partial.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.held.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    unfinished = chunk.invalid().len()
                }
                Err(_) => self.held.push(char::REPLACEMENT_CHARACTER),
            }
        }
        self.partial.drain(..self.partial.len() - unfinished);
    }
}
