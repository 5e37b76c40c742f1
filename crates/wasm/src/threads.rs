//! Hands a pool's helpers to the workers that share this module's memory.

use std::{
    cell::RefCell,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
};

use minnow_cpu::{Helper, Pool};
use wasm_bindgen::prelude::*;

struct Offer {
    helpers: Vec<Helper>,
    is_dismissed: bool,
}

static OFFER: Mutex<Offer> = Mutex::new(Offer { helpers: Vec::new(), is_dismissed: false });
static OFFERED: Condvar = Condvar::new();

fn offer() -> MutexGuard<'static, Offer> {
    OFFER.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    static POOL: RefCell<Option<Pool>> = const { RefCell::new(None) };
}

/// A model, its draft, and any second try at loading either, all get the same one.
pub fn pool(threads: usize) -> Pool {
    let start = || {
        let (pool, helpers) = Pool::new(threads);
        offer().helpers = helpers;
        OFFERED.notify_all();
        pool
    };
    POOL.with_borrow_mut(|pool| pool.get_or_insert_with(start).clone())
}

/// Works for the pool, if there comes to be one, and returns once dismissed.
#[wasm_bindgen]
pub fn help() {
    let is_waiting = |offer: &mut Offer| offer.helpers.is_empty() && !offer.is_dismissed;
    let helper =
        OFFERED.wait_while(offer(), is_waiting).unwrap_or_else(PoisonError::into_inner).helpers.pop();
    if let Some(helper) = helper {
        helper.run(|| {
            #[cfg(target_arch = "wasm32")]
            crate::memory::catch_up();
        });
    }
}

pub fn dismiss() {
    POOL.take();
    offer().is_dismissed = true;
    OFFERED.notify_all();
}
