//! Reads and validates the hyperparameters under an architecture's prefix, such as `llama.block_count`, and
//! records which keys were read.

use alloc::{collections::BTreeSet, format, string::String};
use core::cell::RefCell;

use crate::{
    Result, bail, ensure,
    gguf::{Metadata, Value},
    weights::MAX_DIMENSION,
};

#[derive(Clone, Copy)]
pub struct ArchKeys<'a> {
    pub metadata: &'a Metadata,
    pub prefix: &'a str,
    /// The keys that have been read, with their prefix.
    pub read: &'a RefCell<BTreeSet<String>>,
}

impl<'a> ArchKeys<'a> {
    fn mark_read(&self, key: &str) -> String {
        let full_key = format!("{}.{key}", self.prefix);
        self.read.borrow_mut().insert(full_key.clone());
        full_key
    }

    /// Marks a key as read, when it plays no part in this model's forward pass.
    pub fn ignore(&self, key: &str) {
        self.mark_read(key);
    }

    /// The raw value. This does not mark the key as read.
    pub fn value(&self, key: &str) -> Option<&'a Value> {
        self.metadata.0.get(&format!("{}.{key}", self.prefix))
    }

    pub fn int(&self, key: &str) -> Result<Option<usize>> {
        self.metadata.int(&self.mark_read(key))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.metadata.bool(&self.mark_read(key))
    }

    pub fn string(&self, key: &str) -> Result<Option<&'a str>> {
        self.metadata.string(&self.mark_read(key))
    }

    /// A layer's entry, if the key holds a per-layer array. Booleans count as 0 and 1.
    pub fn layer_entry(&self, key: &str, layer: usize) -> Result<Option<usize>> {
        let key = self.mark_read(key);
        let Some(Value::Array(list)) = self.metadata.0.get(&key) else { return Ok(None) };
        match list.values().nth(layer) {
            Some(Value::Bool(flag)) => Ok(Some(flag.into())),
            Some(Value::Int(int, _)) if (0..=MAX_DIMENSION as i128).contains(&int) => Ok(Some(int as usize)),
            _ => bail!(CorruptModel, "metadata {key} has no valid entry for layer {layer}"),
        }
    }

    /// A positive count or size. Without a default, the key is required.
    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let key = self.mark_read(key);
        let size = self.metadata.require(&key, |metadata, key| Ok(metadata.int(key)?.or(default)))?;
        ensure!((1..=MAX_DIMENSION * 16).contains(&size), CorruptModel, "metadata {key} cannot be {size}");
        Ok(size)
    }

    /// A size that may differ between layers.
    pub fn layer_size(&self, key: &str, layer: usize, default: Option<usize>) -> Result<usize> {
        let Some(size) = self.layer_entry(key, layer)? else { return self.size(key, default) };
        ensure!(size > 0, CorruptModel, "metadata {} cannot be 0 for layer {layer}", self.mark_read(key));
        Ok(size)
    }

    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        let key = self.mark_read(key);
        let number = self.metadata.require(&key, |metadata, key| Ok(metadata.float(key)?.or(default)))?;
        ensure!(number > 0.0, CorruptModel, "metadata {key} cannot be {number}");
        Ok(number)
    }

    /// An optional positive number, such as a scale or a soft cap. Files write 0 for "off".
    pub fn optional_positive(&self, key: &str) -> Result<Option<f32>> {
        let is_set = self.metadata.float(&self.mark_read(key))?.is_some_and(|number| number != 0.0);
        is_set.then(|| self.positive(key, None)).transpose()
    }
}
