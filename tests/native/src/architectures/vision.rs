//! Image encoders, and language models that read their embeddings, against transformers and llama.cpp's mtmd.
//! `tests/recorded/projectors.json` has a tiny pair of files for each, as llama.cpp's converter wrote them.

use std::{collections::BTreeSet, fs, rc::Rc, sync::OnceLock};

use minnow_cpu::{Cpu, Isa, Pool};
use minnow_engine::{
    Result, Token, arch,
    backend::{Backend, Capacity, block_on},
    format::TensorType,
    generation::log_sum_exp,
    gguf::read_header,
    plan::Plan,
    reference::Reference,
    rope::RopeAxes,
    scheduler::{MediaSpan, PrefixCaching, Scheduler, media_tokens},
    spec::{ModelSpec, SpanAttention, Sublayer, sublayers_mut},
    vision::{self, Encoder, Tile, VisionSpec},
};
use minnow_toolkit::convert::ProjectorConversion;
use serde_json::Value;

use super::{
    agreement::{TOLERANCE, flattened, role_of},
    gguf_files::rebuild,
    thousandths, weights,
};
use crate::support::{recorded, sha256};

const SOURCES: [&str; 2] = ["transformers", "llama.cpp"];
const CONTEXT: usize = 256;

pub type Make<'a> = &'a dyn Fn(Plan, Capacity) -> Result<Box<dyn Backend>>;

pub struct Pair {
    pub name: &'static str,
    pub model: Vec<u8>,
    pub projector: Vec<u8>,
    record: &'static Value,
}

fn records() -> &'static Value {
    static RECORDS: OnceLock<Value> = OnceLock::new();
    RECORDS.get_or_init(|| recorded("projectors.json"))
}

pub fn pairs() -> &'static [Pair] {
    static PAIRS: OnceLock<Vec<Pair>> = OnceLock::new();
    PAIRS.get_or_init(|| {
        let pair = |(name, record): (&'static String, &'static Value)| {
            let [model, projector] = ["model", "projector"].map(|file| rebuild(name, &record[file]));
            Pair { name, model, projector, record }
        };
        records()["models"].as_object().unwrap().iter().map(pair).collect()
    })
}

fn cpu(plan: Plan, _: Capacity) -> Result<Box<dyn Backend>> {
    Ok(Box::new(Cpu::new(plan, Isa::best(), Pool::spawn(2))?))
}

fn reference(plan: Plan, _: Capacity) -> Result<Box<dyn Backend>> {
    Ok(Box::new(Reference::new(plan)?))
}

fn encoder(file: &[u8], make: Make, edit: fn(&mut VisionSpec)) -> Encoder {
    let mut spec = vision::describe(&read_header(file).unwrap()).unwrap();
    edit(&mut spec);
    let mut encoder = Encoder::new(spec.clone(), 16, make).unwrap();
    for (id, (source, weight)) in spec.sources.iter().zip(&spec.weights).enumerate() {
        encoder.load(id, 0, &source.read(weight, &[file])).unwrap();
    }
    block_on(|waker| encoder.poll(waker)).unwrap();
    encoder
}

fn encode(encoder: &mut Encoder, tile: &Tile) -> Rc<[f32]> {
    encoder.start(tile).unwrap();
    block_on(|waker| encoder.poll(waker)).unwrap();
    encoder.take_embeddings()
}

/// The largest difference, or infinity if one is not a number.
pub fn worst(found: &[f32], expected: &Value) -> f32 {
    assert_eq!(found.len(), thousandths(expected).count());
    let errors = found.iter().zip(thousandths(expected)).map(|(found, expected)| (found - expected).abs());
    errors.fold(0.0, |worst, error| if error.is_nan() { f32::INFINITY } else { worst.max(error) })
}

impl Pair {
    fn tile(&self, index: u8) -> Tile {
        let [height, width] = ["height", "width"].map(|side| self.record[side].as_u64().unwrap() as usize);
        let values = weights(&format!("picture {index}"), 3 * height * width, 128.0, 127.0);
        let rgb = values.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes) as u8).collect();
        Tile { width, height, rgb, digest: [index; 32] }
    }

    fn embedding_error(&self, encoder: &mut Encoder) -> f32 {
        let stride = records()["stride"].as_u64().unwrap() as usize;
        let sampled: Vec<_> = encode(encoder, &self.tile(0)).iter().copied().step_by(stride).collect();
        SOURCES.iter().map(|source| worst(&sampled, &self.record[source]["embeddings"])).fold(0.0, f32::max)
    }

    /// Prefills a prompt with two pictures, `rows` at a time, and decodes its last text. Two sequences do so side
    /// by side, and then a third, which the prefix cache spares the first picture.
    fn logit_error(&self, encoder: &mut Encoder, make: Make, rows: usize, edit: fn(&mut ModelSpec)) -> f32 {
        let mut spec = arch::describe(&read_header(&self.model).unwrap()).unwrap();
        encoder.spec().ensure_fits(&spec).unwrap();
        spec.takes_embeddings = true;
        spec.set_context_length(CONTEXT);
        edit(&mut spec);
        let plan = Plan::new(&spec);
        let needs = plan.cache_needs();
        let mut scheduler = Scheduler::new(needs, CONTEXT, 2);
        let capacity = Capacity { rows: 80, outputs: 2, cache: needs.size(CONTEXT, 2), samples: false };
        let mut backend = make(plan.clone(), capacity).unwrap();
        for (id, (source, weight)) in spec.sources.iter().zip(&plan.weights).enumerate() {
            backend.load(id, 0, &source.read(weight, &[&self.model])).unwrap();
        }

        let text = |index: usize| -> Vec<Token> {
            records()["texts"][index].as_str().unwrap().split(' ').map(|id| id.parse().unwrap()).collect()
        };
        let tiles = [self.tile(0), self.tile(1)];
        let mut prompt = Vec::new();
        let mut spans = Vec::<MediaSpan>::new();
        for (index, tile) in tiles.iter().enumerate() {
            prompt.extend(text(index));
            spans.push(encoder.spec().span(prompt.len(), tile));
            prompt.extend(media_tokens(&tile.digest, spans[index].len()));
        }
        let last = text(2);
        prompt.push(last[0]);

        let mut sampled = [Vec::new(), Vec::new(), Vec::new()];
        for ids in [0..2, 2..3] {
            for id in ids.clone() {
                scheduler.add(
                    id,
                    prompt.clone(),
                    PrefixCaching { is_enabled: id != 1, ..PrefixCaching::default() },
                );
                scheduler.set_spans(id, spans.clone());
            }
            while scheduler.running() + scheduler.waiting() > 0 {
                if let Some((id, index)) = scheduler.wanted_span() {
                    // A recurrent state is kept only at some positions.
                    assert!(
                        (id, index) != (2, 0) || needs.has_state,
                        "{} encodes a picture again",
                        self.name
                    );
                    scheduler.provide_embeddings(id, index, encode(encoder, &tiles[index]));
                }
                let (batch, chunks) = scheduler.schedule(rows);
                if chunks.is_empty() {
                    continue;
                }
                backend.run(batch).unwrap();
                chunks.iter().for_each(|&chunk| scheduler.complete(chunk));
                for (output, chunk) in chunks.iter().filter(|chunk| chunk.outputs > 0).enumerate() {
                    let (logits, found) = (backend.logits(output), &mut sampled[chunk.id as usize]);
                    let row = found.len() / 3;
                    found.extend(
                        [0, 1, 2].map(|column| {
                            logits[(7 * row + 23 * column) % logits.len()] - log_sum_exp(logits)
                        }),
                    );
                    match last.get(row + 1) {
                        Some(&next) => scheduler.append(chunk.id, &[next]),
                        None => scheduler.remove(chunk.id),
                    }
                }
            }
        }
        let errors =
            sampled.iter().flat_map(|found| SOURCES.map(|source| worst(found, &self.record[source]["rows"])));
        errors.fold(0.0, f32::max)
    }

    /// Gives what is wrong, if anything is.
    pub fn check(&self, make: Make, prefill_rows: &[usize]) -> Option<String> {
        let mut encoder = encoder(&self.projector, make, |_| ());
        let mut errors = vec![self.embedding_error(&mut encoder)];
        errors.extend(prefill_rows.iter().map(|&rows| self.logit_error(&mut encoder, make, rows, |_| ())));
        errors.iter().any(|&error| error > TOLERANCE).then(|| format!("{}: {errors:?}", self.name))
    }
}

#[test]
fn the_reference_and_the_cpu_agree_with_transformers_and_mtmd() {
    // Batches of 7 rows end inside each picture.
    let check = |pair: &Pair| [pair.check(&reference, &[64]), pair.check(&cpu, &[64, 7])];
    assert_eq!(pairs().iter().flat_map(check).flatten().collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn flattening_any_tensor_of_a_projector_breaks_the_agreement() {
    let mut unnoticed = Vec::new();
    for pair in pairs() {
        let tensors = read_header(&pair.projector).unwrap().tensors;
        let roles: BTreeSet<_> = tensors.iter().map(|tensor| role_of(&tensor.name)).collect();
        // Softmax cancels a key bias, and a clamp's bounds are checked together below.
        for role in roles.iter().filter(|role| !role.ends_with("attn_k.bias") && !role.contains("put_m")) {
            let error = pair.embedding_error(&mut encoder(&flattened(&pair.projector, role), &cpu, |_| ()));
            unnoticed.extend((error <= 2.0 * TOLERANCE).then(|| (pair.name, role.clone(), error)));
        }
    }
    assert_eq!(unnoticed, []);
}

fn without_axes(spec: &mut ModelSpec) {
    for sublayer in sublayers_mut(&mut spec.layers) {
        if let Sublayer::Attention(attention) = sublayer {
            attention.rope.iter_mut().for_each(|rope| rope.axes = RopeAxes::Sequence);
        }
    }
}

#[test]
fn ablating_how_a_model_reads_a_picture_breaks_the_agreement() {
    let pair = |name: &str| pairs().iter().find(|pair| pair.name == name).unwrap();
    let ablations: [(_, fn(&mut ModelSpec)); 7] = [
        ("gemma3", |spec| spec.span_attention = SpanAttention::Causal),
        ("gemma4", |spec| spec.span_attention = SpanAttention::BidirectionalInWindows),
        ("gemma4-large", |spec| spec.span_attention = SpanAttention::Causal),
        ("gemma4-large", |spec| spec.span_attention = SpanAttention::Bidirectional),
        ("smolvlm", |spec| spec.span_attention = SpanAttention::Bidirectional),
        ("qwen3-vl", without_axes),
        ("qwen35", without_axes),
    ];
    let errors = ablations.map(|(name, ablate)| {
        pair(name).logit_error(&mut encoder(&pair(name).projector, &cpu, |_| ()), &cpu, 64, ablate)
    });
    assert!(errors.iter().all(|&error| error > 2.0 * TOLERANCE), "{errors:?}");
    let mut unclamped = encoder(&pair("gemma4").projector, &cpu, |spec| spec.clamps.clear());
    assert!(pair("gemma4").embedding_error(&mut unclamped) > 2.0 * TOLERANCE);
}

/// It downloads the checkpoint, once.
#[test]
fn smolvlms_projector_converts_to_llama_cpps_tensors_and_gives_transformers_embeddings() {
    let record = &recorded("smolvlm.json");
    let folder = tempfile::tempdir().unwrap();
    let target = folder.path().join("mmproj.gguf");
    let source = format!("hf:{}", record["model"].as_str().unwrap());
    let conversion = ProjectorConversion::new(&source, &target, TensorType::F16, &mut |_, _, _| ());
    let mut tensors = conversion.unwrap().write(&mut |_, _, _| ()).unwrap().tensors;
    let file = fs::read(target).unwrap();
    tensors.sort_by(|a, b| a.name.cmp(&b.name));
    let digests = tensors.iter().map(|it| sha256(&file[it.offset as usize..][..it.bytes as usize]));
    assert_eq!(sha256(digests.collect::<String>()), record["tensorsSha256"]);

    // Gradients, stripes and a disc, as in the recording script.
    let pixel = |at: usize| {
        let (y, x) = (at / 512, at % 512);
        let is_in_disc = x.abs_diff(200).pow(2) + y.abs_diff(300).pow(2) < 10_000;
        [x / 2, if is_in_disc { 255 } else { y / 4 }, (x + 2 * y) / 40 % 2 * 200].map(|colour| colour as u8)
    };
    let tile =
        Tile { width: 512, height: 512, rgb: (0..512 * 512).flat_map(pixel).collect(), digest: [0; 32] };
    let embeddings = encode(&mut encoder(&file, &cpu, |_| ()), &tile);
    let stride = record["stride"].as_u64().unwrap() as usize;
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let rows = record["embeddings"].as_array().unwrap();
    let cosines = embeddings.chunks(embeddings.len() / rows.len()).zip(rows).map(|(found, expected)| {
        let found: Vec<_> = found.iter().copied().step_by(stride).collect();
        let expected: Vec<_> = thousandths(expected).collect();
        dot(&found, &expected) / (dot(&found, &found) * dot(&expected, &expected)).sqrt()
    });
    let cosines: Vec<_> = cosines.collect();
    println!("the worst cosine is {}", cosines.iter().copied().fold(1.0, f32::min));
    assert!(cosines.iter().all(|&cosine| cosine >= 0.999), "{cosines:?}");
}
