//! Loads a model through a small window. The host reads what is [`wanted`](Loader::wanted) and feeds it.

use std::mem;

use minnow_engine::{
    Result, arch,
    backend::{Backend, LOAD_ROWS},
    bail, ensure,
    gguf::{Header, HeaderReader, TensorInfo, merge_shards},
    plan::Plan,
    tokenizer::Tokenizer,
    weights::{Weight, WeightId},
};

use crate::{ChatTemplate, LoadOptions, MemoryPlan};

/// Small enough to stay in the processor's cache between the read and the repacking.
const WINDOW_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    pub shard: usize,
    pub offset: u64,
    pub bytes: usize,
}

pub type MakeBackend = Box<dyn FnOnce(Plan) -> Result<Box<dyn Backend>>>;

/// A loaded model, before anything is scheduled on it.
pub struct Parts {
    pub backend: Box<dyn Backend>,
    pub tokenizer: Tokenizer,
    /// A model whose template is missing or broken still takes plain prompts.
    pub template: Result<ChatTemplate>,
    pub architecture: &'static str,
    pub parameters: u64,
    pub weight_bytes: u64,
    pub context_length: usize,
}

enum Stage {
    Headers { done: Vec<Header>, reader: HeaderReader, make_backend: MakeBackend },
    Weights { parts: Box<Parts>, tensors: Vec<(TensorInfo, Weight)>, next: WeightId, row: usize },
    Failed,
}

pub struct Loader {
    sizes: Vec<u64>,
    options: LoadOptions,
    stage: Stage,
}

impl Loader {
    /// `sizes` are those of the shards, in any order.
    pub fn new(sizes: Vec<u64>, options: LoadOptions, make_backend: MakeBackend) -> Result<Self> {
        let Some(&first) = sizes.first() else { bail!(InvalidArgument, "no model file was given") };
        let stage = Stage::Headers { done: Vec::new(), reader: HeaderReader::new(first), make_backend };
        Ok(Self { sizes, options, stage })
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
            Stage::Weights { tensors, next, row, .. } => tensors.get(*next).map(|(tensor, weight)| {
                let fitting = (WINDOW_BYTES / weight.row_bytes() / LOAD_ROWS).max(1) * LOAD_ROWS;
                Read {
                    shard: tensor.shard,
                    offset: tensor.offset + *row as u64 * weight.row_bytes() as u64,
                    bytes: fitting.min(weight.rows - row) * weight.row_bytes(),
                }
            }),
            Stage::Failed => None,
        }
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Result<()> {
        let is_whole = self.wanted().is_some_and(|read| read.bytes == bytes.len());
        ensure!(is_whole, CorruptModel, "the file changed while it was being read; load it again");
        self.stage = match mem::replace(&mut self.stage, Stage::Failed) {
            Stage::Headers { mut done, mut reader, make_backend } => {
                let (shard, shards) = (done.len(), self.sizes.len());
                let fed = reader.feed(bytes);
                if let Some(header) = fed.map_err(|error| {
                    if shards > 1 { error.within(&format!("shard {}", shard + 1)) } else { error }
                })? {
                    done.push(header);
                    reader = HeaderReader::new(self.sizes.get(done.len()).copied().unwrap_or(0));
                }
                if done.len() < shards {
                    Stage::Headers { done, reader, make_backend }
                } else {
                    prepare(merge_shards(done)?, &self.options, make_backend)?
                }
            }
            Stage::Weights { mut parts, tensors, next, row } => {
                let (tensor, weight) = &tensors[next];
                parts
                    .backend
                    .load(next, row, bytes)
                    .map_err(|error| error.within(&format!("tensor {}", tensor.name)))?;
                let row = row + bytes.len() / weight.row_bytes();
                let (next, row) = if row == weight.rows { (next + 1, 0) } else { (next, row) };
                Stage::Weights { parts, tensors, next, row }
            }
            Stage::Failed => Stage::Failed,
        };
        Ok(())
    }

    /// Loads shards that can be read as slices. `consumed` hears of each part that is no longer needed.
    pub fn load_slices(
        shards: &[&[u8]],
        options: LoadOptions,
        make_backend: MakeBackend,
        mut consumed: impl FnMut(Read),
    ) -> Result<Parts> {
        let mut loader =
            Self::new(shards.iter().map(|shard| shard.len() as u64).collect(), options, make_backend)?;
        while let Some(read) = loader.wanted() {
            loader.feed(&shards[read.shard][read.offset as usize..][..read.bytes])?;
            consumed(read);
        }
        loader.finish()
    }

    pub fn finish(self) -> Result<Parts> {
        match self.stage {
            Stage::Weights { parts, tensors, next, .. } if next == tensors.len() => Ok(*parts),
            _ => bail!(Internal, "the model has not finished loading"),
        }
    }
}

fn prepare(header: Header, options: &LoadOptions, make_backend: MakeBackend) -> Result<Stage> {
    let spec = arch::describe(&header)?;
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
    let plan = Plan::new(&spec);
    let parts = Parts {
        context_length: MemoryPlan::new(&plan, spec.context_length, options)?.context_length,
        architecture: spec.architecture,
        parameters: header.parameters(),
        weight_bytes: plan.weight_bytes(),
        tokenizer,
        template,
        backend: {
            drop(header.metadata);
            make_backend(plan)?
        },
    };
    let tensors = header.tensors.into_iter().zip(spec.weights).collect();
    Ok(Stage::Weights { parts: Box::new(parts), tensors, next: 0, row: 0 })
}
