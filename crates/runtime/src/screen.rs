//! Refuses a download by its first bytes, before the rest is fetched.

use minnow_engine::{Result, arch, gguf::HeaderReader};

pub struct Screen {
    /// Gone once the header has passed.
    reader: Option<HeaderReader>,
    gathered: Vec<u8>,
}

impl Default for Screen {
    fn default() -> Self {
        // A server need not say the size. Loading checks it later.
        Self { reader: Some(HeaderReader::new(u64::MAX)), gathered: Vec::new() }
    }
}

impl Screen {
    /// Takes the file's next bytes. Returns whether it needs more.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<bool> {
        let Some(reader) = &mut self.reader else { return Ok(false) };
        self.gathered.extend_from_slice(bytes);
        let wanted = reader.wanted();
        if (self.gathered.len() as u64) < wanted.end - wanted.start {
            return Ok(true);
        }
        let Some(header) = reader.feed(&std::mem::take(&mut self.gathered))? else { return Ok(true) };
        self.reader = None;
        // Only the first shard names the architecture.
        header.metadata.string("general.architecture")?.map(arch::named).transpose()?;
        Ok(false)
    }
}
