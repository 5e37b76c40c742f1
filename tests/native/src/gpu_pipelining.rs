//! How the runtime keeps a GPU busy, with several decode steps in flight and chunked prefill. The GPU and the
//! clock are simulated.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
    task::{Poll, Waker},
};

use minnow_engine::{
    Result, Token,
    backend::{Backend, SamplingSupport},
    batch::Batch,
};
use minnow_runtime::{Devices, LoadOptions, Loader, Model, Reply};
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

    fn sampled_tokens(&self) -> &[Token] {
        &[9]
    }

    fn cache_bytes(&self) -> u64 {
        0
    }
}

fn simulate(ms_per_row: f64, tick_ms: f64, prompt: usize, tokens: usize) -> (Reply, Vec<(usize, usize)>) {
    let log = Log::default();
    let options = LoadOptions::from_json(&Value::Null).unwrap();
    let shared = Rc::clone(&log);
    let gpu = move |_| {
        let finish_times = VecDeque::new();
        let log = Rc::clone(&shared);
        Ok(Box::new(SimulatedGpu { ms_per_row, tick_ms, finish_times, log, is_warming_up: true })
            as Box<dyn Backend>)
    };
    let devices = Devices { cpu: cpu(1), gpu: Ok(Box::new(gpu)) };
    let loaded = Loader::load_slices(&[&tiny_file()], options.clone(), devices, |_| ()).unwrap();
    let mut model = Model::new(loaded, &options, || NOW.get());
    log.take();
    let reply =
        generate(&mut model, json!({ "tokens": vec![9; prompt] }), json!({ "maxTokens": tokens })).unwrap();
    (reply, log.take())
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
