//! Reads users' text, and writes files that appear whole or not at all.

use std::{
    fs,
    io::{self, BufWriter, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use minnow_engine::{Error, Result, ensure, error};
use tempfile::NamedTempFile;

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
    let not_text = |detail: &str| {
        error!(InvalidArgument, "{} is not valid text: {detail}; save it as UTF-8", path.display())
    };
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, odd) = rest.as_chunks();
        let text = String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>()).ok();
        text.filter(|_| odd.is_empty()).ok_or_else(|| not_text("it is broken UTF-16"))
    };
    match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ if bytes.iter().filter(|&&byte| byte == 0).count() > bytes.len() / 4 + 1 => {
            Err(not_text("it is full of zero bytes, as UTF-16 is"))
        }
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).map(str::to_owned).map_err(|cause| {
            let line = 1 + rest[..cause.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
            not_text(&format!("line {line} is not UTF-8"))
        }),
    }
}

pub fn read_json(path: &Path) -> Result<serde_json::Value> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|cause| error!(InvalidArgument, "{} is not JSON: {cause}", path.display()))
}

/// Gives each line of a JSONL file that is not blank to `read`, with its number. An error names the line.
pub fn json_lines<T>(
    path: &Path,
    text: &str,
    mut read: impl FnMut(&serde_json::Value, usize) -> Result<T>,
) -> Result<Vec<T>> {
    // Files that were joined have a byte-order mark at the start of a line.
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

/// Lines may end in LF, CRLF or CR.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split('\n').flat_map(|line| line.strip_suffix('\r').unwrap_or(line).split('\r'))
}

/// Refuses an output that would replace one of the files that it is made from.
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

/// The file that a symbolic link names, or else the path as it is.
pub fn follow_link(path: &Path) -> PathBuf {
    path.canonicalize().ok().filter(|_| path.is_symlink()).unwrap_or_else(|| path.to_owned())
}

pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut output = Output::create(path)?;
    output.write(bytes)?;
    output.finish()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a signal handler: deletes every [`Output`] that is not finished, and ends the process.
pub fn abandon_outputs_and_exit(status: i32) -> ! {
    let paths = unfinished();
    paths.iter().for_each(|path| drop(fs::remove_file(path)));
    std::process::exit(status)
}

/// A file that takes its name only when it is finished. Dropping it earlier deletes it.
pub struct Output {
    file: BufWriter<NamedTempFile>,
    target: PathBuf,
}

impl Output {
    /// A file that it replaces keeps its permissions, and a symbolic link stays one.
    pub fn create(target: &Path) -> Result<Self> {
        Self::with_mode(target, 0o666)
    }

    /// The same, but a new file is for its owner alone.
    pub fn create_private(target: &Path) -> Result<Self> {
        Self::with_mode(target, 0o600)
    }

    /// `mode` is that of a new file on Unix, less the umask.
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
        let mut paths = unfinished();
        let file = builder.tempfile_in(folder).map_err(failed)?;
        if let Some(existing) = existing {
            // Some file systems have no permissions to set.
            drop(file.as_file().set_permissions(existing.permissions()));
        }
        paths.push(file.path().to_owned());
        Ok(Self { file: BufWriter::with_capacity(1 << 20, file), target })
    }

    /// Refuses to replace one of its own inputs.
    pub fn create_from<'a>(target: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<Self> {
        ensure_distinct(target, inputs).and_then(|()| Self::create(target))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(io_error("write", &self.target))
    }

    /// Later writes go on from the end of this one.
    pub fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.seek(SeekFrom::Start(offset)).map_err(io_error("write", &self.target))?;
        self.write(bytes)
    }

    /// Where the bytes are until it is finished, with all of them there.
    pub fn flushed_path(&mut self) -> Result<&Path> {
        self.file.flush().map_err(io_error("write", &self.target))?;
        Ok(self.file.get_ref().path())
    }

    pub fn finish(self) -> Result<()> {
        let failed = io_error("write", &self.target);
        let file = self.file.into_inner().map_err(|cause| failed(cause.into_error()))?;
        file.as_file().sync_all().map_err(&failed)?;
        unfinished().retain(|path| path != file.path());
        file.persist(&self.target).map(drop).map_err(|cause| failed(cause.error))
    }
}
