//! Saved chat sessions: the messages in `FILE`, as JSON, and their KV cache in `FILE.cache`.
//!
//! `FILE` is replaced atomically, so a failed write leaves it as it was. `FILE.cache` is updated in place, which makes it
//! the file that processes lock when they share a session.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use minnow_engine::{Result, ensure, error};
use minnow_runtime::{
    Event, Model, Reply, Storage,
    history::{count_system_messages, drop_oldest},
    is_cache_file,
};
use serde_json::{Value, json};

use crate::{
    files::{AtomicFile, follow_link, io_error, read_json},
    lock::Lock,
    pictures::request_with_pictures,
};

/// Version 2 may have pictures. A session with none is written as version 1, which earlier releases open too.
const VERSIONS: [u64; 2] = [1, 2];

/// The runtime's [`Storage`] for a KV cache, on a file.
struct CacheFile {
    file: File,
    path: PathBuf,
}

impl Storage for CacheFile {
    fn size(&mut self) -> Result<u64> {
        self.file.seek(SeekFrom::End(0)).map_err(io_error("read", &self.path))
    }

    fn read(&mut self, at: u64, bytes: &mut [u8]) -> Result<()> {
        self.file
            .seek(SeekFrom::Start(at))
            .and_then(|_| self.file.read_exact(bytes))
            .map_err(io_error("read", &self.path))
    }

    fn write(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        self.file
            .seek(SeekFrom::Start(at))
            .and_then(|_| self.file.write_all(bytes))
            .map_err(io_error("write", &self.path))
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        self.file.set_len(size).map_err(io_error("write", &self.path))
    }
}

/// The KV cache file holds the conversation's tokens, so only its owner can read a new one.
fn open_private(path: &Path) -> Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.read(true).write(true).create(true).truncate(false).open(path).map_err(io_error("open", path))
}

pub fn open_cache(path: &Path) -> Result<Box<dyn Storage>> {
    Ok(Box::new(CacheFile { file: open_private(path)?, path: path.into() }))
}

/// Steps the model until the KV cache save or restore that was just queued ends, and returns the number of tokens
/// transferred. The model must have no other work.
pub fn finish_kv_transfer(model: &mut Model) -> Result<usize> {
    while !model.is_idle() {
        if let Some(Event::KvTransferDone(_, tokens)) = model.step().pop() {
            return tokens;
        }
    }
    Err(error!(Internal, "the KV cache transfer gave no result"))
}

/// Every message of a conversation, including those that no longer fit the context.
#[derive(Clone, Default)]
pub struct History {
    pub messages: Vec<Value>,
    /// How many of the oldest messages, after the system messages, are left out of the prompt. It is saved so that the
    /// next prompt has the same prefix as the last, and hits the prefix cache.
    pub dropped: usize,
}

impl History {
    pub fn system_messages(&self) -> usize {
        count_system_messages(&self.messages)
    }

    /// Appends a reply, or joins it to the last message if that was its prefix.
    pub fn add_reply(&mut self, reply: &Reply) {
        let mut message = reply.to_message();
        if let Some(Value::Object(prefix)) = self.messages.pop_if(|last| last["prefix"] == true) {
            for (name, value) in prefix.into_iter().filter(|(name, _)| name != "prefix") {
                message[&name] = match (&name[..], value.as_str(), message[&name].as_str()) {
                    ("content" | "reasoning", Some(old), Some(new)) => [old, new].concat().into(),
                    (_, _, _) if message[&name].is_null() => value,
                    _ => continue,
                };
            }
        }
        self.messages.push(message);
    }

    /// The messages to send to the model.
    pub fn prompt(&self) -> Value {
        drop_oldest(&self.messages, self.dropped).into()
    }
}

fn has_pictures(messages: &[Value]) -> bool {
    messages
        .iter()
        .filter_map(|message| message["content"].as_array())
        .flatten()
        .any(|part| part["type"] == "image")
}

pub struct SavedSession {
    path: PathBuf,
    cache_path: PathBuf,
}

impl SavedSession {
    /// Fails early if `path` is not a session file, or if a new one could not be written there.
    pub fn open(path: &Path) -> Result<Self> {
        let path = follow_link(path);
        let session = Self { cache_path: path.with_added_extension("cache"), path };
        if session.read()?.is_null() {
            drop(AtomicFile::create_private(&session.path)?);
        }
        Ok(session)
    }

    /// Whether the model will need its projector.
    pub fn has_pictures(&self) -> Result<bool> {
        Ok(self.read()?["messages"].as_array().is_some_and(|messages| has_pictures(messages)))
    }

    /// Returns null if the file does not exist yet.
    fn read(&self) -> Result<Value> {
        if !self.path.exists() {
            return Ok(Value::Null);
        }
        let saved = read_json(&self.path)?;
        let name = self.path.display();
        let is_session = saved["messages"].is_array() && saved["version"].is_u64();
        ensure!(is_session, InvalidArgument, "{name} is not a saved session");
        ensure!(
            VERSIONS.iter().any(|&version| saved["version"] == version),
            InvalidArgument,
            "{name} is from a later version of Minnow"
        );
        Ok(saved)
    }

    /// Blocks until no other process holds the session. Hold the result for the whole turn.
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
        let file = self.lock.file.try_clone().map_err(io_error("open", path))?;
        Ok(Box::new(CacheFile { file, path: path.clone() }))
    }

    /// Loads the saved KV cache into `model`, and returns the history.
    pub fn restore(&self, model: &mut Model) -> Result<History> {
        let saved = self.session.read()?;
        let messages = saved["messages"].as_array().cloned().unwrap_or_default();
        // The saved count is void if the context length differs or the file was edited, since more messages may fit.
        let window = &saved["window"];
        let applies = window["contextLength"] == model.loaded.placement.context_length
            && window["messages"] == messages.len();
        let dropped =
            window["dropped"].as_u64().filter(|&dropped| applies && dropped < messages.len() as u64);
        model.start_restoring(0, self.cache()?);
        finish_kv_transfer(model)?;
        Ok(History { messages, dropped: dropped.unwrap_or(0) as usize })
    }

    /// Writes the history.
    pub fn save(&self, model: &Model, History { messages, dropped }: &History) -> Result<()> {
        let version = VERSIONS[usize::from(has_pictures(messages))];
        let mut saved = json!({ "version": version, "messages": messages });
        if *dropped > 0 {
            let context_length = model.loaded.placement.context_length;
            saved["window"] =
                json!({ "dropped": dropped, "messages": messages.len(), "contextLength": context_length });
        }
        let mut file = AtomicFile::create_private(&self.session.path)?;
        file.write(format!("{saved:#}\n").as_bytes())?;
        file.finish()
    }

    /// Writes the KV cache of `history`. `options` are the last request's.
    pub fn save_cache(&self, model: &mut Model, history: &History, options: &Value) -> Result<()> {
        #[cfg(unix)]
        self.restrict_cache().map_err(io_error("protect", &self.session.cache_path))?;
        let request = request_with_pictures(model, &history.prompt(), options, 0)?;
        model.start_saving(0, &request, self.cache()?)?;
        finish_kv_transfer(model).map(drop)
    }

    /// Narrows the KV cache file's permissions to the history file's, since both reveal the conversation.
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
