//! The module's allocator. It tells running out of memory from other traps, and it keeps every thread's view of a
//! shared memory up to date.

#![expect(unsafe_code, reason = "an allocator is unsafe to implement")]

use std::{
    alloc::{GlobalAlloc, Layout},
    arch::wasm32::{memory_grow, memory_size},
    hint,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::*},
};

use minnow_wasm_heap::Heap;
use wasm_bindgen::prelude::*;

/// Held around each allocation, so that no thread gets new memory before `HEAP_PAGES` counts it.
static IS_ALLOCATING: AtomicBool = AtomicBool::new(false);
/// The size of the memory when the heap last grew.
static HEAP_PAGES: AtomicUsize = AtomicUsize::new(0);
static LAST_ALLOCATION_FAILED: AtomicBool = AtomicBool::new(false);

/// A panic and a failed allocation are both a bare trap. The worker asks this afterwards.
#[wasm_bindgen(js_name = isOutOfMemory)]
pub fn is_out_of_memory() -> bool {
    LAST_ALLOCATION_FAILED.load(Relaxed)
}

/// A thread calls this before it touches memory that another may have allocated.
///
/// Safari 26.2 keeps the memory's size for each thread, and updates it only in the thread that grows it (WebKit bug
/// 303387). In the others `memory.copy` and `memory.fill` then trap on the new pages. A thread that is behind catches up
/// by growing the memory itself; by no pages is not enough. In other engines no thread is ever behind.
#[inline]
pub fn sync_memory_size() {
    if memory_size::<0>() < HEAP_PAGES.load(Acquire) && memory_grow::<0>(1) == usize::MAX {
        LAST_ALLOCATION_FAILED.store(true, Relaxed);
        std::process::abort();
    }
}

#[inline(never)]
fn tracked(allocate: &dyn Fn() -> *mut u8) -> *mut u8 {
    while IS_ALLOCATING.swap(true, Acquire) {
        hint::spin_loop();
    }
    sync_memory_size();
    let pages_before = memory_size::<0>();
    let pointer = allocate();
    if memory_size::<0>() > pages_before {
        HEAP_PAGES.store(memory_size::<0>(), Release);
    }
    LAST_ALLOCATION_FAILED.store(pointer.is_null(), Relaxed);
    IS_ALLOCATING.store(false, Release);
    pointer
}

struct TrackingAllocator;

// SAFETY: each method gives its arguments to `Heap`, and returns what that does.
unsafe impl GlobalAlloc for TrackingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        tracked(&|| unsafe { Heap.alloc(layout) })
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        tracked(&|| unsafe { Heap.realloc(pointer, layout, size) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { Heap.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: TrackingAllocator = TrackingAllocator;
