//! A fork-join thread pool with work stealing, for the hundreds of short parallel loops in each token. Idle
//! threads spin first, and then sleep.
//!
//! Each thread starts with its own range of a loop's items, and steals from the others' when that is empty. A
//! loop ends when its items are done, not when every thread has reached a barrier. So a helper thread that is
//! asleep, slow or not yet started delays nothing. One that is descheduled while it holds items does, so a pool
//! that has a clock uses only as many threads as pay: see [`ThreadCount`].

mod thread_count;

use std::{
    cell::{RefCell, UnsafeCell},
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

pub use self::thread_count::{ThreadCount, Timing};

pub const MAX_THREADS: usize = 256;

/// About 0.2 ms. That outlasts the serial work between two loops, and is a small part of a time slice, which a
/// thread should not spend waiting for one that is descheduled. Wasm has no pause instruction.
const SPINS: u32 = if cfg!(target_arch = "wasm32") { 400_000 } else { 10_000 };

type Body<'a> = dyn Fn(Range<usize>, usize) + Sync + 'a;

/// Gives a value a cache line of its own, to prevent false sharing.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

/// A condition variable that spins before it sleeps.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    /// Counts the waits that ended in sleep.
    stalls: AtomicUsize,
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
        self.stalls.fetch_add(1, Relaxed);
        self.sleep(ready);
    }

    fn sleep(&self, ready: impl Fn() -> bool) {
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
    /// The threads from this one on take no part.
    active_threads: AtomicUsize,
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
    /// Inactive helpers sleep on this, where no loop wakes them.
    activated: Signal,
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
        for owner in (thread..job.active_threads.load(Relaxed)).chain(0..thread) {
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
pub struct Pool(Rc<Owner>);

/// Closes the pool when it is dropped.
struct Owner {
    shared: Arc<Shared>,
    /// Gives milliseconds. Without it, every thread is always used.
    clock: Option<fn() -> f64>,
    thread_count: RefCell<ThreadCount>,
}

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
        let is_needed = || self.thread < job.active_threads.load(SeqCst) || job.closed.load(SeqCst);
        while !job.closed.load(SeqCst) {
            if !is_needed() {
                self.shared.activated.sleep(is_needed);
            }
            self.shared.work.0.wait(|| job.generation.load(SeqCst) != seen || job.closed.load(SeqCst));
            seen = job.generation.load(SeqCst);
            self.shared.work_and_steal(self.thread, &before_items);
        }
    }
}

impl Pool {
    /// `threads` includes the one that calls the pool. With a `clock`, it is only the most that are used.
    pub fn new(threads: usize, clock: Option<fn() -> f64>) -> (Self, Vec<Helper>) {
        let threads = threads.clamp(1, MAX_THREADS);
        let ranges = (0..threads).map(|_| CachePadded::default()).collect();
        let shared = Arc::new(Shared { ranges, ..Shared::default() });
        shared.job.0.active_threads.store(threads, SeqCst);
        let helpers = (1..threads).map(|thread| Helper { shared: Arc::clone(&shared), thread }).collect();
        (Self(Rc::new(Owner { shared, clock, thread_count: ThreadCount::new(threads).into() })), helpers)
    }

    /// A pool on operating system threads, which always uses them all.
    pub fn spawn(threads: usize) -> Self {
        Self::spawn_with(threads, None)
    }

    /// [`new`](Self::new), on operating system threads. If one cannot be spawned, the others steal its work.
    pub fn spawn_with(threads: usize, clock: Option<fn() -> f64>) -> Self {
        let (pool, helpers) = Self::new(threads, clock);
        for helper in helpers {
            drop(thread::Builder::new().name("minnow".into()).spawn(|| helper.run(|| ())));
        }
        pool
    }

    /// The bound on a thread's number.
    pub fn threads(&self) -> usize {
        self.0.shared.ranges.len()
    }

    /// How many threads the next loop is shared among.
    pub fn active_threads(&self) -> usize {
        self.0.shared.job.0.active_threads.load(Relaxed)
    }

    /// Runs some of a forward pass on a batch of `rows`, and learns from its time how many threads to use. `work`
    /// returns how many multiplications it did. With no clock, there is no timing.
    pub fn timed<E>(&self, rows: usize, work: impl FnOnce() -> Result<u64, E>) -> Result<Option<Timing>, E> {
        let Owner { shared, clock, thread_count } = &*self.0;
        let Some(clock) = clock else { return work().map(|_| None) };
        let take_stalls = || shared.work.0.stalls.swap(0, Relaxed) + shared.done.0.stalls.swap(0, Relaxed);
        take_stalls();
        let began = clock();
        let multiplies = work()?;
        let timing = Timing { rows, multiplies, ms: clock() - began, stalls: take_stalls() };
        let mut thread_count = thread_count.borrow_mut();
        thread_count.record(timing);
        if shared.job.0.active_threads.swap(thread_count.get(), SeqCst) < thread_count.get() {
            shared.activated.notify();
        }
        Ok(Some(timing))
    }

    /// Calls `body(items, thread)` on ranges that cover `0..count` once, of `grain` items or more
    /// where there are that many. No two calls at once have the same `thread`.
    pub fn for_each(&mut self, count: usize, grain: usize, body: &Body) {
        let shared = &*self.0.shared;
        let threads = self.active_threads();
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
        for (thread, range) in shared.ranges[..threads].iter().enumerate() {
            range.0.set((thread * size).min(count)..((thread + 1) * size).min(count));
        }
        shared.job.0.generation.fetch_add(1, SeqCst);
        shared.work.0.notify();
        shared.work_and_steal(0, || ());
        shared.done.0.wait(|| shared.unfinished.0.load(SeqCst) == 0);
        assert!(!shared.panicked.load(Relaxed), "a kernel panicked");
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.job.0.closed.store(true, SeqCst);
        self.shared.work.0.notify();
        self.shared.activated.notify();
    }
}
