//! How a GPU is kept busy, against a simulated one on a simulated clock.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
    task::{Poll, Waker},
};

use minnow_engine::{
    Result, Token,
    backend::{Backend, Batch, Selection},
};
use minnow_runtime::{Devices, LoadOptions, Loader, Model, Reply};
use serde_json::{Value, json};

use crate::support::{cpu, generate, tiny_file};

thread_local!(static NOW: Cell<f64> = const { Cell::new(0.0) });

/// For each batch, its rows and how many batches were then unfinished.
type Log = Rc<RefCell<Vec<(usize, usize)>>>;

struct Simulated {
    ms_per_row: f64,
    /// Finished work is noticed only at multiples of this.
    tick_ms: f64,
    ends: VecDeque<f64>,
    log: Log,
    is_warming_up: bool,
}

impl Backend for Simulated {
    fn load(&mut self, _: usize, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        let start = self.ends.back().map_or(NOW.get(), |end| end.max(NOW.get()));
        self.ends.push_back(start + self.ms_per_row * batch.rows.len() as f64);
        self.log.borrow_mut().push((batch.rows.len(), self.ends.len()));
        Ok(())
    }

    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        if let Some(end) = self.ends.pop_front() {
            NOW.set(NOW.get().max((end / self.tick_ms).ceil() * self.tick_ms));
        }
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, _: usize) -> &mut [f32] {
        assert!(self.is_warming_up, "the default sampling needs no logits");
        self.is_warming_up = false;
        &mut []
    }

    fn selection(&self) -> Selection {
        Selection::Chains
    }

    fn chosen(&self) -> &[Token] {
        &[9]
    }

    fn cache_bytes(&self) -> u64 {
        0
    }
}

fn simulate(ms_per_row: f64, tick_ms: f64, prompt: usize, tokens: usize) -> (Reply, Vec<(usize, usize)>) {
    let (log, options) = (Log::default(), LoadOptions::from_json(&Value::Null).unwrap());
    let shared = Rc::clone(&log);
    let gpu = move |_| {
        let (ends, log) = (VecDeque::new(), Rc::clone(&shared));
        Ok(Box::new(Simulated { ms_per_row, tick_ms, ends, log, is_warming_up: true }) as Box<dyn Backend>)
    };
    let devices = Devices { cpu: cpu(1), gpu: Ok(Box::new(gpu)) };
    let parts = Loader::load_slices(&[&tiny_file()], options.clone(), devices, |_| ()).unwrap();
    let mut model = Model::new(parts, &options, || NOW.get());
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
fn a_quick_readback_keeps_the_chain_short_and_nothing_runs_past_the_last_token() {
    let (reply, log) = simulate(5.0, 0.5, 1, 200);
    assert_eq!((reply.decode_tokens_per_second.round(), log.len()), (200.0, 200));
    assert_eq!(log.iter().map(|batch| batch.1).max(), Some(3));
}

#[test]
fn a_prompt_is_cut_by_time() {
    let most_rows =
        |ms_per_row| simulate(ms_per_row, 0.5, 2000, 1).1.iter().map(|batch| batch.0).max().unwrap();
    assert_eq!([0.1, 2.0, 30.0].map(most_rows), [256, 96, 32]);
}
