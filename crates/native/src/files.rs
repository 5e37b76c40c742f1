//! File helpers: reading text, JSON and JSONL, and atomic writes (to a temporary file that is then renamed).

use std::{
    fs,
    io::{self, BufWriter, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use encoding_rs::DecoderResult;
use minnow_engine::{Error, Result, ensure, error};
use tempfile::NamedTempFile;

/// For `map_err`: turns an I/O error into "cannot VERB PATH: …", with the code `Quota` if the disk is full.
pub fn io_error<'a>(verb: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
    move |cause| match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
            error!(Quota, "cannot {verb} {}: {cause}; free some space", path.display())
        }
        _ => error!(InvalidArgument, "cannot {verb} {}: {cause}", path.display()),
    }
}

/// Reads UTF-8, or UTF-16 that has a byte-order mark. The mark is dropped; line ends are kept.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(io_error("read", path))?;
    let mut decoder = encoding_rs::UTF_8.new_decoder();
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(capacity.unwrap_or_default());
    // It stops at the first invalid byte, so the text so far gives that byte's line.
    let (outcome, _) = decoder.decode_to_string_without_replacement(&bytes, &mut text, true);
    ensure!(
        outcome == DecoderResult::InputEmpty,
        InvalidArgument,
        "{} is not valid text: line {} is not {}; save it as UTF-8",
        path.display(),
        1 + text.matches('\n').count(),
        decoder.encoding().name()
    );
    Ok(text)
}

pub fn read_json(path: &Path) -> Result<serde_json::Value> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|cause| error!(InvalidArgument, "{} is not JSON: {cause}", path.display()))
}

/// Parses each non-blank line of JSONL `text` and calls `read` with the value and its line number. Errors name `path`
/// and the line.
pub fn json_lines<T>(
    path: &Path,
    text: &str,
    mut read: impl FnMut(&serde_json::Value, usize) -> Result<T>,
) -> Result<Vec<T>> {
    // Concatenated files can have a byte-order mark at the start of a line.
    let lines = lines(text).map(|line| line.trim_start_matches('\u{feff}').trim()).zip(1..);
    let read_line = |(line, number): (&str, usize)| {
        let value = serde_json::from_str(line).map_err(|cause| {
            error!(InvalidArgument, "it is not JSON: {}", cause.to_string().replace("at line 1 ", "at "))
        });
        value
            .and_then(|value| read(&value, number))
            .map_err(|error| error.within(&format!("{}, line {number}", path.display())))
    };
    lines.filter(|(line, _)| !line.is_empty()).map(read_line).collect()
}

/// Splits text into lines, which may end in LF, CRLF or CR.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split('\n').flat_map(|line| line.strip_suffix('\r').unwrap_or(line).split('\r'))
}

/// Fails if `output` is one of `inputs`, which writing it would destroy.
pub fn ensure_distinct<'a>(output: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
    let resolve = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    ensure!(
        inputs.into_iter().all(|input| resolve(input) != resolve(output)),
        InvalidArgument,
        "cannot write {}: this command also uses that file for something else; choose another name",
        output.display()
    );
    Ok(())
}

/// The target of a symbolic link, or else `path` unchanged.
pub fn follow_link(path: &Path) -> PathBuf {
    path.canonicalize().ok().filter(|_| path.is_symlink()).unwrap_or_else(|| path.to_owned())
}

pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut output = AtomicFile::create(path)?;
    output.write(bytes)?;
    output.finish()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The temporary paths of the [`AtomicFile`]s that are not finished.
fn partial_files() -> MutexGuard<'static, Vec<PathBuf>> {
    static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a signal handler: deletes every [`AtomicFile`] that is not finished, and ends the process.
pub fn remove_partial_files_and_exit(status: i32) -> ! {
    let paths = partial_files();
    paths.iter().for_each(|path| drop(fs::remove_file(path)));
    std::process::exit(status)
}

/// A file that appears complete or not at all. It is written under a temporary name, and [`finish`](Self::finish)
/// renames it. Dropping it before that deletes it.
pub struct AtomicFile {
    file: BufWriter<NamedTempFile>,
    target: PathBuf,
}

impl AtomicFile {
    /// If `target` exists its permissions are kept, and if it is a symbolic link the file behind the link is replaced.
    pub fn create(target: &Path) -> Result<Self> {
        Self::with_mode(target, 0o666)
    }

    /// Like [`create`](Self::create), but only its owner can read or write a new file.
    pub fn create_private(target: &Path) -> Result<Self> {
        Self::with_mode(target, 0o600)
    }

    /// `mode` gives the Unix permissions of a new file, before the umask is applied.
    fn with_mode(target: &Path, mode: u32) -> Result<Self> {
        let existing = fs::metadata(target).ok();
        let is_replaceable = existing.as_ref().is_none_or(fs::Metadata::is_file);
        ensure!(is_replaceable, InvalidArgument, "cannot write {}: it is not a file", target.display());
        let target = follow_link(target);
        let failed = |cause: io::Error| io_error("write", &target)(cause.kind().into());
        let folder =
            target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut builder = tempfile::Builder::new();
        builder.prefix(".minnow-").suffix(".part");
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(if existing.is_some() {
            0o600
        } else {
            mode
        }));
        #[cfg(not(unix))]
        let _ = mode;
        let mut paths = partial_files();
        let file = builder.tempfile_in(folder).map_err(failed)?;
        if let Some(existing) = existing {
            // Some file systems have no permissions to set.
            drop(file.as_file().set_permissions(existing.permissions()));
        }
        paths.push(file.path().to_owned());
        Ok(Self { file: BufWriter::with_capacity(1 << 20, file), target })
    }

    /// Like [`create`](Self::create), but fails if `target` is one of `inputs`.
    pub fn create_from<'a>(target: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<Self> {
        ensure_distinct(target, inputs).and_then(|()| Self::create(target))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(io_error("write", &self.target))
    }

    /// Seeks to `offset` and writes. Later writes continue from the end of this one.
    pub fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.seek(SeekFrom::Start(offset)).map_err(io_error("write", &self.target))?;
        self.write(bytes)
    }

    /// Flushes, and returns the temporary path, where the file can be read before it is finished.
    pub fn flushed_path(&mut self) -> Result<&Path> {
        self.file.flush().map_err(io_error("write", &self.target))?;
        Ok(self.file.get_ref().path())
    }

    pub fn finish(self) -> Result<()> {
        let failed = io_error("write", &self.target);
        let file = self.file.into_inner().map_err(|cause| failed(cause.into_error()))?;
        file.as_file().sync_all().map_err(&failed)?;
        partial_files().retain(|path| path != file.path());
        file.persist(&self.target).map(drop).map_err(|cause| failed(cause.error))
    }
}
