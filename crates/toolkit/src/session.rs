//! A conversation in a file, with its cache in a second file beside it.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use minnow_engine::{Result, ensure, error};
use minnow_runtime::{Event, Model, Request, Storage};
use serde_json::{Value, json};

use crate::files::{Output, io_error, read_json};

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

pub fn open_cache(path: &Path) -> Result<Box<dyn Storage>> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    Ok(Box::new(CacheFile(file.map_err(io_error("open", path))?, path.into())))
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

pub struct SavedSession(pub PathBuf);

impl SavedSession {
    fn cache_path(&self) -> PathBuf {
        self.0.with_added_extension("cache")
    }

    /// There are none if the file does not exist yet.
    pub fn messages(&self) -> Result<Vec<Value>> {
        if !self.0.exists() {
            return Output::create(&self.0).map(|_| Vec::new());
        }
        let (saved, name) = (read_json(&self.0)?, self.0.display());
        let messages = saved["messages"].as_array().filter(|_| saved["version"].is_u64());
        let messages = messages.ok_or_else(|| error!(InvalidArgument, "{name} is not a saved session"))?;
        ensure!(saved["version"] == VERSION, InvalidArgument, "{name} is from a later version of Minnow");
        Ok(messages.clone())
    }

    pub fn restore(&self, model: &mut Model) -> Result<()> {
        if self.cache_path().exists() {
            model.start_restoring(0, open_cache(&self.cache_path())?);
            finish_copy(model)?;
        }
        Ok(())
    }

    /// `options` are those of the last turn.
    pub fn save(&self, model: &mut Model, messages: &[Value], options: &Value) -> Result<()> {
        let mut file = Output::create(&self.0)?;
        file.write(format!("{:#}\n", json!({ "version": VERSION, "messages": messages })).as_bytes())?;
        file.finish()?;
        model.start_saving(
            0,
            &Request::from_json(&messages.into(), options, 0)?,
            open_cache(&self.cache_path())?,
        )?;
        finish_copy(model).map(drop)
    }
}
