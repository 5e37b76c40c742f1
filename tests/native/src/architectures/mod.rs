//! A tiny model of each architecture, for which the outputs of transformers and llama.cpp are recorded. Those in
//! `tests/recorded/architectures.json` are converted here, and the rest are [llama.cpp's files](gguf_files).

pub mod agreement;
mod conversion;
mod gguf_files;
pub mod requests;
mod texts;
pub mod vision;
pub mod whisper;

use std::{fs, sync::OnceLock};

use minnow_engine::{
    arch,
    format::TensorType,
    gguf::{TensorInfo, read_header},
};
use minnow_toolkit::convert::convert;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::Value;

use crate::support::{assemble, recorded, tensor_bytes};

/// A GGUF file, and the outputs recorded for it.
pub struct Tiny {
    pub name: &'static str,
    pub file: Vec<u8>,
    record: &'static Value,
}

impl Tiny {
    pub fn is_from_llama_cpp(&self) -> bool {
        !self.record["header"].is_null()
    }

    /// Whether it generates, as opposed to embedding or reranking.
    pub fn generates(&self) -> bool {
        arch::describe(&read_header(&self.file).unwrap()).unwrap().pooling().is_none()
    }
}

pub fn records() -> &'static Value {
    static RECORDS: OnceLock<Value> = OnceLock::new();
    RECORDS.get_or_init(|| recorded("architectures.json"))
}

/// A list of numbers, which is recorded in thousandths.
fn thousandths(list: &Value) -> impl Iterator<Item = f32> + Clone {
    list.as_str().unwrap().split(' ').map(|x| x.parse::<f32>().unwrap() / 1000.0)
}

/// Pseudo-random F32 weights, seeded by the tensor's name. The recording script generates the same ones.
fn weights(name: &str, count: usize, centre: f64, spread: f64) -> Vec<u8> {
    let mut crc = flate2::Crc::new();
    crc.update(name.as_bytes());
    let weight = |index: u32| {
        let mut bits = index.wrapping_mul(0x9e37_79b9).wrapping_add(crc.sum());
        for (shift, factor) in [(16, 0x85eb_ca6b), (13, 0xc2b2_ae35)] {
            bits = (bits ^ (bits >> shift)).wrapping_mul(factor);
        }
        (centre + spread * (f64::from(bits >> 8) / f64::from(1 << 23) - 1.0)) as f32
    };
    (0..count as u32).flat_map(|index| weight(index).to_le_bytes()).collect()
}

/// A tensor's shape, and its F32 data.
type Values = (Vec<usize>, Vec<u8>);

/// The names and the values of tensors that a recording script has listed.
pub fn tensors(listed: &Value) -> (Vec<String>, Vec<Values>) {
    let mut names = Vec::new();
    let mut tensors = Vec::new();
    for (description, layers) in listed.as_object().unwrap() {
        let [pattern, shape, centre, spread] = description.split(' ').collect::<Vec<_>>()[..] else {
            panic!()
        };
        let shape: Vec<usize> = shape.split('x').map(|side| side.parse().unwrap()).collect();
        for name in layers.as_str().unwrap().chars().map(|layer| pattern.replace('#', &layer.to_string())) {
            tensors.push((
                shape.clone(),
                weights(&name, shape.iter().product(), centre.parse().unwrap(), spread.parse().unwrap()),
            ));
            names.push(name);
        }
    }
    (names, tensors)
}

/// A safetensors file. If there are more names than values, the values repeat.
pub fn checkpoint(names: &[String], values: &[Values]) -> Vec<u8> {
    let views = values
        .iter()
        .cycle()
        .map(|(shape, bytes)| TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap());
    safetensors::serialize(names.iter().zip(views), None).unwrap()
}

pub fn config(name: &str) -> Value {
    let mut config = records()["common"].clone();
    config.as_object_mut().unwrap().extend(records()["models"][name]["config"].as_object().unwrap().clone());
    config
}

/// Converts a tiny checkpoint to GGUF.
///
/// `change` may alter the configuration, and the tensors' names.
pub fn converted(
    name: &str,
    kind: TensorType,
    change: impl FnOnce(&mut Value, &mut Vec<String>),
) -> minnow_engine::Result<Vec<u8>> {
    let mut config = config(name);
    let (mut names, values) = tensors(&records()["models"][name]["tensors"]);
    change(&mut config, &mut names);
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    fs::write(path("model.safetensors"), checkpoint(&names, &values)).unwrap();
    fs::write(path("config.json"), config.to_string()).unwrap();
    fs::write(path("tokenizer.json"), records()["tokenizer"].to_string()).unwrap();
    convert(folder.path().to_str().unwrap(), &path("model.gguf"), kind, &mut |_, _, _| ())?;
    Ok(fs::read(path("model.gguf")).unwrap())
}

pub fn all() -> &'static [Tiny] {
    static MODELS: OnceLock<Vec<Tiny>> = OnceLock::new();
    MODELS.get_or_init(|| {
        let tiny = |(name, record): (&'static String, _)| Tiny {
            name,
            file: converted(name, TensorType::F32, |_, _| ()).unwrap(),
            record,
        };
        records()["models"].as_object().unwrap().iter().map(tiny).chain(gguf_files::all()).collect()
    })
}

pub fn file(name: &str) -> &'static [u8] {
    &all().iter().find(|tiny| tiny.name == name).unwrap().file
}

/// A model with its matrices rounded to another type, but for those that llama.cpp leaves as floats.
pub fn quantised(name: &str, kind: TensorType) -> Vec<u8> {
    const FLOATS: [&str; 6] = ["norm", "gate_inp", "position_embd", "token_types", "ssm_a", "lerp"];
    if !records()["models"][name].is_null() {
        return converted(name, kind, |_, _| ()).unwrap();
    }
    let original = read_header(file(name)).unwrap();
    let mut header = original.clone();
    let is_matrix = |tensor: &TensorInfo| {
        tensor.shape.len() > 1
            && tensor.shape[0].is_multiple_of(kind.block().0 as u64)
            && !FLOATS.iter().any(|part| tensor.name.contains(part))
    };
    for tensor in header.tensors.iter_mut().filter(|tensor| is_matrix(tensor)) {
        *tensor = TensorInfo::new(tensor.name.clone(), tensor.shape.clone(), kind).unwrap();
    }
    assemble(header.clone(), |tensor| {
        let floats = tensor_bytes(file(name), &original, tensor).as_chunks().0.iter();
        let floats: Vec<_> = floats.copied().map(f32::from_le_bytes).collect();
        let mut bytes = Vec::new();
        header
            .tensors
            .iter()
            .find(|info| info.name == tensor)
            .unwrap()
            .kind
            .encode(&floats, &mut bytes)
            .unwrap();
        bytes
    })
}
