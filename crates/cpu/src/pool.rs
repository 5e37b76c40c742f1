//! A fork-join thread pool with work stealing, for the hundreds of short parallel loops in each token. Idle
//! threads spin first, and then sleep.
//!
//! Each thread starts with its own range of a loop's items, and steals from the others' when that is empty. A
//! loop ends when its items are done, not when every thread has reached a barrier. So a helper thread that is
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

/// Gives a value a cache line of its own, to prevent false sharing.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

/// A condition variable that spins before it sleeps.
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

/// The unclaimed items of one thread's share of a loop: a start and an end, packed into one atomic word.
#[derive(Default)]
struct WorkRange(AtomicU64);

impl WorkRange {
    fn set(&self, items: Range<usize>) {
        self.0.store(Self::pack(items), Release);
    }

    fn pack(items: Range<usize>) -> u64 {
        (items.start as u64) << 32 | items.end as u64
    }

    /// The owner takes from the front, so that it reads memory sequentially. Other threads steal from the
    /// back. Claims shrink as the range does, so that the threads finish together.
    fn claim(&self, is_owner: bool, grain: usize) -> Option<Range<usize>> {
        let mut word = self.0.load(Acquire);
        loop {
            let start = (word >> 32) as usize;
            let end = word as u32 as usize;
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

/// The current loop, which helpers poll.
#[derive(Default)]
struct Job {
    /// Counts the loops.
    generation: AtomicUsize,
    grain: AtomicUsize,
    body: UnsafeCell<Option<*const Body<'static>>>,
    closed: AtomicBool,
}

#[derive(Default)]
struct Shared {
    /// One for each thread.
    ranges: Vec<CachePadded<WorkRange>>,
    job: CachePadded<Job>,
    unfinished: CachePadded<AtomicUsize>,
    work: CachePadded<Signal>,
    done: CachePadded<Signal>,
    panicked: AtomicBool,
}

// SAFETY: `body` is written only while no item is unfinished, and read only by a thread that holds one.
// What it points to is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

impl Shared {
    /// Runs a thread's own range, and then steals what is left of the others'.
    fn work_and_steal(&self, thread: usize, before_items: impl Fn()) {
        let job = &self.job.0;
        for owner in (thread..self.ranges.len()).chain(0..thread) {
            let mut finished = 0;
            while let Some(items) =
                self.ranges[owner].0.claim(owner == thread, job.grain.load(Relaxed).max(1))
            {
                finished += items.len();
                before_items();
                // SAFETY: these items are unfinished, so `for_each` has not returned and the body is alive.
                // A thread that woke for an earlier loop has still claimed items of this one.
                if let Some(body) = unsafe { (*job.body.get()).map(|body| &*body) }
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

/// A handle to the thread pool. Clones share the threads. It is not `Send`, so only one loop runs at a time.
#[derive(Clone)]
pub struct Pool(Rc<CloseOnDrop>);

struct CloseOnDrop(Arc<Shared>);

/// One of a pool's worker threads. The host provides the thread that runs it: in a browser, a Web Worker.
pub struct Helper {
    shared: Arc<Shared>,
    thread: usize,
}

impl Helper {
    /// Works until the pool and its clones are dropped. It calls `before_items` each time it has claimed some.
    pub fn run(self, before_items: impl Fn()) {
        let job = &self.shared.job.0;
        let mut seen = 0;
        while !job.closed.load(SeqCst) {
            self.shared.work.0.wait(|| job.generation.load(SeqCst) != seen || job.closed.load(SeqCst));
            seen = job.generation.load(SeqCst);
            self.shared.work_and_steal(self.thread, &before_items);
        }
    }
}

impl Pool {
    /// `threads` includes the one that calls the pool.
    pub fn new(threads: usize) -> (Self, Vec<Helper>) {
        let threads = threads.clamp(1, MAX_THREADS);
        let ranges = (0..threads).map(|_| CachePadded::default()).collect();
        let shared = Arc::new(Shared { ranges, ..Shared::default() });
        let helpers = (1..threads).map(|thread| Helper { shared: Arc::clone(&shared), thread }).collect();
        (Self(Rc::new(CloseOnDrop(shared))), helpers)
    }

    /// A pool on operating system threads. If one cannot be spawned, the others steal its work.
    pub fn spawn(threads: usize) -> Self {
        let (pool, helpers) = Self::new(threads);
        for helper in helpers {
            drop(thread::Builder::new().name("minnow".into()).spawn(|| helper.run(|| ())));
        }
        pool
    }

    pub fn threads(&self) -> usize {
        self.0.0.ranges.len()
    }

    /// Calls `body(items, thread)` on ranges that cover `0..count` once, of `grain` items or more
    /// where there are that many. No two calls at once have the same `thread`.
    pub fn for_each(&mut self, count: usize, grain: usize, body: &Body) {
        let shared = &*self.0.0;
        let threads = self.threads();
        if count <= grain.max(1) || threads == 1 {
            return body(0..count, 0);
        }
        assert!(u32::try_from(count).is_ok(), "the item count must fit 32 bits");
        // SAFETY: no item is unfinished, so no thread reads the body; and this waits for every item,
        // so the body outlives its use.
        unsafe {
            let body = std::mem::transmute::<*const Body, *const Body<'static>>(body);
            *shared.job.0.body.get() = Some(body);
        }
        shared.job.0.grain.store(grain, Relaxed);
        shared.unfinished.0.store(count, Relaxed);
        let size = count.div_ceil(threads).max(grain);
        for (thread, range) in shared.ranges.iter().enumerate() {
            range.0.set((thread * size).min(count)..((thread + 1) * size).min(count));
        }
        shared.job.0.generation.fetch_add(1, SeqCst);
        shared.work.0.notify();
        shared.work_and_steal(0, || ());
        shared.done.0.wait(|| shared.unfinished.0.load(SeqCst) == 0);
        assert!(!shared.panicked.load(Relaxed), "a kernel panicked");
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.job.0.closed.store(true, SeqCst);
        self.0.work.0.notify();
    }
}
