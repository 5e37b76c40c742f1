//! Architectures. Each is one file that fills in a [`ModelSpec`]; their names appear nowhere else.

mod dimensions;
mod llama;
pub mod synthetic;
mod tensors;

use alloc::{format, string::String, vec::Vec};

pub use dimensions::Dimensions;
pub use tensors::Role;

use crate::{
    Result, bail, ensure, error,
    gguf::{Header, Metadata},
    spec::ModelSpec,
    weights::{Claims, MAX_SIDE},
};

pub struct Architecture {
    /// As in GGUF's `general.architecture`.
    pub name: &'static str,
    /// As in the `model_type` of a Hugging Face `config.json`.
    pub checkpoint_types: &'static [&'static str],
    /// Whether GGUF reorders the query and key rows of a checkpoint, to make rotary pairs adjacent.
    pub interleaves_rotary_rows: bool,
    describe: fn(&Keys, Claims) -> Result<ModelSpec>,
}

const ARCHITECTURES: &[Architecture] = &[llama::LLAMA];

fn supported() -> String {
    ARCHITECTURES.iter().map(|architecture| architecture.name).collect::<Vec<_>>().join(", ")
}

pub fn named(name: &str) -> Result<&'static Architecture> {
    match ARCHITECTURES.iter().find(|architecture| architecture.name == name) {
        Some(architecture) => Ok(architecture),
        None => bail!(
            UnsupportedModel,
            "the architecture \"{name}\" is not supported; Minnow runs: {}",
            supported()
        ),
    }
}

/// Describes the model in a header, or says why it cannot run.
pub fn describe(header: &Header) -> Result<ModelSpec> {
    let name = header.metadata.require("general.architecture", Metadata::string)?;
    let architecture = named(name)?;
    ensure!(!header.tensors.is_empty(), UnsupportedModel, "the file has a vocabulary but no weights");
    (architecture.describe)(&Keys { metadata: &header.metadata, prefix: name }, Claims::new(&header.tensors)?)
}

pub fn for_checkpoint(model_type: &str) -> Result<&'static Architecture> {
    ARCHITECTURES.iter().find(|architecture| architecture.checkpoint_types.contains(&model_type)).ok_or_else(
        || {
            error!(
                UnsupportedModel,
                "the model type \"{model_type}\" is not supported; Minnow runs: {}",
                supported()
            )
        },
    )
}

/// The metadata under an architecture's prefix.
struct Keys<'a> {
    metadata: &'a Metadata,
    prefix: &'a str,
}

impl Keys<'_> {
    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.prefix)
    }

    fn int(&self, key: &str) -> Result<Option<usize>> {
        self.metadata.int(&self.full(key))
    }

    fn string(&self, key: &str) -> Result<Option<&str>> {
        self.metadata.string(&self.full(key))
    }

    /// A count or a width. Without a default, it must be there.
    fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let key = self.full(key);
        let size = self.metadata.require(&key, |metadata, key| Ok(metadata.int(key)?.or(default)))?;
        ensure!((1..=MAX_SIDE * 16).contains(&size), CorruptModel, "metadata {key} cannot be {size}");
        Ok(size)
    }

    fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        let key = self.full(key);
        let number = self.metadata.require(&key, |metadata, key| Ok(metadata.float(key)?.or(default)))?;
        ensure!(number > 0.0, CorruptModel, "metadata {key} cannot be {number}");
        Ok(number)
    }
}
