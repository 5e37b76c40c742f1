//! The backward pass, against finite differences and against PyTorch.

use std::{collections::BTreeSet, ops::Range};

use minnow_engine::{arch::Role, format::TensorType, generation::Random, gguf::TensorInfo, plan::Plan};
use minnow_toolkit::{
    corpus::Example,
    finetune::{
        learner::Learner,
        lora::Lora,
        optimiser::{AdamW, length},
    },
    gradient::{Network, Precision},
    math::{Workers, dot},
    original::Original,
};
use serde_json::Value;

use super::{Folder, byte_model};
use crate::{
    architectures::{all, file, records},
    serving::adapters::adapter,
    support::{assert_close, recorded},
};

/// As the recording scripts make them.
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

fn learner<'a>(base: &'a Original, lora: &'a Lora, workers: &'a Workers) -> Learner<'a> {
    let student = Network::new(base, lora.spec.clone(), Precision::AsStored, workers).unwrap();
    Learner { lora, student, teacher: None, workers }
}

fn loss(learner: &mut Learner, values: &[f32], examples: &[Example], gradient: Option<&mut [f32]>) -> f32 {
    learner.lora.load(values, &mut learner.student).unwrap();
    learner.loss(&Vec::from_iter(examples), gradient).unwrap()
}

fn gradient(learner: &mut Learner, values: &[f32], examples: &[Example]) -> (f32, Vec<f32>) {
    let mut gradient = vec![0.0; values.len()];
    (loss(learner, values, examples, Some(&mut gradient)), gradient)
}

fn span(tensor: &TensorInfo) -> Range<usize> {
    tensor.offset as usize / 4..(tensor.offset + tensor.bytes) as usize / 4
}

fn noise(count: usize, size: f32, seed: u64) -> Vec<f32> {
    let mut random = Random::new(seed);
    (0..count).map(|_| size * (2.0 * random.unit() as f32 - 1.0)).collect()
}

/// Moves each half along its own gradient plus as much of a random direction, which shows both a wrong
/// gradient and a missing part. The error is a share of the slope.
fn worst_difference(learner: &mut Learner) -> (f32, String) {
    let (values, examples) = (noise(learner.lora.start(0).len(), 0.15, 1), examples(2));
    let (_, slopes) = gradient(learner, &values, &examples);
    let mut worst = (0.0, String::new());
    for tensor in &learner.lora.header.tensors {
        let (own, random) = (&slopes[span(tensor)], noise(span(tensor).len(), 1.0, tensor.offset));
        let (own_length, random_length) = (length(own), length(&random));
        assert!(own_length > 1e-4, "{} has no gradient", tensor.name);
        let direction: Vec<_> =
            own.iter().zip(&random).map(|(g, r)| g / own_length + r / random_length).collect();
        let mut at = |step: f32| {
            let mut moved = values.clone();
            moved[span(tensor)].iter_mut().zip(&direction).for_each(|(value, along)| *value += step * along);
            loss(learner, &moved, &examples, None)
        };
        // The cache's f16 makes the loss rough, so the step is long and the formula has five points.
        let step = (0.02 / own_length).min(0.1);
        let slope = (8.0 * (at(step) - at(-step)) - (at(2.0 * step) - at(-2.0 * step))) / (12.0 * step);
        let error = (slope - dot(own, &direction)).abs() / own_length;
        if error > worst.0 || error.is_nan() {
            worst = (error, tensor.name.clone());
        }
    }
    worst
}

#[test]
fn every_rule_passes_finite_differences() {
    let (folder, workers, mut operations) = (Folder::new(), Workers::spawn(1), BTreeSet::new());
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
        let (error, tensor) = worst_difference(&mut learner(&base, &lora, &workers));
        assert!(error < 0.03, "{}, {tensor}: {error}", tiny.name);
    }
    assert_eq!(refused, ["qwen3moe", "qwen35", "lfm2", "bert"]);
    for rule in ["Activate", "Adapt", "Add", "Attention", "MatMul", "Norm", "Rope", "Scale"] {
        assert!(operations.contains(rule), "no model has {rule}");
    }
}

#[test]
fn the_divergence_from_a_teacher_passes_finite_differences() {
    let (folder, workers) = (Folder::new(), Workers::spawn(1));
    let [base, teacher] = ["llama-3.2", "qwen2"].map(|name| folder.model(name, file(name)));
    let lora = Lora::new(&base, 2, 2.0).unwrap();
    let teacher = Network::new(&teacher, teacher.spec.clone(), Precision::AsStored, &workers).ok();
    let (error, tensor) = worst_difference(&mut Learner { teacher, ..learner(&base, &lora, &workers) });
    assert!(error < 0.03, "{tensor}: {error}");
}

#[test]
fn recomputing_gives_the_same_gradient() {
    let (folder, workers) = (Folder::new(), Workers::spawn(2));
    for name in ["llama-3.2", "gemma4"] {
        let base = folder.model(name, file(name));
        let lora = Lora::new(&base, 2, 2.0).unwrap();
        let (mut learner, values) = (learner(&base, &lora, &workers), noise(lora.start(0).len(), 0.15, 1));
        let [kept, some, none] = [usize::MAX, 200_000, 0].map(|bytes| {
            learner.student.tape_bytes = bytes;
            gradient(&mut learner, &values, &examples(1))
        });
        assert!(kept == some && kept == none, "{name}");
    }
}

#[test]
fn a_quantised_base_has_the_gradient_of_its_own_values() {
    let (folder, workers) = (Folder::new(), Workers::spawn(1));
    let quantised = byte_model(64, 96, TensorType::Q4_0);
    let [found, expected] =
        [("q", &quantised), ("f", &super::quantize::widened(&quantised))].map(|(name, file)| {
            let base = folder.model(name, file);
            let lora = Lora::new(&base, 4, 4.0).unwrap();
            gradient(&mut learner(&base, &lora, &workers), &noise(lora.start(0).len(), 0.1, 1), &examples(1))
                .1
        });
    let error: Vec<_> = found.iter().zip(&expected).map(|(a, b)| a - b).collect();
    assert!(length(&error) < 0.05 * length(&expected), "{}", length(&error) / length(&expected));
}

/// The name in GGUF of one of peft's.
fn gguf_name(name: &str) -> String {
    let (layer, rest) = name.strip_prefix("base_model.model.model.layers.").unwrap().split_once('.').unwrap();
    let (module, half) = rest.strip_suffix(".weight").unwrap().rsplit_once('.').unwrap();
    format!(
        "{}.{}",
        Role::of_checkpoint_tensor(module).unwrap().name(layer.parse().unwrap()),
        half.to_lowercase()
    )
}

#[test]
fn training_steps_match_pytorch_with_peft() {
    let (folder, workers, record) = (Folder::new(), Workers::spawn(1), recorded("training.json"));
    let number = |value: &Value| value.as_f64().unwrap();
    let [rate, decay, clip] = ["rate", "weightDecay", "clip"].map(|key| number(&record[key]) as f32);
    let examples = examples(number(&record["firstScored"]) as usize);
    for (name, expected) in record["models"].as_object().unwrap() {
        let (base, start) = (folder.model(name, file(name)), adapter(name).unwrap());
        let header = minnow_engine::gguf::read_header(&start).unwrap();
        let alpha = header.metadata.float("adapter.lora.alpha").unwrap().unwrap();
        let lora = Lora::new(&base, header.tensors[0].shape[1] as usize, alpha).unwrap();
        let mut values = vec![0.0; lora.start(0).len()];
        for tensor in &lora.header.tensors {
            let bytes = crate::support::tensor_bytes(&start, &header, &tensor.name);
            TensorType::F32.decode(bytes, &mut values[span(tensor)]);
        }
        let (mut learner, mut optimiser) = (learner(&base, &lora, &workers), AdamW::new(values));
        for (step, wanted) in expected["losses"].as_array().unwrap().iter().enumerate() {
            let (loss, slopes) = gradient(&mut learner, &optimiser.values, &examples);
            assert_close(loss.into(), number(wanted), 0.0005, (name, step));
            optimiser.step(&slopes, rate, decay, clip);
            if step > 0 {
                continue;
            }
            assert_close(f64::from(length(&slopes)) / number(&expected["gradientLength"]), 1.0, 0.002, name);
            assert_eq!(expected["halves"].as_object().unwrap().len(), lora.header.tensors.len());
            for (half, wanted) in expected["halves"].as_object().unwrap() {
                let tensor = lora.header.tensors.iter().find(|it| it.name == gguf_name(half)).unwrap();
                assert_close(
                    f64::from(length(&slopes[span(tensor)])) / number(&wanted["length"]),
                    1.0,
                    0.003,
                    half,
                );
                let typical = number(&wanted["length"]) / (tensor.elements() as f64).sqrt();
                for (key, all, tolerance) in
                    [("gradient", &slopes, 0.02 * typical), ("after", &optimiser.values, 1e-4)]
                {
                    let (own, width) = (&all[span(tensor)], tensor.shape[0] as usize);
                    let ends = [&own[..width], &own[own.len() - width..]].concat();
                    for (at, value) in wanted[key].as_str().unwrap().split(' ').enumerate() {
                        assert_close(
                            ends[at * ends.len() / 8].into(),
                            value.parse().unwrap(),
                            tolerance,
                            (half, key),
                        );
                    }
                }
            }
        }
    }
}
