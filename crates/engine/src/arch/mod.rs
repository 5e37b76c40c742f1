//! Model architectures. Each is a short function that fills in a [`ModelSpec`] from GGUF metadata and tensor
//! names. The rest of the engine never names an architecture.

mod bert;
mod builder;
pub(crate) mod clip;
mod dimensions;
mod feed_forward;
mod gemma;
mod gpt2;
mod head;
mod keys;
mod lfm2;
mod llama;
mod lora;
mod mamba;
mod miniature;
mod phi3;
mod qwen;
mod qwen35;
mod rope;
mod rwkv;
pub mod synthetic;
mod tensor_lookup;
mod tensors;
mod unused_keys;
mod whisper;

use alloc::vec::Vec;
use core::cell::RefCell;

pub use dimensions::Dimensions;
pub use miniature::miniature;
pub use tensors::TensorRole;

use self::{
    builder::SpecBuilder, keys::ArchKeys, tensor_lookup::TensorLookup, unused_keys::refuse_unused_keys,
};
use crate::{
    Result, bail, ensure,
    gguf::{Header, Metadata},
    lora::is_adapter,
    spec::ModelSpec,
};

pub struct Architecture {
    /// As in GGUF's `general.architecture`.
    pub name: &'static str,
    /// Whether GGUF permutes the rows of a checkpoint's query and key matrices, so that RoPE pairs are
    /// adjacent.
    pub permutes_qk_rows: bool,
    /// The table of token embeddings.
    embedding: TensorRole,
    describe: fn(&mut SpecBuilder) -> Result<()>,
}

impl Architecture {
    const fn new(name: &'static str, describe: fn(&mut SpecBuilder) -> Result<()>) -> Self {
        Self { name, permutes_qk_rows: false, embedding: TensorRole::Embedding, describe }
    }

    const fn with_permuted_qk(self) -> Self {
        Self { permutes_qk_rows: true, ..self }
    }

    fn build(&'static self, metadata: &Metadata, tensors: TensorLookup) -> Result<ModelSpec> {
        let keys = ArchKeys { metadata, prefix: self.name, read: &RefCell::default() };
        let is_miniature = tensors.is_miniature;
        let mut builder = SpecBuilder::new(self, keys, tensors)?;
        (self.describe)(&mut builder)?;
        let spec = builder.finish()?;
        // A miniature's metadata is a real model's, with size keys added that the architecture may not read.
        if !is_miniature {
            refuse_unused_keys(keys)?;
        }
        Ok(spec)
    }
}

const ARCHITECTURES: &[Architecture] = &[
    llama::LLAMA,
    llama::MISTRAL3,
    llama::SMOLLM3,
    llama::GRANITE,
    llama::GRANITE_HYBRID,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen::QWEN3_VL,
    qwen35::QWEN35,
    gemma::GEMMA2,
    gemma::GEMMA3,
    gemma::GEMMA4,
    gemma::GEMMA_EMBEDDING,
    phi3::PHI3,
    gpt2::GPT2,
    lfm2::LFM2,
    lfm2::LFM2_MOE,
    mamba::MAMBA2,
    mamba::FALCON_H1,
    mamba::JAMBA,
    rwkv::RWKV7,
    bert::BERT,
    bert::NOMIC_BERT,
    whisper::WHISPER,
];

pub fn names() -> impl Iterator<Item = &'static str> {
    ARCHITECTURES.iter().map(|architecture| architecture.name)
}

pub fn named(name: &str) -> Result<&'static Architecture> {
    match ARCHITECTURES.iter().find(|architecture| architecture.name == name) {
        Some(architecture) => Ok(architecture),
        None => bail!(
            UnsupportedModel,
            "the architecture \"{name}\" is not supported; Minnow runs: {}",
            names().collect::<Vec<_>>().join(", ")
        ),
    }
}

/// Refuses the files that only go with a model. It takes the header of any shard.
pub fn ensure_is_model(header: &Header) -> Result<()> {
    ensure!(!is_adapter(header), UnsupportedModel, "the file is an adapter; load it beside its model");
    let is_projector = header.metadata.string("general.architecture")? == Some("clip");
    ensure!(!is_projector, UnsupportedModel, "the file is a projector (mmproj); load it beside its model");
    Ok(())
}

/// Builds the spec of the model in a header, or says why it cannot run.
pub fn describe(header: &Header) -> Result<ModelSpec> {
    ensure_is_model(header)?;
    let architecture = named(header.metadata.require("general.architecture", Metadata::string)?)?;
    ensure!(!header.tensors.is_empty(), UnsupportedModel, "the file has a vocabulary but no weights");
    architecture.build(&header.metadata, TensorLookup::new(&header.tensors, false)?)
}
