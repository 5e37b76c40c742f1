//! Architectures. Each is a short function that fills in a [`ModelSpec`]; the engine names them nowhere else.

mod bert;
mod claims;
mod dimensions;
mod gemma;
mod keys;
mod lfm2;
mod llama;
mod miniature;
mod parts;
mod phi3;
mod qwen;
mod qwen35;
mod rotary;
pub mod synthetic;
mod tensors;
mod unused_keys;

use alloc::vec::Vec;
use core::cell::RefCell;

pub use dimensions::Dimensions;
pub use miniature::miniature;
pub use tensors::Role;

use self::{claims::Claims, keys::Keys, parts::Parts, unused_keys::refuse_unused_keys};
use crate::{
    Result,
    adapter::is_adapter,
    bail, ensure,
    gguf::{Header, Metadata},
    spec::ModelSpec,
};

pub struct Architecture {
    /// As in GGUF's `general.architecture`.
    pub name: &'static str,
    /// Whether GGUF reorders the query and key rows of a checkpoint, to make rotary pairs adjacent.
    pub interleaves_rotary_rows: bool,
    describe: fn(&mut Parts) -> Result<()>,
}

impl Architecture {
    const fn new(name: &'static str, describe: fn(&mut Parts) -> Result<()>) -> Self {
        Self { name, interleaves_rotary_rows: false, describe }
    }

    const fn interleaved(self) -> Self {
        Self { interleaves_rotary_rows: true, ..self }
    }

    fn build(&'static self, metadata: &Metadata, claims: Claims) -> Result<ModelSpec> {
        let keys = Keys { metadata, prefix: self.name, asked: &RefCell::default() };
        let is_miniature = claims.is_miniature;
        let mut parts = Parts::new(self, keys, claims)?;
        (self.describe)(&mut parts)?;
        let spec = parts.finish()?;
        // A miniature's metadata is a real model's, with sizes added.
        if !is_miniature {
            refuse_unused_keys(keys)?;
        }
        Ok(spec)
    }
}

const ARCHITECTURES: &[Architecture] = &[
    llama::LLAMA,
    llama::SMOLLM3,
    llama::GRANITE,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen35::QWEN35,
    gemma::GEMMA2,
    gemma::GEMMA3,
    gemma::GEMMA4,
    phi3::PHI3,
    lfm2::LFM2,
    bert::BERT,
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

/// Describes the model in a header, or says why it cannot run.
pub fn describe(header: &Header) -> Result<ModelSpec> {
    ensure!(!is_adapter(header), UnsupportedModel, "the file is an adapter; load it beside its model");
    let name = header.metadata.require("general.architecture", Metadata::string)?;
    let architecture = named(name)?;
    ensure!(!header.tensors.is_empty(), UnsupportedModel, "the file has a vocabulary but no weights");
    architecture.build(&header.metadata, Claims::new(&header.tensors, false)?)
}
