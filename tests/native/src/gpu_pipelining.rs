//! How the runtime keeps a GPU busy, with several decode steps in flight and chunked prefill. The GPU and the
//! clock are simulated.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
    task::{Poll, Waker},
};

use minnow_engine::{
    Result,
    backend::{Backend, SamplingSupport},
    batch::Batch,
    sampling::Sample,
};
use minnow_runtime::{CpuFactory, Devices, LoadOptions, Loader, Model, Reply};
use serde_json::{Value, json};

use crate::support::{cpu, generate, tiny_file};

thread_local!(static NOW: Cell<f64> = const { Cell::new(0.0) });

/// For each batch, its row count and how many batches were in flight once it was submitted.
type Log = Rc<RefCell<Vec<(usize, usize)>>>;

struct SimulatedGpu {
    ms_per_row: f64,
    /// Finished work is noticed only at multiples of this.
    tick_ms: f64,
    finish_times: VecDeque<f64>,
    log: Log,
    is_warming_up: bool,
    samples: [Sample; 1],
}

impl Backend for SimulatedGpu {
    fn load(&mut self, _: usize, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        let start = self.finish_times.back().map_or(NOW.get(), |end| end.max(NOW.get()));
        self.finish_times.push_back(start + self.ms_per_row * batch.rows.len() as f64);
        self.log.borrow_mut().push((batch.rows.len(), self.finish_times.len()));
        Ok(())
    }

    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        if let Some(end) = self.finish_times.pop_front() {
            NOW.set(NOW.get().max((end / self.tick_ms).ceil() * self.tick_ms));
        }
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, _: usize) -> &mut [f32] {
        assert!(self.is_warming_up, "the default sampling needs no logits");
        self.is_warming_up = false;
        &mut []
    }

    fn sampling_support(&self) -> SamplingSupport {
        SamplingSupport::Chained
    }

    fn samples(&self) -> &[Sample] {
        &self.samples
    }

    fn cache_bytes(&self) -> u64 {
        0
    }
}

fn simulate(ms_per_row: f64, tick_ms: f64, prompt: usize, tokens: usize) -> (Reply, Vec<(usize, usize)>) {
    let (mut model, log) = simulated_model(ms_per_row, tick_ms, cpu(1), Value::Null);
    let input = json!({ "tokens": vec![9; prompt] });
    (generate(&mut model, input, json!({ "maxTokens": tokens })).unwrap(), log.take())
}

fn simulated_model(ms_per_row: f64, tick_ms: f64, cpu: CpuFactory, options: Value) -> (Model, Log) {
    let log = Log::default();
    let options = LoadOptions::from_json(&options).unwrap();
    let shared = Rc::clone(&log);
    let gpu = move |_| {
        let finish_times = VecDeque::new();
        let log = Rc::clone(&shared);
        Ok(Box::new(SimulatedGpu {
            ms_per_row,
            tick_ms,
            finish_times,
            log,
            is_warming_up: true,
            samples: [Sample::of(9)],
        }) as Box<dyn Backend>)
    };
    let devices = Devices { cpu, gpu: Ok(Box::new(gpu)) };
    let loaded = Loader::load_slices(&[&tiny_file()], options.clone(), devices, |_| ()).unwrap();
    log.take();
    (Model::new(loaded, &options, || NOW.get()), log)
}

#[test]
fn a_slow_readback_does_not_slow_decode() {
    let (reply, _) = simulate(5.0, 100.0, 1, 1000);
    assert!(reply.decode_tokens_per_second > 0.9 * 200.0, "{}", reply.decode_tokens_per_second);
}

#[test]
fn a_quick_readback_keeps_few_steps_in_flight_and_none_past_the_last_token() {
    let (reply, log) = simulate(5.0, 0.5, 1, 200);
    assert_eq!((reply.decode_tokens_per_second.round(), log.len()), (200.0, 200));
    assert_eq!(log.iter().map(|batch| batch.1).max(), Some(3));
}

#[test]
fn prefill_chunks_are_sized_by_time() {
    let most_rows =
        |ms_per_row| simulate(ms_per_row, 0.5, 2000, 1).1.iter().map(|batch| batch.0).max().unwrap();
    assert_eq!([0.1, 2.0, 30.0].map(most_rows), [256, 96, 32]);
}

#[test]
fn penalties_and_logprobs_do_not_break_the_chain() {
    let (mut model, _) = simulated_model(5.0, 100.0, cpu(1), Value::Null);
    let options = json!({ "maxTokens": 1000, "repeatPenalty": 1.1, "frequencyPenalty": 0.5, "logprobs": 5 });
    let reply = generate(&mut model, json!({ "tokens": [9] }), options).unwrap();
    assert!(reply.decode_tokens_per_second > 0.9 * 200.0, "{}", reply.decode_tokens_per_second);
}

/// The first layers of a split model, which take a millisecond for each row.
struct SimulatedCpu;

impl Backend for SimulatedCpu {
    fn load(&mut self, _: usize, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        NOW.set(NOW.get() + batch.rows.len() as f64);
        Ok(())
    }

    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, _: usize) -> &mut [f32] {
        &mut []
    }

    fn cache_bytes(&self) -> u64 {
        0
    }
}

#[test]
fn the_two_sides_of_a_split_overlap_in_prefill() {
    let cpu: CpuFactory = Box::new(|_| Ok(Box::new(SimulatedCpu)));
    let (mut model, _) = simulated_model(1.0, 0.5, cpu, json!({ "gpuLayers": 1 }));
    let reply = generate(&mut model, json!({ "tokens": vec![9; 3000] }), json!({ "maxTokens": 1 })).unwrap();
    // One after the other, they would take 6,000 ms.
    assert!((3000.0..3400.0).contains(&reply.first_token_ms), "{}", reply.first_token_ms);
}
