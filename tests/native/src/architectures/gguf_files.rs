//! Rebuilds the tiny files that llama.cpp's converter wrote, from `tests/recorded/gguf_files.json`. They show
//! faults that a file from Minnow's own converter would hide.

use std::{collections::BTreeMap, io::Read, sync::OnceLock};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::ZlibDecoder;
use minnow_engine::gguf::{ALIGNMENT, read_header};
use serde_json::Value;

use super::{Tiny, tensors};
use crate::support::{recorded, sha256};

pub fn records() -> &'static Value {
    static RECORDS: OnceLock<Value> = OnceLock::new();
    RECORDS.get_or_init(|| recorded("gguf_files.json"))
}

fn rebuild(name: &str, record: &Value) -> Vec<u8> {
    let compressed = BASE64_STANDARD.decode(record["header"].as_str().unwrap()).unwrap();
    let mut file = Vec::new();
    ZlibDecoder::new(&compressed[..]).read_to_end(&mut file).unwrap();
    let (names, values) = tensors(&record["tensors"]);
    let values: BTreeMap<_, _> = names.into_iter().zip(values).collect();
    let padded = values.values().map(|(_, bytes)| bytes.len().next_multiple_of(ALIGNMENT as usize));
    file.resize(file.len() + padded.sum::<usize>(), 0);
    for tensor in read_header(&file).unwrap().tensors {
        file[tensor.offset as usize..][..tensor.bytes as usize].copy_from_slice(&values[&tensor.name].1);
    }
    assert_eq!(sha256(&file), record["sha256"], "{name} is not the file that llama.cpp ran");
    file
}

pub fn all() -> impl Iterator<Item = Tiny> {
    let models = records()["models"].as_object().unwrap().iter();
    models.map(|(name, record)| Tiny { name, file: rebuild(name, record), record })
}
