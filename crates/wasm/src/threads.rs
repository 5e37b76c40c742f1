//! Hands a pool's helpers to the workers that share this module's memory.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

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

pub fn pool(threads: usize) -> Pool {
    let (pool, helpers) = Pool::new(threads);
    offer().helpers = helpers;
    OFFERED.notify_all();
    pool
}

/// Works for each pool in turn, and returns once dismissed. A load that is tried again makes a second pool.
#[wasm_bindgen]
pub fn help() {
    loop {
        let is_waiting = |offer: &mut Offer| offer.helpers.is_empty() && !offer.is_dismissed;
        let next =
            OFFERED.wait_while(offer(), is_waiting).unwrap_or_else(PoisonError::into_inner).helpers.pop();
        let Some(helper) = next else { return };
        helper.run();
    }
}

pub fn dismiss() {
    offer().is_dismissed = true;
    OFFERED.notify_all();
}
