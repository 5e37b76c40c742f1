//! Compares `minnow convert` with llama.cpp's converter, on the same tiny checkpoints.

use std::fs;

use minnow_engine::{arch, format::TensorType, gguf::read_header, plan::Plan};
use minnow_toolkit::convert::convert;
use serde_json::Value;

use super::{all, checkpoint, tensors};
use crate::support::{sha256, tensor_bytes};

/// The folder has the model's name, by which a converter knows Qwen3-Reranker.
fn converted(name: &str, record: &Value) -> Vec<u8> {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join(name);
    let write = |path: &str, bytes: &[u8]| {
        fs::create_dir_all(folder.join(path).parent().unwrap()).unwrap();
        fs::write(folder.join(path), bytes).unwrap();
    };
    for (path, text) in record["files"].as_object().unwrap() {
        write(path, text.as_str().unwrap().as_bytes());
    }
    let (names, values) = tensors(&record["tensors"]);
    let (dense, main): (Vec<_>, Vec<_>) =
        names.into_iter().zip(values).partition(|(name, _)| name.ends_with("_Dense"));
    for (module, values) in dense {
        write(&format!("{module}/model.safetensors"), &checkpoint(&["linear.weight".into()], &[values]));
    }
    let (names, values): (Vec<_>, Vec<_>) = main.into_iter().unzip();
    write("model.safetensors", &checkpoint(&names, &values));
    let target = parent.path().join("model.gguf");
    convert(folder.to_str().unwrap(), &target, TensorType::F32, &mut |_, _, _| ())
        .unwrap_or_else(|error| panic!("{name}: {error}"));
    fs::read(target).unwrap()
}

#[test]
fn the_converter_writes_llama_cpps_tensors_and_describes_the_same_model() {
    let mut compared = 0;
    for tiny in all().iter().filter(|tiny| !tiny.record["checkpoint"].is_null()) {
        let record = &tiny.record["checkpoint"];
        let file = converted(tiny.name, record);
        let [ours, theirs] = [&file, &tiny.file].map(|file| {
            let mut header = read_header(file).unwrap();
            header.tensors.sort_by(|a, b| a.name.cmp(&b.name));
            header
        });
        let [found, expected] = [&ours, &theirs].map(|header| {
            let spec = arch::describe(header).unwrap();
            let plan = Plan::new(&spec);
            let shapes: Vec<_> = header.tensors.iter().map(|tensor| (&tensor.name, &tensor.shape)).collect();
            (shapes, spec.context_length, spec.pooling(), plan.ops, plan.kv_caches)
        });
        assert_eq!(found, expected, "{}", tiny.name);

        // The top half of each value, since an exponential's last bit depends on the library.
        let digested = ours.tensors.iter().flat_map(|tensor| {
            let values = tensor_bytes(&file, &ours, &tensor.name).chunks(4);
            tensor.name.as_bytes().iter().chain(values.flat_map(|value| &value[2..]))
        });
        assert_eq!(sha256(digested.copied().collect::<Vec<_>>()), record["sha256"], "{}", tiny.name);
        compared += 1;
    }
    assert!(compared >= 11);
}
