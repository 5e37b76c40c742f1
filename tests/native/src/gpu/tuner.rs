//! Tuning on a real adapter, what is stored of it, and the choice between the GPU and the CPU.

use std::task::{Poll, Waker};

use minnow_cpu::Pool;
use minnow_engine::{
    Result,
    arch::synthetic,
    backend::block_on,
    format::TensorType::{self, *},
    gguf::read_header,
    plan::Plan,
    tuning::{GpuTuner, GpuTuning, Outcome, Speed, TuningJob},
};
use minnow_gpu::{Device, Features, Tuner};
use minnow_native::{
    devices::{cpu_factory, gpu_factory},
    system::now_ms,
};
use minnow_runtime::{
    LoadOptions,
    tuning::{Autotune, CpuAccess, Record, TuningOutcome, plan_to_tune},
};
use serde_json::{Value, json};

use super::{load_on, open, translation::translate_all};
use crate::support::tiny_file;

fn autotune(
    plan: Plan,
    options: Value,
    record: Record,
    start: impl FnOnce(TuningJob) -> Box<dyn GpuTuner>,
) -> TuningOutcome {
    let options = LoadOptions::from_json(&options).unwrap();
    let cpu = CpuAccess { make: cpu_factory(Pool::spawn(1)), threads: 1, clock: now_ms };
    let mut autotune =
        Autotune::new(plan, &options, record, f64::INFINITY, cpu, |job| Ok(start(job))).unwrap();
    block_on(|waker| autotune.poll(waker)).unwrap()
}

fn tune(device: &Device, plan: Plan, record: Record) -> TuningOutcome {
    autotune(plan, json!({ "backend": "webgpu" }), record, |job| Box::new(Tuner::start(device, job, now_ms)))
}

fn plan_of(file: &[u8]) -> Plan {
    plan_to_tune(&read_header(file).unwrap(), &LoadOptions::default()).unwrap()
}

fn model(kind: TensorType) -> Vec<u8> {
    synthetic::file(synthetic::header(&synthetic::shape(2, 256, 1280, [8, 1], 32, 300), kind).unwrap(), 1)
        .unwrap()
}

/// Between them, the types have each kind of scale, and the tuner checks each candidate against the reference.
#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn every_candidate_matches_the_reference() {
    let device = open(Features::ALL);
    let mut record = Record::default();
    for kind in [Q4_0, Q2K] {
        let file = model(kind);
        record = tune(&device, plan_of(&file), record).record;
        // The self-test passes with what was chosen.
        let model = load_on(gpu_factory(device.clone()), &file, json!({ "backend": "webgpu" })).unwrap();
        assert_eq!(model.loaded.placement.fallback_reason, None);
    }
    assert!(record.kernels.len() > 20);
    for tuning in &record.kernels {
        assert!(
            tuning.trials.len() > 1 && tuning.trials.iter().all(|trial| trial.outcome.ms().is_some()),
            "{tuning:?}"
        );
    }
    translate_all(&device.shaders());
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn the_self_test_allows_for_int8_activations() {
    let variants = open(Features::ALL).variants();
    let device = variants.into_iter().find(Device::quantises_activations).unwrap();
    let model = load_on(gpu_factory(device), &model(Q4_0), json!({ "backend": "webgpu" })).unwrap();
    assert_eq!(model.loaded.placement.fallback_reason, None);
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn a_second_load_times_nothing_and_keeps_to_the_record() {
    let plan = plan_of(&tiny_file());
    let device = open(Features::default());
    let first = tune(&device, plan.clone(), Record::read("", "this GPU"));
    assert!(first.has_changed && first.report["isStored"] == false);
    let stored = first.record.to_json().to_string();
    assert_eq!(Record::read(&stored, "this GPU"), first.record);
    let partial = Record { kernels: first.record.kernels[..1].into(), ..first.record.clone() };
    assert_eq!(first.record.clone().updated(&partial), first.record);
    for (text, identity) in [(&stored[..], "another"), (&stored[..99], "this GPU")] {
        assert!(Record::read(text, identity).kernels.is_empty());
    }
    assert!(Record::read(&stored.replace("\"version\":1", "\"version\":2"), "this GPU").kernels.is_empty());

    // The chosen candidate of the first kernel is marked as wrong at one shape, and another as the fastest by far.
    let mut record = first.record;
    let kernel = &mut record.kernels[0];
    let name = kernel.kernel.clone();
    let banned = kernel.fastest(|_| true).unwrap().candidate.clone();
    kernel.trials.iter_mut().find(|trial| trial.candidate == banned).unwrap().outcome = Outcome::Wrong;
    let fastest = kernel.trials.iter().position(|trial| trial.candidate != banned).unwrap();
    kernel.trials[fastest].outcome = Outcome::Timed(1e-9);
    let device = open(Features::default());
    let second = tune(&device, plan, record);
    assert!(!second.has_changed && second.report["isStored"] == true && device.shaders().is_empty());
    assert_eq!(second.report["kernels"][0]["chosen"], fastest);
    for kernel in
        second.report["kernels"].as_array().unwrap().iter().filter(|kernel| kernel["kernel"] == name)
    {
        assert_ne!(kernel["candidates"][kernel["chosen"].as_u64().unwrap() as usize]["name"], banned);
    }
}

struct Finished(GpuTuning);

impl GpuTuner for Finished {
    fn hurry(&mut self) {}

    fn poll(&mut self, _: &Waker) -> Poll<Result<GpuTuning>> {
        Poll::Ready(Ok(self.0.clone()))
    }
}

#[test]
fn auto_takes_the_faster_back_end_with_readbacks_counted() {
    let compare = |options: Value, record: &Record, decode_ms: f64, prefill_ms: f64, readback_ms: f64| {
        let speed = Some(Speed { decode_ms, prefill_ms: Some(prefill_ms) });
        let gpu = GpuTuning { speed, readback_ms, ..GpuTuning::default() };
        autotune(plan_of(&tiny_file()), options, record.clone(), |_| Box::new(Finished(gpu)))
    };
    let first = compare(Value::Null, &Record::default(), 1e4, 1e4, 1.0);
    assert!(first.has_changed && first.cpu_reason.is_some() && first.report["faster"] == "cpu");

    let mut record = first.record;
    record.cpu_speeds[0].1 = Speed { decode_ms: 2.0, prefill_ms: Some(0.5) };
    let faster = |decode_ms, prefill_ms, readback_ms| {
        let outcome = compare(Value::Null, &record, decode_ms, prefill_ms, readback_ms);
        assert!(!outcome.has_changed && outcome.cpu_reason.is_some() == (outcome.report["faster"] == "cpu"));
        outcome.report["faster"].clone()
    };
    assert_eq!(
        [faster(1.0, 0.1, 0.5), faster(4.0, 0.1, 0.5), faster(1.0, 3.0, 0.5)],
        ["webgpu", "cpu", "cpu"]
    );
    assert_eq!([faster(1.0, 0.1, 30.0), faster(1.0, 0.1, 100.0)], ["webgpu", "cpu"]);
    for options in [json!({ "backend": "webgpu" }), json!({ "gpuLayers": 1 })] {
        assert_eq!(compare(options, &record, 1e4, 1e4, 1.0).cpu_reason, None);
    }
}
