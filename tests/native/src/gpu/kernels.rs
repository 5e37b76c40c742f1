//! Every shader against the reference back end: at WebGPU's default limits with no features, and then with
//! each set of optional features.

use minnow_conformance::{
    attention::{attention, check_model, model, quantised_kv_caches, ragged_schedules},
    harness::{Case, CheckResult, Rounding, TestBackend, schedules, uniform},
    matmul::{check_matmuls_of, matmul_case},
    moe::moe_layers,
    recurrent::{causal_convolutions, gated_delta_net},
    rowwise::{embeddings, row_operations},
};
use minnow_engine::{
    backend::{Backend, Capacity},
    batch::{Batch, SamplingParams},
    format::TensorType::{self, *},
    generation::{Sampler, SamplerConfig},
    kv_cache::KvCacheSize,
    plan::{Op, Plan},
    random::Random,
    spec::{AttentionMask, Heads, KvCacheShape},
};
use minnow_gpu::{Device, Features, Gpu};

use super::{open, translation::translate_all};

const fn capacity(rows: usize, pages: usize) -> Capacity {
    Capacity {
        rows,
        outputs: rows,
        cache: KvCacheSize { pages, window_pages: pages, states: 6 },
        samples: false,
    }
}

const LARGE_CAPACITY: Capacity = capacity(512, 96);

fn test_backend(device: &Device, capacity: Capacity) -> TestBackend {
    let (device, features) = (device.clone(), device.features);
    TestBackend {
        name: features.describe(),
        make: Box::new(move |plan, _| Ok(Box::new(Gpu::new(&device, plan, capacity)?))),
        is_batch_invariant: false,
        rounding: if features.packed_dot { Rounding::Sometimes } else { Rounding::Never },
    }
}

/// Runs a check with each set of features, and then translates the shaders that it compiled for every
/// graphics API.
fn on_variants(
    capacity: Capacity,
    binding_bytes: Option<u64>,
    check: impl Fn(&[TestBackend]) -> CheckResult,
) {
    let baseline = open(Features::default());
    let full = open(Features::ALL);
    assert_eq!(baseline.binding_bytes, 128 << 20);
    let mut devices: Vec<_> =
        [baseline.clone()].into_iter().chain(full.variants().into_iter().skip(1)).collect();
    devices
        .iter_mut()
        .for_each(|device| device.binding_bytes = binding_bytes.unwrap_or(device.binding_bytes));
    let backends: Vec<_> = devices.iter().map(|device| test_backend(device, capacity)).collect();
    assert!(check(&backends).unwrap() > 0);
    translate_all(&[baseline.shaders(), full.shaders()].concat());
}

/// Every variant dequantises with the same code, and differs only in how it multiplies. These types cover
/// each kind of value, scale and min, so the baseline is enough for the others.
const ON_EVERY_VARIANT: [TensorType; 10] = [F32, F16, BF16, Q4_0, Q5_0, Q8_0, Q2K, Q4K, Q6K, IQ4NL];

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn matmuls_of_every_type() {
    on_variants(LARGE_CAPACITY, None, |backends| {
        let check = |kind: &TensorType| {
            check_matmuls_of(*kind, if ON_EVERY_VARIANT.contains(kind) { backends } else { &backends[..1] })
        };
        TensorType::ALL.iter().map(check).sum()
    });
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn rowwise_operations_and_attention() {
    on_variants(LARGE_CAPACITY, None, |backends| {
        // No feature changes the shader for embeddings.
        Ok(embeddings(&backends[..1])? + row_operations(backends)? + attention(backends)?)
    });
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn kv_caches_of_every_quantised_type() {
    // No feature changes how they are read or written.
    on_variants(LARGE_CAPACITY, None, |backends| quantised_kv_caches(&backends[..1]));
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn recurrent_layers_and_moe() {
    on_variants(LARGE_CAPACITY, None, |backends| {
        // The packed dot changes none of these.
        let backends = &backends[..backends.len().min(2)];
        Ok(causal_convolutions(backends)? + gated_delta_net(backends)? + moe_layers(backends)?)
    });
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn every_architecture_agrees_with_transformers_and_llama_cpp() {
    let device = open(Features::ALL);
    let backend = test_backend(&device, capacity(70, 15));
    // In one batch, and in ragged steps of a few rows.
    crate::architectures::all().iter().for_each(|tiny| tiny.check(&backend, &[0, 3]));
    translate_all(&device.shaders());
}

/// A shader repeats the same code for each of its matrices, so one model with mixed types covers the fused
/// kernels.
fn mixed_model() -> Case {
    let kinds = [("attn_q", Q4K), ("attn_k", Q5_0), ("attn_v", Q6K), ("ffn_gate", Q8_0), ("ffn_down", F16)];
    model(Q4_0, |name| kinds.iter().find(|(role, _)| name.contains(role)).map(|pair| pair.1)).unwrap()
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn fused_kernels_in_a_whole_model() {
    on_variants(LARGE_CAPACITY, None, |backends| check_model(mixed_model(), backends, "mixed"));
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_model_whose_matrices_and_kv_cache_are_all_split() {
    // A binding holds 128 rows of a matrix, or one head of the KV cache, and no more.
    on_variants(capacity(33, 30), Some(40_000), |backends| {
        Ok(check_model(model(Q8_0, |_| None).unwrap(), backends, "split")? + moe_layers(&backends[..1])?)
    });
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_matrix_over_the_binding_limit_and_the_grid_limit() {
    let columns = 32;
    let rows = 16 * 65_536 + 53;
    let mut random = Random::new(7);
    let weights = F32.random(columns * rows, 1.0, &mut random);
    assert!(weights.len() > 128 << 20);
    let case = matmul_case(F32, columns, weights, &uniform(columns, 1.0, &mut random));
    let baseline = open(Features::default());
    // The first slice alone has one more tile than a dimension of the grid allows.
    for rows in [1, 9] {
        case.check(&[test_backend(&baseline, capacity(9, 1))], "huge", 2e-5, &[vec![vec![rows]]]).unwrap();
    }
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn activations_past_the_range_of_f16() {
    on_variants(LARGE_CAPACITY, None, |backends| {
        let mut random = Random::new(8);
        let check = |kind: TensorType| {
            let case = matmul_case(
                kind,
                256,
                kind.random(256 * 40, 1.0, &mut random),
                &uniform(20 * 256, 3e6, &mut random),
            );
            case.check(backends, "large activations", 4.5 / 254.0, &schedules(20))
        };
        [F16, Q4_0].map(check).into_iter().sum()
    });
}

/// A reduction follows the same tree for every subgroup size, and the baseline is the case of size one.
#[test]
#[cfg_attr(lacks_subgroups, ignore = "it needs a GPU adapter with subgroups")]
fn subgroups_change_no_bit() {
    let full = open(Features { subgroups: true, ..Features::default() });
    assert!(full.features.subgroups, "the baseline would be compared with itself");
    let mut random = Random::new(9);
    let mut attention_case = Case::default();
    let inputs =
        [6, 2, 2].map(|heads| attention_case.input(heads * 64, &uniform(50 * heads * 64, 2.0, &mut random)));
    attention_case.add_attention(
        KvCacheShape { heads: Heads { query: 6, key_value: 2, size: 64 }, mask: AttentionMask::Causal },
        None,
        inputs,
    );
    let matvec_case =
        matmul_case(Q4_0, 2048, Q4_0.random(2048 * 40, 1.0, &mut random), &uniform(2048, 1.0, &mut random));
    for (case, schedule) in
        [(&attention_case, &ragged_schedules([90, 9, 1])[3]), (&matvec_case, &schedules(2)[0])]
    {
        let run = |device: &Device| {
            case.outputs(&mut Gpu::new(device, case.plan.clone(), LARGE_CAPACITY).unwrap(), schedule).unwrap()
        };
        assert_eq!(run(&full.variants()[0]), run(&full));
    }
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn gpu_sampling_matches_the_sampler() {
    const WIDTH: usize = 5000;
    const OUTPUTS: usize = 40;
    let device = open(Features::default());
    let ops = vec![Op::Receive { index: 0, out: 0 }, Op::KeepOutputRows];
    let plan = Plan { ops, buffers: vec![WIDTH], kept_buffers: vec![0], ..Plan::default() };
    let mut gpu = Gpu::new(&device, plan, Capacity { samples: true, ..capacity(OUTPUTS, 3) }).unwrap();
    let mut random = Random::new(10);
    for round in 0..5 {
        let mut batch = Batch::default();
        let mut all = Vec::new();
        let mut expected = Vec::new();
        batch.push(&[0; OUTPUTS], 0, &[0, 1, 2], OUTPUTS);
        for output in 0..OUTPUTS {
            let mut logits = uniform(WIDTH, 8.0, &mut random);
            match output % 4 {
                // Many ties, all below zero.
                0 => logits.iter_mut().for_each(|logit| *logit = logit.round() - 20.0),
                // The largest logits all fall to one thread, or in the padding.
                1 => logits.iter_mut().step_by(128).for_each(|logit| *logit += 9.0),
                2 => logits[WIDTH - 30..].iter_mut().for_each(|logit| *logit += 9.0),
                _ => {}
            }
            let vocab_size = [WIDTH - 10, WIDTH, 20][output % 3];
            let bias = |_| (random.below(vocab_size) as u32, [f32::NEG_INFINITY, 7.0, -1e9][random.below(3)]);
            let sampling = SamplerConfig {
                logit_bias: (0..[0, 3, SamplingParams::MAX_BIASES][round % 3]).map(bias).collect(),
                temperature: [0.0, 0.7, 5.0, 1e-30][random.below(4)],
                top_k: [1, 2, 40, SamplingParams::MAX_TOP_K][random.below(4)],
                top_p: [0.0, 0.53, 0.957, 1.0][random.below(4)],
                min_p: [0.0, 0.8][random.below(2)],
                seed: random.next_u64(),
                ..SamplerConfig::default()
            };
            let sampler = Sampler::new(sampling, &[]);
            batch.sampling_params.extend(sampler.sampling_params(vocab_size, 0));
            expected.push(sampler.sample(&mut logits.clone()[..vocab_size]));
            if let Some(&non_finite) = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].get(output) {
                logits[random.below(WIDTH)] = non_finite;
                expected[output] = SamplingParams::NOT_FINITE;
            }
            all.extend(logits);
        }
        batch.sampling_params[5].logit_bias = (0..20).map(|token| (token, f32::NEG_INFINITY)).collect();
        expected[5] = SamplingParams::NO_CANDIDATE;
        batch.inputs.push(all);
        gpu.run(batch).unwrap();
        assert_eq!(gpu.sampled_tokens(), expected);
    }
    translate_all(&device.shaders());
}
