//! Downloads files into the user's cache folder, with resumption, retries and digest checks.
//!
//! The `hf-hub` crate is not used because it checks no digests, and has its own cache layout.

mod digest;
mod http;
pub mod hub;
mod store;

use std::path::{Path, PathBuf};

use minnow_engine::{ErrorCode, Result, ensure};
use minnow_runtime::{
    HeaderValidator,
    urls::{without_secrets, without_signature},
};

pub use self::{
    digest::Digest,
    store::{cache_path, remove},
};
use self::{
    http::{Failure, Transfer, with_retries},
    store::{CacheState, PartialFile},
};
use crate::Progress;

/// A file to download.
pub struct RemoteFile {
    url: String,
    /// The cache key: its digest if the hub gives one, and otherwise its URL.
    key: String,
    /// The keys that release 0.1.0 may have cached it under.
    legacy_keys: Vec<String>,
    size: Option<u64>,
    digest: Option<Digest>,
    /// Whether to validate the GGUF header as it arrives, so that an unsupported model fails early.
    is_gguf: bool,
}

impl RemoteFile {
    pub fn gguf(url: &str, digest: Option<Digest>) -> Self {
        let legacy_keys = vec![url.to_owned()];
        Self { url: url.into(), key: without_signature(url), legacy_keys, size: None, digest, is_gguf: true }
    }

    /// The path of a cached copy, which may be damaged.
    fn stored_path(&self) -> Option<PathBuf> {
        let mut paths =
            [&self.key].into_iter().chain(&self.legacy_keys).filter_map(|key| store::path_of(key).ok());
        paths.find(|path| path.is_file())
    }

    /// Returns the path of an intact cached copy, and downloads one if there is none.
    pub fn fetch(&self, progress: Progress) -> Result<PathBuf> {
        self.try_fetch(progress).map_err(|failure| failure.error)
    }

    fn try_fetch(&self, progress: Progress) -> std::result::Result<PathBuf, Failure> {
        let path = store::path_of(&self.key)?;
        let display_url = without_secrets(&self.url);
        let check = |path: &Path| store::check(path, self.digest.as_ref());
        if check(&path)? == CacheState::Intact {
            return Ok(path);
        }
        let _lock = store::lock(&path, &display_url)?;
        // Another process may have fetched it meanwhile.
        let state = check(&path)?;
        match state {
            CacheState::Intact => return Ok(path),
            // Its intact blocks need not be fetched again.
            CacheState::Damaged => store::rename(&path, &store::part_path(&path))?,
            CacheState::Absent => {
                for key in self.legacy_keys.iter().filter(|key| **key != self.key) {
                    let legacy_path = store::path_of(key)?;
                    if check(&legacy_path)? == CacheState::Intact {
                        store::rename(&legacy_path, &path)?;
                        return Ok(path);
                    }
                }
            }
        }
        store::remove_stale_parts()?;
        self.download(&path, progress).map(|()| path).map_err(|mut failure| {
            if state == CacheState::Damaged {
                failure.error = failure.error.within("the stored copy is damaged");
            }
            failure
        })
    }

    fn download(&self, path: &Path, progress: Progress) -> std::result::Result<(), Failure> {
        let mut part = PartialFile::open(store::part_path(path))?;
        let outcome = with_retries(|reached| self.resume(&mut part, reached, progress)).and_then(|()| {
            let verify = |digest: &Digest| digest.verify(&part.path, &without_secrets(&self.url));
            Ok(self.digest.iter().try_for_each(verify)?)
        });
        let Err(failure) = outcome else { return Ok(part.finish(path)?) };
        // After a network or HTTP error the partial file is kept, so that the next run resumes it.
        if part.length == 0 || !matches!(failure.error.code, ErrorCode::Network | ErrorCode::Http) {
            store::remove(&part.path);
        }
        Err(failure)
    }

    /// Fetches the rest of `part`, or all of it again if the server's file is not the one that it came from.
    fn resume(
        &self,
        part: &mut PartialFile,
        reached: &mut u64,
        progress: Progress,
    ) -> std::result::Result<(), Failure> {
        let digest = self.digest.as_ref().map(Digest::to_string);
        // Resuming needs a validator. Without one, parts of two versions of the file could be joined.
        let can_resume = part.validator.is_some() && (digest.is_none() || digest == part.validator);
        let mut transfer = Transfer::open(&self.url, if can_resume { part.length } else { 0 })?;
        let validator_of = |transfer: &Transfer| digest.clone().or(transfer.validator.clone());
        if transfer.start > 0 && (transfer.start != part.length || validator_of(&transfer) != part.validator)
        {
            transfer = Transfer::open(&self.url, 0)?;
        }
        let mut header_check = None;
        if transfer.start == 0 {
            part.restart(validator_of(&transfer))?;
            header_check = self.is_gguf.then(HeaderValidator::default);
        }
        let display_url = without_secrets(&self.url);
        let label = format!("Downloading {}", display_url.rsplit('/').next().unwrap_or_default());
        let total = self.size.or(transfer.size).unwrap_or(0);
        transfer.read(|chunk| {
            if let Some(header_check) = &mut header_check {
                header_check.feed(chunk).map_err(|error| error.within(&display_url))?;
            }
            part.append(chunk)?;
            ensure!(
                self.size.is_none_or(|size| part.length <= size),
                Integrity,
                "{display_url} is longer than the {total} bytes that it should be"
            );
            *reached = part.length;
            progress(&label, part.length, total);
            Ok(())
        })
    }
}

/// The expected digest of each of `count` shards. `sha256` must be empty, or have one for each.
pub fn shard_digests(sha256: &[String], count: usize) -> Result<impl Iterator<Item = Option<Digest>>> {
    ensure!(
        sha256.is_empty() || sha256.len() == count,
        InvalidArgument,
        "--sha256 gives {} digest(s), but the model has {count} file(s)",
        sha256.len()
    );
    Ok((0..count).map(|index| sha256.get(index).cloned().map(Digest::Sha256)))
}
