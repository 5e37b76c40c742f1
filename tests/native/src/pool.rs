//! The CPU back end's work-stealing thread pool.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    thread,
    time::Duration,
};

use minnow_cpu::{Pool, ThreadCount, Timing};
use minnow_engine::random::Random;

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
    let (mut pool, helpers) = Pool::new(2, None);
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

/// Runs 20 seconds of steps on a device that has `cores(seconds)` free, and takes `ms_on(cores, threads)`
/// for a token. Threads beyond those cores stall. Returns the tokens that each second gave, as a share of the most that it could.
fn efficiency(most: usize, cores: impl Fn(f64) -> usize, ms_on: impl Fn(usize, usize) -> f64) -> Vec<f64> {
    let mut count = ThreadCount::new(most);
    let mut random = Random::new(1);
    let mut shares = vec![0.0; 20];
    let mut now = 0.0;
    while now < 20_000.0 {
        let (cores, threads) = (cores(now / 1000.0), count.get());
        // Some steps verify draft tokens, and cost less for each multiplication.
        let rows = [1, 1, 1, 4][random.below(4)];
        let scale = (0.5 + 0.5 * rows as f64) * (0.9 + 0.2 * random.uniform());
        let ms = scale * ms_on(cores, threads);
        let stalls = if threads > cores { ms as usize / 3 } else { 0 };
        count.record(Timing { rows, multiplies: 1000 * rows as u64, ms, stalls });
        shares[now as usize / 1000] += scale * ms_on(cores, cores.min(most)) / 1000.0;
        now += ms;
    }
    shares
}

#[test]
fn the_thread_count_follows_the_cores_that_are_free() {
    let ms_on = |cores: usize, threads: usize| match threads <= cores {
        true => 30.0 / threads as f64,
        false => 30.0 * threads as f64 / (cores * cores) as f64,
    };
    let mean = |shares: &[f64]| shares.iter().sum::<f64>() / shares.len() as f64;
    assert!(mean(&efficiency(8, |_| 8, ms_on)) > 0.999);
    for cores in [1, 2, 4] {
        let shares = efficiency(8, |_| cores, ms_on);
        assert!(mean(&shares[2..]) > 0.95, "{cores}: {shares:?}");
    }
    let shares = efficiency(4, |seconds| if (5.0..10.0).contains(&seconds) { 1 } else { 4 }, ms_on);
    assert!(mean(&shares[7..10]) > 0.9 && mean(&shares[15..]) > 0.98, "{shares:?}");
    // A core that is taken for a moment is soon used again.
    let shares = efficiency(2, |seconds| if seconds < 0.4 { 1 } else { 2 }, ms_on);
    assert!(shares[1] > 0.9, "{shares:?}");
    // Threads that stall may still pay.
    let shares = efficiency(2, |_| 1, |_, threads| [30.0, 20.0][threads - 1]);
    assert!(mean(&shares) > 1.45, "{shares:?}");
}

#[test]
fn helpers_that_do_not_pay_are_left_out_and_brought_back() {
    thread_local!(static NOW: Cell<f64> = const { Cell::new(0.0) });
    let mut pool = Pool::spawn_with(2, Some(|| NOW.get()));
    let timer = pool.clone();
    let step = |ms_on: [f64; 2]| {
        let threads = timer.active_threads();
        let work = || {
            // Long enough for an active helper to give up spinning, once it has been woken.
            timer.clone().for_each(2, 1, &|_, _| ());
            thread::sleep(Duration::from_millis(2 * (threads as u64 - 1)));
            NOW.set(NOW.get() + ms_on[threads - 1]);
            Ok::<_, ()>(1)
        };
        timer.timed(1, work).unwrap();
        timer.active_threads()
    };
    assert!((0..5000).any(|_| step([1.0, 3.0]) == 1));
    pool.for_each(64, 1, &|_, thread| assert_eq!(thread, 0));
    assert!((0..5000).any(|_| step([3.0, 1.0]) == 2));
    let barrier = std::sync::Barrier::new(2);
    pool.for_each(2, 1, &|_, _| _ = barrier.wait());
}
