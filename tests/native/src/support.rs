//! Fixtures and assertions that the tests share.

use std::{fmt::Debug, fs, path::PathBuf};

use minnow_cpu::{Cpu, Isa, Pool};
use minnow_engine::{
    ErrorCode, Result,
    arch::synthetic,
    format::TensorType,
    gguf::{ALIGNMENT, Header, write_header},
};
use minnow_native::system::now_ms;
use minnow_runtime::{CpuFactory, Devices, LoadOptions, LoadedModel, Loader, Model, Reply, Request};
use serde_json::Value;
use sha2::{Digest, Sha256};

pub const CHATML: &str =
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n";

fn repository() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// A public test file. A test that reads one is marked to be ignored where `cfg(lacks_data)` holds.
pub fn data(name: &str) -> PathBuf {
    let path = PathBuf::from(env!("TEST_DATA")).join(name);
    assert!(
        path.exists(),
        "{} is missing; MINNOW_TEST_DATA names the folder of public test data",
        path.display()
    );
    path
}

/// Results recorded from other implementations, in `tests/recorded`.
pub fn recorded(name: &str) -> Value {
    serde_json::from_slice(&fs::read(repository().join("tests/recorded").join(name)).unwrap()).unwrap()
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Asserts an error with this code, whose message contains `cause`.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, code: ErrorCode, cause: &str) {
    let Err(error) = result else { panic!("expected {code:?} about \"{cause}\", but it worked") };
    assert!(
        error.code == code && error.message.contains(cause),
        "expected {code:?} about \"{cause}\": {error:?}"
    );
}

#[track_caller]
pub fn assert_close(found: f64, expected: f64, tolerance: f64, what: impl Debug) {
    assert!((found - expected).abs() <= tolerance, "{what:?}: {found} is not {expected} ± {tolerance}");
}

pub fn tiny_header() -> Header {
    let mut header =
        synthetic::header(&synthetic::shape(2, 64, 96, [4, 2], 16, 300), TensorType::Q8_0).unwrap();
    header.metadata.set("tokenizer.chat_template", CHATML);
    header
}

/// A two-layer Llama GGUF with random Q8_0 weights.
pub fn tiny_file() -> Vec<u8> {
    synthetic::file(tiny_header(), 1).unwrap()
}

/// Writes `header` with the data that `source` gives for each tensor's name.
pub fn assemble(mut header: Header, source: impl Fn(&str) -> Vec<u8>) -> Vec<u8> {
    let mut file = write_header(&mut header);
    for tensor in &header.tensors {
        file.extend(source(&tensor.name));
        file.resize(file.len().next_multiple_of(ALIGNMENT as usize), 0);
    }
    file
}

pub fn tensor_bytes<'a>(file: &'a [u8], header: &Header, name: &str) -> &'a [u8] {
    let tensor = header.tensors.iter().find(|tensor| tensor.name == name).unwrap();
    &file[tensor.offset as usize..][..tensor.bytes as usize]
}

pub fn cpu(threads: usize) -> CpuFactory {
    Box::new(move |plan| Ok(Box::new(Cpu::new(plan, Isa::best(), Pool::spawn(threads))?)))
}

pub fn load_weights(shards: &[&[u8]], options: &LoadOptions) -> Result<LoadedModel> {
    Loader::load_slices(shards, options.clone(), Devices::cpu_only(cpu(options.threads.unwrap_or(1))), |_| ())
}

pub fn load(shards: &[&[u8]], options: Value) -> Result<Model> {
    let options = LoadOptions::from_json(&options)?;
    Ok(Model::new(load_weights(shards, &options)?, &options, now_ms))
}

pub fn generate(model: &mut Model, input: Value, options: Value) -> Result<Reply> {
    model.generate(0, Request::from_json(&input, &options, 0)?, |_| Ok(()))
}
