//! Whisper on the GPU, and split between the CPU and the GPU, against transformers.

use minnow_engine::{error, format::TensorType};
use minnow_gpu::Features;
use minnow_native::devices::gpu_factory;
use minnow_runtime::{Devices, GpuFactory};
use serde_json::{Value, json};

use super::{open, translation::translate_all};
use crate::{
    architectures::{
        agreement::TOLERANCE,
        whisper::{Decoding, file, random_file},
    },
    support::cpu,
};

fn load(gpu: GpuFactory, file: &[u8], options: Value) -> Decoding {
    Decoding::new(file, Devices { cpu: cpu(1), gpu: Ok(gpu) }, options).unwrap()
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn whisper_agrees_with_transformers() {
    let device = open(Features::ALL);
    for (name, gpu_layers) in [("webgpu", 2), ("hybrid", 1)] {
        let options = json!({ "gpuLayers": gpu_layers, "maxConcurrent": 2 });
        let mut decoding = load(gpu_factory(device.clone()), file(), options);
        let placement = &decoding.loaded.placement;
        assert_eq!((placement.name(), &placement.fallback_reason), (name, &None));
        let error = decoding.error();
        println!("the largest error is {error}");
        assert!(error <= TOLERANCE, "{name}: {error}");
    }
    translate_all(&device.shaders());
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_quantised_whisper_passes_its_self_test() {
    let file = random_file(TensorType::Q8_0, |_| ());
    let placement = load(gpu_factory(open(Features::ALL)), &file, Value::Null).loaded.placement;
    assert_eq!((placement.name(), placement.fallback_reason), ("webgpu", None));
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn whisper_runs_on_the_cpu_if_its_encoder_does_not_fit_the_gpu() {
    let make = gpu_factory(open(Features::ALL));
    let without_encoder: GpuFactory =
        Box::new(
            move |job| if job.plan.pools_rows { Err(error!(OutOfMemory, "it is full")) } else { make(job) },
        );
    let mut decoding = load(without_encoder, file(), Value::Null);
    let reason = decoding.loaded.placement.fallback_reason.as_deref();
    assert_eq!(reason, Some("The model runs on the CPU: it is full."));
    assert!(decoding.error() <= TOLERANCE);
}
