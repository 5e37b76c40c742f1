//! The download cache on disk.
//!
//! A file is `downloads-v1/NAME`, as it was served, where `NAME` is a hash of its cache key. `NAME.sums` has a line of
//! JSON, and then a line with the XXH3 checksum of each 1 MiB block. During a download the two are `NAME.part` and
//! `NAME.part.sums`. Neither is synced until the end, so after a crash a block is kept only if it matches its checksum.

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
    files::{hex, io_error, write_atomically},
    lock::Lock,
};

const VERSION: u64 = 1;
const BLOCK_BYTES: usize = 1 << 20;
/// An unfinished download is kept this long.
const RESUME_WITHIN: Duration = Duration::from_secs(7 * 24 * 3600);

/// An environment variable as a path, unless it is unset or empty.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

const DOWNLOADS: &str = "downloads-v1";

/// A folder of this name in the cache folder.
fn folder(name: &str) -> Result<PathBuf> {
    let system = || {
        path_variable("XDG_CACHE_HOME")
            .or(path_variable("LOCALAPPDATA"))
            .or(env::home_dir().map(|home| home.join(".cache")))
    };
    let Some(root) = path_variable("MINNOW_CACHE").or_else(|| Some(system()?.join("minnow"))) else {
        bail!(InvalidArgument, "there is no cache folder for downloads; set MINNOW_CACHE");
    };
    let folder = root.join(name);
    fs::create_dir_all(&folder).map_err(io_error("create", &folder))?;
    Ok(folder)
}

/// Where the file with this key is, or would be, in one of the cache's folders.
pub fn cache_path(folder_name: &str, key: &str) -> Result<PathBuf> {
    Ok(folder(folder_name)?.join(hex(&Sha256::digest(key)[..16])))
}

/// The same for a download.
pub fn path_of(key: &str) -> Result<PathBuf> {
    cache_path(DOWNLOADS, key)
}

fn sums_path(data: &Path) -> PathBuf {
    data.with_added_extension("sums")
}

pub fn part_path(data: &Path) -> PathBuf {
    data.with_added_extension("part")
}

/// Moves a file, and its checksums if it has any.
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

/// Keeps other processes from downloading this file until the result is dropped.
pub fn lock(data: &Path, display_url: &str) -> Result<Lock> {
    let path = data.with_added_extension("lock");
    let file = File::create(&path).map_err(io_error("create", &path))?;
    Lock::acquire(file, &path, &format!("the download of {display_url}"))
}

/// Deletes partial downloads and lock files that are older than `RESUME_WITHIN`.
pub fn remove_stale_parts() -> Result<()> {
    for entry in fs::read_dir(folder(DOWNLOADS)?).into_iter().flatten().flatten() {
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

/// The contents of a `.sums` file.
#[derive(Default)]
struct Checksums {
    /// Identifies this version of the file: its digest, `ETag` or `Last-Modified`.
    validator: Option<String>,
    blocks: Vec<u64>,
}

impl Checksums {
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
pub fn for_each_block(path: &Path, mut visit: impl FnMut(&[u8])) -> Result<()> {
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
    for_each_block(path, |block| sums.push(xxh3_64(block))).map(|()| sums)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CacheState {
    Intact,
    Damaged,
    /// There is no file, or it has another digest.
    Absent,
}

/// Reads the whole file and compares it with its checksums and `digest`. Writes the checksums if there are none yet.
pub fn check(data: &Path, digest: Option<&Digest>) -> Result<CacheState> {
    if !data.is_file() {
        return Ok(CacheState::Absent);
    }
    let blocks = block_sums(data)?;
    let recorded = Checksums::read(data);
    let validator = digest.map(Digest::to_string);
    match recorded {
        Some(recorded) if recorded.blocks != blocks => return Ok(CacheState::Damaged),
        Some(recorded) if digest.is_none() || recorded.validator == validator => {
            return Ok(CacheState::Intact);
        }
        _ => {}
    }
    if let Some(digest) = digest
        && digest.of_file(data)? != *digest
    {
        return Ok(CacheState::Absent);
    }
    // The error is ignored, so that a read-only cache still works.
    drop(write_atomically(&sums_path(data), Checksums { validator, blocks }.to_text().as_bytes()));
    Ok(CacheState::Intact)
}

/// A file while it is being downloaded.
pub struct PartialFile {
    pub path: PathBuf,
    pub length: u64,
    /// Identifies the version of the file that the bytes came from.
    pub validator: Option<String>,
    data: File,
    sums: File,
    /// The running checksum of the last, incomplete block.
    hasher: Xxh3,
}

impl PartialFile {
    /// Keeps the blocks that an earlier download left, up to the first that is damaged or incomplete.
    pub fn open(path: PathBuf) -> Result<Self> {
        let open = |path: &Path| {
            File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)
                .map_err(io_error("write", path))
        };
        let data = open(&path)?;
        let mut kept = Checksums::read(&path).unwrap_or_default();
        let found = block_sums(&path)?;
        // The last block is always fetched again, so that the range to request is never empty.
        let earlier = found.iter().take(found.len().saturating_sub(1));
        kept.blocks.truncate(earlier.zip(&kept.blocks).take_while(|(found, sum)| found == sum).count());
        let sums = open(&sums_path(&path))?;
        let mut part = Self { path, length: 0, validator: None, data, sums, hasher: Xxh3::new() };
        part.truncate_to(kept).map(|()| part)
    }

    /// Truncates both files to the blocks in `kept`.
    fn truncate_to(&mut self, kept: Checksums) -> Result<()> {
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
        self.truncate_to(Checksums { validator, blocks: Vec::new() })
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

    /// Syncs both files, and moves them to their final names at `data`.
    pub fn finish(mut self, data: &Path) -> Result<()> {
        if !self.length.is_multiple_of(BLOCK_BYTES as u64) {
            self.end_block()?;
        }
        self.data.sync_all().and_then(|()| self.sums.sync_all()).map_err(io_error("write", &self.path))?;
        rename(&self.path, data)
    }
}
