//! Whisper's encoder and decoder against transformers. `tests/recorded/whisper.json` has the outputs of a tiny random
//! model, and those of whisper-tiny.

use std::{collections::BTreeSet, fs, rc::Rc, sync::OnceLock, task::Waker};

use minnow_engine::{
    ErrorCode::*,
    Result, Token,
    backend::block_on,
    format::TensorType,
    generation::log_sum_exp,
    gguf::{Header, TensorInfo, read_header},
    reference::Reference,
    scheduler::{Scheduler, SequenceId},
};
use minnow_runtime::{Devices, Estimate, LoadOptions, LoadedModel, Loader};
use minnow_toolkit::convert::convert;
use serde_json::{Value, json};

use super::{agreement::TOLERANCE, tensors, thousandths, vision::worst, weights};
use crate::support::{assemble, assert_refused, cpu, recorded, tiny_header};

fn record(model: &str) -> &'static Value {
    static RECORDS: OnceLock<Value> = OnceLock::new();
    &RECORDS.get_or_init(|| recorded("whisper.json"))[model]
}

fn size(name: &str) -> usize {
    record("random")["config"][name].as_u64().unwrap() as usize
}

/// The tiny random model, with its matrices in one type. Its tokenizer is that of any tiny text model.
pub fn random_file(kind: TensorType, edit: impl FnOnce(&mut Header)) -> Vec<u8> {
    let mut header = Header { tensors: Vec::new(), ..tiny_header() };
    header.metadata.0.retain(|key, _| key.starts_with("tokenizer.ggml."));
    header.metadata.set("general.architecture", "whisper");
    header.metadata.set("whisper.attention.layer_norm_epsilon", 1e-5f32);
    for (key, name) in [
        ("embedding_length", "d_model"),
        ("context_length", "max_target_positions"),
        ("block_count", "decoder_layers"),
        ("feed_forward_length", "decoder_ffn_dim"),
        ("attention.head_count", "decoder_attention_heads"),
        ("encoder.context_length", "max_source_positions"),
        ("encoder.block_count", "encoder_layers"),
        ("encoder.feed_forward_length", "encoder_ffn_dim"),
        ("encoder.attention.head_count", "encoder_attention_heads"),
        ("encoder.mel_bins", "num_mel_bins"),
    ] {
        header.metadata.set(&format!("whisper.{key}"), size(name) as u32);
    }
    let (names, values) = tensors(&record("random")["tensors"]);
    let kind_of = |name: &str, shape: &[usize]| {
        if shape.len() == 2 && name.ends_with("weight") { kind } else { TensorType::F32 }
    };
    for (name, (shape, _)) in names.iter().zip(&values) {
        let sides = shape.iter().rev().map(|&side| side as u64).collect();
        header.tensors.push(TensorInfo::new(name.clone(), sides, kind_of(name, shape)).unwrap());
    }
    edit(&mut header);
    assemble(header, |name| {
        let (shape, bytes) = &values[names.iter().position(|known| known == name).unwrap()];
        let mut encoded = Vec::new();
        kind_of(name, shape).encode(&floats(bytes), &mut encoded).unwrap();
        encoded
    })
}

pub fn file() -> &'static [u8] {
    static FILE: OnceLock<Vec<u8>> = OnceLock::new();
    FILE.get_or_init(|| random_file(TensorType::F32, |_| ()))
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

fn mel(window: usize) -> Rc<[f32]> {
    let count = 2 * size("max_source_positions") * size("num_mel_bins");
    floats(&weights(&format!("window {window}"), count, 0.0, 2.0)).into()
}

/// What the decoder was given for a window: as many as its context holds.
fn tokens(window: usize) -> Vec<Token> {
    (0..size("max_target_positions")).map(|at| ((window + 7 * at) % size("vocab_size")) as Token).collect()
}

/// A model under the scheduler.
pub struct Decoding {
    pub loaded: LoadedModel,
    scheduler: Scheduler,
}

impl Decoding {
    pub fn new(file: &[u8], devices: Devices, options: Value) -> Result<Self> {
        let loaded = Loader::load_slices(&[file], LoadOptions::from_json(&options)?, devices, |_| ())?;
        let placement = &loaded.placement;
        let scheduler = Scheduler::new(loaded.cache_needs, placement.context_length, placement.concurrency);
        Ok(Self { loaded, scheduler })
    }

    fn on_cpu(file: &[u8], options: Value) -> Result<Self> {
        Self::new(file, Devices::cpu_only(cpu(2)), options)
    }

    fn encode(&mut self, mel: &[f32]) -> Vec<f32> {
        let encoder = self.loaded.audio_encoder.as_mut().unwrap();
        encoder.start(mel).unwrap();
        block_on(|waker| encoder.poll(waker)).unwrap().unwrap()
    }

    fn encoded_windows(&self) -> usize {
        self.loaded.audio_encoder.as_ref().unwrap().encoded_windows
    }

    /// Gives the encoder a slice of work, and runs a batch. Returns the logits that it gave.
    fn step(&mut self) -> Vec<(SequenceId, Vec<f32>)> {
        let LoadedModel { backend, audio_encoder, .. } = &mut self.loaded;
        audio_encoder.as_mut().unwrap().step(&mut self.scheduler, Waker::noop()).unwrap();
        let (batch, chunks) = self.scheduler.schedule(16);
        if !chunks.is_empty() {
            backend.run(batch).unwrap();
        }
        chunks.iter().for_each(|&chunk| self.scheduler.complete(chunk));
        let finished = chunks.iter().filter(|chunk| chunk.outputs > 0).enumerate();
        finished.map(|(output, chunk)| (chunk.id, backend.logits(output).to_vec())).collect()
    }

    /// The next logits of the only sequence.
    fn next_logits(&mut self) -> Vec<f32> {
        loop {
            assert!(self.scheduler.running() + self.scheduler.waiting() > 0);
            if let Some((_, logits)) = self.step().pop() {
                return logits;
            }
        }
    }

    fn encoder_error(&mut self, window: usize) -> f32 {
        let stride = record("random")["stride"].as_u64().unwrap() as usize;
        let sampled: Vec<_> = self.encode(&mel(window)).into_iter().step_by(stride).collect();
        worst(&sampled, &record("random")["windows"][window]["encoded"])
    }

    /// Decodes windows together to the end of their contexts, each from a prompt of some length.
    fn decoder_error(&mut self, windows: &[(usize, usize)]) -> f32 {
        for (id, &(window, length)) in (0..).zip(windows) {
            self.scheduler.add_window(id, mel(window), &tokens(window)[..length]);
        }
        let mut lengths: Vec<_> = windows.iter().map(|&(_, length)| length).collect();
        let mut error = 0f32;
        while self.scheduler.running() + self.scheduler.waiting() > 0 {
            for (id, logits) in self.step() {
                let (window, length) = (windows[id as usize].0, &mut lengths[id as usize]);
                error = error.max(row_error(&logits, window, *length));
                match tokens(window).get(*length) {
                    Some(&next) => self.scheduler.append(id, &[next]),
                    None => self.scheduler.remove(id),
                }
                *length += 1;
            }
        }
        error
    }

    /// The largest difference from transformers, in the encoder's output or in a log-probability.
    pub fn error(&mut self) -> f32 {
        self.encoder_error(0).max(self.decoder_error(&[(0, 1), (1, 21), (0, 40)]))
    }
}

/// The error in the logits that follow a window's first `length` tokens.
fn row_error(logits: &[f32], window: usize, length: usize) -> f32 {
    let row = length - 1;
    let expected = thousandths(&record("random")["windows"][window]["rows"]).skip(3 * row);
    let found = (0..3).map(|column| logits[(7 * row + 23 * column) % logits.len()] - log_sum_exp(logits));
    let errors = found.zip(expected).map(|(found, expected)| (found - expected).abs());
    errors.fold(0.0, |worst, error| if error.is_nan() { f32::INFINITY } else { worst.max(error) })
}

#[test]
fn the_reference_and_the_cpu_agree_with_transformers() {
    let reference = Devices::cpu_only(Box::new(|plan| Ok(Box::new(Reference::new(plan)?))));
    // With room for two windows, the third waits, and takes over another's pages.
    for devices in [reference, Devices::cpu_only(cpu(2))] {
        let mut decoding = Decoding::new(file(), devices, json!({ "maxConcurrent": 2 })).unwrap();
        let error = decoding.error();
        println!("the largest error is {error}");
        assert!(error <= TOLERANCE, "{error}");
        assert_eq!(decoding.encoded_windows(), 3);
    }
}

#[test]
fn flattening_any_tensor_breaks_the_agreement() {
    let header = read_header(file()).unwrap();
    let role = |tensor: &TensorInfo| {
        tensor.name.replacen(|c: char| c.is_numeric(), "", tensor.name.contains("blocks").into())
    };
    let mut unnoticed = Vec::new();
    for chosen in header.tensors.iter().map(role).collect::<BTreeSet<_>>() {
        let mut edited = file().to_vec();
        let flat = if chosen.contains("ln") && chosen.ends_with("weight") { 1f32 } else { 0.0 };
        for tensor in header.tensors.iter().filter(|tensor| role(tensor) == chosen) {
            edited[tensor.offset as usize..][..tensor.bytes as usize]
                .as_chunks_mut()
                .0
                .fill(flat.to_le_bytes());
        }
        let error = Decoding::on_cpu(&edited, Value::Null).unwrap().decoder_error(&[(0, 36)]);
        unnoticed.extend((error <= 2.0 * TOLERANCE).then_some((chosen, error)));
    }
    assert_eq!(unnoticed, []);
}

#[test]
fn a_window_is_decoded_again_without_being_encoded_again() {
    let mut decoding = Decoding::on_cpu(file(), Value::Null).unwrap();
    decoding.scheduler.add_window(0, mel(1), &[9; 30]);
    decoding.next_logits();
    // From another first token, from a longer prompt, from the same one, and from a shorter one.
    for length in [20, 37, 37, 1] {
        decoding.scheduler.restart_window(0, &tokens(1)[..length]);
        assert!(row_error(&decoding.next_logits(), 1, length) <= TOLERANCE, "{length}");
    }
    assert_eq!(decoding.encoded_windows(), 1);

    // As after a lost device.
    decoding.scheduler.reset_cache();
    decoding.scheduler.restart_window(0, &tokens(1)[..5]);
    assert!(row_error(&decoding.next_logits(), 1, 5) <= TOLERANCE);
    assert_eq!(decoding.encoded_windows(), 2);
}

#[test]
fn a_window_can_be_replaced_at_any_step() {
    let mut decoding = Decoding::on_cpu(file(), Value::Null).unwrap();
    // While it waits, in each stage of the encoder, while its keys are stored, and after that.
    for steps in 0..7 {
        decoding.scheduler.add_window(0, mel(0), &tokens(1)[..3]);
        for _ in 0..steps {
            decoding.step().iter().for_each(|_| decoding.scheduler.append(0, &[1]));
        }
        decoding.scheduler.remove(0);
        decoding.scheduler.add_window(0, mel(1), &tokens(1)[..3]);
        assert!(row_error(&decoding.next_logits(), 1, 3) <= TOLERANCE, "{steps}");
        decoding.scheduler.remove(0);
        assert_eq!(decoding.scheduler.in_use().pages, 0);
    }
}

#[test]
fn what_cannot_run_is_refused() {
    let load =
        |edit: &dyn Fn(&mut Header)| Decoding::on_cpu(&random_file(TensorType::F32, edit), Value::Null);
    let with = |key: &'static str, value: u32| move |header: &mut Header| header.metadata.set(key, value);
    assert_refused(load(&with("whisper.encoder.mel_bins", 80)), CorruptModel, "encoder.conv1.weight");
    assert_refused(load(&with("whisper.encoder.attention.head_count", 5)), CorruptModel, "5 heads");
    assert_refused(load(&with("whisper.encoder.block_count", 2)), UnsupportedModel, "encoder.blocks.2");
    assert_refused(load(&with("whisper.pooling_type", 1)), UnsupportedModel, "embedding model");
    let without_bias =
        |header: &mut Header| header.tensors.retain(|it| !it.name.ends_with("cross_attn.value.bias"));
    assert_refused(load(&without_bias), CorruptModel, "cross_attn.value.bias is missing");
    assert_refused(Decoding::on_cpu(file(), json!({ "draft": "lookup" })), InvalidArgument, "a speech model");

    let mut decoding = Decoding::on_cpu(file(), Value::Null).unwrap();
    let encoder = decoding.loaded.audio_encoder.as_mut().unwrap();
    decoding.scheduler.add_window(7, mel(0)[20 * size("num_mel_bins")..].into(), &[0]);
    decoding.scheduler.schedule(1);
    let failure = (0..9).find_map(|_| encoder.step(&mut decoding.scheduler, Waker::noop()).err());
    let (id, error) = failure.unwrap();
    assert_eq!((id, error.code), (7, InvalidArgument));
}

#[test]
fn the_memory_estimate_counts_the_encoder_and_a_limit_runs_fewer_windows() {
    let estimate = |edit: &dyn Fn(&mut Header), options: Value| {
        let header = read_header(&random_file(TensorType::F32, edit)).unwrap();
        Estimate::new(&header, &LoadOptions::from_json(&options).unwrap(), None, false).unwrap()
    };
    let whole = estimate(&|_| (), Value::Null).placement;
    let in_last_layer = |tensor: &TensorInfo| tensor.name.starts_with("encoder.blocks.2.");
    let without_layer = |header: &mut Header| {
        header.metadata.set("whisper.encoder.block_count", 2u32);
        header.tensors.retain(|tensor| !in_last_layer(tensor));
    };
    let layer_bytes: u64 =
        read_header(file()).unwrap().tensors.iter().filter(|it| in_last_layer(it)).map(|it| it.bytes).sum();
    assert_eq!(
        whole.memory_bytes - estimate(&without_layer, Value::Null).placement.memory_bytes,
        layer_bytes
    );

    let limited = estimate(&|_| (), json!({ "memoryLimit": whole.memory_bytes - 1 }));
    assert_eq!((limited.problem, limited.placement.context_length), (None, whole.context_length));
    assert_eq!(limited.placement.concurrency, whole.concurrency - 1);
}

/// It downloads the checkpoint, once.
#[test]
fn whisper_tiny_gives_transformers_encoder_output_and_greedy_tokens() {
    /// In logits. Rounding the weights to f16 cannot close a gap this wide.
    const CLEAR_MARGIN: f32 = 0.1;
    let record = record("real");
    let folder = tempfile::tempdir().unwrap();
    let target = folder.path().join("whisper.gguf");
    let source = format!("hf:{}", record["model"].as_str().unwrap());
    convert(&source, &target, TensorType::F16, &mut |_, _, _| ()).unwrap();
    let mut decoding = Decoding::on_cpu(&fs::read(target).unwrap(), Value::Null).unwrap();

    let [lowest, step] = ["lowest", "step"].map(|name| record["mel"][name].as_f64().unwrap() as f32);
    let steps = record["mel"]["steps"].as_str().unwrap().bytes();
    let mut mel: Vec<_> = steps.map(|letter| lowest + step * f32::from(letter - b'0')).collect();
    mel.resize(3000 * 80, lowest);
    let encoded = decoding.encode(&mel);
    let [row_stride, column_stride] = [0, 1].map(|at| record["strides"][at].as_u64().unwrap() as usize);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let rows = encoded.chunks(384).step_by(row_stride).zip(record["encoded"].as_array().unwrap());
    let cosines = rows.map(|(found, expected)| {
        let found: Vec<_> = found.iter().copied().step_by(column_stride).collect();
        let expected: Vec<_> = thousandths(expected).collect();
        dot(&found, &expected) / (dot(&found, &found) * dot(&expected, &expected)).sqrt()
    });
    let cosines: Vec<_> = cosines.collect();
    println!("the worst cosine is {}", cosines.iter().copied().fold(1.0, f32::min));
    assert!(cosines.len() > 40 && cosines.iter().all(|&cosine| cosine >= 0.999), "{cosines:?}");

    let tokens: Vec<Token> =
        record["tokens"].as_str().unwrap().split(' ').map(|id| id.parse().unwrap()).collect();
    let (prompt, greedy) = tokens.split_at(record["promptLength"].as_u64().unwrap() as usize);
    decoding.scheduler.add_window(0, mel.into(), prompt);
    let mut compared = 0;
    for (&expected, margin) in greedy.iter().zip(thousandths(&record["margins"])) {
        let logits = decoding.next_logits();
        let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
        assert!(best == expected as usize || margin < CLEAR_MARGIN, "{best} is not {expected}");
        compared += usize::from(margin >= CLEAR_MARGIN);
        decoding.scheduler.append(0, &[expected]);
    }
    assert!(compared >= 12, "{compared}");
}
