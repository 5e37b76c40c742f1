//! An exclusive file lock between processes, with a heartbeat.
//!
//! The operating system releases the lock when its holder exits, but not when it is suspended, as by Ctrl-Z. So the
//! holder updates the file's modification time every second, and a waiting process gives up once the updates stop.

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

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Lock {
    pub file: File,
    /// Dropping it stops the heartbeat thread.
    _heartbeat: mpsc::Sender<()>,
}

impl Lock {
    /// Blocks until `file`, which is open at `path`, is locked. `what` names the guarded resource in errors.
    pub fn acquire(file: File, path: &Path, what: &str) -> Result<Self> {
        let failed = io_error("lock", path);
        let mut last_touched = None;
        // Counted in polls, so that time in which this process was itself suspended does not count.
        let mut since_heartbeat = Duration::ZERO;
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(cause)) if cause.kind() == io::ErrorKind::Unsupported => break,
                Err(TryLockError::Error(cause)) => return Err(failed(cause)),
            }
            let touched = file.metadata().and_then(|metadata| metadata.modified()).ok();
            since_heartbeat =
                if touched == last_touched { since_heartbeat + POLL_INTERVAL } else { Duration::ZERO };
            last_touched = touched;
            ensure!(
                since_heartbeat < HEARTBEAT_TIMEOUT,
                Busy,
                "another process holds {what}, and has done nothing for {} seconds; resume it or end it",
                HEARTBEAT_TIMEOUT.as_secs()
            );
            thread::sleep(POLL_INTERVAL);
        }
        let (heartbeat, ended) = mpsc::channel();
        let touched = file.try_clone().map_err(&failed)?;
        let beat = move || {
            while ended.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                drop(touched.set_modified(SystemTime::now()));
            }
        };
        thread::Builder::new().spawn(beat).map_err(&failed)?;
        Ok(Self { file, _heartbeat: heartbeat })
    }
}

impl Drop for Lock {
    /// Unlocks explicitly, since cloned file handles share the lock and may outlive this one.
    fn drop(&mut self) {
        drop(self.file.unlock());
    }
}
