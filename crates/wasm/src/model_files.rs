//! What the worker needs to find, download and verify a model's files.

use minnow_engine::{
    arch, error,
    gguf::{Header, HeaderReader, merge_shards},
};
use minnow_runtime::{
    ChatTemplate, Conversation, Estimate,
    hub::{DEFAULT_ENDPOINT, HubFile, HubName, projector_source},
    urls,
};
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};
use wasm_bindgen::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Thrown, loader::Options};

fn hub_name(name: &str) -> Result<HubName, Thrown> {
    Ok(HubName::parse(name)?.ok_or_else(|| error!(InvalidArgument, "\"{name}\" does not start with hf:"))?)
}

#[wasm_bindgen(js_name = hubListingUrl)]
pub fn hub_listing_url(name: &str, endpoint: Option<String>) -> Result<String, Thrown> {
    Ok(hub_name(name)?.listing_url(endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT)))
}

/// JSON with the `url`, the `size` and any `sha256` of each shard, and whether the repository `hasProjector`.
#[wasm_bindgen(js_name = hubShards)]
pub fn hub_shards(name: &str, endpoint: Option<String>, listing: &str) -> Result<String, Thrown> {
    let name = hub_name(name)?;
    let listing = name.listing(endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT), listing)?;
    let has_projector = listing.projector().is_some();
    let describe = |file: &HubFile| json!({ "url": file.url, "size": file.size, "sha256": file.sha256, "hasProjector": has_projector });
    Ok(listing.choose(&name.choice)?.into_iter().map(describe).collect::<Value>().to_string())
}

/// `name` is a model's, or else one that the app gave for the projector itself.
#[wasm_bindgen(js_name = hubProjectorName)]
pub fn hub_projector_name(name: &str, is_model: bool) -> Result<String, Thrown> {
    Ok(if is_model { hub_name(name)?.projector_name() } else { projector_source(name)? })
}

#[wasm_bindgen(js_name = shardUrls)]
pub fn shard_urls(url: &str) -> Vec<String> {
    urls::shard_urls(url)
}

#[wasm_bindgen(js_name = withoutSignature)]
pub fn without_signature(url: &str) -> String {
    urls::without_signature(url)
}

#[wasm_bindgen]
pub fn checksum(block: &[u8]) -> u32 {
    xxh3_64(block) as u32
}

/// Reads the header of each shard in turn.
#[wasm_bindgen]
pub struct Headers {
    pub(crate) done: Vec<Header>,
    reader: HeaderReader,
}

#[wasm_bindgen]
impl Headers {
    #[wasm_bindgen(constructor)]
    pub fn new() -> Self {
        Self { done: Vec::new(), reader: HeaderReader::new(0) }
    }

    /// An infinite `size` becomes [`HeaderReader::UNKNOWN_SIZE`].
    pub fn begin(&mut self, size: f64) {
        self.reader = HeaderReader::new(size as u64);
    }

    /// The offset and the length of the bytes to feed.
    pub fn wanted(&self) -> Vec<f64> {
        let range = self.reader.wanted();
        vec![range.start as f64, (range.end - range.start) as f64]
    }

    /// Returns whether the shard's header is whole.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<bool, Thrown> {
        Ok(self.reader.feed(bytes)?.map(|header| self.done.push(header)).is_some())
    }

    /// Gives them back, unless they are an adapter's or a projector's.
    #[wasm_bindgen(js_name = ofModel)]
    pub fn of_model(self) -> Result<Self, Thrown> {
        self.done.iter().try_for_each(arch::ensure_is_model)?;
        Ok(self)
    }

    /// Why the file's own template cannot render a user's message, if it cannot.
    #[wasm_bindgen(js_name = templateProblem)]
    pub fn template_problem(self) -> Result<Option<String>, Thrown> {
        let metadata = merge_shards(self.done)?.metadata;
        let Some(source) = metadata.string("tokenizer.chat_template")? else {
            return Ok(Some("it has no chat template".into()));
        };
        let messages = [json!({ "role": "user", "content": "Hi" })];
        let conversation = Conversation { messages: &messages, ..Conversation::default() };
        let rendered =
            ChatTemplate::new(source).and_then(|template| template.render(&conversation, ["", ""]));
        Ok(rendered.err().map(|error| error.message))
    }

    /// JSON with what a load would do, and the `problem` if the model does not fit. A `projector` has the same fields, or
    /// else the `error` that its load would end with.
    pub fn describe(
        self,
        options: &Options,
        has_gpu: bool,
        device_bytes: f64,
        projector: Option<Self>,
    ) -> Result<String, Thrown> {
        let file_bytes = self.file_bytes();
        let estimate =
            Estimate::new(&merge_shards(self.done)?, &options.0, Some(device_bytes as u64), has_gpu)?;
        let Estimate { architecture, placement, problem, .. } = &estimate;
        let mut facts = json!({
            "architecture": architecture,
            "fileBytes": file_bytes,
            "memoryBytes": placement.memory_bytes,
            "contextLength": placement.context_length,
            "backend": if placement.gpu_layers > 0 { "webgpu" } else { "cpu" },
            "problem": problem.as_ref().map(|error| &error.message),
        });
        if let Some(projector) = projector {
            let file_bytes = projector.file_bytes();
            facts["projector"] = match estimate.projector(&merge_shards(projector.done)?, &options.0) {
                Ok((bytes, problem)) => {
                    json!({ "fileBytes": file_bytes, "memoryBytes": bytes, "problem": problem.map(|error| error.message) })
                }
                Err(error) => json!({ "error": [error.code.as_str(), &error.message] }),
            };
        }
        Ok(facts.to_string())
    }

    fn file_bytes(&self) -> u64 {
        let end = |header: &Header| header.tensors.iter().map(|tensor| tensor.offset + tensor.bytes).max();
        self.done.iter().filter_map(end).sum()
    }
}

/// Validates a file's GGUF header while it downloads.
#[wasm_bindgen]
#[derive(Default)]
pub struct Screen(minnow_runtime::HeaderValidator);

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

    /// Takes the header, once it needs no more.
    pub fn headers(&mut self) -> Headers {
        Headers { done: self.0.header.take().into_iter().collect(), ..Headers::new() }
    }
}

/// Incremental SHA-256, which WebCrypto does not offer.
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
