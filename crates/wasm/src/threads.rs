//! Hands the CPU thread pool's helpers to the Web Workers that share this module's memory.
//!
//! Wasm cannot spawn a thread, so the page starts the workers, and each waits in [`help`] until there is a
//! pool.

use std::{
    cell::RefCell,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
};

use minnow_cpu::{Helper, Pool};
use wasm_bindgen::prelude::*;

struct HelperQueue {
    helpers: Vec<Helper>,
    is_shut_down: bool,
}

static QUEUE: Mutex<HelperQueue> = Mutex::new(HelperQueue { helpers: Vec::new(), is_shut_down: false });
static QUEUE_CHANGED: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, HelperQueue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    static POOL: RefCell<Option<Pool>> = const { RefCell::new(None) };
}

/// The one thread pool. A model, its draft model and any retry of either load all share it.
pub fn pool(threads: usize) -> Pool {
    let start = || {
        let (pool, mut helpers) = Pool::new(threads, Some(crate::engine::clock));
        // Workers take them from the end, and the pool prefers those with the lowest numbers.
        helpers.reverse();
        queue().helpers = helpers;
        QUEUE_CHANGED.notify_all();
        pool
    };
    POOL.with_borrow_mut(|pool| pool.get_or_insert_with(start).clone())
}

/// A worker thread's entry point. It waits for the pool, runs its jobs, and returns when the pool shuts down.
#[wasm_bindgen]
pub fn help() {
    let is_waiting = |queue: &mut HelperQueue| queue.helpers.is_empty() && !queue.is_shut_down;
    let helper =
        QUEUE_CHANGED.wait_while(queue(), is_waiting).unwrap_or_else(PoisonError::into_inner).helpers.pop();
    if let Some(helper) = helper {
        helper.run(|| {
            #[cfg(target_arch = "wasm32")]
            crate::allocator::sync_memory_size();
        });
    }
}

pub fn shut_down() {
    POOL.take();
    queue().is_shut_down = true;
    QUEUE_CHANGED.notify_all();
}
