//! Bindings to the operating system: memory maps, locked pages, the clock and its counters.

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

pub struct MappedFile(Mmap);

impl MappedFile {
    pub fn open(path: &Path) -> Result<Self> {
        let kind = fs::metadata(path).map_err(io_error("read", path))?;
        ensure!(kind.is_file(), InvalidArgument, "{} is not a file", path.display());
        let file = File::open(path).map_err(io_error("read", path))?;
        // SAFETY: the map is only read, and its bytes are checked as they are copied out. Minnow
        // replaces files by renaming, which leaves a map of the old one whole.
        unsafe { Mmap::map(&file) }.map(Self).map_err(io_error("read", path))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Stops counting a part that has been copied as this process's memory.
    pub fn release(&self, part: Range<usize>) {
        // The kernel maps pages on both sides of a fault, so the margin goes too.
        let start = part.start.saturating_sub(2 << 20);
        #[cfg(unix)]
        // SAFETY: the pages of a shared, read-only map come back from the file if they are read again.
        drop(unsafe {
            self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, part.end - start)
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

/// For work that frees and takes the same large buffers again and again. glibc would give them back to the
/// system each time, and then fault every page in anew.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: these only tune the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 30);
    }
}

/// Asks that the next read of a file come from the disk. Returns whether the system can be asked.
pub fn evict_from_page_cache(path: &Path) -> bool {
    #[cfg(target_os = "linux")]
    return File::open(path).is_ok_and(|file| {
        use std::os::fd::AsRawFd;
        // Pages that are not yet written would stay.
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

/// A [`Clock`](minnow_runtime::Clock).
pub fn now_ms() -> f64 {
    static START: LazyLock<(Instant, f64)> = LazyLock::new(|| {
        (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64())
    });
    (START.1 + START.0.elapsed().as_secs_f64()) * 1000.0
}

/// The most memory that the process has had resident, where the system says.
pub fn peak_memory_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?;
    Some(kilobytes.parse::<u64>().ok()? * 1024)
}

/// The energy counter of the first processor package. It wraps to zero every few minutes.
pub fn joules() -> Option<f64> {
    let micro = fs::read_to_string("/sys/class/powercap/intel-rapl:0/energy_uj").ok()?;
    Some(micro.trim().parse::<f64>().ok()? / 1e6)
}
