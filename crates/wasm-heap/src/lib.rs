//! The system's allocator, kept opaque to the optimiser.
//!
//! dlmalloc reads a header just before the block that it frees. With link-time optimisation, that read can be
//! inlined beside the allocation. LLVM then takes it for a read of the new block's contents and folds it to a
//! constant, and dlmalloc traps on the size that it gets.

#![expect(unsafe_code, reason = "an allocator is unsafe to implement")]

use std::alloc::{GlobalAlloc, Layout, System};

pub struct Heap;

// SAFETY: each method gives its arguments to the system's allocator, and returns what that does.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    #[inline(never)]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        unsafe { System.realloc(pointer, layout, size) }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}
