//! Downloads on the disk.
//!
//! A file is `downloads-v1/NAME`, as it was served, where `NAME` comes from its key. `NAME.sums` has a line of JSON, and
//! then the XXH3 of each mebibyte. Until it is whole the two are `NAME.part` and `NAME.part.sums`. Nothing is flushed on
//! the way, so a block counts only if it still matches its line.

use std::{
    env,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use minnow_engine::{Result, bail};
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::Digest;
use crate::{
    files::{hex, io_error, write_whole},
    lock::Lock,
};

const VERSION: u64 = 1;
const BLOCK_BYTES: usize = 1 << 20;
/// An unfinished download is kept this long.
const RESUME_WITHIN: Duration = Duration::from_secs(7 * 24 * 3600);

pub fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn folder() -> Result<PathBuf> {
    let system = || {
        path_variable("XDG_CACHE_HOME")
            .or(path_variable("LOCALAPPDATA"))
            .or(env::home_dir().map(|home| home.join(".cache")))
    };
    let Some(root) = path_variable("MINNOW_CACHE").or_else(|| Some(system()?.join("minnow"))) else {
        bail!(InvalidArgument, "there is no cache folder for downloads; set MINNOW_CACHE");
    };
    let folder = root.join("downloads-v1");
    fs::create_dir_all(&folder).map_err(io_error("create", &folder))?;
    Ok(folder)
}

/// Where the file with this key is, or would be.
pub fn path_of(key: &str) -> Result<PathBuf> {
    Ok(folder()?.join(hex(&Sha256::digest(key)[..16])))
}

fn sums_path(data: &Path) -> PathBuf {
    data.with_added_extension("sums")
}

pub fn part_path(data: &Path) -> PathBuf {
    data.with_added_extension("part")
}

/// Moves a file with its checksums, which it may lack.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    drop(fs::remove_file(sums_path(to)));
    fs::rename(from, to).map_err(io_error("write", to))?;
    drop(fs::rename(sums_path(from), sums_path(to)));
    Ok(())
}

pub fn remove(data: &Path) {
    drop(fs::remove_file(data));
    drop(fs::remove_file(sums_path(data)));
}

/// No other process downloads this file while the result lives.
pub fn lock(data: &Path, shown: &str) -> Result<Lock> {
    let path = data.with_added_extension("lock");
    let file = File::create(&path).map_err(io_error("create", &path))?;
    Lock::acquire(file, &path, &format!("the download of {shown}"))
}

/// Removes what downloads left behind and did not come back for.
pub fn sweep() -> Result<()> {
    for entry in fs::read_dir(folder()?).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let age =
            entry.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
        if [".part", ".part.sums", ".lock"].iter().any(|ending| name.ends_with(ending))
            && age > Some(RESUME_WITHIN)
        {
            drop(fs::remove_file(entry.path()));
        }
    }
    Ok(())
}

/// What a `.sums` file says.
#[derive(Default)]
struct Sums {
    /// What stood for this version of the file: its digest, its ETag or its date.
    validator: Option<String>,
    blocks: Vec<u64>,
}

impl Sums {
    fn read(data: &Path) -> Option<Self> {
        let text = fs::read_to_string(sums_path(data)).ok()?;
        let mut lines = text.lines();
        let head =
            serde_json::from_str::<Value>(lines.next()?).ok().filter(|head| head["version"] == VERSION)?;
        let blocks = lines.map_while(|line| u64::from_str_radix(line, 16).ok()).collect();
        Some(Self { validator: head["validator"].as_str().map(str::to_owned), blocks })
    }

    fn to_text(&self) -> String {
        let lines: String = self.blocks.iter().map(|sum| format!("{sum:x}\n")).collect();
        format!("{}\n{lines}", json!({ "version": VERSION, "validator": self.validator }))
    }
}

/// Calls `visit` on each block of a file.
pub fn scan(path: &Path, mut visit: impl FnMut(&[u8])) -> Result<()> {
    let failed = io_error("read", path);
    let file = File::open(path).map_err(&failed)?;
    let mut block = Vec::with_capacity(BLOCK_BYTES);
    while (&file).take(BLOCK_BYTES as u64).read_to_end(&mut block).map_err(&failed)? > 0 {
        visit(&block);
        block.clear();
    }
    Ok(())
}

fn block_sums(path: &Path) -> Result<Vec<u64>> {
    let mut sums = Vec::new();
    scan(path, |block| sums.push(xxh3_64(block))).map(|()| sums)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Sound,
    Damaged,
    /// There is no file, or it has another digest.
    Absent,
}

/// Reads the whole file. One that has no checksums yet gets them.
pub fn examine(data: &Path, digest: Option<&Digest>) -> Result<Condition> {
    if !data.is_file() {
        return Ok(Condition::Absent);
    }
    let (blocks, recorded) = (block_sums(data)?, Sums::read(data));
    let validator = digest.map(Digest::to_string);
    match recorded {
        Some(recorded) if recorded.blocks != blocks => return Ok(Condition::Damaged),
        Some(recorded) if digest.is_none() || recorded.validator == validator => return Ok(Condition::Sound),
        _ => {}
    }
    if let Some(digest) = digest
        && digest.of_file(data)? != *digest
    {
        return Ok(Condition::Absent);
    }
    // A folder that cannot be written is still of use.
    drop(write_whole(&sums_path(data), Sums { validator, blocks }.to_text().as_bytes()));
    Ok(Condition::Sound)
}

/// A file while it is being downloaded.
pub struct Part {
    pub path: PathBuf,
    pub length: u64,
    /// Of the version that the bytes came from.
    pub validator: Option<String>,
    data: File,
    sums: File,
    /// Of the block that is not yet full.
    hasher: Xxh3,
}

impl Part {
    /// With the blocks that an earlier download left, up to the first that is damaged or short.
    pub fn open(path: PathBuf) -> Result<Self> {
        let open = |path: &Path| {
            File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)
                .map_err(io_error("write", path))
        };
        let (data, mut kept) = (open(&path)?, Sums::read(&path).unwrap_or_default());
        let found = block_sums(&path)?;
        // The last is fetched again, so that there is always a range to ask for.
        let earlier = found.iter().take(found.len().saturating_sub(1));
        kept.blocks.truncate(earlier.zip(&kept.blocks).take_while(|(found, sum)| found == sum).count());
        let sums = open(&sums_path(&path))?;
        let mut part = Self { path, length: 0, validator: None, data, sums, hasher: Xxh3::new() };
        part.keep(kept).map(|()| part)
    }

    fn keep(&mut self, kept: Sums) -> Result<()> {
        self.length = (kept.blocks.len() * BLOCK_BYTES) as u64;
        self.hasher.reset();
        let text = kept.to_text();
        self.validator = kept.validator;
        let mut cut = || -> io::Result<()> {
            self.data.set_len(self.length)?;
            self.data.seek(SeekFrom::End(0))?;
            self.sums.rewind()?;
            self.sums.write_all(text.as_bytes())?;
            self.sums.set_len(text.len() as u64)
        };
        cut().map_err(io_error("write", &self.path))
    }

    pub fn restart(&mut self, validator: Option<String>) -> Result<()> {
        self.keep(Sums { validator, blocks: Vec::new() })
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.data.write_all(bytes).map_err(io_error("write", &self.path))?;
        while !bytes.is_empty() {
            let room = BLOCK_BYTES - (self.length % BLOCK_BYTES as u64) as usize;
            let (taken, rest) = bytes.split_at(room.min(bytes.len()));
            self.hasher.update(taken);
            self.length += taken.len() as u64;
            if taken.len() == room {
                self.end_block()?;
            }
            bytes = rest;
        }
        Ok(())
    }

    fn end_block(&mut self) -> Result<()> {
        let line = format!("{:x}\n", self.hasher.digest());
        self.hasher.reset();
        self.sums.write_all(line.as_bytes()).map_err(io_error("write", &self.path))
    }

    pub fn finish(mut self, data: &Path) -> Result<()> {
        if !self.length.is_multiple_of(BLOCK_BYTES as u64) {
            self.end_block()?;
        }
        self.data.sync_all().and_then(|()| self.sums.sync_all()).map_err(io_error("write", &self.path))?;
        rename(&self.path, data)
    }
}
