//! Streams a GGUF model into a back end, about 1 MiB at a time, so that the whole file is never in memory.
//!
//! The loader does no I/O. The host [polls](Loader::poll) it, reads the range that is
//! [`wanted`](Loader::wanted) and feeds it, until no range is left. The headers come first, then the weights,
//! and then a warm-up.

use std::{
    mem,
    rc::Rc,
    task::{Poll, Waker, ready},
};

use minnow_engine::{
    Error, ErrorCode, Result, Token, arch,
    backend::block_on,
    bail,
    batch::Batch,
    ensure,
    gguf::{Header, HeaderReader, merge_shards},
    kv_cache::PAGE_TOKENS,
    plan::Plan,
    spec::ModelSpec,
    tokenizer::Tokenizer,
    weights::Weight,
};
use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

use super::{
    loaded_model::NullBackend,
    memory::wanted_context,
    placement::{Placed, Placer},
    weight_reads::WeightReads,
    whisper,
};
use crate::{
    ChatTemplate, Devices, DraftSource, Host, LoadOptions, LoadedModel, Placement, ReadRequest,
    decode::sampling::SamplingOverrides,
};

/// The warm-up decodes one token at this depth, to exercise the attention kernels that merge spans of the KV
/// cache.
const WARM_UP_PAGES: usize = 32;

/// The state of a load whose headers are parsed and whose weights are streaming in.
struct WeightLoader {
    loaded: LoadedModel,
    placer: Placer,
    reads: WeightReads,
    /// Running hashes of the weights: the model's, and then each adapter's.
    fingerprints: Vec<u64>,
    /// The warm-up batches still to run once the weights are loaded, in reverse order.
    warm_up: Vec<Batch>,
    /// Whether the back end is running a warm-up batch.
    is_warming_up: bool,
}

enum Stage {
    Headers { done: Vec<Header>, reader: HeaderReader, devices: Devices, host: Box<Host> },
    Weights(Box<WeightLoader>),
    Failed,
}

pub struct Loader {
    sizes: Vec<u64>,
    /// Running hashes of the headers: the model's, and then each adapter's.
    fingerprints: Vec<u64>,
    options: LoadOptions,
    stage: Stage,
}

impl Loader {
    /// `sizes` are those of the shards, in any order, and then one for each adapter.
    pub fn new(sizes: Vec<u64>, options: LoadOptions, devices: Devices, host: Host) -> Result<Self> {
        ensure!(sizes.len() > options.adapters.len(), InvalidArgument, "no model file was given");
        let stage = Stage::Headers {
            done: Vec::new(),
            reader: HeaderReader::new(sizes[0]),
            devices,
            host: Box::new(host),
        };
        Ok(Self { sizes, fingerprints: vec![0; 1 + options.adapters.len()], options, stage })
    }

    /// Ready when the back end can take more weights, or has finished its warm-up. If the GPU fails, loading
    /// restarts from the first weight with a fallback placement.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let Stage::Weights(weight_loader) = &mut self.stage else { return Poll::Ready(Ok(())) };
        while let Err(cause) = ready!(weight_loader.poll_backend(waker)) {
            if let Err(error) = weight_loader.restart_with_fallback(cause) {
                self.stage = Stage::Failed;
                return Poll::Ready(Err(error));
            }
        }
        Poll::Ready(Ok(()))
    }

    /// The range to feed next, or `None` once everything has been read.
    pub fn wanted(&self) -> Option<ReadRequest> {
        match &self.stage {
            Stage::Headers { done, reader, .. } => Some(ReadRequest::of_header(done.len(), reader)),
            Stage::Weights(weight_loader) => weight_loader.reads.wanted(),
            Stage::Failed => None,
        }
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Result<()> {
        let ReadRequest { shard, .. } = ReadRequest::ensure_answered(self.wanted(), bytes)?;
        let shards = self.sizes.len() - self.options.adapters.len();
        let adapter = (shard + 1).saturating_sub(shards);
        let name = adapter.checked_sub(1).map(|index| &self.options.adapters[index]);
        self.stage = match mem::replace(&mut self.stage, Stage::Failed) {
            Stage::Headers { mut done, mut reader, devices, host } => {
                self.fingerprints[adapter] = hash(bytes, self.fingerprints[adapter]);
                if let Some(header) = reader.feed(bytes).map_err(|error| match name {
                    Some(name) => adapter_error(name, error),
                    None if shards > 1 => error.within(&format!("shard {}", shard + 1)),
                    None => error,
                })? {
                    done.push(header);
                    reader = HeaderReader::new(self.sizes.get(done.len()).copied().unwrap_or(0));
                }
                if done.len() < self.sizes.len() {
                    Stage::Headers { done, reader, devices, host }
                } else {
                    let adapters = (shards..).zip(done.split_off(shards)).collect();
                    prepare(merge_shards(done)?, adapters, &self.options, devices, *host)?
                }
            }
            Stage::Weights(mut weight_loader) => {
                weight_loader.fingerprints[adapter] = hash(bytes, weight_loader.fingerprints[adapter]);
                weight_loader.feed(bytes).map_err(|error| match name {
                    Some(name) if error.code == ErrorCode::CorruptModel => adapter_error(name, error),
                    _ => error,
                })?;
                Stage::Weights(weight_loader)
            }
            Stage::Failed => Stage::Failed,
        };
        Ok(())
    }

    /// Loads shards that are in memory, with nothing else from the [`Host`]. See [`feed_slices`](Self::feed_slices).
    pub fn load_slices(
        shards: &[&[u8]],
        options: LoadOptions,
        devices: Devices,
        consumed: impl FnMut(ReadRequest),
    ) -> Result<LoadedModel> {
        let sizes = shards.iter().map(|shard| shard.len() as u64).collect();
        Self::new(sizes, options, devices, Host::default())?.feed_slices(shards, consumed)
    }

    /// Does the whole load from shards that are in memory or memory-mapped. `consumed` is called with each range
    /// that is no longer needed.
    pub fn feed_slices(
        mut self,
        shards: &[&[u8]],
        mut consumed: impl FnMut(ReadRequest),
    ) -> Result<LoadedModel> {
        while let Some(read) = self.wanted() {
            self.feed(&shards[read.shard][read.offset as usize..][..read.bytes])?;
            consumed(read);
            block_on(|waker| self.poll(waker))?;
        }
        self.finish()
    }

    pub fn finish(self) -> Result<LoadedModel> {
        match self.stage {
            Stage::Weights(weight_loader) if weight_loader.reads.wanted().is_none() => {
                let both = self.fingerprints.iter().zip(weight_loader.fingerprints);
                let fingerprints =
                    both.map(|(header, weights)| hash(&header.to_le_bytes(), weights)).collect();
                Ok(LoadedModel { fingerprints, ..weight_loader.loaded })
            }
            _ => bail!(Internal, "the model has not finished loading"),
        }
    }
}

/// Attributes an error to an adapter. It changes the code too, so that the host does not take the model's own
/// file to be damaged.
fn adapter_error(name: &str, error: Error) -> Error {
    Error { code: ErrorCode::InvalidArgument, ..error.within(&format!("the adapter \"{name}\"")) }
}

/// Checks a model against the options, and builds its spec and its tokenizer. Each adapter's header comes with the
/// index of its file.
pub(super) fn describe(
    header: &Header,
    adapters: Vec<(usize, Header)>,
    options: &LoadOptions,
    has_projector: bool,
) -> Result<(Rc<ModelSpec>, Tokenizer)> {
    let mut spec = arch::describe(header)?;
    spec.cache_type = options.cache_type;
    spec.takes_embeddings = has_projector && spec.pooling().is_none() && spec.audio_encoder.is_none();
    ensure!(
        (spec.pooling().is_none() && spec.audio_encoder.is_none())
            || (options.adapters.is_empty() && options.draft.is_none_or(|draft| draft == DraftSource::Auto)),
        InvalidArgument,
        "{} model takes no adapters and no draft",
        if spec.audio_encoder.is_some() { "a speech" } else { "an embedding" }
    );
    for ((id, name), (shard, adapter)) in (1..).zip(&options.adapters).zip(adapters) {
        spec.add_lora(&header.tensors, &adapter, id, shard).map_err(|error| adapter_error(name, error))?;
    }
    spec.set_context_length(wanted_context(spec.context_length, options));
    let tokenizer = Tokenizer::new(&header.metadata)?;
    ensure!(
        tokenizer.len() <= spec.vocab_size,
        CorruptModel,
        "the vocabulary has {} tokens, but the weights have only {}",
        tokenizer.len(),
        spec.vocab_size
    );
    Ok((Rc::new(spec), tokenizer))
}

/// Builds the plan, the tokenizer and an empty back end from the headers.
fn prepare(
    header: Header,
    adapters: Vec<(usize, Header)>,
    options: &LoadOptions,
    devices: Devices,
    host: Host,
) -> Result<Stage> {
    let (spec, tokenizer) = describe(&header, adapters, options, host.has_projector)?;
    let template = match (&options.chat_template, header.metadata.string("tokenizer.chat_template")?) {
        (Some(source), _) => Ok(ChatTemplate::new(source)?),
        (None, Some(source)) => ChatTemplate::new(source),
        (None, None) => Err(minnow_engine::error!(
            Template,
            "the model has no chat template; give it a plain {{ prompt }}, or load it with a chatTemplate"
        )),
    };
    let parameters = header.parameters();
    let architecture = spec.architecture;
    let pooling = spec.pooling();
    let reranker = crate::Reranker::new(&spec, &header.metadata)?;
    let plan = Plan::new(&spec);
    let check =
        (options.wants_gpu() && devices.gpu.is_ok()).then(|| arch::miniature(&header, &spec)).transpose()?;
    let sampling = SamplingOverrides::from_metadata(&header.metadata);
    drop(header);
    // A speech model's plan lacks only its encoder's weights.
    let mel_bins = spec.audio_encoder.as_ref().map_or(0, |encoder| encoder.mel_bins);
    let weights = if spec.audio_encoder.is_some() { &spec.weights } else { &plan.weights };
    let weight_bytes = weights.iter().map(Weight::bytes).sum();
    let reads = WeightReads::new(weights, spec.sources.clone());
    let cache_needs = plan.cache_needs();
    let text_spec = spec.takes_embeddings.then(|| Rc::clone(&spec));
    let mut placer = Placer::new(devices, host, options.clone(), spec, check)?;
    let Placed { placement, backend, audio_encoder } = placer.place()?;
    let warm_up = warm_up(&placement);
    let loaded = LoadedModel {
        backend,
        audio_encoder,
        mel_bins,
        tokenizer,
        template,
        sampling,
        has_overflowed: false,
        architecture,
        parameters,
        weight_bytes,
        placement,
        cache_needs,
        pooling,
        reranker,
        output_size: plan.vocab_size(),
        cache_type: options.cache_type,
        adapters: options.adapters.clone(),
        fingerprints: Vec::new(),
        text_spec,
    };
    let fingerprints = vec![0; 1 + options.adapters.len()];
    Ok(Stage::Weights(Box::new(WeightLoader {
        loaded,
        placer,
        reads,
        fingerprints,
        warm_up,
        is_warming_up: false,
    })))
}

/// The warm-up batches, in reverse order. A GPU decodes one token, to prove that it holds all the weights and
/// can run its shaders. In a browser the CPU runs a short prompt too, so that the JIT optimises the kernels
/// before the first request.
fn warm_up(placement: &Placement) -> Vec<Batch> {
    let batch = |tokens: &[Token], end: usize| {
        let mut batch = Batch::default();
        let end = end.min(placement.context_length);
        let tokens = &tokens[..tokens.len().min(end)];
        // Every entry of the block table is page 0, so the depth costs no memory.
        batch.push(tokens, end - tokens.len(), &[0; WARM_UP_PAGES], 1);
        batch
    };
    match placement.gpu_layers {
        1.. => vec![batch(&[0], 1)],
        0 if cfg!(target_arch = "wasm32") => {
            vec![batch(&[0], WARM_UP_PAGES * PAGE_TOKENS), batch(&[0; PAGE_TOKENS], PAGE_TOKENS)]
        }
        0 => Vec::new(),
    }
}

impl WeightLoader {
    fn feed(&mut self, bytes: &[u8]) -> Result<()> {
        let outcome = self.reads.feed(bytes, |id, first_row| {
            let LoadedModel { backend, audio_encoder, .. } = &mut self.loaded;
            let in_encoder =
                audio_encoder.as_mut().and_then(|encoder| whisper::load(encoder, id, first_row, bytes));
            in_encoder.unwrap_or_else(|| backend.load(id, first_row, bytes))
        });
        outcome.or_else(|cause| self.restart_with_fallback(cause))
    }

    /// Waits for the back end, and runs the warm-up once the last weight is loaded.
    fn poll_backend(&mut self, waker: &Waker) -> Poll<Result<()>> {
        loop {
            ready!(self.loaded.backend.poll(waker))?;
            if let Some(encoder) = &mut self.loaded.audio_encoder {
                ready!(whisper::poll(encoder, waker))?;
            }
            if mem::take(&mut self.is_warming_up) {
                self.loaded.has_overflowed =
                    !self.loaded.backend.logits(0).iter().all(|logit| logit.is_finite());
            }
            let has_all_weights = self.reads.wanted().is_none();
            let Some(batch) = self.warm_up.pop_if(|_| has_all_weights) else { return Poll::Ready(Ok(())) };
            self.loaded.backend.submit(batch)?;
            if let Some(encoder) = self.loaded.audio_encoder.as_mut().filter(|_| self.warm_up.is_empty()) {
                whisper::start_warm_up(encoder)?;
            }
            self.is_warming_up = true;
        }
    }

    fn restart_with_fallback(&mut self, cause: Error) -> Result<()> {
        self.loaded.backend = Box::new(NullBackend);
        self.loaded.audio_encoder = None;
        self.placer.fall_back(self.loaded.placement.gpu_layers, cause)?;
        let LoadedModel { placement, backend, audio_encoder, .. } = &mut self.loaded;
        Placed { placement: *placement, backend: *backend, audio_encoder: *audio_encoder } =
            self.placer.place()?;
        self.fingerprints.fill(0);
        self.is_warming_up = false;
        self.reads.restart();
        self.warm_up = warm_up(&self.loaded.placement);
        Ok(())
    }
}
