//! The CPU back end's work-stealing thread pool.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    thread,
    time::Duration,
};

use minnow_cpu::Pool;

#[test]
fn each_item_runs_once_and_no_two_calls_share_a_thread_number() {
    let mut pool = Pool::spawn(5);
    let busy = [const { AtomicBool::new(false) }; 5];
    for round in 0..3000 {
        let runs: Vec<_> = (0..round % 70).map(|_| AtomicU32::new(0)).collect();
        pool.for_each(runs.len(), round % 4, &|items, thread| {
            assert!(!busy[thread].swap(true, Relaxed));
            runs[items].iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
            busy[thread].store(false, Relaxed);
        });
        assert!(runs.iter().all(|count| count.load(Relaxed) == 1), "round {round}");
    }
}

#[test]
fn sleeping_helpers_wake_and_exit_when_the_pool_is_dropped() {
    let (mut pool, helpers) = Pool::new(2);
    let helpers: Vec<_> = helpers.into_iter().map(|helper| thread::spawn(|| helper.run(|| ()))).collect();
    thread::sleep(Duration::from_millis(100));
    // Both items must be running at once for either to finish.
    let barrier = std::sync::Barrier::new(2);
    pool.for_each(2, 1, &|_, _| _ = barrier.wait());
    drop(pool);
    helpers.into_iter().for_each(|helper| helper.join().unwrap());
}

#[test]
fn a_panic_on_any_thread_reaches_the_caller() {
    let mut pool = Pool::spawn(3);
    assert!(
        catch_unwind(AssertUnwindSafe(|| pool.for_each(50, 1, &|items, _| assert!(!items.contains(&49)))))
            .is_err()
    );
}
