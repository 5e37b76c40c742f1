//! Compares every back end with the outputs recorded from transformers and llama.cpp. Ablations then show
//! that those outputs are sensitive to each feature of each architecture.

use std::{collections::BTreeSet, f32::consts::FRAC_1_SQRT_2};

use minnow_conformance::{
    attention::ragged_schedules,
    harness::{Case, Rounding, Schedule, TestBackend, cpu_backends},
};
use minnow_engine::{
    ErrorCode::*,
    activation::Activation,
    arch,
    backend::Backend,
    format::TensorType,
    generation::log_sum_exp,
    gguf::read_header,
    plan::{EmbedIndex, Op, Plan},
    reference::Reference,
    rope::Rope,
    spec::{AttentionMask, Norm},
};
use serde_json::{Value, json};

use super::{Tiny, all, converted, records};
use crate::support::assert_refused;

/// The allowed error in a log-probability. Nearly all of it comes from the f16 KV cache.
const TOLERANCE: f32 = 0.02;

impl Tiny {
    fn case(&self) -> Case {
        Case::of_file(&self.file, records()["context"].as_u64().unwrap() as usize).unwrap()
    }

    /// A list of numbers, which is recorded in thousandths.
    pub(super) fn recorded(&self, key: &str) -> impl Iterator<Item = f32> + Clone + use<> {
        self.record[key].as_str().unwrap().split(' ').map(|x| x.parse::<f32>().unwrap() / 1000.0)
    }

    /// The first schedule is a single batch. A bidirectional model needs each text whole, so its schedules
    /// can only vary which texts share a batch.
    fn schedules(plan: &Plan) -> Vec<Schedule> {
        let lengths @ [first, second, third] =
            [0, 1, 2].map(|at| records()["lengths"][at].as_u64().unwrap() as usize);
        match plan.cache_needs().needs_whole_sequence {
            true => vec![vec![lengths.to_vec()], vec![vec![0, second, 0], vec![first, 0, third]]],
            false => ragged_schedules(lengths),
        }
    }

    /// The largest difference from the outputs of transformers or llama.cpp.
    fn error(&self, case: &Case, backend: &mut dyn Backend, schedule: &Schedule) -> f32 {
        let outputs = case.outputs(backend, schedule).unwrap();
        let columns = records()["columns"].as_u64().unwrap() as usize;
        let generates = self.generates();
        let sampled = outputs.chunks(case.plan.vocab_size()).enumerate().flat_map(|(index, row)| {
            let normaliser = if generates { log_sum_exp(row) } else { 0.0 };
            (0..columns).map(move |column| row[(7 * index + 23 * column) % row.len()] - normaliser)
        });
        // llama.cpp runs a head only after pooling, so it has no rows for a model with one.
        let has_rows = |source: &&str| self.record[format!("{source} pooled")].is_null();
        let errors = ["transformers", "llama.cpp"].into_iter().filter(has_rows).flat_map(|source| {
            let expected = self.recorded(source);
            assert!(expected.clone().count() >= 60);
            sampled.clone().zip(expected).map(|(found, expected)| (found - expected).abs())
        });
        errors.fold(0.0, |worst, error| {
            if error <= worst {
                worst
            } else if error.is_nan() {
                f32::INFINITY
            } else {
                error
            }
        })
    }

    /// Checks a back end on the schedules whose indices are in `chosen`.
    pub fn check(&self, backend: &TestBackend, chosen: &[usize]) {
        let case = self.case();
        for (index, schedule) in
            Self::schedules(&case.plan).iter().enumerate().filter(|(at, _)| chosen.contains(at))
        {
            let error = self.error(&case, &mut *(backend.make)(case.plan.clone(), index).unwrap(), schedule);
            assert!(error <= TOLERANCE, "{} on {}, schedule {index}: {error}", self.name, backend.name);
        }
    }
}

#[test]
fn the_reference_and_the_cpu_agree_with_transformers_and_llama_cpp() {
    let make = Box::new(|plan, _| Ok(Box::new(Reference::new(plan)?) as Box<dyn Backend>));
    let reference = TestBackend {
        name: "the reference".into(),
        make,
        is_batch_invariant: true,
        rounding: Rounding::Never,
    };
    let backends = cpu_backends();
    let mut architectures = BTreeSet::new();
    for tiny in all() {
        [&reference, &backends[0]].iter().for_each(|backend| tiny.check(backend, &[0, 1, 2, 3]));
        // All of the logits, on every instruction set, and the same bits on every schedule.
        let case = tiny.case();
        case.check(&backends, tiny.name, 1e-2, &Tiny::schedules(&case.plan)).unwrap();
        architectures.insert(arch::describe(&read_header(&tiny.file).unwrap()).unwrap().architecture);
    }
    assert_eq!(architectures, arch::names().collect());
}

/// A feature's name, and a function that removes that feature from an operation.
type Ablation = (&'static str, fn(Op) -> Op);

fn with_rope(op: Op, change: fn(Rope) -> Rope) -> Op {
    if let Op::Rope { buffer, head_size, rope } = op {
        Op::Rope { buffer, head_size, rope: change(rope) }
    } else {
        op
    }
}

fn with_norm(op: Op, change: fn(Norm) -> Norm) -> Op {
    if let Op::Norm { input, norm, out } = op { Op::Norm { input, norm: change(norm), out } } else { op }
}

fn edited(mut op: Op, edit: fn(&mut Op)) -> Op {
    edit(&mut op);
    op
}

const ABLATIONS: &[Ablation] = &[
    ("RoPE pairing", |op| with_rope(op, |rope| Rope { is_neox: !rope.is_neox, ..rope })),
    ("RoPE scaling factor", |op| with_rope(op, |rope| Rope { scaling_factor: 1.0, ..rope })),
    ("the YaRN ramp", |op| with_rope(op, |rope| Rope { yarn_ramp: None, ..rope })),
    ("RoPE frequency factors", |op| with_rope(op, |rope| Rope { freq_factors: None, ..rope })),
    ("RoPE attention factor", |op| with_rope(op, |rope| Rope { attn_factor: 1.0, ..rope })),
    ("RoPE base", |op| with_rope(op, |rope| Rope { freq_base: 1e4, ..rope })),
    ("a norm's weight", |op| with_norm(op, |norm| Norm { weight: None, ..norm })),
    ("a norm's bias", |op| with_norm(op, |norm| Norm { bias: None, ..norm })),
    ("LayerNorm's mean subtraction", |op| with_norm(op, |norm| Norm { is_layer_norm: false, ..norm })),
    ("a norm in place", |op| match op {
        Op::Norm { input, out, .. } if input == out => {
            Op::Activate { buffer: out, activation: Activation::IDENTITY, multiplier: None }
        }
        _ => op,
    }),
    ("a bias", |op| {
        edited(op, |op| {
            if let Op::MatMul { bias, .. } = op {
                *bias = None
            }
        })
    }),
    ("attention soft-capping", |op| {
        edited(op, |op| {
            if let Op::Attention { scores, .. } = op {
                scores.softcap = None
            }
        })
    }),
    ("the attention scale", |op| {
        edited(op, |op| {
            if let Op::Attention { scores, .. } = op {
                scores.scale = 0.25
            }
        })
    }),
    ("a residual scale", |op| {
        edited(op, |op| {
            if let Op::Add { factor, .. } = op {
                *factor = 1.0
            }
        })
    }),
    ("position embeddings", |op| {
        edited(op, |op| {
            if let Op::Embed { index: index @ EmbedIndex::Position, .. } = op {
                *index = EmbedIndex::Zero
            }
        })
    }),
    ("a second expert", |op| {
        edited(op, |op| {
            if let Op::Moe { experts, .. } = op {
                experts.top_k = 1
            }
        })
    }),
    ("an activation, a scale or a soft cap", |op| match op {
        // A norm follows each use of the per-layer embeddings, so their scale matters only through its
        // epsilon.
        Op::Activate { activation: Activation::Scale(FRAC_1_SQRT_2), .. } => op,
        Op::Activate { buffer, multiplier, .. } => {
            Op::Activate { buffer, activation: Activation::IDENTITY, multiplier }
        }
        Op::Scale { buffer, .. } => {
            Op::Activate { buffer, activation: Activation::IDENTITY, multiplier: None }
        }
        _ => op,
    }),
];

#[test]
fn ablating_any_feature_breaks_the_agreement() {
    let cpu = cpu_backends().remove(0);
    let mut ablated = BTreeSet::new();
    for tiny in all() {
        let case = tiny.case();
        let mut assert_fails = |feature: &'static str, plan: Plan| {
            let error =
                tiny.error(&case, &mut *(cpu.make)(plan, 0).unwrap(), &Tiny::schedules(&case.plan)[0]);
            assert!(error > 2.0 * TOLERANCE, "{} hardly needs {feature}: {error}", tiny.name);
            ablated.insert(feature);
        };
        for (feature, ablate) in ABLATIONS {
            // Operations that write the same buffer have the same role in each layer, so ablate them
            // together.
            let changed = case.plan.ops.iter().filter(|&&op| ablate(op) != op);
            for buffer in changed.filter_map(|op| op.writes()).collect::<BTreeSet<_>>() {
                let ops =
                    case.plan.ops.iter().map(|&op| if op.writes() == Some(buffer) { ablate(op) } else { op });
                let ops: Vec<_> = ops.collect();
                if !only_shifts_scores(&case.plan, &ops) {
                    assert_fails(feature, Plan { ops, ..case.plan.clone() });
                }
            }
        }
        for (index, cache) in
            case.plan.kv_caches.iter().enumerate().filter(|(_, cache)| cache.mask != AttentionMask::Causal)
        {
            let off_by_one = cache.mask.window().map(|size| AttentionMask::SlidingWindow(size + 1));
            for mask in [AttentionMask::Causal].into_iter().chain(off_by_one) {
                let mut plan = case.plan.clone();
                plan.kv_caches[index].mask = mask;
                assert_fails("the attention mask", plan);
            }
        }
    }
    assert_eq!(ablated.len(), ABLATIONS.len() + 1);
}

/// This needs no knowledge of the plan, so it also covers what an operation does inside: a scan's skip
/// connection, a selection bias, or one of RWKV's gates.
#[test]
fn flattening_any_tensor_of_llama_cpps_files_breaks_the_agreement() {
    let cpu = cpu_backends().remove(0);
    for tiny in all().iter().filter(|tiny| !tiny.record["sha256"].is_null()) {
        let header = read_header(&tiny.file).unwrap();
        let spec = arch::describe(&header).unwrap();
        let role =
            |name: &str| name.trim_start_matches("blk.").trim_start_matches(char::is_numeric).to_owned();
        let roles: BTreeSet<_> = spec.sources.iter().map(|source| role(&source.tensor)).collect();
        // Softmax cancels a key bias, as `only_shifts_scores` says.
        for wanted in roles.iter().filter(|role| *role != ".attn_k.bias") {
            // Each value becomes the mean of its tensor, in every layer.
            let mut file = tiny.file.clone();
            for tensor in header.tensors.iter().filter(|tensor| role(&tensor.name) == *wanted) {
                let values = file[tensor.offset as usize..][..tensor.bytes as usize].as_chunks_mut().0;
                let mean = values.iter().copied().map(f32::from_le_bytes).sum::<f32>() / values.len() as f32;
                values.fill(if values.len() == 1 { 0.0 } else { mean }.to_le_bytes());
            }
            let case = Case::of_file(&file, records()["context"].as_u64().unwrap() as usize).unwrap();
            let error = tiny.error(
                &case,
                &mut *(cpu.make)(case.plan.clone(), 0).unwrap(),
                &Tiny::schedules(&case.plan)[0],
            );
            assert!(error > 2.0 * TOLERANCE, "{} hardly needs {wanted}: {error}", tiny.name);
        }
    }
}

/// Without RoPE, the key bias adds one constant to all of a query's scores, which softmax cancels.
fn only_shifts_scores(plan: &Plan, ablated: &[Op]) -> bool {
    let is_key =
        |buffer| plan.ops.iter().any(|op| matches!(op, Op::KvCacheWrite { key, .. } if Some(*key) == buffer));
    !plan.ops.iter().any(|op| matches!(op, Op::Rope { .. }))
        && plan.ops.iter().zip(ablated).all(|(op, other)| op == other || is_key(op.writes()))
}

#[test]
fn a_multimodal_checkpoint_converts_to_the_same_text_weights() {
    for (name, outer, prefix) in
        [("gemma3", "gemma3", "language_model.model."), ("qwen35", "qwen3_5", "model.language_model.")]
    {
        let wrapped = converted(name, TensorType::F32, |config, names| {
            *config =
                json!({ "model_type": outer, "text_config": config, "vision_config": { "hidden_size": 8 } });
            for name in names.iter_mut().filter(|name| name.starts_with("model.")) {
                *name = [prefix, name["model.".len()..].trim_start_matches("language_model.")].concat();
            }
            names.extend(
                ["model.visual.pos_embed.weight", "vision_tower.x.bias", "mtp.fc.weight"].map(String::from),
            );
        });
        let weights = |file: &[u8]| Case::of_file(file, 2).unwrap().weights;
        assert!(weights(&wrapped.unwrap()) == weights(super::file(name)), "{name}");
    }
}

#[test]
fn settings_that_gguf_cannot_express_are_refused() {
    let check = |name, key: &str, value: Value| {
        assert_refused(
            converted(name, TensorType::F32, |config, _| config[key] = value),
            UnsupportedModel,
            key,
        );
    };
    check("gemma2", "query_pre_attn_scalar", json!(24));
    check("gemma2", "layer_types", json!(["full_attention", "sliding_attention"]));
    check("gemma4", "enable_moe_block", json!(true));
    check("smollm3", "no_rope_layers", json!([1, 0, 1, 0]));
    check("qwen2", "use_sliding_window", json!(true));
    check("qwen3moe", "norm_topk_prob", json!(false));
}
