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
    spec::{AttentionMask, Conv1d, ConvKind, Gating, Moe, Norm, Pooling},
};
use serde_json::{Value, json};

use super::{Tiny, all, converted, records, thousandths, vision::pairs, whisper};
use crate::support::assert_refused;

/// The allowed error in a log-probability. Nearly all of it comes from the f16 KV cache.
pub const TOLERANCE: f32 = 0.02;

impl Tiny {
    fn case(&self) -> Case {
        Case::of_file(&self.file, records()["context"].as_u64().unwrap() as usize).unwrap()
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
            let expected = thousandths(&self.record[source]);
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
    architectures.extend(
        pairs().iter().map(|pair| arch::describe(&read_header(&pair.model).unwrap()).unwrap().architecture),
    );
    architectures.insert(arch::describe(&read_header(whisper::file()).unwrap()).unwrap().architecture);
    assert_eq!(architectures, arch::names().collect());
}

/// llama.cpp runs a head after pooling, and puts every token in the first segment.
#[test]
fn pooled_heads_agree_with_llama_cpp() {
    let cpu = cpu_backends().remove(0);
    for name in ["gemma-embedding", "bert-reranker", "xlm-roberta-reranker", "qwen3-reranker"] {
        let tiny = all().iter().find(|tiny| tiny.name == name).unwrap();
        let spec = arch::describe(&read_header(&tiny.file).unwrap()).unwrap();
        let mut case = tiny.case();
        case.plan.ops.iter_mut().for_each(|op| *op = without_segments(*op));
        let schedule = &Tiny::schedules(&case.plan)[0];
        let outputs = case.outputs(&mut *(cpu.make)(case.plan.clone(), 0).unwrap(), schedule).unwrap();
        let mut rows = outputs.chunks(spec.output_size());
        let pooled = schedule[0].iter().flat_map(|&length| {
            let rows: Vec<_> = rows.by_ref().take(length).collect();
            let pooling = spec.pooling().unwrap();
            (0..spec.output_size()).map(move |at| match pooling {
                Pooling::Mean => rows.iter().map(|row| row[at]).sum::<f32>() / length as f32,
                Pooling::Cls => rows[0][at],
                // It gives the probabilities of Qwen3-Reranker's answers.
                Pooling::Last => (rows[length - 1][at] - log_sum_exp(rows[length - 1])).exp(),
            })
        });
        assert_near(&pooled.collect::<Vec<_>>(), tiny, "llama.cpp pooled");
    }
}

/// For pooled outputs, which vary less than a row does.
#[track_caller]
pub(super) fn assert_near(found: &[f32], tiny: &Tiny, key: &str) {
    let expected: Vec<_> = thousandths(&tiny.record[key]).collect();
    let is_near =
        found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() <= TOLERANCE / 4.0);
    assert!(is_near && found.len() == expected.len(), "{}: {found:?} is not {expected:?}", tiny.name);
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

fn with_conv(op: Op, change: fn(Conv1d) -> Conv1d) -> Op {
    if let Op::Conv1d { state, input, conv, out } = op {
        Op::Conv1d { state, input, conv: change(conv), out }
    } else {
        op
    }
}

fn with_experts(mut op: Op, change: fn(Moe) -> Moe) -> Op {
    if let Op::Moe { experts, .. } = &mut op {
        *experts = change(*experts);
    }
    op
}

fn without_segments(op: Op) -> Op {
    match op {
        Op::Embed { table, index: EmbedIndex::Segment { .. }, out } => {
            Op::Embed { table, index: EmbedIndex::Zero, out }
        }
        _ => op,
    }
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
    ("the queries' scaling by position", |op| with_rope(op, |rope| Rope { query_scaling: None, ..rope })),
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
            if let Op::Embed { index: index @ EmbedIndex::Position { .. }, .. } = op {
                *index = EmbedIndex::Zero
            }
        })
    }),
    ("a second expert", |op| with_experts(op, |moe| Moe { top_k: 1, ..moe })),
    ("segment embeddings", without_segments),
    ("a convolution's bias", |op| with_conv(op, |conv| Conv1d { bias: None, ..conv })),
    ("a convolution's centring", |op| {
        with_conv(op, |conv| Conv1d {
            kind: if conv.kind == ConvKind::Centred { ConvKind::Causal } else { conv.kind },
            ..conv
        })
    }),
    ("a scan's groups", |op| {
        edited(op, |op| {
            if let Op::SelectiveScan { scan, .. } = op {
                scan.groups = 1
            }
        })
    }),
    ("the choice to renormalise experts", |op| {
        with_experts(op, |moe| Moe { renormalises: !moe.renormalises, ..moe })
    }),
    ("sigmoid gating", |op| with_experts(op, |moe| Moe { gating: Gating::Softmax, ..moe })),
    ("the selection bias", |op| {
        with_experts(op, |moe| match moe.gating {
            Gating::Sigmoid { .. } => Moe { gating: Gating::Sigmoid { selection_bias: None }, ..moe },
            Gating::Softmax => moe,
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
    let mut unnoticed = Vec::new();
    for tiny in all() {
        let case = tiny.case();
        let mut assert_fails = |feature: &'static str, plan: Plan| {
            let error =
                tiny.error(&case, &mut *(cpu.make)(plan, 0).unwrap(), &Tiny::schedules(&case.plan)[0]);
            unnoticed.extend((error <= 2.0 * TOLERANCE).then_some((tiny.name, feature, error)));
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
        // A grouped norm's weight is as long as a row.
        let ungrouped = case.plan.ops.iter().map(|&op| match op {
            Op::Norm { input, norm: norm @ Norm { weight: Some(weight), .. }, out } => {
                Op::Norm { input, norm: Norm { size: case.plan.weights[weight].columns, ..norm }, out }
            }
            _ => op,
        });
        let ops: Vec<_> = ungrouped.collect();
        if ops != case.plan.ops {
            assert_fails("a norm's groups", Plan { ops, ..case.plan.clone() });
        }
        for (index, cache) in
            case.plan.kv_caches.iter().enumerate().filter(|(_, cache)| cache.mask != AttentionMask::Causal)
        {
            let off_by_one = match cache.mask {
                AttentionMask::SlidingWindow(size) => Some(AttentionMask::SlidingWindow(size + 1)),
                AttentionMask::SymmetricWindow(radius) => Some(AttentionMask::SymmetricWindow(radius + 1)),
                _ => None,
            };
            for mask in [AttentionMask::Causal].into_iter().chain(off_by_one) {
                let mut plan = case.plan.clone();
                plan.kv_caches[index].mask = mask;
                assert_fails("the attention mask", plan);
            }
        }
    }
    assert_eq!(unnoticed, []);
    assert_eq!(ablated.len(), ABLATIONS.len() + 2);
}

/// A tensor's name without its layer.
pub fn role_of(name: &str) -> String {
    name.split_once("blk.").map_or(name, |(_, rest)| rest.trim_start_matches(char::is_numeric)).into()
}

/// Makes each value the mean of its tensor, in the tensors with this role.
pub fn flattened(file: &[u8], role: &str) -> Vec<u8> {
    let mut edited = file.to_vec();
    for tensor in read_header(file).unwrap().tensors.iter().filter(|tensor| role_of(&tensor.name) == role) {
        let bytes = &mut edited[tensor.offset as usize..][..tensor.bytes as usize];
        let mut values = vec![0.0; bytes.len() / tensor.kind.bytes(1)];
        tensor.kind.decode(bytes, &mut values);
        let mean = if values.len() == 1 { 0.0 } else { values.iter().sum::<f32>() / values.len() as f32 };
        let mut encoded = Vec::new();
        tensor.kind.encode(&vec![mean; values.len()], &mut encoded).unwrap();
        bytes.copy_from_slice(&encoded);
    }
    edited
}

/// This needs no knowledge of the plan, so it also covers what an operation does inside: a scan's skip
/// connection, a selection bias, or one of RWKV's gates.
#[test]
fn flattening_any_tensor_of_llama_cpps_files_breaks_the_agreement() {
    let cpu = cpu_backends().remove(0);
    let mut unnoticed = Vec::new();
    for tiny in all().iter().filter(|tiny| tiny.is_from_llama_cpp()) {
        let spec = arch::describe(&read_header(&tiny.file).unwrap()).unwrap();
        let roles: BTreeSet<_> = spec.sources.iter().map(|source| role_of(&source.tensor)).collect();
        // Softmax cancels a key bias, as `only_shifts_scores` says.
        for wanted in roles.iter().filter(|role| !role.ends_with("attn_k.bias")) {
            let file = flattened(&tiny.file, wanted);
            let case = Case::of_file(&file, records()["context"].as_u64().unwrap() as usize).unwrap();
            let error = tiny.error(
                &case,
                &mut *(cpu.make)(case.plan.clone(), 0).unwrap(),
                &Tiny::schedules(&case.plan)[0],
            );
            unnoticed.extend((error <= 2.0 * TOLERANCE).then(|| (tiny.name, wanted.clone(), error)));
        }
    }
    assert_eq!(unnoticed, []);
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
