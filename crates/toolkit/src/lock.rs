//! An exclusive lock on a file, between processes. The system frees it however its holder ends.
//!
//! A holder that is stopped, as by Ctrl-Z, does not end. So a holder touches the file every second, and a process that
//! waits gives up once that has ceased.

use std::{
    fs::{File, TryLockError},
    io,
    path::Path,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, SystemTime},
};

use minnow_engine::{Result, ensure};

use crate::files::io_error;

const HEARTBEAT: Duration = Duration::from_secs(1);
const SILENCE_LIMIT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);

pub struct Lock {
    pub file: File,
    /// Dropping it ends the thread that touches the file.
    _heartbeat: mpsc::Sender<()>,
}

impl Lock {
    /// `file` is open at `path`. `what` names the thing that it guards, for an error.
    pub fn acquire(file: File, path: &Path, what: &str) -> Result<Self> {
        let failed = io_error("lock", path);
        let mut last_touched = None;
        // Counted in polls, so that time in which this process was itself stopped does not count.
        let mut silence = Duration::ZERO;
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(cause)) if cause.kind() == io::ErrorKind::Unsupported => break,
                Err(TryLockError::Error(cause)) => return Err(failed(cause)),
            }
            let touched = file.metadata().and_then(|metadata| metadata.modified()).ok();
            silence = if touched == last_touched { silence + POLL } else { Duration::ZERO };
            last_touched = touched;
            ensure!(
                silence < SILENCE_LIMIT,
                Busy,
                "another process holds {what}, and has done nothing for {} seconds; resume it or end it",
                SILENCE_LIMIT.as_secs()
            );
            thread::sleep(POLL);
        }
        let (heartbeat, ended) = mpsc::channel();
        let touched = file.try_clone().map_err(&failed)?;
        let beat = move || {
            while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                drop(touched.set_modified(SystemTime::now()));
            }
        };
        thread::Builder::new().spawn(beat).map_err(&failed)?;
        Ok(Self { file, _heartbeat: heartbeat })
    }
}

impl Drop for Lock {
    /// Clones of the file share the lock, and may outlive this one.
    fn drop(&mut self) {
        drop(self.file.unlock());
    }
}
