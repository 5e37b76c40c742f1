//! The backward pass, against finite differences and against PyTorch.

use std::{collections::BTreeSet, ops::Range};

use minnow_engine::{arch::TensorRole, format::TensorType, gguf::TensorInfo, plan::Plan, random::Random};
use minnow_toolkit::{
    common::{
        backward::{Network, Precision},
        corpus::Example,
        linalg::{Workers, dot},
        model_file::SourceModel,
    },
    train::{
        lora::Lora,
        optimizer::{AdamW, l2_norm},
        trainer::Trainer,
    },
};
use serde_json::Value;

use super::{Folder, byte_model};
use crate::{
    architectures::{all, file, records},
    serving::lora::adapter,
    support::{assert_close, recorded},
};

/// The same examples as the recording scripts use.
fn examples(first_scored: usize) -> Vec<Example> {
    let lengths = records()["lengths"].as_array().unwrap().iter().map(|it| it.as_u64().unwrap() as usize);
    let example = |(first, length): (usize, usize)| Example {
        tokens: (first..first + length).map(|token| token as u32 % 64).collect(),
        scored: Vec::from_iter(Some(first_scored..length)),
        line: 0,
        is_chat: false,
    };
    lengths.enumerate().map(example).collect()
}

fn trainer<'a>(base: &'a SourceModel, lora: &'a Lora, workers: &'a Workers) -> Trainer<'a> {
    let student = Network::new(base, lora.spec.clone(), Precision::AsStored, workers).unwrap();
    Trainer { lora, student, teacher: None, workers }
}

fn loss(trainer: &mut Trainer, values: &[f32], examples: &[Example], gradient: Option<&mut [f32]>) -> f32 {
    trainer.lora.load(values, &mut trainer.student).unwrap();
    trainer.loss(&Vec::from_iter(examples), gradient).unwrap()
}

fn gradient(trainer: &mut Trainer, values: &[f32], examples: &[Example]) -> (f32, Vec<f32>) {
    let mut gradient = vec![0.0; values.len()];
    (loss(trainer, values, examples, Some(&mut gradient)), gradient)
}

fn value_range(tensor: &TensorInfo) -> Range<usize> {
    tensor.offset as usize / 4..(tensor.offset + tensor.bytes) as usize / 4
}

fn noise(count: usize, size: f32, seed: u64) -> Vec<f32> {
    let mut random = Random::new(seed);
    (0..count).map(|_| size * (2.0 * random.uniform() as f32 - 1.0)).collect()
}

/// Compares the gradient of each LoRA matrix with a finite difference, and returns the worst error, relative
/// to the gradient's norm, with its tensor. The direction is the gradient plus a random vector of equal norm,
/// which reveals both a wrong gradient and a missing component.
fn worst_gradient_error(trainer: &mut Trainer) -> (f32, String) {
    let values = noise(trainer.lora.initial_params(0).len(), 0.15, 1);
    let examples = examples(2);
    let (_, gradients) = gradient(trainer, &values, &examples);
    let mut worst = (0.0, String::new());
    for tensor in &trainer.lora.header.tensors {
        let tensor_gradient = &gradients[value_range(tensor)];
        let random = noise(value_range(tensor).len(), 1.0, tensor.offset);
        let gradient_norm = l2_norm(tensor_gradient);
        let random_norm = l2_norm(&random);
        assert!(gradient_norm > 1e-4, "{} has no gradient", tensor.name);
        let direction: Vec<_> =
            tensor_gradient.iter().zip(&random).map(|(g, r)| g / gradient_norm + r / random_norm).collect();
        let mut at = |step: f32| {
            let mut moved = values.clone();
            moved[value_range(tensor)]
                .iter_mut()
                .zip(&direction)
                .for_each(|(value, along)| *value += step * along);
            loss(trainer, &moved, &examples, None)
        };
        // The f16 KV cache makes the loss noisy, so use a long step and a five-point stencil.
        let step = (0.02 / gradient_norm).min(0.1);
        let slope = (8.0 * (at(step) - at(-step)) - (at(2.0 * step) - at(-2.0 * step))) / (12.0 * step);
        let error = (slope - dot(tensor_gradient, &direction)).abs() / gradient_norm;
        if error > worst.0 || error.is_nan() {
            worst = (error, tensor.name.clone());
        }
    }
    worst
}

#[test]
fn every_operations_backward_pass_matches_finite_differences() {
    let folder = Folder::new();
    let workers = Workers::spawn(1);
    let mut operations = BTreeSet::new();
    let mut refused = Vec::new();
    for tiny in all() {
        let base = folder.model(tiny.name, &tiny.file);
        if Network::ensure_trainable(&base.spec).is_err() {
            refused.push(tiny.name);
            continue;
        }
        let lora = Lora::new(&base, 2, 2.0).unwrap();
        let names = Plan::new(&lora.spec).ops.into_iter().map(|op| format!("{op:?}"));
        operations.extend(names.map(|name| name.split(' ').next().unwrap().to_owned()));
        let (error, tensor) = worst_gradient_error(&mut trainer(&base, &lora, &workers));
        assert!(error < 0.03, "{}, {tensor}: {error}", tiny.name);
    }
    assert_eq!(refused[..4], ["qwen3moe", "qwen35", "lfm2", "bert"]);
    assert!(!refused.contains(&"gpt2") && !refused.contains(&"mistral3"), "{refused:?}");
    for rule in ["Activate", "Add", "Attention", "Lora", "MatMul", "Norm", "Rope", "Scale"] {
        assert!(operations.contains(rule), "no model has {rule}");
    }
}

#[test]
fn the_distillation_loss_matches_finite_differences() {
    let folder = Folder::new();
    let workers = Workers::spawn(1);
    let [base, teacher] = ["llama-3.2", "qwen2"].map(|name| folder.model(name, file(name)));
    let lora = Lora::new(&base, 2, 2.0).unwrap();
    let teacher = Network::new(&teacher, teacher.spec.clone(), Precision::AsStored, &workers).ok();
    let (error, tensor) = worst_gradient_error(&mut Trainer { teacher, ..trainer(&base, &lora, &workers) });
    assert!(error < 0.03, "{tensor}: {error}");
}

#[test]
fn gradient_checkpointing_gives_the_same_gradient() {
    let folder = Folder::new();
    let workers = Workers::spawn(2);
    for name in ["llama-3.2", "gemma4"] {
        let base = folder.model(name, file(name));
        let lora = Lora::new(&base, 2, 2.0).unwrap();
        let mut trainer = trainer(&base, &lora, &workers);
        let values = noise(lora.initial_params(0).len(), 0.15, 1);
        let [kept, some, none] = [usize::MAX, 200_000, 0].map(|bytes| {
            trainer.student.tape_bytes = bytes;
            gradient(&mut trainer, &values, &examples(1))
        });
        assert!(kept == some && kept == none, "{name}");
    }
}

#[test]
fn a_quantised_base_has_the_gradient_of_its_dequantised_weights() {
    let folder = Folder::new();
    let workers = Workers::spawn(1);
    let quantised = byte_model(64, 96, TensorType::Q4_0);
    let [found, expected] =
        [("q", &quantised), ("f", &super::quantize::dequantised(&quantised))].map(|(name, file)| {
            let base = folder.model(name, file);
            let lora = Lora::new(&base, 4, 4.0).unwrap();
            gradient(
                &mut trainer(&base, &lora, &workers),
                &noise(lora.initial_params(0).len(), 0.1, 1),
                &examples(1),
            )
            .1
        });
    let error: Vec<_> = found.iter().zip(&expected).map(|(a, b)| a - b).collect();
    assert!(l2_norm(&error) < 0.05 * l2_norm(&expected), "{}", l2_norm(&error) / l2_norm(&expected));
}

/// The GGUF name of a PEFT tensor.
fn gguf_name(name: &str) -> String {
    let (layer, rest) = name.strip_prefix("base_model.model.model.layers.").unwrap().split_once('.').unwrap();
    let (module, matrix) = rest.strip_suffix(".weight").unwrap().rsplit_once('.').unwrap();
    format!(
        "{}.{}",
        TensorRole::of_checkpoint_tensor(module).unwrap().name(layer.parse().unwrap()),
        matrix.to_lowercase()
    )
}

#[test]
fn training_steps_match_pytorch_with_peft() {
    let folder = Folder::new();
    let workers = Workers::spawn(1);
    let record = recorded("training.json");
    let number = |value: &Value| value.as_f64().unwrap();
    let [rate, decay, clip] = ["rate", "weightDecay", "clip"].map(|key| number(&record[key]) as f32);
    let examples = examples(number(&record["firstScored"]) as usize);
    for (name, expected) in record["models"].as_object().unwrap() {
        let base = folder.model(name, file(name));
        let start = adapter(name).unwrap();
        let header = minnow_engine::gguf::read_header(&start).unwrap();
        let alpha = header.metadata.float("adapter.lora.alpha").unwrap().unwrap();
        let lora = Lora::new(&base, header.tensors[0].shape[1] as usize, alpha).unwrap();
        let mut values = vec![0.0; lora.initial_params(0).len()];
        for tensor in &lora.header.tensors {
            let bytes = crate::support::tensor_bytes(&start, &header, &tensor.name);
            TensorType::F32.decode(bytes, &mut values[value_range(tensor)]);
        }
        let mut trainer = trainer(&base, &lora, &workers);
        let mut optimiser = AdamW::new(values);
        for (step, wanted) in expected["losses"].as_array().unwrap().iter().enumerate() {
            let (loss, gradients) = gradient(&mut trainer, &optimiser.params, &examples);
            assert_close(loss.into(), number(wanted), 0.0005, (name, step));
            optimiser.step(&gradients, rate, decay, clip);
            if step > 0 {
                continue;
            }
            assert_close(
                f64::from(l2_norm(&gradients)) / number(&expected["gradientLength"]),
                1.0,
                0.002,
                name,
            );
            assert_eq!(expected["halves"].as_object().unwrap().len(), lora.header.tensors.len());
            for (matrix, wanted) in expected["halves"].as_object().unwrap() {
                let tensor = lora.header.tensors.iter().find(|it| it.name == gguf_name(matrix)).unwrap();
                assert_close(
                    f64::from(l2_norm(&gradients[value_range(tensor)])) / number(&wanted["length"]),
                    1.0,
                    0.003,
                    matrix,
                );
                let typical = number(&wanted["length"]) / (tensor.elements() as f64).sqrt();
                for (key, all, tolerance) in
                    [("gradient", &gradients, 0.02 * typical), ("after", &optimiser.params, 1e-4)]
                {
                    let values = &all[value_range(tensor)];
                    let width = tensor.shape[0] as usize;
                    let ends = [&values[..width], &values[values.len() - width..]].concat();
                    for (at, value) in wanted[key].as_str().unwrap().split(' ').enumerate() {
                        assert_close(
                            ends[at * ends.len() / 8].into(),
                            value.parse().unwrap(),
                            tolerance,
                            (matrix, key),
                        );
                    }
                }
            }
        }
    }
}
