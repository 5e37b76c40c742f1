//! An incremental parser of GGUF headers. It takes pieces of any size, and checks every count before
//! allocating for it.

use alloc::{string::String, vec::Vec};
use core::{mem, ops::Range};

use super::{ALIGNMENT, Array, Header, TensorInfo, Value, ValueType};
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
    /// Keys and tensors still to come, once the preamble is read.
    remaining: Option<(u64, u64)>,
    header: Header,
}

impl HeaderReader {
    pub fn new(file_bytes: u64) -> Self {
        Self { file_bytes, pending: Vec::new(), parsed: 0, remaining: None, header: Header::default() }
    }

    /// An unfinished entry is parsed again from its start, so reads double to keep the total linear.
    pub fn wanted(&self) -> Range<u64> {
        let start = self.parsed + self.pending.len() as u64;
        start..self.file_bytes.min(start + FIRST_READ.max(self.pending.len() as u64))
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Result<Option<Header>> {
        self.pending.extend_from_slice(bytes);
        let pending = mem::take(&mut self.pending);
        let mut cursor = Cursor { rest: &pending, at: self.parsed, file_bytes: self.file_bytes };
        while self.remaining != Some((0, 0)) {
            let unparsed = cursor.rest;
            match self.read_entry(&mut cursor) {
                Ok(()) => self.parsed = cursor.at,
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::NeedsMore) => {
                    self.pending = unparsed.to_vec();
                    return Ok(None);
                }
            }
        }
        self.place_tensors()?;
        Ok(Some(mem::take(&mut self.header)))
    }

    fn read_entry(&mut self, cursor: &mut Cursor) -> Parsed<()> {
        self.remaining = Some(match self.remaining {
            None => cursor.preamble()?,
            Some((0, tensors)) => {
                self.header.tensors.push(cursor.tensor()?);
                (0, tensors - 1)
            }
            Some((keys, tensors)) => {
                let key = cursor.name()?;
                let value = cursor.value()?;
                if self.header.metadata.0.insert(key.clone(), value).is_some() {
                    return Err(error!(CorruptModel, "metadata {key} appears twice").into());
                }
                (keys - 1, tensors)
            }
        });
        Ok(())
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

enum Stop {
    NeedsMore,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

type Parsed<T> = core::result::Result<T, Stop>;

struct Cursor<'a> {
    rest: &'a [u8],
    at: u64,
    file_bytes: u64,
}

impl<'a> Cursor<'a> {
    /// Refuses a count before anything is allocated for it.
    fn check_room(&self, count: u64, bytes_each: usize) -> Result<()> {
        let end = self.at.saturating_add(count.saturating_mul(bytes_each as u64));
        ensure!(
            end <= self.file_bytes,
            CorruptModel,
            "the file is truncated or damaged: at byte {} its header needs more than the {} bytes it has; \
             download it again",
            self.at,
            self.file_bytes
        );
        ensure!(end <= MAX_HEADER_BYTES, CorruptModel, "the header is larger than the limit of 128 MiB");
        Ok(())
    }

    fn take(&mut self, count: u64) -> Parsed<&'a [u8]> {
        self.check_room(count, 1)?;
        let (taken, rest) = self.rest.split_at_checked(count as usize).ok_or(Stop::NeedsMore)?;
        self.rest = rest;
        self.at += count;
        Ok(taken)
    }

    fn fixed<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let bytes = self.take(N as u64)?;
        Ok(core::array::from_fn(|i| bytes[i]))
    }

    fn u32(&mut self) -> Parsed<u32> {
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

    fn preamble(&mut self) -> Parsed<(u64, u64)> {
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
        Ok((keys, tensors))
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
