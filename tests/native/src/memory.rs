//! What a load keeps in memory: rows that stay in the file, defaults that suit the device, and the estimate.

use std::{fs, path::PathBuf};

use minnow_engine::{
    ErrorCode::*,
    Result,
    arch::synthetic,
    format::TensorType,
    gguf::{Header, TensorInfo, read_header},
};
use minnow_native::{host::host, open::ModelFiles, system::now_ms};
use minnow_runtime::{Devices, Estimate, Host, LoadOptions, Loader, Model, Reply, Request};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    architectures::converted,
    requests::drain,
    support::{assert_refused, cpu, generate, load, tiny_file, tiny_header},
};

const GIB: u64 = 1 << 30;
const TABLE: &str = "per_layer_token_embd.weight";

fn tiny(name: &str, kind: TensorType) -> Vec<u8> {
    converted(name, kind, |_, _| ()).unwrap()
}

fn saved(file: &[u8]) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, file).unwrap();
    (folder, path)
}

fn load_for(host: Host, devices: Devices, file: &[u8], options: &Value) -> Result<Model> {
    let options = LoadOptions::from_json(options)?;
    let loader = Loader::new(vec![file.len() as u64], options.clone(), devices, host)?;
    Ok(Model::new(loader.feed_slices(&[file], |_| ())?, &options, now_ms))
}

fn estimate(header: &Header, device_bytes: Option<u64>, options: &Value) -> Result<Estimate> {
    Estimate::new(header, &LoadOptions::from_json(options)?, device_bytes, false)
}

/// Three requests at once, so that batches mix prefill and decode.
fn replies(model: &mut Model) -> Vec<Reply> {
    let options = json!({ "maxTokens": 6, "temperature": 0, "ignoreEos": true, "logprobs": 2 });
    for id in 0..3 {
        let tokens = Vec::from_iter((0..5 + 30 * id).map(|at| (7 * at + id) % 64));
        model.start(id, Request::from_json(&json!({ "tokens": tokens }), &options, 0).unwrap()).unwrap();
    }
    drain(model, 3).into_iter().map(Option::unwrap).collect()
}

fn assert_same_replies(found: &mut Model, expected: &mut Model) {
    for (found, expected) in replies(found).into_iter().zip(replies(expected)) {
        assert_eq!((found.tokens.len(), found.logprobs), (6, expected.logprobs));
    }
}

#[test]
fn rows_from_the_file_give_what_a_resident_table_gives() {
    for kind in [TensorType::F32, TensorType::Q8_0] {
        let file = tiny("gemma4", kind);
        let (_folder, path) = saved(&file);
        let files = ModelFiles::find(path.to_str().unwrap(), &mut |_, _, _| ()).unwrap();
        let mut stored =
            files.open(&LoadOptions::from_json(&json!({ "backend": "cpu" })).unwrap(), None, &[]).unwrap();
        let mut resident = load(&[&file], Value::Null).unwrap();
        // A saved KV cache is tied to these.
        assert_eq!(stored.loaded.fingerprints, resident.loaded.fingerprints);
        let table =
            read_header(&file).unwrap().tensors.into_iter().find(|tensor| tensor.name == TABLE).unwrap();
        assert_eq!(
            stored.loaded.placement.memory_bytes + table.bytes,
            resident.loaded.placement.memory_bytes
        );
        fs::remove_file(&path).unwrap();
        assert_same_replies(&mut stored, &mut resident);
    }
}

#[test]
fn a_file_that_changes_under_the_model_is_an_error_and_never_another_reply() {
    let file = tiny("gemma4", TensorType::F32);
    let table = read_header(&file).unwrap().tensors.into_iter().find(|tensor| tensor.name == TABLE).unwrap();
    let row = (table.offset + 9 * table.bytes / 64) as usize;
    let (_folder, path) = saved(&file);
    let open = |file: &[u8]| {
        load_for(host(std::slice::from_ref(&path)), Devices::cpu_only(cpu(1)), file, &Value::Null)
    };
    let ask = |model: &mut Model| generate(model, json!({ "tokens": [8, 9] }), json!({ "maxTokens": 1 }));
    let mut model = open(&file).unwrap();
    let mut changed = file.clone();
    changed[row..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    fs::write(&path, &changed).unwrap();
    assert_refused(ask(&mut model), CorruptModel, "has changed since it was loaded");
    assert_refused(ask(&mut open(&changed).unwrap()), CorruptModel, "not finite");
    fs::write(&path, &file[..row]).unwrap();
    assert_refused(ask(&mut model), CorruptModel, "cannot be read");
    fs::write(&path, &file).unwrap();
    ask(&mut model).unwrap();
}

#[test]
fn the_default_context_suits_the_device() {
    // Qwen3-0.6B's KV cache, of 114,688 bytes a token.
    let header =
        synthetic::header(&synthetic::shape(28, 1024, 3072, [16, 8], 128, 300), TensorType::Q4_0).unwrap();
    let context = |gibibytes: u64, options| {
        estimate(&header, Some(gibibytes * GIB), &options).unwrap().placement.context_length
    };
    assert_eq!([1, 2, 4, 8].map(|gibibytes| context(gibibytes, Value::Null)), [1024, 1024, 2304, 4096]);
    assert_eq!(context(4, json!({ "kvCache": "q8_0" })), 4096);
    assert_eq!(context(1, json!({ "contextLength": 8000 })), 8000);
}

#[test]
fn recurrent_states_that_crowd_the_device_lower_the_default_concurrency() {
    let file = tiny("qwen35", TensorType::F32);
    let open = |memory_bytes, options| {
        load_for(Host { memory_bytes, ..Host::default() }, Devices::cpu_only(cpu(1)), &file, &options)
            .unwrap()
    };
    let [mut crowded, mut roomy] = [Some(1000), Some(GIB)].map(|bytes| open(bytes, Value::Null));
    assert_eq!([&crowded, &roomy].map(|model| model.loaded.placement.concurrency), [1, 4]);
    assert_same_replies(&mut crowded, &mut roomy);
    assert!(crowded.loaded.backend.cache_bytes() < roomy.loaded.backend.cache_bytes());
    assert_eq!(open(Some(1000), json!({ "maxConcurrent": 3 })).loaded.placement.concurrency, 3);
}

#[test]
fn an_estimate_has_the_figures_and_the_refusals_of_a_load() {
    let mut long_vocabulary = tiny_header();
    let embedding =
        long_vocabulary.tensors.iter_mut().find(|tensor| tensor.name == "token_embd.weight").unwrap();
    *embedding = TensorInfo::new(embedding.name.clone(), vec![64, 299], embedding.kind).unwrap();
    let files = [
        tiny_file(),
        synthetic::file(long_vocabulary, 1).unwrap(),
        tiny("gemma4", TensorType::F32),
        tiny("bert", TensorType::F32),
    ];
    let all_options = [
        Value::Null,
        json!({ "memoryLimit": 34_000_000 }),
        json!({ "memoryLimit": 1_000_000 }),
        json!({ "contextLength": 20_000 }),
        json!({ "kvCache": "q4_0", "maxConcurrent": 9 }),
        json!({ "draft": "lookup" }),
    ];
    let mut refusals = 0;
    for file in &files {
        let (_folder, path) = saved(file);
        for options in &all_options {
            let small_device = Host { memory_bytes: Some(8 << 20), ..host(std::slice::from_ref(&path)) };
            let loaded = load_for(small_device, Devices::cpu_only(cpu(1)), file, options);
            let estimated = estimate(&read_header(file).unwrap(), Some(8 << 20), options)
                .and_then(|estimate| estimate.problem.map_or(Ok(estimate.placement), Err));
            refusals += usize::from(loaded.is_err());
            assert_eq!(format!("{estimated:?}"), format!("{:?}", loaded.map(|model| model.loaded.placement)));
        }
    }
    assert!((12..20).contains(&refusals), "{refusals}");
}

mod gpu {
    use minnow_gpu::{Device, Features, Gpu};
    use minnow_native::devices::{gpu_factory, wait};

    use super::*;
    use crate::support::assert_close;

    #[test]
    #[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
    fn rows_from_the_file_reach_the_gpu_and_a_split_model() {
        let device = wait(Device::open(Features::ALL, true)).unwrap();
        let file = tiny("gemma4", TensorType::F32);
        let (_folder, path) = saved(&file);
        for gpu_layers in [5, 4] {
            let [mut stored, mut resident] =
                [host(std::slice::from_ref(&path)), Host::default()].map(|host| {
                    let devices = Devices { cpu: cpu(1), gpu: Ok(gpu_factory(device.clone())) };
                    load_for(host, devices, &file, &json!({ "backend": "webgpu", "gpuLayers": gpu_layers }))
                        .unwrap()
                });
            assert_eq!(stored.loaded.backend_as::<Gpu>().is_some(), gpu_layers == 5);
            // The GPU's rounding depends on the batch, and the batches on the clock.
            for (found, expected) in replies(&mut stored).into_iter().zip(replies(&mut resident)) {
                assert_eq!(found.tokens, expected.tokens);
                for (found, expected) in found.logprobs.unwrap().iter().zip(expected.logprobs.unwrap()) {
                    assert_close(found.logprob.into(), expected.logprob.into(), 1e-3, gpu_layers);
                }
            }
        }
    }
}
