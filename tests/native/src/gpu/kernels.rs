//! Every shader against the reference: at WebGPU's default limits with no features, and then with each.

use minnow_conformance::{
    attention::{attention, check_model, model, quantised_caches, ragged},
    experts::mixtures,
    harness::{Case, Checked, Rounding, Subject, schedules, uniform},
    products::{product, products_of},
    rows::{embeddings, row_operations},
    states::{convolutions, recurrences},
};
use minnow_engine::{
    backend::{Backend, Batch, Capacity},
    format::TensorType::{self, *},
    generation::{Choice, Random, Sampler, Sampling},
    pages::CacheSize,
    plan::{Op, Plan},
    spec::{CacheShape, Heads, Reach},
};
use minnow_gpu::{Device, Features, Gpu};

use super::{open, translation::translate_all};

const fn capacity(rows: usize, pages: usize) -> Capacity {
    Capacity {
        rows,
        outputs: rows,
        cache: CacheSize { pages, window_pages: pages, states: 6 },
        chooses: false,
    }
}

const ROOMY: Capacity = capacity(512, 96);

fn subject(device: &Device, capacity: Capacity) -> Subject {
    let (device, features) = (device.clone(), device.features);
    Subject {
        name: features.describe(),
        make: Box::new(move |plan, _| Ok(Box::new(Gpu::new(&device, plan, capacity)?))),
        is_invariant: false,
        rounding: if features.packed_dot { Rounding::Sometimes } else { Rounding::Never },
    }
}

/// Runs a check on every variant, and then translates the shaders that it made for other interfaces.
fn on_variants(capacity: Capacity, binding_bytes: Option<u64>, check: impl Fn(&[Subject]) -> Checked) {
    let (plain, full) = (open(Features::default()), open(Features::ALL));
    assert_eq!(plain.binding_bytes, 128 << 20);
    let mut devices: Vec<_> =
        [plain.clone()].into_iter().chain(full.variants().into_iter().skip(1)).collect();
    devices
        .iter_mut()
        .for_each(|device| device.binding_bytes = binding_bytes.unwrap_or(device.binding_bytes));
    let subjects: Vec<_> = devices.iter().map(|device| subject(device, capacity)).collect();
    assert!(check(&subjects).unwrap() > 0);
    translate_all(&[plain.shaders(), full.shaders()].concat());
}

/// Every variant reads a matrix with the same code, and differs only in what it does with the values. These
/// types have each kind of value, scale and minimum, so the baseline is enough for the rest.
const ON_EVERY_VARIANT: [TensorType; 10] = [F32, F16, BF16, Q4_0, Q5_0, Q8_0, Q2K, Q4K, Q6K, IQ4NL];

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn products_of_every_type() {
    on_variants(ROOMY, None, |subjects| {
        let check = |kind: &TensorType| {
            products_of(*kind, if ON_EVERY_VARIANT.contains(kind) { subjects } else { &subjects[..1] })
        };
        TensorType::ALL.iter().map(check).sum()
    });
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn rows_and_attention() {
    on_variants(ROOMY, None, |subjects| {
        // No feature changes the shader for embeddings.
        Ok(embeddings(&subjects[..1])? + row_operations(subjects)? + attention(subjects)?)
    });
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn caches_of_codes() {
    // No feature changes how they are read or written.
    on_variants(ROOMY, None, |subjects| quantised_caches(&subjects[..1]));
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn states_and_experts() {
    on_variants(ROOMY, None, |subjects| {
        // The packed dot changes none of these.
        let subjects = &subjects[..subjects.len().min(2)];
        Ok(convolutions(subjects)? + recurrences(subjects)? + mixtures(subjects)?)
    });
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn every_architecture_agrees_with_transformers_and_llama_cpp() {
    let device = open(Features::ALL);
    let subject = subject(&device, capacity(70, 15));
    // In one batch, and in ragged steps of a few rows.
    crate::architectures::all().iter().for_each(|tiny| tiny.check(&subject, &[0, 3]));
    translate_all(&device.shaders());
}

/// A shader is the same text for each of its matrices, so one model with mixed types covers the fusions.
fn mixed_model() -> Case {
    let kinds = [("attn_q", Q4K), ("attn_k", Q5_0), ("attn_v", Q6K), ("ffn_gate", Q8_0), ("ffn_down", F16)];
    model(Q4_0, |name| kinds.iter().find(|(role, _)| name.contains(role)).map(|pair| pair.1)).unwrap()
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn fused_kernels_in_a_whole_model() {
    on_variants(ROOMY, None, |subjects| check_model(mixed_model(), subjects, "mixed"));
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_model_whose_matrices_and_cache_are_all_split() {
    // Room for 128 rows of a matrix, for one head of the cache, and no more.
    on_variants(capacity(33, 30), Some(40_000), |subjects| {
        Ok(check_model(model(Q8_0, |_| None).unwrap(), subjects, "split")? + mixtures(&subjects[..1])?)
    });
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_matrix_over_the_binding_limit_and_the_grid_limit() {
    let (columns, rows) = (32, 16 * 65_536 + 53);
    let mut random = Random::new(7);
    let weights = F32.random(columns * rows, 1.0, &mut random);
    assert!(weights.len() > 128 << 20);
    let case = product(F32, columns, weights, &uniform(columns, 1.0, &mut random));
    let plain = open(Features::default());
    // The first slice alone has one panel more than a side of the grid.
    for rows in [1, 9] {
        case.check(&[subject(&plain, capacity(9, 1))], "huge", 2e-5, &[vec![vec![rows]]]).unwrap();
    }
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn activations_past_the_range_of_f16() {
    on_variants(ROOMY, None, |subjects| {
        let mut random = Random::new(8);
        let check = |kind: TensorType| {
            let case = product(
                kind,
                256,
                kind.random(256 * 40, 1.0, &mut random),
                &uniform(20 * 256, 3e6, &mut random),
            );
            case.check(subjects, "large activations", 4.5 / 254.0, &schedules(20))
        };
        [F16, Q4_0].map(check).into_iter().sum()
    });
}

/// The tree of a reduction is the same for every size, and the baseline is the case of size one.
#[test]
#[cfg_attr(lacks_subgroups, ignore = "it needs a GPU adapter with subgroups")]
fn subgroups_change_no_bit() {
    let full = open(Features { subgroups: true, ..Features::default() });
    assert!(full.features.subgroups, "the baseline would be compared with itself");
    let mut random = Random::new(9);
    let mut attends = Case::default();
    let inputs =
        [6, 2, 2].map(|heads| attends.input(heads * 64, &uniform(50 * heads * 64, 2.0, &mut random)));
    attends.attend(
        CacheShape { heads: Heads { query: 6, key_value: 2, size: 64 }, reach: Reach::Past },
        None,
        inputs,
    );
    let multiplies =
        product(Q4_0, 2048, Q4_0.random(2048 * 40, 1.0, &mut random), &uniform(2048, 1.0, &mut random));
    for (case, schedule) in [(&attends, &ragged([90, 9, 1])[3]), (&multiplies, &schedules(2)[0])] {
        let run = |device: &Device| {
            case.outputs(&mut Gpu::new(device, case.plan.clone(), ROOMY).unwrap(), schedule).unwrap()
        };
        assert_eq!(run(&full.variants()[0]), run(&full));
    }
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn tokens_are_chosen_as_the_sampler_chooses_them() {
    const WIDTH: usize = 5000;
    const OUTPUTS: usize = 40;
    let device = open(Features::default());
    let ops = vec![Op::Receive { index: 0, out: 0 }, Op::KeepOutputRows];
    let plan = Plan { ops, buffers: vec![WIDTH], kept: vec![0], ..Plan::default() };
    let mut gpu = Gpu::new(&device, plan, Capacity { chooses: true, ..capacity(OUTPUTS, 3) }).unwrap();
    let mut random = Random::new(10);
    for round in 0..5 {
        let (mut batch, mut all, mut expected) = (Batch::default(), Vec::new(), Vec::new());
        batch.push(&[0; OUTPUTS], 0, &[0, 1, 2], OUTPUTS);
        for output in 0..OUTPUTS {
            let mut logits = uniform(WIDTH, 8.0, &mut random);
            match output % 4 {
                // Many ties, all below zero.
                0 => logits.iter_mut().for_each(|logit| *logit = logit.round() - 20.0),
                // The best are all with one thread, or in the padding.
                1 => logits.iter_mut().step_by(128).for_each(|logit| *logit += 9.0),
                2 => logits[WIDTH - 30..].iter_mut().for_each(|logit| *logit += 9.0),
                _ => {}
            }
            let vocabulary = [WIDTH - 10, WIDTH, 20][output % 3];
            let bias = |_| (random.below(vocabulary) as u32, [f32::NEG_INFINITY, 7.0, -1e9][random.below(3)]);
            let sampling = Sampling {
                logit_bias: (0..[0, 3, Choice::MAX_BIASES][round % 3]).map(bias).collect(),
                temperature: [0.0, 0.7, 5.0, 1e-30][random.below(4)],
                top_k: [1, 2, 40, Choice::MAX_CANDIDATES][random.below(4)],
                top_p: [0.0, 0.53, 0.957, 1.0][random.below(4)],
                min_p: [0.0, 0.8][random.below(2)],
                seed: random.bits(),
                ..Sampling::default()
            };
            let sampler = Sampler::new(sampling, &[]);
            batch.choices.extend(sampler.choice(vocabulary, 0));
            expected.push(sampler.choose(&mut logits.clone()[..vocabulary]));
            if let Some(&spoiled) = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].get(output) {
                logits[random.below(WIDTH)] = spoiled;
                expected[output] = Choice::NOT_FINITE;
            }
            all.extend(logits);
        }
        (batch.choices[5].bias, expected[5]) =
            ((0..20).map(|token| (token, f32::NEG_INFINITY)).collect(), Choice::NO_CANDIDATE);
        batch.inputs.push(all);
        gpu.run(batch).unwrap();
        assert_eq!(gpu.chosen(), expected);
    }
    translate_all(&device.shaders());
}
