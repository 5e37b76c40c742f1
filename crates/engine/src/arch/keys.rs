//! The metadata under an architecture's prefix.

use alloc::{collections::BTreeSet, format, string::String};
use core::cell::RefCell;

use crate::{
    Result, bail, ensure,
    gguf::{Metadata, Value},
    weights::MAX_SIDE,
};

#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub prefix: &'a str,
    /// The keys that have been asked for, with their prefix.
    pub asked: &'a RefCell<BTreeSet<String>>,
}

impl<'a> Keys<'a> {
    fn full(&self, key: &str) -> String {
        let full = format!("{}.{key}", self.prefix);
        self.asked.borrow_mut().insert(full.clone());
        full
    }

    /// For a key that is known to play no part in this model's forward pass.
    pub fn ignore(&self, key: &str) {
        self.full(key);
    }

    /// It does not count as asking for the key.
    pub fn value(&self, key: &str) -> Option<&'a Value> {
        self.metadata.0.get(&format!("{}.{key}", self.prefix))
    }

    pub fn int(&self, key: &str) -> Result<Option<usize>> {
        self.metadata.int(&self.full(key))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.metadata.bool(&self.full(key))
    }

    pub fn string(&self, key: &str) -> Result<Option<&'a str>> {
        self.metadata.string(&self.full(key))
    }

    /// A layer's entry, if the key has a list. Flags count as 0 and 1.
    pub fn listed(&self, key: &str, layer: usize) -> Result<Option<usize>> {
        let key = self.full(key);
        let Some(Value::Array(list)) = self.metadata.0.get(&key) else { return Ok(None) };
        match list.values().nth(layer) {
            Some(Value::Bool(flag)) => Ok(Some(flag.into())),
            Some(Value::Int(int, _)) if (0..=MAX_SIDE as i128).contains(&int) => Ok(Some(int as usize)),
            _ => bail!(CorruptModel, "metadata {key} has no valid entry for layer {layer}"),
        }
    }

    /// A count or a width. Without a default, it must be there.
    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let key = self.full(key);
        let size = self.metadata.require(&key, |metadata, key| Ok(metadata.int(key)?.or(default)))?;
        ensure!((1..=MAX_SIDE * 16).contains(&size), CorruptModel, "metadata {key} cannot be {size}");
        Ok(size)
    }

    /// A size that may differ between layers.
    pub fn layer_size(&self, key: &str, layer: usize, default: Option<usize>) -> Result<usize> {
        let Some(size) = self.listed(key, layer)? else { return self.size(key, default) };
        ensure!(size > 0, CorruptModel, "metadata {} cannot be 0 for layer {layer}", self.full(key));
        Ok(size)
    }

    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        let key = self.full(key);
        let number = self.metadata.require(&key, |metadata, key| Ok(metadata.float(key)?.or(default)))?;
        ensure!(number > 0.0, CorruptModel, "metadata {key} cannot be {number}");
        Ok(number)
    }

    /// A factor or a limit, which 0 switches off.
    pub fn setting(&self, key: &str) -> Result<Option<f32>> {
        let is_set = self.metadata.float(&self.full(key))?.is_some_and(|number| number != 0.0);
        is_set.then(|| self.positive(key, None)).transpose()
    }
}
