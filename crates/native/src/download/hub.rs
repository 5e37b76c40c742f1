//! Downloads from the Hugging Face hub. The endpoint and token are found as `huggingface_hub` finds them. Parsing a
//! repository's listing and choosing a file from it are in [`minnow_runtime::hub`], which the browser shares.
//!
//! The last good listing is cached, so that a downloaded model still opens while the hub is unreachable.

use std::{env, fs, path::PathBuf};

use minnow_engine::{Result, ensure};
use minnow_runtime::hub::{Choice, DEFAULT_ENDPOINT, HubFile, HubName, Listing};
use url::Url;

use super::{
    Digest, RemoteFile,
    http::{Failure, Transfer, with_retries},
    shard_digests,
    store::{self, CacheState, path_variable},
};
use crate::{Progress, files::write_atomically};

const MAX_LISTING_BYTES: usize = 32 << 20;

fn endpoint() -> String {
    let named = env::var("HF_ENDPOINT").ok().filter(|endpoint| !endpoint.is_empty());
    named.as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').into()
}

pub(super) fn is_on_hub(url: &Url) -> bool {
    [&endpoint(), DEFAULT_ENDPOINT]
        .iter()
        .any(|hub| Url::parse(hub).is_ok_and(|hub| hub.origin() == url.origin()))
}

/// `HF_TOKEN`, or else the token that `hf auth login` saved. `None` unless `url` is on the hub.
pub(super) fn token_for(url: &Url) -> Option<String> {
    let saved = || {
        let cache = || path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = || path_variable("HF_HOME").or_else(|| Some(cache()?.join("huggingface")));
        fs::read_to_string(path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?).ok()
    };
    let trimmed = |token: String| Some(token.trim().to_owned()).filter(|token| !token.is_empty());
    let token = || env::var("HF_TOKEN").ok().and_then(trimmed).or_else(|| saved().and_then(trimmed));
    is_on_hub(url).then(token).flatten()
}

/// The repository, revision and choice of file that one `hf:` name refers to.
pub struct Repository {
    name: HubName,
    endpoint: String,
    /// Where the last listing is cached. Each choice of file has its own, since its download may be from an older commit.
    listing_path: PathBuf,
    /// The listing that release 0.1.0 cached. That release keyed its downloads by the URLs in it.
    legacy_listing: Option<Listing>,
}

impl Repository {
    pub fn new(name: HubName) -> Result<Self> {
        let endpoint = endpoint();
        let choice = match &name.choice {
            Choice::Any => String::new(),
            Choice::Quant(quant) => format!(":{quant}"),
            Choice::File(file) => format!("/{file}"),
        };
        let listing_path = store::path_of(&format!("{}#{choice}", name.listing_url(&endpoint)))?;
        let legacy_key =
            format!("{DEFAULT_ENDPOINT}/api/models/{}/revision/{}", name.repository, name.revision);
        let legacy_listing = fs::read_to_string(store::path_of(&legacy_key)?).ok();
        let legacy_listing = legacy_listing.and_then(|json| name.listing(DEFAULT_ENDPOINT, &json).ok());
        Ok(Self { name, endpoint, listing_path, legacy_listing })
    }

    fn cached_listing(&self) -> Option<Listing> {
        let saved = fs::read_to_string(&self.listing_path).ok();
        saved.and_then(|json| self.name.listing(&self.endpoint, &json).ok()).or(self.legacy_listing.clone())
    }

    fn cache_listing(&self, json: &str) {
        // The error is ignored, so that a read-only cache still works.
        drop(write_atomically(&self.listing_path, json.as_bytes()));
    }

    /// Returns the current listing and its JSON. With a cached copy to fall back on, it does not retry.
    fn fetch_listing(&self, has_fallback: bool) -> std::result::Result<(Listing, String), Failure> {
        let attempt = |_: &mut u64| {
            let mut bytes = Vec::new();
            Transfer::open(&self.name.listing_url(&self.endpoint), 0)?.read(|chunk| {
                bytes.extend_from_slice(chunk);
                ensure!(bytes.len() <= MAX_LISTING_BYTES, Http, "the hub's list of files is far too long");
                Ok(())
            })?;
            let json = String::from_utf8_lossy(&bytes).into_owned();
            // A captive portal answers every address with a page of its own.
            Ok((self.name.listing(&self.endpoint, &json).map_err(Failure::transient)?, json))
        };
        if has_fallback { attempt(&mut 0) } else { with_retries(attempt) }
    }

    /// The current listing, or the cached one if the hub has a transient failure.
    pub fn listing(&self) -> Result<Listing> {
        let saved = self.cached_listing();
        match self.fetch_listing(saved.is_some()) {
            Ok((listing, json)) => {
                self.cache_listing(&json);
                Ok(listing)
            }
            Err(failure) => saved.filter(|_| failure.retry_after.is_some()).ok_or(failure.error),
        }
    }

    /// Files are cached by digest, so a new commit that does not change a file causes no new download.
    pub fn remote(&self, file: &HubFile) -> RemoteFile {
        let digest = file.sha256.clone().map(Digest::Sha256).or(file.blob_id.clone().map(Digest::GitBlob));
        // Only a digest can show that another commit's file is the same.
        let legacy_file = self.legacy_listing.as_ref().and_then(|listing| listing.file(&file.path));
        let candidates = [Some(file), legacy_file.filter(|_| digest.is_some())];
        RemoteFile {
            url: file.url.clone(),
            key: digest.as_ref().map_or(file.url.clone(), Digest::to_string),
            legacy_keys: candidates.into_iter().flatten().map(|file| file.url.clone()).collect(),
            size: file.size,
            digest,
            is_gguf: false,
        }
    }

    fn shards(&self, listing: &Listing, sha256: &[String]) -> Result<Vec<RemoteFile>> {
        let files = listing.choose(&self.name.choice)?;
        let shard = |(file, wanted): (&&HubFile, Option<Digest>)| {
            let remote = self.remote(file);
            if let (Some(Digest::Sha256(wanted)), Some(listed)) = (&wanted, &file.sha256) {
                ensure!(
                    wanted == listed,
                    Integrity,
                    "the hub's {} has the SHA-256 {listed}, not {wanted}",
                    file.path
                );
            }
            Ok(RemoteFile { digest: wanted.or(remote.digest.clone()), is_gguf: true, ..remote })
        };
        files.iter().zip(shard_digests(sha256, files.len())?).map(shard).collect()
    }

    /// Downloads the model and returns its shards' paths. After a transient failure it returns the cached version, if
    /// that is intact.
    pub fn fetch_model(&self, sha256: &[String], progress: Progress) -> Result<Vec<PathBuf>> {
        let saved = self.cached_listing().and_then(|listing| self.shards(&listing, sha256).ok());
        let stored: Option<Vec<_>> = saved
            .and_then(|shards| shards.into_iter().map(|shard| Some((shard.stored_path()?, shard))).collect());
        let mut fetch_latest = || {
            let (listing, json) = self.fetch_listing(stored.is_some())?;
            let shards = self.shards(&listing, sha256)?;
            let paths = shards
                .iter()
                .map(|shard| shard.try_fetch(progress))
                .collect::<std::result::Result<_, _>>()?;
            self.cache_listing(&json);
            Ok(paths)
        };
        fetch_latest().or_else(|failure: Failure| {
            let is_intact = |(path, shard): &(PathBuf, RemoteFile)| {
                store::check(path, shard.digest.as_ref()) == Ok(CacheState::Intact)
            };
            let stored =
                stored.filter(|stored| failure.retry_after.is_some() && stored.iter().all(is_intact));
            Ok(stored.ok_or(failure.error)?.into_iter().map(|(path, _)| path).collect())
        })
    }
}
