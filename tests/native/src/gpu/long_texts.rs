//! Texts to embed that have more rows than the batch's uniform holds.

use minnow_engine::{
    arch::synthetic,
    batch::Batch,
    format::TensorType,
    gguf::{TensorInfo, read_header},
};
use minnow_gpu::Features;
use minnow_native::devices::gpu_factory;
use minnow_runtime::Model;
use serde_json::{Value, json};

use super::{load_on, open};
use crate::{
    architectures::converted,
    support::{assert_close, load},
};

const CONTEXT: usize = 1100;

fn hidden_states(model: &mut Model, length: usize) -> Vec<f32> {
    let tokens = Vec::from_iter((0..length as u32).map(|at| at * at % 61));
    let backend = &mut model.loaded.backend;
    backend.run(Batch::single_sequence(&tokens, 0, length, model.loaded.placement.cache)).unwrap();
    (0..length).flat_map(|row| backend.logits(row).to_vec()).collect()
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_text_as_long_as_the_context_is_embedded_as_on_the_cpu() {
    let device = open(Features::ALL);
    // One has a table of positions, and the other RoPE.
    for name in ["bert", "qwen3"] {
        let mut header = read_header(&converted(name, TensorType::F32, |_, _| ()).unwrap()).unwrap();
        header.metadata.set(&format!("{name}.context_length"), CONTEXT as u32);
        header.metadata.set(&format!("{name}.pooling_type"), 1u32);
        header.tensors.retain(|tensor| tensor.name != "output.weight");
        for tensor in header.tensors.iter_mut().filter(|tensor| tensor.name == "position_embd.weight") {
            *tensor =
                TensorInfo::new(tensor.name.clone(), vec![tensor.shape[0], CONTEXT as u64], tensor.kind)
                    .unwrap();
        }
        let file = synthetic::file(header, 1).unwrap();
        let mut gpu = load_on(gpu_factory(device.clone()), &file, json!({ "backend": "webgpu" })).unwrap();
        let mut cpu = load(&[&file], Value::Null).unwrap();
        for length in [CONTEXT, 5] {
            let [found, expected] = [&mut gpu, &mut cpu].map(|model| hidden_states(model, length));
            for (at, (found, expected)) in found.into_iter().zip(expected).enumerate() {
                assert_close(found.into(), expected.into(), 0.02, (name, length, at));
            }
        }
    }
}
