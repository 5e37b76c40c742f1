//! Fetches files once, into the user's cache folder. A download resumes, is tried again, and is checked.
//!
//! The `hf-hub` crate does not serve: it checks no digests, and has a layout of its own.

mod digest;
mod http;
pub mod hub;
mod store;

use std::path::{Path, PathBuf};

use minnow_engine::{ErrorCode, Result, ensure};
use minnow_runtime::{
    Screen,
    urls::{without_secrets, without_signature},
};

pub use self::{digest::Digest, store::remove};
use self::{
    http::{Failure, Transfer, retrying},
    store::{Condition, Part},
};
use crate::Progress;

/// A file to fetch.
pub struct Remote {
    url: String,
    /// What it is stored under: its digest if the hub gives one, and otherwise its URL.
    key: String,
    /// What an earlier release may have stored it under.
    earlier_keys: Vec<String>,
    size: Option<u64>,
    digest: Option<Digest>,
    /// Whether to refuse it by its header, unless that is of a model that Minnow runs.
    is_gguf: bool,
}

impl Remote {
    pub fn gguf(url: &str, digest: Option<Digest>) -> Self {
        let earlier_keys = vec![url.to_owned()];
        Self { url: url.into(), key: without_signature(url), earlier_keys, size: None, digest, is_gguf: true }
    }

    /// Where it is stored, whatever its condition.
    fn stored_path(&self) -> Option<PathBuf> {
        let mut paths =
            [&self.key].into_iter().chain(&self.earlier_keys).filter_map(|key| store::path_of(key).ok());
        paths.find(|path| path.is_file())
    }

    /// Gives the path of a sound copy, and downloads one if there is none.
    pub fn fetch(&self, progress: Progress) -> Result<PathBuf> {
        self.try_fetch(progress).map_err(|failure| failure.error)
    }

    fn try_fetch(&self, progress: Progress) -> std::result::Result<PathBuf, Failure> {
        let (path, shown) = (store::path_of(&self.key)?, without_secrets(&self.url));
        let examine = |path: &Path| store::examine(path, self.digest.as_ref());
        if examine(&path)? == Condition::Sound {
            return Ok(path);
        }
        let _lock = store::lock(&path, &shown)?;
        // Another process may have fetched it meanwhile.
        let condition = examine(&path)?;
        match condition {
            Condition::Sound => return Ok(path),
            // Its sound blocks need not be fetched again.
            Condition::Damaged => store::rename(&path, &store::part_path(&path))?,
            Condition::Absent => {
                for key in self.earlier_keys.iter().filter(|key| **key != self.key) {
                    let earlier = store::path_of(key)?;
                    if examine(&earlier)? == Condition::Sound {
                        store::rename(&earlier, &path)?;
                        return Ok(path);
                    }
                }
            }
        }
        store::sweep()?;
        self.download(&path, progress).map(|()| path).map_err(|mut failure| {
            if condition == Condition::Damaged {
                failure.error = failure.error.within("the stored copy is damaged");
            }
            failure
        })
    }

    fn download(&self, path: &Path, progress: Progress) -> std::result::Result<(), Failure> {
        let mut part = Part::open(store::part_path(path))?;
        let outcome = retrying(|reached| self.resume(&mut part, reached, progress)).and_then(|()| {
            let verify = |digest: &Digest| digest.verify(&part.path, &without_secrets(&self.url));
            Ok(self.digest.iter().try_for_each(verify)?)
        });
        let Err(failure) = outcome else { return Ok(part.finish(path)?) };
        // After the server's failure, the next run goes on from here.
        if part.length == 0 || !matches!(failure.error.code, ErrorCode::Network | ErrorCode::Http) {
            store::remove(&part.path);
        }
        Err(failure)
    }

    /// Fetches the rest of `part`, or all of it again if the server's file is not the one that it came from.
    fn resume(
        &self,
        part: &mut Part,
        reached: &mut u64,
        progress: Progress,
    ) -> std::result::Result<(), Failure> {
        let digest = self.digest.as_ref().map(Digest::to_string);
        // With nothing to tell two versions apart, their halves could be joined.
        let is_known = part.validator.is_some() && (digest.is_none() || digest == part.validator);
        let mut transfer = Transfer::open(&self.url, if is_known { part.length } else { 0 })?;
        let validator_of = |transfer: &Transfer| digest.clone().or(transfer.validator.clone());
        if transfer.start > 0 && (transfer.start != part.length || validator_of(&transfer) != part.validator)
        {
            transfer = Transfer::open(&self.url, 0)?;
        }
        let mut screen = None;
        if transfer.start == 0 {
            part.restart(validator_of(&transfer))?;
            screen = self.is_gguf.then(Screen::default);
        }
        let shown = without_secrets(&self.url);
        let label = format!("Downloading {}", shown.rsplit('/').next().unwrap_or_default());
        let total = self.size.or(transfer.size).unwrap_or(0);
        transfer.read(|chunk| {
            if let Some(screen) = &mut screen {
                screen.feed(chunk).map_err(|error| error.within(&shown))?;
            }
            part.append(chunk)?;
            ensure!(
                self.size.is_none_or(|size| part.length <= size),
                Integrity,
                "{shown} is longer than the {total} bytes that it should be"
            );
            *reached = part.length;
            progress(&label, part.length, total);
            Ok(())
        })
    }
}

/// Gives a digest for each of `count` shards, from a list that is empty or has one for each.
pub fn digest_for_each(sha256: &[String], count: usize) -> Result<impl Iterator<Item = Option<Digest>>> {
    ensure!(
        sha256.is_empty() || sha256.len() == count,
        InvalidArgument,
        "--sha256 gives {} digest(s), but the model has {count} file(s)",
        sha256.len()
    );
    Ok((0..count).map(|index| sha256.get(index).cloned().map(Digest::Sha256)))
}
