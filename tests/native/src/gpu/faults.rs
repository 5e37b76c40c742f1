//! How loading and requests behave when the GPU runs out of memory, rejects a shader or is lost.

use std::{cell::RefCell, rc::Rc};

use minnow_engine::{ErrorCode::*, error, gguf::read_header};
use minnow_gpu::{Device, Features};
use minnow_native::devices::gpu_factory;
use minnow_runtime::{Event, GpuFactory, Model};
use serde_json::{Value, json};

use super::{
    load_on, open,
    requests::{float_file, generate_alone, request},
};
use crate::support::{assemble, assert_refused, generate, load, tensor_bytes};

fn placement(model: &Model) -> (usize, String) {
    (model.loaded.placement.gpu_layers, model.loaded.placement.fallback_reason.clone().unwrap_or_default())
}

/// A GPU that has memory for only this many layers.
fn gpu_with_room_for(device: &Device, layers: usize) -> GpuFactory {
    let make = gpu_factory(device.clone());
    Box::new(move |job| {
        if job.plan.kv_caches.len() > layers { Err(error!(OutOfMemory, "it is full")) } else { make(job) }
    })
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn layers_that_the_gpu_has_no_memory_for_go_to_the_cpu() {
    let device = open(Features::ALL);
    let file = float_file();
    let mut model = load_on(gpu_with_room_for(&device, 2), &file, json!({ "backend": "webgpu" })).unwrap();
    assert_eq!(placement(&model), (2, "The model runs on the GPU for 2 of its 4 layers: it is full.".into()));
    assert_eq!(
        generate_alone(&mut model, 1).tokens,
        generate_alone(&mut load(&[&file], Value::Null).unwrap(), 1).tokens
    );
    assert_eq!(placement(&load_on(gpu_with_room_for(&device, 0), &file, Value::Null).unwrap()).0, 0);
    for (layers, options) in
        [(0, json!({ "backend": "webgpu" })), (2, json!({ "backend": "webgpu", "gpuLayers": 3 }))]
    {
        assert_refused(
            load_on(gpu_with_room_for(&device, layers), &file, options),
            OutOfMemory,
            "it is full",
        );
    }
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_memory_limit_splits_the_layers() {
    let device = open(Features::ALL);
    let file = float_file();
    let with_room_for = |tokens: u64| {
        let limit = (32 << 20) + file.len() as u64 + tokens * 4 * 128;
        load_on(gpu_factory(device.clone()), &file, json!({ "memoryLimit": limit, "contextLength": 16_000 }))
    };
    assert_eq!(placement(&with_room_for(16_000).unwrap()), (4, String::new()));
    let (layers, reason) = placement(&with_room_for(12_000).unwrap());
    assert!(layers == 3 && reason.contains("memoryLimit"), "{layers}: {reason}");
    assert_refused(with_room_for(1000), OutOfMemory, "memoryLimit");
}

#[test]
fn the_baseline_is_tried_before_the_cpu() {
    let tries = Rc::new(RefCell::new(Vec::new()));
    let broken = || -> GpuFactory {
        let tries = Rc::clone(&tries);
        Box::new(move |job| {
            tries.borrow_mut().push((job.is_baseline, job.check.is_some()));
            Err(error!(Internal, "a shader did not compile"))
        })
    };
    let model = load_on(broken(), &float_file(), Value::Null).unwrap();
    assert_eq!(placement(&model), (0, "The model runs on the CPU: a shader did not compile.".into()));
    assert_eq!(*tries.borrow(), [(false, true), (true, true)]);
    assert_refused(
        load_on(broken(), &float_file(), json!({ "backend": "webgpu" })),
        BackendUnavailable,
        "compile",
    );
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_reply_continues_after_the_device_is_lost() {
    let file = float_file();
    let expected = generate_alone(&mut load(&[&file], Value::Null).unwrap(), 0);
    let device = open(Features::ALL);
    let mut model = load_on(gpu_factory(device.clone()), &file, Value::Null).unwrap();
    model.start(0, request(0)).unwrap();
    let mut pieces = Vec::new();
    let mut losses = 0;
    let mut reply = None;
    while !model.is_idle() {
        for event in model.step() {
            match event {
                Event::Token(_, text) => pieces.push(text),
                Event::Done(_, result) => reply = Some(result.unwrap()),
                Event::Pooled(..)
                | Event::Scored(..)
                | Event::Transcribed(..)
                | Event::Reasoning(..)
                | Event::ToolCall { .. }
                | Event::KvTransferDone(..) => {
                    unreachable!()
                }
                Event::DeviceLost(_) => {
                    losses += 1;
                    let again = load_on(gpu_factory(open(Features::ALL)), &file, Value::Null).unwrap();
                    model.resume(again.loaded).unwrap();
                }
            }
        }
        if pieces.len() == 7 {
            device.destroy();
        }
    }
    assert_eq!((losses, reply.unwrap().tokens, pieces.concat()), (1, expected.tokens, expected.text));
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_caller_that_cannot_rebuild_gets_device_lost() {
    let device = open(Features::ALL);
    let mut model = load_on(gpu_factory(device.clone()), &float_file(), Value::Null).unwrap();
    device.destroy();
    for _ in 0..2 {
        assert_refused(model.generate(0, request(0), |_| Ok(())), DeviceLost, "lost");
    }
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn values_that_are_not_finite_are_never_sampled() {
    let device = open(Features::ALL);
    let file = float_file();
    let header = read_header(&file).unwrap();
    let load_with = |tensor: &str, value: f32| {
        let changed = assemble(header.clone(), |name| match tensor_bytes(&file, &header, name) {
            bytes if name == tensor => value.to_le_bytes().repeat(bytes.len() / 4),
            bytes => bytes.to_vec(),
        });
        load_on(gpu_factory(device.clone()), &changed, Value::Null)
    };
    assert_refused(load_with("blk.1.ffn_up.weight", f32::NAN), CorruptModel, "blk.1.ffn_up");
    let mut overflowing = load_with("output_norm.weight", f32::MAX).unwrap();
    for options in [json!({ "temperature": 0 }), json!({}), json!({ "logprobs": 1 })] {
        assert_refused(
            generate(&mut overflowing, json!({ "prompt": "hello" }), options),
            CorruptModel,
            "not finite",
        );
    }
}
