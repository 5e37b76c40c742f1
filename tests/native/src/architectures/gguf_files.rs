//! Rebuilds the tiny files that llama.cpp's converter wrote, from `tests/recorded/gguf_files.json`. They show
//! faults that a file from Minnow's own converter would hide.

use std::{collections::BTreeMap, io::Read, sync::OnceLock};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::ZlibDecoder;
use minnow_engine::gguf::{ALIGNMENT, read_header};
use serde_json::Value;

use super::{Tiny, Values, tensors};
use crate::support::{recorded, sha256};

pub fn records() -> &'static Value {
    static RECORDS: OnceLock<Value> = OnceLock::new();
    RECORDS.get_or_init(|| recorded("gguf_files.json"))
}

/// The weights come from the hash, and the header and any computed tensors from the record.
pub fn rebuild(name: &str, record: &Value) -> Vec<u8> {
    let compressed = BASE64_STANDARD.decode(record["header"].as_str().unwrap()).unwrap();
    let mut file = Vec::new();
    ZlibDecoder::new(&compressed[..]).read_to_end(&mut file).unwrap();
    let (names, values) = tensors(&record["tensors"]);
    let floats = |(_, bytes): &Values| bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    let mut values: BTreeMap<_, Vec<f32>> = names.into_iter().zip(values.iter().map(floats)).collect();
    for (name, list) in record["constants"].as_object().into_iter().flatten() {
        values.insert(name.clone(), list.as_str().unwrap().split(' ').map(|x| x.parse().unwrap()).collect());
    }
    // The reader wants to see room for the tensors.
    let room = values.values().map(|values| 4 * values.len() + ALIGNMENT as usize).sum();
    for tensor in read_header(&[file.clone(), vec![0; room]].concat()).unwrap().tensors {
        tensor.kind.encode(&values[&tensor.name], &mut file).unwrap();
        file.resize(file.len().next_multiple_of(ALIGNMENT as usize), 0);
    }
    assert_eq!(sha256(&file), record["sha256"], "{name} is not the file that llama.cpp ran");
    file
}

pub fn all() -> impl Iterator<Item = Tiny> {
    let models = records()["models"].as_object().unwrap().iter();
    models.map(|(name, record)| Tiny { name, file: rebuild(name, record), record })
}
