//! Every back end against the recorded results, and the proof that each feature shows in them.

use std::{collections::BTreeSet, f32::consts::FRAC_1_SQRT_2};

use minnow_conformance::{
    attention::ragged,
    harness::{Case, Rounding, Schedule, Subject, processors},
};
use minnow_engine::{
    ErrorCode::*,
    activation::Activation,
    arch,
    backend::Backend,
    format::TensorType,
    generation::log_normaliser,
    gguf::read_header,
    plan::{Index, Op, Plan},
    reference::Reference,
    rope::Rope,
    spec::{Norm, Reach},
};
use serde_json::{Value, json};

use super::{Tiny, all, converted, records};
use crate::support::assert_refused;

/// Of a log-probability. The cache's f16 makes nearly all of it.
const TOLERANCE: f32 = 0.02;

impl Tiny {
    fn case(&self) -> Case {
        Case::of_file(&self.file, records()["context"].as_u64().unwrap() as usize).unwrap()
    }

    /// In one batch first. A model that sees a whole text at once can only vary which texts come together.
    fn schedules(plan: &Plan) -> Vec<Schedule> {
        let lengths @ [first, second, third] =
            [0, 1, 2].map(|at| records()["lengths"][at].as_u64().unwrap() as usize);
        match plan.cache_needs().is_whole {
            true => vec![vec![lengths.to_vec()], vec![vec![0, second, 0], vec![first, 0, third]]],
            false => ragged(lengths),
        }
    }

    /// The worst difference from what transformers or llama.cpp gave.
    fn error(&self, case: &Case, backend: &mut dyn Backend, schedule: &Schedule) -> f32 {
        let (outputs, columns) =
            (case.outputs(backend, schedule).unwrap(), records()["columns"].as_u64().unwrap() as usize);
        let sampled = outputs.chunks(case.plan.vocabulary()).enumerate().flat_map(|(index, row)| {
            let normaliser = if case.plan.pools_rows { 0.0 } else { log_normaliser(row) };
            (0..columns).map(move |column| row[(7 * index + 23 * column) % row.len()] - normaliser)
        });
        let errors = ["transformers", "llama.cpp"].into_iter().flat_map(|source| {
            let expected =
                self.record[source].as_str().unwrap().split(' ').map(|x| x.parse::<f32>().unwrap() / 1000.0);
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

    /// On each schedule that `chosen` numbers.
    pub fn check(&self, subject: &Subject, chosen: &[usize]) {
        let case = self.case();
        for (index, schedule) in
            Self::schedules(&case.plan).iter().enumerate().filter(|(at, _)| chosen.contains(at))
        {
            let error = self.error(&case, &mut *(subject.make)(case.plan.clone(), index).unwrap(), schedule);
            assert!(error <= TOLERANCE, "{} on {}, schedule {index}: {error}", self.name, subject.name);
        }
    }
}

#[test]
fn the_reference_and_the_cpu_agree_with_transformers_and_llama_cpp() {
    let make = Box::new(|plan, _| Ok(Box::new(Reference::new(plan)?) as Box<dyn Backend>));
    let reference =
        Subject { name: "the reference".into(), make, is_invariant: true, rounding: Rounding::Never };
    let (subjects, mut architectures) = (processors(), BTreeSet::new());
    for tiny in all() {
        [&reference, &subjects[0]].iter().for_each(|subject| tiny.check(subject, &[0, 1, 2, 3]));
        // All of the logits, on every instruction set, and the same bits on every schedule.
        let case = tiny.case();
        case.check(&subjects, tiny.name, 1e-2, &Tiny::schedules(&case.plan)).unwrap();
        architectures.insert(arch::describe(&read_header(&tiny.file).unwrap()).unwrap().architecture);
    }
    assert_eq!(architectures, arch::names().collect());
}

/// Each changes an operation to what a description that forgot one feature would give.
type Switch = (&'static str, fn(Op) -> Op);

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

const SWITCHES: &[Switch] = &[
    ("rope's pairing", |op| with_rope(op, |rope| Rope { is_split: !rope.is_split, ..rope })),
    ("rope's stretch", |op| with_rope(op, |rope| Rope { stretch: 1.0, ..rope })),
    ("rope's ramp", |op| with_rope(op, |rope| Rope { ramp: None, ..rope })),
    ("rope's divisors", |op| with_rope(op, |rope| Rope { divisors: None, ..rope })),
    ("rope's magnitude", |op| with_rope(op, |rope| Rope { magnitude: 1.0, ..rope })),
    ("rope's base", |op| with_rope(op, |rope| Rope { base: 1e4, ..rope })),
    ("gains", |op| with_norm(op, |norm| Norm { gains: None, ..norm })),
    ("a norm's bias", |op| with_norm(op, |norm| Norm { bias: None, ..norm })),
    ("centring", |op| with_norm(op, |norm| Norm { is_centred: false, ..norm })),
    ("a norm in place", |op| match op {
        Op::Norm { input, out, .. } if input == out => {
            Op::Activate { buffer: out, activation: Activation::IDENTITY, times: None }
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
    ("the scores' cap", |op| {
        edited(op, |op| {
            if let Op::Attention { scores, .. } = op {
                scores.cap = None
            }
        })
    }),
    ("the scores' scale", |op| {
        edited(op, |op| {
            if let Op::Attention { scores, .. } = op {
                scores.scale = 0.25
            }
        })
    }),
    ("a sum's factor", |op| {
        edited(op, |op| {
            if let Op::Add { factor, .. } = op {
                *factor = 1.0
            }
        })
    }),
    ("positions", |op| {
        edited(op, |op| {
            if let Op::Embed { index: index @ Index::Position, .. } = op {
                *index = Index::Zero
            }
        })
    }),
    ("a second expert", |op| {
        edited(op, |op| {
            if let Op::Experts { experts, .. } = op {
                experts.used = 1
            }
        })
    }),
    ("an activation, a scale or a cap", |op| match op {
        // A norm follows each use of the side input, so only an epsilon sees its scale.
        Op::Activate { activation: Activation::Times(FRAC_1_SQRT_2), .. } => op,
        Op::Activate { buffer, times, .. } => {
            Op::Activate { buffer, activation: Activation::IDENTITY, times }
        }
        Op::Scale { buffer, .. } => Op::Activate { buffer, activation: Activation::IDENTITY, times: None },
        _ => op,
    }),
];

#[test]
fn switching_off_any_feature_fails() {
    let (cpu, mut switched) = (processors().remove(0), BTreeSet::new());
    for tiny in all() {
        let case = tiny.case();
        let mut assert_fails = |feature: &'static str, plan: Plan| {
            let error =
                tiny.error(&case, &mut *(cpu.make)(plan, 0).unwrap(), &Tiny::schedules(&case.plan)[0]);
            assert!(error > 2.0 * TOLERANCE, "{} hardly needs {feature}: {error}", tiny.name);
            switched.insert(feature);
        };
        for (feature, switch) in SWITCHES {
            // Together, the operations that write one buffer: those that play the same part in each layer.
            let changed = case.plan.ops.iter().filter(|&&op| switch(op) != op);
            for buffer in changed.filter_map(|op| op.writes()).collect::<BTreeSet<_>>() {
                let ops =
                    case.plan.ops.iter().map(|&op| if op.writes() == Some(buffer) { switch(op) } else { op });
                let ops: Vec<_> = ops.collect();
                if !only_shifts_scores(&case.plan, &ops) {
                    assert_fails(feature, Plan { ops, ..case.plan.clone() });
                }
            }
        }
        for (index, cache) in
            case.plan.caches.iter().enumerate().filter(|(_, cache)| cache.reach != Reach::Past)
        {
            let nearly = cache.reach.window().map(|size| Reach::Window(size + 1));
            for reach in [Reach::Past].into_iter().chain(nearly) {
                let mut plan = case.plan.clone();
                plan.caches[index].reach = reach;
                assert_fails("a reach", plan);
            }
        }
    }
    assert_eq!(switched.len(), SWITCHES.len() + 1);
}

/// With no rope, a key's bias adds the same to each of a row's scores, so nothing can show it.
fn only_shifts_scores(plan: &Plan, switched: &[Op]) -> bool {
    let is_key =
        |buffer| plan.ops.iter().any(|op| matches!(op, Op::CacheWrite { key, .. } if Some(*key) == buffer));
    !plan.ops.iter().any(|op| matches!(op, Op::Rope { .. }))
        && plan.ops.iter().zip(switched).all(|(op, other)| op == other || is_key(op.writes()))
}

#[test]
fn a_checkpoint_with_other_senses_converts_to_the_same_weights() {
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
