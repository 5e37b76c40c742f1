//! A conversation in a file, with its KV cache in a second file beside it.
//!
//! The first is replaced whole, so a failed write leaves it as it was. The second stays in place, so it is the one that
//! processes lock to take turns.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use minnow_engine::{Result, ensure, error};
use minnow_runtime::{Event, Model, Request, Storage, is_cache_file};
use serde_json::{Value, json};

use crate::{
    files::{Output, follow_link, io_error, read_json},
    lock::Lock,
};

const VERSION: u64 = 1;

struct CacheFile(File, PathBuf);

impl Storage for CacheFile {
    fn size(&mut self) -> Result<u64> {
        self.0.seek(SeekFrom::End(0)).map_err(io_error("read", &self.1))
    }

    fn read(&mut self, at: u64, bytes: &mut [u8]) -> Result<()> {
        self.0
            .seek(SeekFrom::Start(at))
            .and_then(|_| self.0.read_exact(bytes))
            .map_err(io_error("read", &self.1))
    }

    fn write(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        self.0
            .seek(SeekFrom::Start(at))
            .and_then(|_| self.0.write_all(bytes))
            .map_err(io_error("write", &self.1))
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        self.0.set_len(size).map_err(io_error("write", &self.1))
    }
}

/// The cache has the conversation's tokens, so a new one is for its owner alone.
fn open_private(path: &Path) -> Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.read(true).write(true).create(true).truncate(false).open(path).map_err(io_error("open", path))
}

pub fn open_cache(path: &Path) -> Result<Box<dyn Storage>> {
    Ok(Box::new(CacheFile(open_private(path)?, path.into())))
}

/// Runs the copy that was just queued, on a model that has no other work.
pub fn finish_copy(model: &mut Model) -> Result<usize> {
    while !model.is_idle() {
        if let Some(Event::Copied(_, tokens)) = model.step().pop() {
            return tokens;
        }
    }
    Err(error!(Internal, "the copy was lost"))
}

/// Every message of a conversation, and which of them the prompt has.
#[derive(Clone, Default)]
pub struct History {
    pub messages: Vec<Value>,
    /// How many of the oldest, after the system's, no longer fit the context. It is remembered so that the next prompt
    /// starts as the last did, and finds its KV cache.
    pub dropped: usize,
}

impl History {
    pub fn system_messages(&self) -> usize {
        let is_system = |message: &&Value| message["role"] == "system" || message["role"] == "developer";
        self.messages.iter().take_while(is_system).count()
    }

    pub fn prompt(&self) -> Value {
        let (system, turns) = self.messages.split_at(self.system_messages());
        system.iter().chain(turns.iter().skip(self.dropped)).cloned().collect()
    }
}

pub struct SavedSession {
    path: PathBuf,
    cache_path: PathBuf,
}

impl SavedSession {
    /// Refuses a file that is something else, or a place that cannot be written.
    pub fn open(path: &Path) -> Result<Self> {
        let path = follow_link(path);
        let session = Self { cache_path: path.with_added_extension("cache"), path };
        if session.read()?.is_null() {
            drop(Output::create_private(&session.path)?);
        }
        Ok(session)
    }

    /// Null if the file does not exist yet.
    fn read(&self) -> Result<Value> {
        if !self.path.exists() {
            return Ok(Value::Null);
        }
        let (saved, name) = (read_json(&self.path)?, self.path.display());
        let is_session = saved["messages"].is_array() && saved["version"].is_u64();
        ensure!(is_session, InvalidArgument, "{name} is not a saved session");
        ensure!(saved["version"] == VERSION, InvalidArgument, "{name} is from a later version of Minnow");
        Ok(saved)
    }

    /// Waits until no other process is taking a turn.
    pub fn lock(&self) -> Result<LockedSession<'_>> {
        let what = format!("the session {}", self.path.display());
        let lock = Lock::acquire(open_private(&self.cache_path)?, &self.cache_path, &what)?;
        let locked = LockedSession { session: self, lock };
        ensure!(
            self.path.exists() || is_cache_file(&mut *locked.cache()?)?,
            InvalidArgument,
            "{} exists, and is not a session's cache; move it away, or choose another name",
            self.cache_path.display()
        );
        Ok(locked)
    }
}

pub struct LockedSession<'a> {
    session: &'a SavedSession,
    lock: Lock,
}

impl LockedSession<'_> {
    fn cache(&self) -> Result<Box<dyn Storage>> {
        let path = &self.session.cache_path;
        Ok(Box::new(CacheFile(self.lock.file.try_clone().map_err(io_error("open", path))?, path.clone())))
    }

    /// Gives the history, and gives `model` its KV cache.
    pub fn restore(&self, model: &mut Model) -> Result<History> {
        let saved = self.session.read()?;
        let messages = saved["messages"].as_array().cloned().unwrap_or_default();
        // In another context, or after someone has edited the file, more may fit.
        let window = &saved["window"];
        let applies = window["contextLength"] == model.parts.placement.context_length
            && window["messages"] == messages.len();
        let dropped =
            window["dropped"].as_u64().filter(|&dropped| applies && dropped < messages.len() as u64);
        model.start_restoring(0, self.cache()?);
        finish_copy(model)?;
        Ok(History { messages, dropped: dropped.unwrap_or(0) as usize })
    }

    pub fn save(&self, model: &Model, History { messages, dropped }: &History) -> Result<()> {
        let mut saved = json!({ "version": VERSION, "messages": messages });
        if *dropped > 0 {
            let context_length = model.parts.placement.context_length;
            saved["window"] =
                json!({ "dropped": dropped, "messages": messages.len(), "contextLength": context_length });
        }
        let mut file = Output::create_private(&self.session.path)?;
        file.write(format!("{saved:#}\n").as_bytes())?;
        file.finish()
    }

    /// `options` are those of the last turn.
    pub fn save_cache(&self, model: &mut Model, history: &History, options: &Value) -> Result<()> {
        #[cfg(unix)]
        self.restrict_cache().map_err(io_error("protect", &self.session.cache_path))?;
        model.start_saving(0, &Request::from_json(&history.prompt(), options, 0)?, self.cache()?)?;
        finish_copy(model).map(drop)
    }

    /// Whoever may not read the history may not read its tokens either.
    #[cfg(unix)]
    fn restrict_cache(&self) -> std::io::Result<()> {
        use std::os::unix::fs::PermissionsExt;
        let allowed = self.session.path.metadata()?.permissions().mode() | 0o700;
        let mode = self.lock.file.metadata()?.permissions().mode() & 0o777;
        if mode & !allowed == 0 {
            Ok(())
        } else {
            self.lock.file.set_permissions(PermissionsExt::from_mode(mode & allowed))
        }
    }
}
