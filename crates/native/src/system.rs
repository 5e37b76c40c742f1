//! Operating system calls: mmap, mlock, the page cache, the clock, and memory and energy counters.

#![expect(unsafe_code, reason = "these are system calls")]

use std::{
    fs::{self, File},
    io,
    ops::Range,
    path::Path,
    sync::LazyLock,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use memmap2::Mmap;
use minnow_engine::{Result, ensure, error};

use crate::files::io_error;

/// A read-only memory map of a whole file.
pub struct MappedFile(Mmap);

impl MappedFile {
    pub fn open(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).map_err(io_error("read", path))?;
        ensure!(metadata.is_file(), InvalidArgument, "{} is not a file", path.display());
        let file = File::open(path).map_err(io_error("read", path))?;
        // SAFETY: the map is only read, and its bytes are checked as they are copied out. Minnow
        // replaces files by renaming, which leaves a map of the old one whole.
        unsafe { Mmap::map(&file) }.map(Self).map_err(io_error("read", path))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Drops a range that has been copied elsewhere from the resident set (`MADV_DONTNEED`).
    pub fn release(&self, range: Range<usize>) {
        // A page fault also maps neighbouring pages, so a margin before the range is released too.
        let start = range.start.saturating_sub(2 << 20);
        #[cfg(unix)]
        // SAFETY: the pages of a shared, read-only map come back from the file if they are read again.
        drop(unsafe {
            self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, range.end - start)
        });
        #[cfg(not(unix))]
        let _ = start;
    }
}

/// Keeps everything that the process has allocated out of swap.
pub fn lock_memory() -> Result<()> {
    #[cfg(unix)]
    // SAFETY: it takes no pointers and changes no contents.
    let cause = (unsafe { libc::mlockall(libc::MCL_CURRENT) } != 0).then(io::Error::last_os_error);
    #[cfg(not(unix))]
    let cause = Some(io::Error::from(io::ErrorKind::Unsupported));
    cause.map_or(Ok(()), |cause| {
        Err(error!(
            OutOfMemory,
            "cannot lock the model in memory: {cause}; raise `ulimit -l`, or drop --mlock"
        ))
    })
}

/// Tunes malloc for work that repeatedly frees and reallocates large buffers. By default glibc returns them to the
/// system each time, and then every page faults again.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: these only tune the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 30);
    }
}

/// Evicts a file from the page cache, so that the next read is cold. Returns whether the system supports that.
pub fn evict_from_page_cache(path: &Path) -> bool {
    #[cfg(target_os = "linux")]
    return File::open(path).is_ok_and(|file| {
        use std::os::fd::AsRawFd;
        // Dirty pages are not evicted, so they are written first.
        drop(file.sync_all());
        // SAFETY: the descriptor is open, and this is only advice.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) == 0 }
    });
    #[cfg(not(target_os = "linux"))]
    return {
        let _ = path;
        false
    };
}

/// Milliseconds since the Unix epoch, advancing monotonically. It is the runtime's [`Clock`](minnow_runtime::Clock).
pub fn now_ms() -> f64 {
    static START: LazyLock<(Instant, f64)> = LazyLock::new(|| {
        (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64())
    });
    (START.1 + START.0.elapsed().as_secs_f64()) * 1000.0
}

/// The machine's memory, or the container's limit if that is less. It is known only on Unix.
pub fn memory_bytes() -> Option<u64> {
    #[cfg(unix)]
    // SAFETY: it takes no pointers and changes nothing.
    let [pages, page_bytes] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    #[cfg(not(unix))]
    let [pages, page_bytes] = [-1; 2];
    let physical = u64::try_from(pages).ok()? * u64::try_from(page_bytes).ok()?;
    let limit =
        fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    Some(physical.min(limit.unwrap_or(u64::MAX)))
}

/// The peak resident set size, on Linux.
pub fn peak_memory_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?;
    Some(kilobytes.parse::<u64>().ok()? * 1024)
}

/// The RAPL energy counter of the first CPU package, on Linux. It wraps to zero every few minutes.
pub fn joules() -> Option<f64> {
    let micro = fs::read_to_string("/sys/class/powercap/intel-rapl:0/energy_uj").ok()?;
    Some(micro.trim().parse::<f64>().ok()? / 1e6)
}
