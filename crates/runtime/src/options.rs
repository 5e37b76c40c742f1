//! The options for loading, tokenizing and embedding, and the range of each.

use minnow_engine::{Result, ensure, kv_type::KvCacheType, limits::MAX_DRAFT_TOKENS, lora::MAX_ADAPTERS};
use serde_json::Value;

use crate::{
    Placement,
    fields::{Fields, UNBOUNDED, one_or_more},
};

const DEFAULT_CONCURRENT: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BackendChoice {
    /// The GPU if it works and is the faster, and otherwise the CPU.
    Auto,
    #[default]
    Cpu,
    Gpu,
}

/// Where speculative decoding gets its draft tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftSource {
    /// `Lookup` where it can neither change a reply nor waste much: a GPU's rounding depends on the batch, and
    /// after a rejection a recurrent model computes even the accepted tokens again.
    Auto,
    /// Text that a grammar forces, and prompt lookup: n-gram matches in the context.
    Lookup,
    /// A draft model, which the host loads and passes to [`Model::use_draft`](crate::Model::use_draft).
    Model,
}

#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    pub backend: BackendChoice,
    pub gpu_layers: Option<usize>,
    /// A number of layers whose KV cache is known not to fit the GPU.
    pub too_many_gpu_layers: Option<usize>,
    pub threads: Option<usize>,
    pub context_length: Option<usize>,
    /// Overrides the cap on the context length that applies when `context_length` is not given.
    pub default_context: Option<usize>,
    pub cache_type: KvCacheType,
    pub draft: Option<DraftSource>,
    /// Whether this is another model's draft model.
    pub is_draft: bool,
    /// The names of the LoRA adapters. Their files follow the model's, in this order.
    pub adapters: Vec<String>,
    pub max_concurrent: Option<usize>,
    pub memory_limit: Option<u64>,
    /// The most rows with logits in one batch, for callers that build their own batches.
    pub outputs: Option<usize>,
    /// Overrides the chunk size for prefill on the CPU.
    pub cpu_prefill_rows: Option<usize>,
    pub chat_template: Option<String>,
    /// One digest for each shard, in lower case. The host checks them, since it does the I/O.
    pub sha256: Vec<String>,
}

impl LoadOptions {
    pub fn wants_gpu(&self) -> bool {
        self.backend != BackendChoice::Cpu && self.gpu_layers != Some(0)
    }

    /// Only a caller that insists on the GPU gets a software adapter.
    pub fn allows_software_gpu(&self) -> bool {
        self.backend == BackendChoice::Gpu || (self.is_draft && self.gpu_layers.is_some())
    }

    pub fn concurrency(&self) -> usize {
        self.max_concurrent.unwrap_or(DEFAULT_CONCURRENT)
    }

    /// The most rows with logits in one batch. Draft tokens and scoring both take several for one sequence.
    pub fn outputs(&self) -> usize {
        self.outputs.unwrap_or(self.concurrency()).max(1 + MAX_DRAFT_TOKENS)
    }

    /// The options for the draft model of a target that was loaded with these. It may use the GPU if the target
    /// is wholly there, and falls back to the CPU even if the target may not.
    pub fn for_draft(&self, target: &Placement) -> Self {
        let Self { threads, cache_type, memory_limit, .. } = *self;
        let is_on_gpu = target.gpu_layers == target.layers;
        Self {
            backend: if is_on_gpu { BackendChoice::Auto } else { BackendChoice::Cpu },
            gpu_layers: (is_on_gpu && self.backend == BackendChoice::Gpu).then_some(usize::MAX),
            threads,
            cache_type,
            memory_limit,
            default_context: Some(target.context_length),
            max_concurrent: Some(1),
            is_draft: true,
            ..Self::default()
        }
    }

    /// The host has already removed the files' locations: `draft` is "lookup", "model" or false, and `adapters` is a
    /// list of names.
    pub fn from_json(options: &Value) -> Result<Self> {
        let mut fields = Fields::of_options(options)?;
        let draft = fields.read("draft", "a source, \"lookup\" or false", |value| match value.as_str() {
            Some("lookup") => Some(Some(DraftSource::Lookup)),
            Some("model") => Some(Some(DraftSource::Model)),
            _ => (*value == false).then_some(None),
        })?;
        let names = |value: &Value| one_or_more(value, |name| (!name.is_empty()).then(|| name.to_owned()));
        let adapters = fields.read("adapters", "named", names)?.unwrap_or_default();
        ensure!(
            adapters.len() <= MAX_ADAPTERS,
            InvalidArgument,
            "a model takes at most {MAX_ADAPTERS} adapters"
        );
        let repeated = adapters.iter().enumerate().find(|(index, name)| adapters[..*index].contains(name));
        ensure!(repeated.is_none(), InvalidArgument, "two adapters have the same name");
        let backend = match fields.choice("backend", &["auto", "cpu", "webgpu"])? {
            Some("cpu") => BackendChoice::Cpu,
            Some("webgpu") => BackendChoice::Gpu,
            _ => BackendChoice::Auto,
        };
        let gpu_layers = fields.count("gpuLayers", 0..=UNBOUNDED)?;
        let cache_type =
            fields.choice("kvCache", &KvCacheType::NAMES)?.and_then(KvCacheType::named).unwrap_or_default();
        let digests = |value: &Value| {
            let is_digest =
                |text: &str| text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
            one_or_more(value, |text| is_digest(text).then(|| text.to_ascii_lowercase()))
                .filter(|digests| !digests.is_empty())
        };
        let options = Self {
            backend,
            gpu_layers,
            too_many_gpu_layers: None,
            threads: fields.count("threads", 1..=256)?,
            context_length: fields.count("contextLength", 2..=UNBOUNDED)?,
            max_concurrent: fields.count("maxConcurrent", 1..=256)?,
            memory_limit: fields.whole("memoryLimit", 1..=UNBOUNDED)?.map(|bytes| bytes as u64),
            default_context: None,
            cache_type,
            draft: draft.unwrap_or(Some(DraftSource::Auto)),
            is_draft: false,
            adapters,
            outputs: None,
            cpu_prefill_rows: None,
            chat_template: fields.text("chatTemplate")?.map(str::to_owned),
            sha256: fields.read("sha256", "64 hex digits, or a list of such", digests)?.unwrap_or_default(),
        };
        fields.finish()?;
        ensure!(
            backend != BackendChoice::Gpu || gpu_layers != Some(0),
            InvalidArgument,
            "gpuLayers must be 1 or more when the back end is \"webgpu\""
        );
        ensure!(
            backend != BackendChoice::Cpu || gpu_layers.unwrap_or(0) == 0,
            InvalidArgument,
            "gpuLayers must be 0 when the back end is \"cpu\""
        );
        if let Some(source) = &options.chat_template {
            crate::ChatTemplate::new(source)?;
        }
        Ok(options)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TokenizeOptions {
    pub special: bool,
    pub bos: bool,
}

impl TokenizeOptions {
    pub fn from_json(options: &Value) -> Result<Self> {
        let mut fields = Fields::of_options(options)?;
        let options = Self {
            special: fields.flag("special")?.unwrap_or(false),
            bos: fields.flag("bos")?.unwrap_or(false),
        };
        fields.finish()?;
        Ok(options)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct EmbedOptions {
    /// Whether to truncate a text that exceeds the context. Otherwise it is an error.
    pub truncate: bool,
    /// Keeps only so many of a vector's first values, and normalises those, as for a Matryoshka model.
    pub dimensions: Option<usize>,
}

impl EmbedOptions {
    pub fn from_json(options: &Value) -> Result<Self> {
        let mut fields = Fields::of_options(options)?;
        let options = Self::read(&mut fields)?;
        fields.finish()?;
        Ok(options)
    }

    pub(crate) fn read(fields: &mut Fields) -> Result<Self> {
        Ok(Self {
            truncate: fields.flag("truncate")?.unwrap_or(false),
            dimensions: fields.count("dimensions", 1..=UNBOUNDED)?,
        })
    }
}
