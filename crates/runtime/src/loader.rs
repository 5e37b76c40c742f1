//! Loads a model through a small window. The host [polls](Loader::poll), reads what is
//! [`wanted`](Loader::wanted) and feeds it, until nothing is.

use std::{
    mem,
    task::{Poll, Waker, ready},
};

use minnow_engine::{
    Error, ErrorCode, Result, Token, arch,
    backend::{Backend, Batch, LOAD_ROWS, block_on},
    bail,
    cache::CacheType,
    ensure,
    gguf::{Header, HeaderReader, merge_shards},
    pages::{CacheNeeds, PAGE_TOKENS},
    plan::Plan,
    spec::Pooling,
    tokenizer::Tokenizer,
    weights::{Source, Weight, WeightId},
};

use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

use crate::{
    ChatTemplate, Devices, LoadOptions, MemoryPlan, Placement, placement::Placer, sampling::SamplingOverrides,
};

/// Small enough to stay in the processor's cache between the read and the repacking.
const WINDOW_BYTES: usize = 1 << 20;

/// The warm-up decodes a token this many pages deep, to reach the kernels that merge spans of the cache.
const WARM_UP_PAGES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    pub shard: usize,
    pub offset: u64,
    pub bytes: usize,
}

/// A loaded model, before anything is scheduled on it.
pub struct Parts {
    pub backend: Box<dyn Backend>,
    pub tokenizer: Tokenizer,
    /// A model whose template is missing or broken still takes plain prompts.
    pub template: Result<ChatTemplate>,
    /// What the file advises.
    pub sampling: SamplingOverrides,
    /// Whether the warm-up, if there was one, gave NaN or infinity. Finite weights can still overflow.
    pub has_overflowed: bool,
    pub architecture: &'static str,
    pub parameters: u64,
    pub weight_bytes: u64,
    pub placement: Placement,
    pub needs: CacheNeeds,
    /// An embedding model has this, and gives no logits.
    pub pooling: Option<Pooling>,
    pub cache_type: CacheType,
    /// Their names, from adapter 1 on.
    pub adapters: Vec<String>,
    /// A hash of all that was read of the model, and then one for each adapter.
    pub fingerprints: Vec<u64>,
}

/// Stands in for a back end that is gone.
pub struct Vacant;

impl Backend for Vacant {
    fn load(&mut self, _: WeightId, _: usize, _: &[u8]) -> Result<()> {
        self.submit(Batch::default())
    }

    fn submit(&mut self, _: Batch) -> Result<()> {
        bail!(DeviceLost, "the GPU device was lost")
    }

    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        Poll::Ready(self.submit(Batch::default()))
    }

    fn logits(&mut self, _: usize) -> &mut [f32] {
        &mut []
    }

    fn cache_bytes(&self) -> u64 {
        0
    }
}

struct Filling {
    parts: Parts,
    placer: Placer,
    /// Those that the model uses.
    weights: Vec<(WeightId, Weight, Source)>,
    next: usize,
    row: usize,
    /// Of the weights so far.
    fingerprints: Vec<u64>,
    /// What is left to run once the weights are in, last first.
    warm_up: Vec<Batch>,
    /// Whether the back end has one of those.
    is_warming_up: bool,
}

enum Stage {
    Headers { done: Vec<Header>, reader: HeaderReader, devices: Devices },
    Weights(Box<Filling>),
    Failed,
}

pub struct Loader {
    sizes: Vec<u64>,
    /// Of the headers.
    fingerprints: Vec<u64>,
    options: LoadOptions,
    stage: Stage,
}

impl Loader {
    /// `sizes` are those of the shards, in any order, and then one for each adapter.
    pub fn new(sizes: Vec<u64>, options: LoadOptions, devices: Devices) -> Result<Self> {
        ensure!(sizes.len() > options.adapters.len(), InvalidArgument, "no model file was given");
        let stage = Stage::Headers { done: Vec::new(), reader: HeaderReader::new(sizes[0]), devices };
        Ok(Self { sizes, fingerprints: vec![0; 1 + options.adapters.len()], options, stage })
    }

    /// Ready when the back end can take more, or has warmed up. If the GPU fails, the weights start again elsewhere.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let Stage::Weights(filling) = &mut self.stage else { return Poll::Ready(Ok(())) };
        while let Err(cause) = ready!(filling.settle(waker)) {
            if let Err(error) = filling.start_again(cause) {
                self.stage = Stage::Failed;
                return Poll::Ready(Err(error));
            }
        }
        Poll::Ready(Ok(()))
    }

    /// The bytes to feed next, until the model is whole.
    pub fn wanted(&self) -> Option<Read> {
        match &self.stage {
            Stage::Headers { done, reader, .. } => {
                let range = reader.wanted();
                Some(Read {
                    shard: done.len(),
                    offset: range.start,
                    bytes: (range.end - range.start) as usize,
                })
            }
            Stage::Weights(filling) => filling.wanted(),
            Stage::Failed => None,
        }
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(Read { shard, .. }) = self.wanted().filter(|read| read.bytes == bytes.len()) else {
            bail!(CorruptModel, "the file changed while it was being read; load it again");
        };
        let shards = self.sizes.len() - self.options.adapters.len();
        let adapter = (shard + 1).saturating_sub(shards);
        let name = adapter.checked_sub(1).map(|index| &self.options.adapters[index]);
        self.stage = match mem::replace(&mut self.stage, Stage::Failed) {
            Stage::Headers { mut done, mut reader, devices } => {
                self.fingerprints[adapter] = hash(bytes, self.fingerprints[adapter]);
                if let Some(header) = reader.feed(bytes).map_err(|error| match name {
                    Some(name) => of_adapter(name, error),
                    None if shards > 1 => error.within(&format!("shard {}", shard + 1)),
                    None => error,
                })? {
                    done.push(header);
                    reader = HeaderReader::new(self.sizes.get(done.len()).copied().unwrap_or(0));
                }
                if done.len() < self.sizes.len() {
                    Stage::Headers { done, reader, devices }
                } else {
                    let adapters = done.split_off(shards);
                    prepare(merge_shards(done)?, (shards..).zip(adapters), &self.options, devices)?
                }
            }
            Stage::Weights(mut filling) => {
                filling.fingerprints[adapter] = hash(bytes, filling.fingerprints[adapter]);
                filling.feed(bytes).map_err(|error| match name {
                    Some(name) if error.code == ErrorCode::CorruptModel => of_adapter(name, error),
                    _ => error,
                })?;
                Stage::Weights(filling)
            }
            Stage::Failed => Stage::Failed,
        };
        Ok(())
    }

    /// Loads shards that can be read as slices. `consumed` hears of each part that is no longer needed.
    pub fn load_slices(
        shards: &[&[u8]],
        options: LoadOptions,
        devices: Devices,
        mut consumed: impl FnMut(Read),
    ) -> Result<Parts> {
        let mut loader =
            Self::new(shards.iter().map(|shard| shard.len() as u64).collect(), options, devices)?;
        while let Some(read) = loader.wanted() {
            loader.feed(&shards[read.shard][read.offset as usize..][..read.bytes])?;
            consumed(read);
            block_on(|waker| loader.poll(waker))?;
        }
        loader.finish()
    }

    pub fn finish(self) -> Result<Parts> {
        match self.stage {
            Stage::Weights(filling) if filling.wanted().is_none() => {
                let both = self.fingerprints.iter().zip(filling.fingerprints);
                let fingerprints =
                    both.map(|(header, weights)| hash(&header.to_le_bytes(), weights)).collect();
                Ok(Parts { fingerprints, ..filling.parts })
            }
            _ => bail!(Internal, "the model has not finished loading"),
        }
    }
}

/// Its code must not make the host think that the model's own file is damaged.
fn of_adapter(name: &str, error: Error) -> Error {
    Error { code: ErrorCode::InvalidArgument, ..error.within(&format!("the adapter \"{name}\"")) }
}

/// Each adapter's header comes with the number of its file.
fn prepare(
    header: Header,
    adapters: impl Iterator<Item = (usize, Header)>,
    options: &LoadOptions,
    devices: Devices,
) -> Result<Stage> {
    let mut spec = arch::describe(&header)?;
    spec.cache_type = options.cache_type;
    for ((id, name), (shard, adapter)) in (1..).zip(&options.adapters).zip(adapters) {
        spec.adapt(&header.tensors, &adapter, id, shard).map_err(|error| of_adapter(name, error))?;
    }
    ensure!(
        spec.pooling().is_none() || (options.adapters.is_empty() && options.draft.is_none()),
        InvalidArgument,
        "an embedding model takes no adapters and no draft"
    );
    spec.fit_context(MemoryPlan::wanted_context(spec.context_length, options));
    let tokenizer = Tokenizer::new(&header.metadata)?;
    ensure!(
        tokenizer.len() <= spec.vocabulary,
        CorruptModel,
        "the vocabulary has {} tokens, but the weights have only {}",
        tokenizer.len(),
        spec.vocabulary
    );
    let template = match (&options.chat_template, header.metadata.string("tokenizer.chat_template")?) {
        (Some(source), _) => Ok(ChatTemplate::new(source)?),
        (None, Some(source)) => ChatTemplate::new(source),
        (None, None) => Err(minnow_engine::error!(
            Template,
            "the model has no chat template; give it a plain {{ prompt }}, or load it with a chatTemplate"
        )),
    };
    let (parameters, architecture, pooling, plan) =
        (header.parameters(), spec.architecture, spec.pooling(), Plan::new(&spec));
    let check =
        (options.wants_gpu() && devices.gpu.is_ok()).then(|| arch::miniature(&header, &spec)).transpose()?;
    let sampling = SamplingOverrides::of_file(&header.metadata);
    drop(header);
    let (weight_bytes, needs, sources) =
        (plan.weight_bytes(), plan.cache_needs(), mem::take(&mut spec.sources));
    let mut placer = Placer::new(devices, options.clone(), spec, check)?;
    let (placement, backend) = placer.place()?;
    let warm_up = warm_up(&placement);
    let parts = Parts {
        backend,
        tokenizer,
        template,
        sampling,
        has_overflowed: false,
        architecture,
        parameters,
        weight_bytes,
        placement,
        needs,
        pooling,
        cache_type: options.cache_type,
        adapters: options.adapters.clone(),
        fingerprints: Vec::new(),
    };
    let fingerprints = vec![0; 1 + options.adapters.len()];
    let weights = sources.into_iter().enumerate().map(|(id, source)| (id, plan.weights[id], source));
    let weights = weights.filter(|(_, weight, _)| weight.rows > 0).collect();
    Ok(Stage::Weights(Box::new(Filling {
        parts,
        placer,
        weights,
        next: 0,
        row: 0,
        fingerprints,
        warm_up,
        is_warming_up: false,
    })))
}

/// A token, so that a GPU has had all of the weights and run its shaders before it is trusted. In a browser the
/// CPU gets a short prompt too, so that its kernels are optimised before the first request.
fn warm_up(placement: &Placement) -> Vec<Batch> {
    let batch = |tokens: &[Token], end: usize| {
        let (mut batch, end) = (Batch::default(), end.min(placement.context_length));
        let tokens = &tokens[..tokens.len().min(end)];
        // Every page is the same one, so the depth takes no memory.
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

impl Filling {
    fn wanted(&self) -> Option<Read> {
        let (_, weight, source) = self.weights.get(self.next)?;
        let fitting = (WINDOW_BYTES / weight.row_bytes() / LOAD_ROWS).max(1) * LOAD_ROWS;
        let (offset, adjacent) = source.locate(weight, self.row);
        Some(Read { shard: source.shard, offset, bytes: fitting.min(adjacent) * weight.row_bytes() })
    }

    fn feed(&mut self, bytes: &[u8]) -> Result<()> {
        let (id, weight, source) = &self.weights[self.next];
        let loaded = self.parts.backend.load(*id, self.row, bytes);
        if let Err(cause) = loaded {
            return self.start_again(cause.within(&format!("tensor {}", source.tensor)));
        }
        self.row += bytes.len() / weight.row_bytes();
        if self.row == weight.rows {
            (self.next, self.row) = (self.next + 1, 0);
        }
        Ok(())
    }

    fn settle(&mut self, waker: &Waker) -> Poll<Result<()>> {
        loop {
            ready!(self.parts.backend.poll(waker))?;
            if mem::take(&mut self.is_warming_up) {
                self.parts.has_overflowed =
                    !self.parts.backend.logits(0).iter().all(|logit| logit.is_finite());
            }
            let is_whole = self.next == self.weights.len();
            let Some(batch) = self.warm_up.pop_if(|_| is_whole) else { return Poll::Ready(Ok(())) };
            self.parts.backend.submit(batch)?;
            self.is_warming_up = true;
        }
    }

    fn start_again(&mut self, cause: Error) -> Result<()> {
        self.parts.backend = Box::new(Vacant);
        self.placer.retreat(self.parts.placement.gpu_layers, cause)?;
        (self.parts.placement, self.parts.backend) = self.placer.place()?;
        self.fingerprints.fill(0);
        self.is_warming_up = false;
        (self.next, self.row, self.warm_up) = (0, 0, warm_up(&self.parts.placement));
        Ok(())
    }
}
