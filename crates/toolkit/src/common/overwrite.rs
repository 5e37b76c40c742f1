//! Keeps an output from replacing a file of another kind, as a slip in `--output` would.

use std::{fs, path::Path};

use minnow_engine::{Result, ensure, gguf::read_header};
use minnow_native::system::MappedFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    Model,
    Adapter,
    Projector,
    ImportanceMatrix,
    Checkpoint,
    Report,
}

impl FileKind {
    fn of(bytes: &[u8]) -> Option<Self> {
        if !bytes.starts_with(b"GGUF") {
            let start = String::from_utf8_lossy(&bytes[..bytes.len().min(1024)]);
            return start.contains("<title>Minnow evaluation</title>").then_some(Self::Report);
        }
        // An unreadable GGUF file is most often a model that is truncated, or has a tensor type that Minnow lacks.
        let Ok(header) = read_header(bytes) else { return Some(Self::Model) };
        match header.metadata.string("general.type").ok()? {
            None | Some("model") => Some(Self::Model),
            Some("adapter") => Some(Self::Adapter),
            Some("mmproj") => Some(Self::Projector),
            Some("imatrix") => Some(Self::ImportanceMatrix),
            Some("checkpoint") => Some(Self::Checkpoint),
            Some(_) => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Model => "a GGUF model",
            Self::Adapter => "a GGUF adapter",
            Self::Projector => "a projector",
            Self::ImportanceMatrix => "an importance matrix",
            Self::Checkpoint => "a training checkpoint",
            Self::Report => "a report",
        }
    }
}

/// What an output may replace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overwrite {
    SameKind,
    Anything,
}

impl Overwrite {
    /// Whether there is something at `path` that [`check`](Self::check) would look at.
    pub fn applies_to(self, path: &Path) -> bool {
        self == Self::SameKind && fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() > 0)
    }

    /// Call it before the work that makes a file of this `kind` at `path`.
    pub fn check(self, path: &Path, kind: FileKind) -> Result<()> {
        ensure!(
            !self.applies_to(path) || FileKind::of(MappedFile::open(path)?.bytes()) == Some(kind),
            InvalidArgument,
            "{} exists, and is not {}; choose another name, or give --force to replace it",
            path.display(),
            kind.name()
        );
        Ok(())
    }
}
