//! Every shader against the reference back end: at WebGPU's default limits with no features, and then with
//! the optional features and each form of kernel.

use minnow_conformance::{
    attention::{attention, check_model, model, quantised_kv_caches, ragged_schedules},
    harness::{Case, CheckResult, Rounding, TestBackend, schedules, uniform},
    matmul::{check_matmuls_of, matmul_case},
    moe::moe_layers,
    recurrent::{convolutions, gated_delta_net, selective_scans, wkv7},
    rowwise::{embeddings, row_operations},
};
use minnow_engine::{
    backend::{Backend, Capacity},
    format::TensorType::{self, *},
    kv_cache::KvCacheSize,
    random::Random,
    spec::{AttentionMask, Heads, KvCacheShape},
};
use minnow_gpu::{Device, Features, Gpu};

use super::{open, translation::translate_all};
use crate::architectures::vision::pairs;

pub const fn capacity(rows: usize, pages: usize) -> Capacity {
    Capacity {
        rows,
        outputs: rows,
        cache: KvCacheSize { pages, window_pages: pages, states: 6 },
        samples: false,
    }
}

const LARGE_CAPACITY: Capacity = capacity(512, 96);

fn test_backend(device: &Device, capacity: Capacity) -> TestBackend {
    let device = device.clone();
    TestBackend {
        name: device.variant_name(),
        rounding: if device.quantises_activations() { Rounding::Always } else { Rounding::Never },
        make: Box::new(move |plan, _| Ok(Box::new(Gpu::new(&device, plan, capacity)?))),
        is_batch_invariant: false,
    }
}

/// Runs a check on each variant, and then translates the shaders that it compiled for every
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

/// Every variant dequantises with the same code, and differs only in how it multiplies. So the baseline takes
/// every type, and each other variant these, which between them have each kind of value, scale and min.
const TYPES_OF_VARIANTS: [&[TensorType]; 4] =
    [TensorType::ALL, &[F32, F16, BF16, Q4K], &[Q4_0, Q8_0, Q6K, IQ4NL, Q1_0], &[Q5_0, Q8_0, Q4K, TQ2_0]];

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn matmuls_of_every_type() {
    on_variants(LARGE_CAPACITY, None, |backends| {
        let cases = backends.chunks(1).zip(TYPES_OF_VARIANTS);
        cases.flat_map(|(backend, kinds)| kinds.iter().map(|&kind| check_matmuls_of(kind, backend))).sum()
    });
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn rowwise_operations_and_attention() {
    on_variants(LARGE_CAPACITY, None, |backends| {
        // No feature changes the shader for embeddings.
        Ok(embeddings(&backends[..1])?
            + row_operations(&backends[..2])?
            + attention(&backends[..backends.len().min(3)])?)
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
        // The packed dot changes neither of the first two.
        let floats = &backends[..2];
        let recurrences = gated_delta_net(floats)? + selective_scans(floats)? + wkv7(floats)?;
        Ok(convolutions(floats)? + recurrences + moe_layers(backends)?)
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

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn every_projector_agrees_with_transformers_and_mtmd() {
    let device = open(Features::ALL);
    let make = |plan, capacity| Ok(Box::new(Gpu::new(&device, plan, capacity)?) as Box<dyn Backend>);
    let faults: Vec<_> = pairs().iter().filter_map(|pair| pair.check(&make, &[64])).collect();
    assert_eq!(faults, [""; 0]);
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
    // A binding holds 144 rows of a matrix, or one head of the KV cache, and no more.
    on_variants(capacity(70, 30), Some(40_000), |backends| {
        Ok(check_model(model(Q8_0, |_| None).unwrap(), backends, "split")? + moe_layers(&backends[..1])?)
    });
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_matrix_over_the_binding_limit_or_the_grid_limit() {
    const COLUMNS: usize = 32;
    let mut random = Random::new(7);
    let baseline = open(Features::default());
    // The first takes over 128 MiB. The second has more workgroups of 64 rows than a dimension of the grid allows.
    for (kind, rows) in [(F32, 16 * 65_536 + 53), (Q4_0, 64 * 65_535 + 53)] {
        let weights = kind.random(COLUMNS * rows, 1.0, &mut random);
        let case = matmul_case(kind, COLUMNS, weights, &uniform(COLUMNS, 1.0, &mut random));
        case.check(&[test_backend(&baseline, capacity(1, 1))], "huge", 2e-5, &[vec![vec![1]]]).unwrap();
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
