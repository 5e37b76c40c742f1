//! The file format of a saved KV cache. A slot is one KV page or one recurrent state, in the back end's own
//! layout.
//!
//! The file has three parts. The index and the footer are little-endian 64-bit words.
//!
//! 1. Data: the bytes of each slot.
//! 2. Index: the model's fingerprint, the number of tokens, the tokens, and a size and a checksum for each
//!    slot.
//! 3. Footer: the number of words in the index, its checksum, the version and [`MAGIC`].
//!
//! The index comes last, so that saving a longer prompt writes only the new slots and a new index.

use minnow_engine::{Result, Token, ensure, error, kv_cache::PAGE_TOKENS};
use xxhash_rust::xxh3::xxh3_64;

const VERSION: u64 = 1;
const MAGIC: u64 = u64::from_le_bytes(*b"MINNOWKV");
const FOOTER_WORDS: u64 = 4;
const MAX_INDEX_WORDS: u64 = 1 << 22;

/// A file that the host has opened.
pub trait Storage {
    fn size(&mut self) -> Result<u64>;
    /// Fails unless it can fill `bytes`.
    fn read(&mut self, offset: u64, bytes: &mut [u8]) -> Result<()>;
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()>;
    fn truncate(&mut self, size: u64) -> Result<()>;
}

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn hash_words(words: &[u64]) -> u64 {
    xxh3_64(&to_bytes(words))
}

/// Whether a file is empty, or ends as a saved cache of any version does.
pub fn is_cache_file(storage: &mut dyn Storage) -> Result<bool> {
    let mut ending = [0; 8];
    match storage.size()? {
        0 => Ok(true),
        1..8 => Ok(false),
        size => storage.read(size - 8, &mut ending).map(|()| ending == MAGIC.to_le_bytes()),
    }
}

pub struct CacheFile {
    storage: Box<dyn Storage>,
    pub fingerprint: u64,
    /// The tokens whose KV cache is saved, always a whole number of pages.
    pub tokens: Vec<Token>,
    /// The size and the checksum of each slot.
    slots: Vec<[u64; 2]>,
}

impl CacheFile {
    /// A file of another version, or with a damaged index, counts as empty.
    pub fn open(storage: Box<dyn Storage>) -> Self {
        let mut file = Self { storage, fingerprint: 0, tokens: Vec::new(), slots: Vec::new() };
        (file.fingerprint, file.tokens, file.slots) = file.read_index().unwrap_or_default();
        file
    }

    fn words_before(&mut self, end: u64, count: u64) -> Option<Vec<u64>> {
        let start = end.checked_sub(8 * count)?;
        let mut bytes = vec![0; 8 * count as usize];
        self.storage.read(start, &mut bytes).ok()?;
        Some(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }

    fn read_index(&mut self) -> Option<(u64, Vec<Token>, Vec<[u64; 2]>)> {
        let size = self.storage.size().ok()?;
        let [words @ ..=MAX_INDEX_WORDS, checksum, VERSION, MAGIC] =
            self.words_before(size, FOOTER_WORDS)?[..]
        else {
            return None;
        };
        let index = self
            .words_before(size - 8 * FOOTER_WORDS, words)
            .filter(|index| hash_words(index) == checksum)?;
        let (&[fingerprint, count], rest) = index.split_first_chunk()?;
        let (tokens, slots) = rest.split_at_checked(count.try_into().ok()?)?;
        let slots = slots.as_chunks::<2>().0;
        let data = slots.iter().try_fold(0u64, |sum, slot| sum.checked_add(slot[0]))?;
        let has_whole_pages =
            tokens.len().is_multiple_of(PAGE_TOKENS) && slots.len() >= tokens.len() / PAGE_TOKENS;
        (has_whole_pages && data == size - 8 * (FOOTER_WORDS + words))
            .then(|| (fingerprint, tokens.iter().map(|&token| token as Token).collect(), slots.to_vec()))
    }

    fn slot_offset(&self, slot: usize) -> u64 {
        self.slots[..slot].iter().map(|slot| slot[0]).sum()
    }

    pub fn read(&mut self, slot: usize, bytes: &mut Vec<u8>) -> Result<()> {
        let damaged = || error!(Integrity, "the saved KV cache is damaged");
        let &[size, checksum] = self.slots.get(slot).ok_or_else(damaged)?;
        let size = usize::try_from(size).map_err(|_| damaged())?;
        bytes.try_reserve_exact(size.saturating_sub(bytes.len())).map_err(|_| damaged())?;
        bytes.resize(size, 0);
        self.storage.read(self.slot_offset(slot), bytes)?;
        ensure!(xxh3_64(bytes) == checksum, Integrity, "{}", damaged());
        Ok(())
    }

    /// Truncates the file to its first `slots` slots. It counts as empty until [`finish`](Self::finish)
    /// writes the index.
    pub fn rewrite(&mut self, fingerprint: u64, tokens: &[Token], slots: usize) -> Result<()> {
        self.fingerprint = fingerprint;
        self.tokens = tokens.to_vec();
        self.slots.truncate(slots);
        self.storage.truncate(self.slot_offset(slots))
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.storage.write(self.slot_offset(self.slots.len()), bytes)?;
        self.slots.push([bytes.len() as u64, xxh3_64(bytes)]);
        Ok(())
    }

    pub fn finish(&mut self) -> Result<()> {
        let mut words = vec![self.fingerprint, self.tokens.len() as u64];
        words.extend(self.tokens.iter().map(|&token| u64::from(token)).chain(self.slots.concat()));
        words.extend([words.len() as u64, hash_words(&words), VERSION, MAGIC]);
        self.storage.write(self.slot_offset(self.slots.len()), &to_bytes(&words))
    }
}
