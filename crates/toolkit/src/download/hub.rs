//! The Hugging Face hub: its address and token, as its own clients find them, and a repository's files.
//!
//! The last listing that worked is kept, so that what is stored opens while the hub is out of reach.

use std::{env, fs, path::PathBuf};

use minnow_engine::{Result, ensure};
use minnow_runtime::hub::{Choice, DEFAULT_ENDPOINT, HubFile, HubName, Listing};
use url::Url;

use super::{
    Digest, Remote, digest_for_each,
    http::{Failure, Transfer, retrying},
    store::{self, Condition, path_variable},
};
use crate::{Progress, files::write_whole};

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

/// `HF_TOKEN`, or else the token that `hf auth login` saved. Only the hub gets it.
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

/// A repository, as one `hf:` name sees it.
pub struct Repository {
    name: HubName,
    endpoint: String,
    /// Where the last listing is kept. Each choice has its own, since its files may be of an older commit.
    saved_path: PathBuf,
    /// The listing that release 0.1.0 kept, whose URLs are the keys of that release's downloads.
    earlier: Option<Listing>,
}

impl Repository {
    pub fn new(name: HubName) -> Result<Self> {
        let endpoint = endpoint();
        let choice = match &name.choice {
            Choice::Any => String::new(),
            Choice::Quant(quant) => format!(":{quant}"),
            Choice::File(file) => format!("/{file}"),
        };
        let saved_path = store::path_of(&format!("{}#{choice}", name.listing_url(&endpoint)))?;
        let earlier_key =
            format!("{DEFAULT_ENDPOINT}/api/models/{}/revision/{}", name.repository, name.revision);
        let earlier = fs::read_to_string(store::path_of(&earlier_key)?).ok();
        let earlier = earlier.and_then(|json| name.listing(DEFAULT_ENDPOINT, &json).ok());
        Ok(Self { name, endpoint, saved_path, earlier })
    }

    fn saved(&self) -> Option<Listing> {
        let saved = fs::read_to_string(&self.saved_path).ok();
        saved.and_then(|json| self.name.listing(&self.endpoint, &json).ok()).or(self.earlier.clone())
    }

    fn save(&self, json: &str) {
        // A folder that cannot be written is still of use.
        drop(write_whole(&self.saved_path, json.as_bytes()));
    }

    /// With something stored to fall back on, one try is enough.
    fn ask(&self, has_fallback: bool) -> std::result::Result<(Listing, String), Failure> {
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
        if has_fallback { attempt(&mut 0) } else { retrying(attempt) }
    }

    pub fn listing(&self) -> Result<Listing> {
        let saved = self.saved();
        match self.ask(saved.is_some()) {
            Ok((listing, json)) => {
                self.save(&json);
                Ok(listing)
            }
            Err(failure) => saved.filter(|_| failure.retry_after.is_some()).ok_or(failure.error),
        }
    }

    /// A file is stored by its digest, so a commit that leaves it alone brings no new download.
    pub fn remote(&self, file: &HubFile) -> Remote {
        let digest = file.sha256.clone().map(Digest::Sha256).or(file.blob_id.clone().map(Digest::GitBlob));
        // Only a digest can show that another commit's file is the same.
        let of_earlier_commit = self.earlier.as_ref().and_then(|listing| listing.file(&file.path));
        let earlier = [Some(file), of_earlier_commit.filter(|_| digest.is_some())];
        Remote {
            url: file.url.clone(),
            key: digest.as_ref().map_or(file.url.clone(), Digest::to_string),
            earlier_keys: earlier.into_iter().flatten().map(|file| file.url.clone()).collect(),
            size: file.size,
            digest,
            is_gguf: false,
        }
    }

    fn shards(&self, listing: &Listing, sha256: &[String]) -> Result<Vec<Remote>> {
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
            Ok(Remote { digest: wanted.or(remote.digest.clone()), is_gguf: true, ..remote })
        };
        files.iter().zip(digest_for_each(sha256, files.len())?).map(shard).collect()
    }

    /// The paths of the model's shards. If the hub cannot give the latest now, those that are stored serve.
    pub fn fetch_model(&self, sha256: &[String], progress: Progress) -> Result<Vec<PathBuf>> {
        let saved = self.saved().and_then(|listing| self.shards(&listing, sha256).ok());
        let stored: Option<Vec<_>> = saved
            .and_then(|shards| shards.into_iter().map(|shard| Some((shard.stored_path()?, shard))).collect());
        let mut fetch_latest = || {
            let (listing, json) = self.ask(stored.is_some())?;
            let shards = self.shards(&listing, sha256)?;
            let paths = shards
                .iter()
                .map(|shard| shard.try_fetch(progress))
                .collect::<std::result::Result<_, _>>()?;
            self.save(&json);
            Ok(paths)
        };
        fetch_latest().or_else(|failure: Failure| {
            let is_sound = |(path, shard): &(PathBuf, Remote)| {
                store::examine(path, shard.digest.as_ref()) == Ok(Condition::Sound)
            };
            let stored = stored.filter(|stored| failure.retry_after.is_some() && stored.iter().all(is_sound));
            Ok(stored.ok_or(failure.error)?.into_iter().map(|(path, _)| path).collect())
        })
    }
}
