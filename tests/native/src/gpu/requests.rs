//! Whole requests on the GPU, and split between the CPU and the GPU, compared with the CPU alone.

use std::{cell::Cell, rc::Rc};

use minnow_engine::{ErrorCode, Result, Token, arch::synthetic, format::TensorType, generation::Constraint};
use minnow_gpu::Features;
use minnow_native::{devices::gpu_factory, grammars::LocalCompiler};
use minnow_runtime::{GrammarCompiler, Model, Reply, Request};
use serde_json::{Value, json};

use super::{load_on, open};
use crate::{
    architectures::{self, requests::embed},
    requests::drain,
    support::{CHATML, assert_close, assert_refused, generate, load},
};

/// An F32 model, so that the CPU quantises no activations and both back ends sample the same tokens.
pub fn float_file() -> Vec<u8> {
    synthetic::file(
        synthetic::header(&synthetic::shape(4, 64, 96, [4, 2], 16, 300), TensorType::F32).unwrap(),
        1,
    )
    .unwrap()
}

/// All but one of these are sampled on the GPU and chained. That one needs its logits on the host.
pub fn request(index: usize) -> Request {
    // A small top-k, since among many candidates some are so close that rounding swaps them.
    let mut options = json!({ "maxTokens": 20 + 3 * index, "seed": index, "temperature": 1.5, "topK": 3 });
    match index {
        1 => options["temperature"] = 0.into(),
        2 => options["ignoreEos"] = true.into(),
        3 => options["logitBias"] = json!({ "2": 2.5 }),
        4 => {
            options["topK"] = 0.into();
            options["minP"] = 0.9.into();
        }
        5 => options["repeatPenalty"] = 1.5.into(),
        6 => {
            options["logprobs"] = 0.into();
            options["presencePenalty"] = (-1.0).into();
            options["frequencyPenalty"] = 0.4.into();
        }
        _ => {}
    }
    let prompt = "the same start, ".repeat(1 + index % 3) + &index.to_string();
    Request::from_json(&json!({ "prompt": prompt }), &options, 0).unwrap()
}

pub fn generate_alone(model: &mut Model, index: usize) -> Reply {
    model.generate(0, request(index), |_| Ok(())).unwrap()
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn replies_match_the_cpu_alone_and_batched() {
    let device = open(Features::ALL);
    let file = float_file();
    let mut cpu = load(&[&file], Value::Null).unwrap();
    let expected: Vec<_> = (0..7).map(|index| generate_alone(&mut cpu, index)).collect();
    assert!(expected[3].tokens.len() < 29, "one reply must end early, with batches still in flight");
    // The short context forces preemption.
    let placements = [
        ("webgpu", json!({})),
        ("webgpu", json!({ "contextLength": 112 })),
        ("webgpu", json!({ "maxConcurrent": 2, "gpuLayers": 99 })),
        ("hybrid", json!({ "gpuLayers": 1 })),
        ("hybrid", json!({ "gpuLayers": 3 })),
    ];
    for (name, options) in placements {
        let mut model = load_on(gpu_factory(device.clone()), &file, options.clone()).unwrap();
        assert_eq!((model.loaded.placement.name(), &model.loaded.placement.fallback_reason), (name, &None));
        (0..7).for_each(|index| model.start(index as u32, request(index)).unwrap());
        for (index, together) in drain(&mut model, 7).into_iter().enumerate() {
            assert_eq!(together.unwrap().tokens, expected[index].tokens, "{options}, {index}");
        }
        for (index, expected) in expected.iter().enumerate() {
            assert_eq!(generate_alone(&mut model, index).tokens, expected.tokens, "{options}, {index} alone");
        }

        let ask = |model: &mut Model| {
            let options = json!({ "maxTokens": 5, "temperature": 0, "logprobs": 3 });
            generate(model, json!({ "prompt": "abc".repeat(30) }), options).unwrap().logprobs.unwrap()
        };
        let found = ask(&mut model);
        let wanted = ask(&mut cpu);
        assert_eq!(found.len(), 5);
        for (found, wanted) in found.iter().zip(&wanted).flat_map(|(a, b)| a.top.iter().zip(&b.top)) {
            assert_close(found.1.into(), wanted.1.into(), 2e-3, &options);
        }
    }
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn requests_can_start_and_be_cancelled_while_batches_are_in_flight() {
    let device = open(Features::ALL);
    let mut model = load_on(gpu_factory(device), &float_file(), Value::Null).unwrap();
    let expected = [0, 1, 2].map(|index| generate_alone(&mut model, index).tokens);
    for steps in 1..6 {
        (0..2).for_each(|index| model.start(index as u32, request(index)).unwrap());
        (0..steps).for_each(|_| drop(model.step()));
        // The id is reused at once, while chained batches still have rows of the cancelled request.
        model.cancel(0);
        model.start(0, request(2)).unwrap();
        let mut replies = [None, None];
        while !model.is_idle() {
            for event in model.step() {
                if let minnow_runtime::Event::Done(id, reply) = event {
                    replies[id as usize] = Some(reply.unwrap().tokens);
                }
            }
        }
        assert_eq!(replies.map(Option::unwrap), [expected[2].clone(), expected[1].clone()]);
    }
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn sliding_windows_recurrent_states_and_shared_kv_caches_work_chained_and_split() {
    let device = open(Features::ALL);
    let ask = |index: usize| {
        let prompt: Vec<_> = (0..40 + 9 * index).map(|at| at * at % 61).collect();
        let options = json!({ "maxTokens": 24, "temperature": 0, "ignoreEos": true });
        Request::from_json(&json!({ "tokens": prompt }), &options, 0).unwrap()
    };
    for (name, gpu_layers) in [
        ("gemma4", 5),
        ("gemma4", 4),
        ("qwen35", 4),
        ("lfm2", 1),
        ("qwen3moe", 2),
        ("rwkv7", 2),
        ("falcon-h1", 1),
        ("jamba-dense", 2),
    ] {
        let file = architectures::file(name);
        let mut model = load_on(
            gpu_factory(device.clone()),
            file,
            json!({ "gpuLayers": gpu_layers, "maxConcurrent": 2 }),
        )
        .unwrap();
        assert_eq!(
            (model.loaded.placement.gpu_layers, &model.loaded.placement.fallback_reason),
            (gpu_layers, &None)
        );
        (0..3).for_each(|index| model.start(index as u32, ask(index)).unwrap());
        let replies = drain(&mut model, 3);
        let mut cpu = load(&[file], Value::Null).unwrap();
        assert!(replies[2].as_ref().unwrap().cached_tokens > 0, "{name}");
        for (index, reply) in replies.into_iter().enumerate() {
            assert_eq!(
                reply.unwrap().tokens,
                cpu.generate(0, ask(index), |_| Ok(())).unwrap().tokens,
                "{name}"
            );
        }
    }

    let split = |backend| {
        load_on(
            gpu_factory(device.clone()),
            architectures::file("gemma4"),
            json!({ "backend": backend, "gpuLayers": 3 }),
        )
    };
    assert!(
        split("auto")
            .unwrap()
            .loaded
            .placement
            .fallback_reason
            .is_some_and(|why| why.contains("last 4 layers"))
    );
    assert_refused(split("webgpu"), ErrorCode::InvalidArgument, "last 4 layers");
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn embeddings_match_the_cpu() {
    let device = open(Features::ALL);
    let file = architectures::file("bert");
    let long = "aab".repeat(128);
    let texts = ["ab", &long, "baa"];
    let expected = embed(&mut load(&[file], Value::Null).unwrap(), &texts, false).unwrap();
    for gpu_layers in [2, 1] {
        let mut model = load_on(
            gpu_factory(device.clone()),
            file,
            json!({ "backend": "webgpu", "gpuLayers": gpu_layers }),
        )
        .unwrap();
        for (found, expected) in embed(&mut model, &texts, false).unwrap().iter().zip(&expected) {
            assert_close(
                found.iter().zip(expected).map(|(x, y)| f64::from(x * y)).sum(),
                1.0,
                1e-5,
                "cosine",
            );
        }
    }
}

/// Counts the masks that its constraints compute.
struct CountingCompiler(LocalCompiler, Rc<Cell<usize>>);
struct CountingConstraint(Box<dyn Constraint>, Rc<Cell<usize>>);

impl GrammarCompiler for CountingCompiler {
    fn compile(&mut self, grammar: &str, vocabulary: &dyn Fn() -> Vec<u8>) -> Result<Box<dyn Constraint>> {
        Ok(Box::new(CountingConstraint(self.0.compile(grammar, vocabulary)?, Rc::clone(&self.1))))
    }
}

impl Constraint for CountingConstraint {
    fn allows(&mut self, token: Token) -> Result<bool> {
        self.0.allows(token)
    }

    fn mask(&mut self) -> Result<Vec<u32>> {
        self.1.set(self.1.get() + 1);
        self.0.mask()
    }

    fn accept(&mut self, token: Token) -> Result<()> {
        self.0.accept(token)
    }
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn constrained_replies_match_the_cpu() {
    let file = float_file();
    let masks = Rc::new(Cell::new(0));
    let options = json!({ "chatTemplate": CHATML });
    let on_gpu = load_on(gpu_factory(open(Features::ALL)), &file, options.clone()).unwrap();
    let mut models = [load(&[&file], options).unwrap(), on_gpu];
    for model in &mut models {
        model.compiler = Some(Box::new(CountingCompiler(LocalCompiler::default(), Rc::clone(&masks))));
    }
    // Beside tools, nearly any text may come, but a random model often wants a byte that is not valid UTF-8.
    let tools = json!([{ "name": "ring", "parameters": { "type": "object" } }]);
    for (name, value, masked_tokens) in
        [("regex", json!("[a-z]{10}-[0-9]{40}"), 30..31), ("tools", tools, 1..30)]
    {
        let mut options = json!({ "maxTokens": 30, "seed": 1, "temperature": 1.5, "topK": 2, "logprobs": 1 });
        options[name] = value;
        let [expected, found] = models.each_mut().map(|model| {
            let reply = generate(model, json!("Hi"), options.clone()).unwrap();
            assert!(masked_tokens.contains(&masks.take()), "{name}");
            reply
        });
        assert_eq!(found.tokens, expected.tokens, "{name}");
        for (found, expected) in found.logprobs.unwrap().iter().zip(expected.logprobs.unwrap()) {
            assert_close(found.logprob.into(), expected.logprob.into(), 2e-3, name);
        }
    }
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn the_kv_cache_grows_with_a_reply_and_keeps_its_contents() {
    let file = float_file();
    let mut model =
        load_on(gpu_factory(open(Features::ALL)), &file, json!({ "contextLength": 8192 })).unwrap();
    let tokens_held = |model: &Model| model.loaded.backend.cache_bytes() / (4 * 128);
    assert_eq!(tokens_held(&model), 256);
    // It grows once in prefill, and once while decode steps are chained.
    let ask = |model: &mut Model| {
        let prompt: Vec<_> = (0..375).map(|at| at * at % 293).collect();
        let options = json!({ "maxTokens": 20, "temperature": 0, "ignoreEos": true, "logprobs": 0 });
        generate(model, json!({ "tokens": prompt }), options).unwrap().logprobs.unwrap()
    };
    for (found, expected) in ask(&mut model).iter().zip(ask(&mut load(&[&file], Value::Null).unwrap())) {
        assert_close(found.logprob.into(), expected.logprob.into(), 2e-3, found.token);
    }
    assert_eq!(tokens_held(&model), 576);
}

/// Each load runs the self-test, and a model whose miniature failed it would quietly run on the CPU.
#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn llama_cpps_files_load_and_search_models_agree_with_sentence_transformers() {
    let device = open(Features::ALL);
    for tiny in architectures::all().iter().filter(|tiny| tiny.is_from_llama_cpp()) {
        let loaded = load_on(gpu_factory(device.clone()), &tiny.file, json!({ "backend": "webgpu" }));
        let mut model = loaded.unwrap_or_else(|error| panic!("{}: {error}", tiny.name));
        if !tiny.generates() {
            tiny.check_texts(&mut model);
        }
    }
}
