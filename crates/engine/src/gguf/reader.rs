//! An incremental parser of GGUF headers. It takes pieces of any size, and checks every count before
//! allocating for it. It passes a file of whisper.cpp's to [`ggml`].

use alloc::{string::String, vec::Vec};
use core::{mem, ops::Range};

use super::{ALIGNMENT, Array, Header, TensorInfo, Value, ValueType, ggml};
use crate::{Error, Result, bail, ensure, error, format::TensorType};

/// The largest real headers, with 262,000 tokens, take 16 MB.
pub const MAX_HEADER_BYTES: u64 = 128 << 20;
pub const MAX_TENSORS: u64 = 65_536;
const MAX_KEYS: u64 = 65_536;
const MAX_NAME_BYTES: u64 = 1024;
const MAX_DIMENSIONS: u32 = 4;
const FIRST_READ: u64 = 256 << 10;

/// The caller does the I/O: it fetches [`wanted`](Self::wanted), or any prefix of it, and calls
/// [`feed`](Self::feed) until that gives the header.
pub struct HeaderReader {
    file_bytes: u64,
    /// Bytes that are fed and not yet parsed, and where they start in the file.
    pending: Vec<u8>,
    parsed: u64,
    remaining: Remaining,
    header: Header,
}

/// The entries that are still to come.
#[derive(Clone, Copy)]
enum Remaining {
    All,
    Gguf {
        keys: u64,
        tensors: u64,
    },
    /// Their descriptions lie between their data, all through the file.
    Ggml {
        tensors: usize,
    },
}

impl HeaderReader {
    /// The size of a file that is still on a server. Then only consecutive bytes from its start are wanted, so the
    /// tensors of a file of whisper.cpp's are those that its hyperparameters imply. They tell what a load would need,
    /// but not where to read.
    pub const UNKNOWN_SIZE: u64 = u64::MAX;

    pub fn new(file_bytes: u64) -> Self {
        Self {
            file_bytes,
            pending: Vec::new(),
            parsed: 0,
            remaining: Remaining::All,
            header: Header::default(),
        }
    }

    /// An unfinished entry is parsed again from its start, so reads double to keep the total linear.
    pub fn wanted(&self) -> Range<u64> {
        let start = self.parsed + self.pending.len() as u64;
        let bytes = match self.remaining {
            Remaining::Ggml { .. } => ggml::DESCRIPTION_BYTES,
            _ => FIRST_READ.max(self.pending.len() as u64),
        };
        start..self.file_bytes.min(start.saturating_add(bytes))
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Result<Option<Header>> {
        self.pending.extend_from_slice(bytes);
        let pending = mem::take(&mut self.pending);
        let mut cursor =
            Cursor { rest: &pending, at: self.parsed, file_bytes: self.file_bytes, limit: MAX_HEADER_BYTES };
        loop {
            let unparsed = cursor.rest;
            match self.read_entry(&mut cursor) {
                Ok(Some(remaining)) => (self.remaining, self.parsed) = (remaining, cursor.at),
                Ok(None) => return Ok(Some(mem::take(&mut self.header))),
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::NeedsMore) => {
                    self.pending = unparsed.to_vec();
                    return Ok(None);
                }
            }
        }
    }

    /// Returns what remains after the entry, or `None` if the header is whole.
    fn read_entry(&mut self, cursor: &mut Cursor) -> Parsed<Option<Remaining>> {
        Ok(Some(match self.remaining {
            Remaining::All if cursor.rest.starts_with(ggml::MAGIC) => {
                self.header = ggml::read_start(cursor)?;
                if self.file_bytes == Self::UNKNOWN_SIZE {
                    return Ok(None);
                }
                Remaining::Ggml { tensors: mem::take(&mut self.header.tensors).len() }
            }
            Remaining::Ggml { tensors: 0 } if cursor.at == self.file_bytes => return Ok(None),
            Remaining::Ggml { tensors: 0 } => {
                return Err(
                    error!(CorruptModel, "the file goes on after the last of Whisper's tensors").into()
                );
            }
            Remaining::Ggml { tensors } => {
                cursor.limit = u64::MAX;
                self.header.tensors.push(ggml::read_tensor(cursor)?);
                Remaining::Ggml { tensors: tensors - 1 }
            }
            Remaining::All => cursor.preamble()?,
            Remaining::Gguf { keys: 0, tensors: 0 } => return Ok(self.place_tensors().map(|()| None)?),
            Remaining::Gguf { keys: 0, tensors } => {
                self.header.tensors.push(cursor.tensor()?);
                Remaining::Gguf { keys: 0, tensors: tensors - 1 }
            }
            Remaining::Gguf { keys, tensors } => {
                let key = cursor.name()?;
                let value = cursor.value()?;
                if self.header.metadata.0.insert(key.clone(), value).is_some() {
                    return Err(error!(CorruptModel, "metadata {key} appears twice").into());
                }
                Remaining::Gguf { keys: keys - 1, tensors }
            }
        }))
    }

    /// Makes offsets absolute, and checks that every tensor has bytes of its own inside the file.
    fn place_tensors(&mut self) -> Result<()> {
        let alignment =
            self.header.metadata.int("general.alignment")?.map_or(ALIGNMENT, |bytes| bytes as u64);
        ensure!(alignment.is_power_of_two(), CorruptModel, "the alignment {alignment} is not a power of two");
        let data_start = self.parsed.next_multiple_of(alignment);
        self.header.tensors.sort_unstable_by_key(|tensor| tensor.offset);
        let mut end = data_start;
        for tensor in &mut self.header.tensors {
            let name = &tensor.name;
            ensure!(tensor.offset.is_multiple_of(alignment), CorruptModel, "tensor {name} is not aligned");
            tensor.offset = tensor.offset.saturating_add(data_start);
            ensure!(tensor.offset >= end, CorruptModel, "tensor {name} overlaps another");
            end = tensor.offset.saturating_add(tensor.bytes);
        }
        ensure!(
            self.header.tensors.is_empty() || end <= self.file_bytes,
            CorruptModel,
            "the file is truncated: it has {} bytes and its tensors need {end}; download it again",
            self.file_bytes
        );
        Ok(())
    }
}

/// Reads the header of a file that is already in memory.
pub fn read_header(file: &[u8]) -> Result<Header> {
    let mut reader = HeaderReader::new(file.len() as u64);
    loop {
        let wanted = reader.wanted();
        if let Some(header) = reader.feed(&file[wanted.start as usize..wanted.end as usize])? {
            return Ok(header);
        }
    }
}

pub(super) enum Stop {
    NeedsMore,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) type Parsed<T> = core::result::Result<T, Stop>;

pub(super) struct Cursor<'a> {
    rest: &'a [u8],
    pub at: u64,
    file_bytes: u64,
    /// Where in the file the header must end.
    limit: u64,
}

impl<'a> Cursor<'a> {
    /// Refuses a count before anything is allocated for it.
    pub fn check_room(&self, count: u64, bytes_each: usize) -> Result<()> {
        let end = self.at.saturating_add(count.saturating_mul(bytes_each as u64));
        ensure!(
            end <= self.file_bytes,
            CorruptModel,
            "the file is truncated or damaged: at byte {} its header needs more than the {} bytes it has; \
             download it again",
            self.at,
            self.file_bytes
        );
        ensure!(end <= self.limit, CorruptModel, "the header is larger than the limit of 128 MiB");
        Ok(())
    }

    pub fn take(&mut self, count: u64) -> Parsed<&'a [u8]> {
        self.check_room(count, 1)?;
        let (taken, rest) = self.rest.split_at_checked(count as usize).ok_or(Stop::NeedsMore)?;
        self.rest = rest;
        self.at += count;
        Ok(taken)
    }

    /// Moves past bytes that need not have been fed.
    pub fn skip(&mut self, count: u64) -> Result<()> {
        self.check_room(count, 1)?;
        self.rest = &self.rest[count.min(self.rest.len() as u64) as usize..];
        self.at += count;
        Ok(())
    }

    fn fixed<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let bytes = self.take(N as u64)?;
        Ok(core::array::from_fn(|i| bytes[i]))
    }

    pub fn u32(&mut self) -> Parsed<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Parsed<&'a [u8]> {
        let bytes = self.u64()?;
        self.take(bytes)
    }

    fn name(&mut self) -> Parsed<String> {
        let bytes = self.u64()?;
        if bytes > MAX_NAME_BYTES {
            return Err(
                error!(CorruptModel, "the name at byte {} claims to be {bytes} bytes long", self.at).into()
            );
        }
        Ok(String::from_utf8_lossy(self.take(bytes)?).into_owned())
    }

    fn preamble(&mut self) -> Parsed<Remaining> {
        if (self.rest.len() as u64) < self.file_bytes.min(SNIFFED_BYTES) {
            return Err(Stop::NeedsMore);
        }
        check_magic(self.rest)?;
        self.take(4)?;
        check_version(self.u32()?)?;
        let tensors = self.u64()?;
        let keys = self.u64()?;
        if tensors > MAX_TENSORS || keys > MAX_KEYS {
            let error =
                error!(CorruptModel, "the header claims {tensors} tensors and {keys} keys; it is damaged");
            return Err(error.into());
        }
        self.check_room(tensors * 24 + keys * 13, 1)?;
        Ok(Remaining::Gguf { keys, tensors })
    }

    fn value_type(&mut self) -> Parsed<ValueType> {
        let id = self.u32()?;
        Ok(ValueType::from_id(id).ok_or_else(|| error!(CorruptModel, "unknown metadata type {id}"))?)
    }

    fn value(&mut self) -> Parsed<Value> {
        Ok(match self.value_type()? {
            ValueType::Array => Value::Array(self.array()?),
            ValueType::String => Value::decode(ValueType::String, self.string()?),
            scalar => Value::decode(scalar, self.take(scalar.min_bytes() as u64)?),
        })
    }

    fn array(&mut self) -> Parsed<Array> {
        let kind = self.value_type()?;
        let count = self.u64()?;
        self.check_room(count, kind.min_bytes())?;
        let mut array = Array { kind, bytes: Vec::new(), ends: Vec::new() };
        match kind {
            ValueType::Array => return Err(error!(UnsupportedModel, "the metadata has nested lists").into()),
            ValueType::String => {
                for _ in 0..count {
                    array.push_string(self.string()?);
                }
            }
            _ => array.bytes = self.take(count * kind.min_bytes() as u64)?.to_vec(),
        }
        Ok(array)
    }

    fn tensor(&mut self) -> Parsed<TensorInfo> {
        let name = self.name()?;
        let dimensions = self.u32()?;
        if dimensions > MAX_DIMENSIONS {
            return Err(error!(CorruptModel, "tensor {name} claims {dimensions} dimensions").into());
        }
        let shape = (0..dimensions).map(|_| self.u64()).collect::<Parsed<_>>()?;
        let kind = TensorType::from_id(self.u32()?).map_err(|error| error.within(&name))?;
        Ok(TensorInfo { offset: self.u64()?, ..TensorInfo::new(name, shape, kind)? })
    }
}

/// Enough of a file to say what it is, when it is not GGUF.
const SNIFFED_BYTES: u64 = 64;

fn check_magic(start: &[u8]) -> Result<()> {
    if start.starts_with(b"GGUF") {
        return Ok(());
    }
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
    let found = match text {
        _ if start.is_empty() => "it is empty",
        [b'<', ..] => "it is an HTML page; check that the address leads to the file itself",
        [b'{', ..] => "it is JSON, perhaps an error from the server",
        [0x1f, 0x8b, ..] => "it is compressed with gzip; unpack it first",
        [b't', b'j', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] | [b'a', b'l', b'g', b'g', ..] => {
            "it is in a format that llama.cpp had before GGUF; convert the model again"
        }
        _ if text.starts_with(b"version https://git-lfs") => "it is a Git LFS pointer; fetch the file itself",
        _ if start.get(8) == Some(&b'{') => "it looks like safetensors; convert it with `minnow convert`",
        _ => "it does not start with \"GGUF\"",
    };
    bail!(NotGguf, "this is not a GGUF file: {found}")
}

fn check_version(version: u32) -> Result<()> {
    match (version, version.swap_bytes()) {
        (2 | 3, _) => Ok(()),
        (_, 2 | 3) => bail!(UnsupportedModel, "the file is big-endian; use its little-endian form"),
        _ => bail!(UnsupportedModel, "GGUF version {version} is not supported; versions 2 and 3 are"),
    }
}
