//! Validates the header while a file downloads, so that a wrong or unsupported file is rejected before
//! the rest is fetched.

use minnow_engine::{
    Result, arch,
    gguf::{Header, HeaderReader},
};

pub struct HeaderValidator {
    /// `None` once the header has been accepted.
    reader: Option<HeaderReader>,
    buffer: Vec<u8>,
    /// Once it has been accepted.
    pub header: Option<Header>,
}

impl Default for HeaderValidator {
    fn default() -> Self {
        // A server need not say the size. Loading checks it later.
        Self { reader: Some(HeaderReader::new(HeaderReader::UNKNOWN_SIZE)), buffer: Vec::new(), header: None }
    }
}

impl HeaderValidator {
    /// Takes the file's next bytes. Returns whether it needs more.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<bool> {
        let Some(reader) = &mut self.reader else { return Ok(false) };
        self.buffer.extend_from_slice(bytes);
        let wanted = reader.wanted();
        if (self.buffer.len() as u64) < wanted.end - wanted.start {
            return Ok(true);
        }
        let Some(header) = reader.feed(&std::mem::take(&mut self.buffer))? else { return Ok(true) };
        self.reader = None;
        // Only the first shard names the architecture. A projector's is "clip", and is checked against its model.
        let architecture = header.metadata.string("general.architecture")?;
        architecture.filter(|&name| name != "clip").map(arch::named).transpose()?;
        self.header = Some(header);
        Ok(false)
    }
}
