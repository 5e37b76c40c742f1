//! A fork-join pool for the hundreds of short loops in a token: threads spin first, and then sleep.
//!
//! A loop ends when its items are done, not when every thread has reported. So a helper that is
//! asleep, slow or not yet started delays nothing.

use std::{
    cell::UnsafeCell,
    hint,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread,
};

pub const MAX_THREADS: usize = 256;

/// About a millisecond: longer than the gap between two tokens. Wasm has no pause instruction.
const SPINS: u32 = if cfg!(target_arch = "wasm32") { 2_000_000 } else { 50_000 };

type Body<'a> = dyn Fn(Range<usize>, usize) + Sync + 'a;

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

/// The items of a loop that are one thread's to begin with, and that nobody has claimed.
#[derive(Default)]
struct Portion(AtomicU64);

impl Portion {
    fn set(&self, items: Range<usize>) {
        self.0.store(Self::pack(items), Release);
    }

    fn pack(items: Range<usize>) -> u64 {
        (items.start as u64) << 32 | items.end as u64
    }

    /// The owner works from the front, so that it reads one run of memory. Others help from the back.
    /// Claims shrink, so that threads end together.
    fn claim(&self, is_owner: bool, grain: usize) -> Option<Range<usize>> {
        let mut word = self.0.load(Acquire);
        loop {
            let (start, end) = ((word >> 32) as usize, word as u32 as usize);
            if start == end {
                return None;
            }
            let size = ((end - start) / 3).max(grain).min(end - start);
            let (claimed, rest) = if is_owner {
                (start..start + size, start + size..end)
            } else {
                (end - size..end, start..end - size)
            };
            match self.0.compare_exchange(word, Self::pack(rest), AcqRel, Acquire) {
                Ok(_) => return Some(claimed),
                Err(now) => word = now,
            }
        }
    }
}

/// What a helper watches.
#[derive(Default)]
struct Offer {
    /// Counts the loops.
    serial: AtomicUsize,
    grain: AtomicUsize,
    body: UnsafeCell<Option<*const Body<'static>>>,
    closed: AtomicBool,
}

#[derive(Default)]
struct Shared {
    /// One for each thread.
    portions: Vec<Line<Portion>>,
    offer: Line<Offer>,
    unfinished: Line<AtomicUsize>,
    work: Line<Signal>,
    done: Line<Signal>,
    panicked: AtomicBool,
}

// SAFETY: `body` is written only while no item is unfinished, and read only by a thread that holds one.
// What it points to is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

impl Shared {
    /// Does a thread's own portion, and then what is left of the others'.
    fn drain(&self, thread: usize, before_items: impl Fn()) {
        let offer = &self.offer.0;
        for owner in (thread..self.portions.len()).chain(0..thread) {
            let mut finished = 0;
            while let Some(items) =
                self.portions[owner].0.claim(owner == thread, offer.grain.load(Relaxed).max(1))
            {
                finished += items.len();
                before_items();
                // SAFETY: these items are unfinished, so `for_each` has not returned and the body is alive.
                // A thread that woke for an earlier loop has still claimed items of this one.
                if let Some(body) = unsafe { (*offer.body.get()).map(|body| &*body) }
                    && catch_unwind(AssertUnwindSafe(|| body(items, thread))).is_err()
                {
                    self.panicked.store(true, Relaxed);
                }
            }
            if finished > 0 && self.unfinished.0.fetch_sub(finished, SeqCst) == finished {
                self.done.0.notify();
            }
        }
    }
}

/// Its clones share its threads. None can leave the thread that made it, so one loop runs at a time.
#[derive(Clone)]
pub struct Pool(Rc<Owner>);

struct Owner(Arc<Shared>);

/// One of a pool's other threads, to be run on a thread that the host provides.
pub struct Helper {
    shared: Arc<Shared>,
    thread: usize,
}

impl Helper {
    /// Works until the pool and its clones are dropped. It calls `before_items` each time it has claimed some.
    pub fn run(self, before_items: impl Fn()) {
        let (offer, mut seen) = (&self.shared.offer.0, 0);
        while !offer.closed.load(SeqCst) {
            self.shared.work.0.wait(|| offer.serial.load(SeqCst) != seen || offer.closed.load(SeqCst));
            seen = offer.serial.load(SeqCst);
            self.shared.drain(self.thread, &before_items);
        }
    }
}

impl Pool {
    /// `threads` includes the one that calls the pool.
    pub fn new(threads: usize) -> (Self, Vec<Helper>) {
        let threads = threads.clamp(1, MAX_THREADS);
        let portions = (0..threads).map(|_| Line::default()).collect();
        let shared = Arc::new(Shared { portions, ..Shared::default() });
        let helpers = (1..threads).map(|thread| Helper { shared: Arc::clone(&shared), thread }).collect();
        (Self(Rc::new(Owner(shared))), helpers)
    }

    /// A pool on threads of the operating system. Any that it refuses are done without.
    pub fn spawn(threads: usize) -> Self {
        let (pool, helpers) = Self::new(threads);
        for helper in helpers {
            drop(thread::Builder::new().name("minnow".into()).spawn(|| helper.run(|| ())));
        }
        pool
    }

    pub fn threads(&self) -> usize {
        self.0.0.portions.len()
    }

    /// Calls `body(items, thread)` on ranges that cover `0..count` once, of `grain` items or more
    /// where there are that many. No two calls at once have the same `thread`.
    pub fn for_each(&mut self, count: usize, grain: usize, body: &Body) {
        let (shared, threads) = (&*self.0.0, self.threads());
        if count <= grain.max(1) || threads == 1 {
            return body(0..count, 0);
        }
        assert!(u32::try_from(count).is_ok(), "a portion must fit a word");
        // SAFETY: no item is unfinished, so no thread reads the body; and this waits for every item,
        // so the body outlives its use.
        unsafe {
            let body = std::mem::transmute::<*const Body, *const Body<'static>>(body);
            *shared.offer.0.body.get() = Some(body);
        }
        shared.offer.0.grain.store(grain, Relaxed);
        shared.unfinished.0.store(count, Relaxed);
        let size = count.div_ceil(threads).max(grain);
        for (thread, portion) in shared.portions.iter().enumerate() {
            portion.0.set((thread * size).min(count)..((thread + 1) * size).min(count));
        }
        shared.offer.0.serial.fetch_add(1, SeqCst);
        shared.work.0.notify();
        shared.drain(0, || ());
        shared.done.0.wait(|| shared.unfinished.0.load(SeqCst) == 0);
        assert!(!shared.panicked.load(Relaxed), "a kernel panicked");
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.offer.0.closed.store(true, SeqCst);
        self.0.work.0.notify();
    }
}
