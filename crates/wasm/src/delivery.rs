//! What the worker needs to find, download and verify a model's files.

use minnow_engine::{error, gguf::HeaderReader};
use minnow_runtime::hub::HubName;
use sha2::{Digest as _, Sha256};
use wasm_bindgen::prelude::*;

use crate::Thrown;

fn hub_name(name: &str) -> Result<HubName, Thrown> {
    Ok(HubName::parse(name)?.ok_or_else(|| error!(InvalidArgument, "\"{name}\" does not start with hf:"))?)
}

#[wasm_bindgen(js_name = hubListingUrl)]
pub fn hub_listing_url(name: &str) -> Result<String, Thrown> {
    Ok(hub_name(name)?.listing_url())
}

#[wasm_bindgen(js_name = hubShardUrls)]
pub fn hub_shard_urls(name: &str, listing: &str) -> Result<Vec<String>, Thrown> {
    let name = hub_name(name)?;
    let listing = name.listing(listing)?;
    Ok(listing.choose(&name.choice)?.iter().map(|file| listing.url(file)).collect())
}

#[wasm_bindgen(js_name = shardUrls)]
pub fn shard_urls(url: &str) -> Vec<String> {
    minnow_runtime::shard_urls(url)
}

/// Checks a file of `size` bytes as far as its `start` shows.
#[wasm_bindgen(js_name = checkStart)]
pub fn check_start(start: &[u8], size: f64) -> Result<(), Thrown> {
    let mut reader = HeaderReader::new(size as u64);
    while let Some(bytes) = start.get(reader.wanted().start as usize..reader.wanted().end as usize)
        && reader.feed(bytes)?.is_none()
    {}
    Ok(())
}

#[wasm_bindgen]
#[derive(Default)]
pub struct Screen(minnow_runtime::Screen);

#[wasm_bindgen]
impl Screen {
    #[wasm_bindgen(constructor)]
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns whether it needs more of the file.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<bool, Thrown> {
        Ok(self.0.feed(bytes)?)
    }
}

/// SHA-256 in pieces, which WebCrypto cannot do.
#[wasm_bindgen]
#[derive(Default)]
pub struct Digest(Sha256);

#[wasm_bindgen]
impl Digest {
    #[wasm_bindgen(constructor)]
    pub fn new() -> Self {
        Self::default()
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> String {
        self.0.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
