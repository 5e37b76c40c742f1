//! A fork-join pool for the hundreds of short loops in a token: threads spin first, and then sleep.
//!
//! A loop ends when its items are done, not when every thread has reported. So a helper that is
//! asleep, slow or not yet started delays nothing.

use std::{
    cell::UnsafeCell,
    hint,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering::*},
    },
    thread,
};

pub const MAX_THREADS: usize = 256;

/// About a millisecond: longer than the gap between two tokens. Wasm has no pause instruction.
const SPINS: u32 = if cfg!(target_arch = "wasm32") { 2_000_000 } else { 50_000 };

type Body<'a> = dyn Fn(Range<usize>, usize) + Sync + 'a;

#[derive(Clone, Copy)]
struct Job {
    body: *const Body<'static>,
    count: usize,
}

/// Keeps a counter in a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Signal {
    /// `ready` must read with `SeqCst`, as its writer must write, so that no wake-up is missed.
    fn wait(&self, ready: impl Fn() -> bool) {
        for _ in 0..SPINS {
            if ready() {
                return;
            }
            hint::spin_loop();
        }
        let lock = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.wake.wait_while(lock, |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.wake.notify_all();
        }
    }
}

/// What a thread reads to take a share of the work.
#[derive(Default)]
struct Offer {
    unclaimed: AtomicUsize,
    grain: AtomicUsize,
    job: UnsafeCell<Option<Job>>,
    closed: AtomicBool,
}

#[derive(Default)]
struct Shared {
    threads: usize,
    offer: Line<Offer>,
    unfinished: Line<AtomicUsize>,
    work: Line<Signal>,
    done: Line<Signal>,
    panicked: AtomicBool,
}

// SAFETY: `job` is written only while no item is unfinished, and read only by a thread that holds one.
// The body behind its pointer is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

impl Shared {
    fn drain(&self, thread: usize) {
        let offer = &self.offer.0;
        let mut left = offer.unclaimed.load(Acquire);
        while left > 0 {
            // Long runs first, which prefetch well; short ones last, so that threads end together.
            let share = (left / (2 * self.threads)).max(offer.grain.load(Relaxed)).min(left);
            if let Err(now) = offer.unclaimed.compare_exchange(left, left - share, AcqRel, Acquire) {
                left = now;
                continue;
            }
            // SAFETY: these items are unfinished, so `for_each` has not returned and the job is alive.
            // If `left` was read during an earlier job, the exchange has still claimed items of this one.
            if let Some((body, count)) = unsafe { (*offer.job.get()).map(|job| (&*job.body, job.count)) } {
                let first = count - left;
                if catch_unwind(AssertUnwindSafe(|| body(first..first + share, thread))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
            }
            if self.unfinished.0.fetch_sub(share, SeqCst) == share {
                self.done.0.notify();
            }
            left = offer.unclaimed.load(Acquire);
        }
    }
}

pub struct Pool(Arc<Shared>);

/// One of a pool's other threads, to be run on a thread that the host provides.
pub struct Helper {
    shared: Arc<Shared>,
    thread: usize,
}

impl Helper {
    /// Works until the pool is dropped.
    pub fn run(self) {
        let offer = &self.shared.offer.0;
        while !offer.closed.load(SeqCst) {
            self.shared.work.0.wait(|| offer.unclaimed.load(SeqCst) > 0 || offer.closed.load(SeqCst));
            self.shared.drain(self.thread);
        }
    }
}

impl Pool {
    /// `threads` includes the one that calls the pool.
    pub fn new(threads: usize) -> (Self, Vec<Helper>) {
        let shared = Arc::new(Shared { threads: threads.clamp(1, MAX_THREADS), ..Shared::default() });
        let helpers =
            (1..shared.threads).map(|thread| Helper { shared: Arc::clone(&shared), thread }).collect();
        (Self(shared), helpers)
    }

    /// A pool on threads of the operating system. Any that it refuses are done without.
    pub fn spawn(threads: usize) -> Self {
        let (pool, helpers) = Self::new(threads);
        for helper in helpers {
            drop(thread::Builder::new().name("minnow".into()).spawn(|| helper.run()));
        }
        pool
    }

    pub fn threads(&self) -> usize {
        self.0.threads
    }

    /// Calls `body(items, thread)` on ranges that cover `0..count` once, of `grain` items or more
    /// where there are that many. No two calls at once have the same `thread`.
    pub fn for_each(&mut self, count: usize, grain: usize, body: &Body) {
        let shared = &*self.0;
        if count <= grain || shared.threads == 1 {
            return body(0..count, 0);
        }
        // SAFETY: no item is unfinished, so no thread reads the job; and this waits for every item,
        // so the body outlives its use.
        unsafe {
            let body = std::mem::transmute::<*const Body, *const Body<'static>>(body);
            *shared.offer.0.job.get() = Some(Job { body, count });
        }
        shared.offer.0.grain.store(grain.max(1), Relaxed);
        shared.unfinished.0.store(count, Relaxed);
        shared.offer.0.unclaimed.store(count, SeqCst);
        shared.work.0.notify();
        shared.drain(0);
        shared.done.0.wait(|| shared.unfinished.0.load(SeqCst) == 0);
        assert!(!shared.panicked.load(Relaxed), "a kernel panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.offer.0.closed.store(true, SeqCst);
        self.0.work.0.notify();
    }
}
