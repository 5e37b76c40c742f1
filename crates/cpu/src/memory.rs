//! Aligned allocations and activation buffers. Threads write them through raw pointers, each to a disjoint
//! range.

use std::{
    alloc::{Layout, alloc, dealloc},
    ops::Range,
    ptr::NonNull,
    slice,
};

use minnow_engine::{Result, error};

use crate::simd::MAX_LANES;

pub const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

pub struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its bytes, and hands out only raw pointers, whose users keep their writes apart.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// The bytes must be written before they are read.
    pub fn uninitialised(bytes: u64) -> Result<Self> {
        let wants_huge_pages = cfg!(target_os = "linux") && bytes >= 2 * HUGE_PAGE as u64;
        let alignment = if wants_huge_pages { HUGE_PAGE } else { CACHE_LINE };
        let allocate = || {
            let layout = Layout::from_size_align(usize::try_from(bytes).ok()?.max(1), alignment).ok()?;
            // SAFETY: the size is not zero.
            Some(Self { start: NonNull::new(unsafe { alloc(layout) })?, layout })
        };
        let megabytes = bytes.div_ceil(1_000_000);
        let allocation = allocate().ok_or_else(|| {
            error!(OutOfMemory, "could not allocate {megabytes} MB more; use a smaller model or context")
        })?;
        #[cfg(target_os = "linux")]
        if wants_huge_pages {
            // SAFETY: this is advice about our own pages. Without it they are only slower.
            unsafe { libc::madvise(allocation.start().cast(), allocation.len(), libc::MADV_HUGEPAGE) };
        }
        Ok(allocation)
    }

    pub fn zeroed(bytes: u64) -> Result<Self> {
        let allocation = Self::uninitialised(bytes)?;
        // SAFETY: exactly the bytes just allocated.
        unsafe { allocation.start().write_bytes(0, allocation.len()) };
        Ok(allocation)
    }

    /// Makes room for `bytes`. If it has to grow, the contents are lost.
    pub fn reserve(&mut self, bytes: u64) -> Result<()> {
        if (self.len() as u64) < bytes {
            *self = Self::zeroed(bytes)?;
        }
        Ok(())
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn len(&self) -> usize {
        self.layout.size()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: allocated with this layout.
        unsafe { dealloc(self.start(), self.layout) }
    }
}

/// An activation buffer: `[rows, stride]` of f32. Each row is padded with zeros to a whole number of the
/// widest SIMD vectors.
pub struct Rows {
    memory: Allocation,
    pub width: usize,
    /// The padded width.
    pub stride: usize,
    /// The row of the memory that counts as row 0, so that an operation can run on a slice of a batch.
    pub first_row: usize,
}

impl Rows {
    pub fn new(width: usize) -> Result<Self> {
        Ok(Self {
            memory: Allocation::zeroed(0)?,
            width,
            stride: width.next_multiple_of(MAX_LANES),
            first_row: 0,
        })
    }

    pub fn reserve(&mut self, rows: usize) -> Result<()> {
        self.memory.reserve(rows as u64 * self.stride as u64 * 4)
    }

    /// The start of `row`, after checking that it and the rows up to `end` exist.
    pub fn at(&self, row: usize, end: usize) -> *mut f32 {
        let (row, end) = (self.first_row + row, self.first_row + end);
        assert!(row <= end && end * self.stride * 4 <= self.memory.len(), "rows must be reserved");
        self.memory.start().cast::<f32>().wrapping_add(row * self.stride)
    }

    /// Some columns of a row.
    ///
    /// # Safety
    /// Nothing else uses them while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "threads share the matrix and take some columns each")]
    pub unsafe fn columns_mut(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        assert!(columns.start <= columns.end && columns.end <= self.stride, "the columns must be in the row");
        // SAFETY: inside the row, as just checked; the caller rules out other users.
        unsafe { slice::from_raw_parts_mut(self.at(row, row + 1).add(columns.start), columns.len()) }
    }

    /// A row with its padding.
    ///
    /// # Safety
    /// No thread writes it while the slice lives.
    pub unsafe fn row(&self, row: usize) -> &[f32] {
        // SAFETY: `at` checks the bounds, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.at(row, row + 1), self.stride) }
    }

    /// # Safety
    /// Nothing else uses the row while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "threads share the matrix and take a row each")]
    pub unsafe fn row_mut(&self, row: usize) -> &mut [f32] {
        // SAFETY: `at` checks the bounds, and the caller rules out other users.
        unsafe { slice::from_raw_parts_mut(self.at(row, row + 1), self.stride) }
    }
}
