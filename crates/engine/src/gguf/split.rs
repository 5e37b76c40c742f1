//! Sharded models: those split across several GGUF files, as by llama.cpp's `gguf-split`.

use alloc::{format, string::String, vec, vec::Vec};

use super::{Header, TensorInfo};
use crate::{Result, ensure};

/// Given the name or path of any shard (`name-00002-of-00003.gguf`), returns those of all the shards, in
/// order. Any other name is returned alone.
pub fn shard_names(name: &str) -> Vec<String> {
    let siblings = || {
        let (stem, extension) = name.rsplit_once('.').filter(|(_, end)| end.eq_ignore_ascii_case("gguf"))?;
        let (numbered, count) = stem.rsplit_once("-of-")?;
        let (base, number) = numbered.rsplit_once('-')?;
        let number = five_digits(number)?;
        let count = five_digits(count)?;
        let shard = |number| format!("{base}-{number:05}-of-{count:05}.{extension}");
        (1..=count).contains(&number).then(|| (1..=count).map(shard).collect())
    };
    siblings().unwrap_or_else(|| vec![name.into()])
}

fn five_digits(text: &str) -> Option<u32> {
    (text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit())).then(|| text.parse().ok())?
}

/// Joins the headers of a model's shards, given in any order. A tensor's `shard` indexes `shards`.
pub fn merge_shards(shards: Vec<Header>) -> Result<Header> {
    let given = shards.len();
    ensure!(given > 0, InvalidArgument, "no model file was given");
    let mut merged = Header::default();
    let mut seen = vec![false; given];
    for (shard, header) in shards.into_iter().enumerate() {
        // A file that was split and merged again keeps the keys, with a count of 0.
        let count = header.metadata.int("split.count")?.unwrap_or(1).max(1);
        let number = if count == 1 { 0 } else { header.metadata.int("split.no")?.unwrap_or(0) };
        ensure!(
            count == given,
            InvalidArgument,
            "the model is stored in {count} file(s), but {given} were given; pass every shard, or keep the names \
             that end in -00001-of-{count:05}.gguf"
        );
        ensure!(number < count, CorruptModel, "a shard claims to be number {number} of {count}");
        ensure!(!seen[number], InvalidArgument, "shard {} of {count} was given twice", number + 1);
        seen[number] = true;
        if number == 0 {
            merged.metadata = header.metadata;
        }
        merged.tensors.extend(header.tensors.into_iter().map(|tensor| TensorInfo { shard, ..tensor }));
    }
    let found = merged.tensors.len();
    let expected = merged.metadata.int("split.tensors.count")?.filter(|_| given > 1).unwrap_or(found);
    ensure!(
        found == expected,
        CorruptModel,
        "the shards hold {found} tensors, not {expected}; are they of one model?"
    );
    Ok(merged)
}
