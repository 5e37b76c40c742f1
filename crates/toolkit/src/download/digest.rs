//! The digests that a file can be checked against.

use std::{fmt, fs, path::Path};

use minnow_engine::{Result, ensure};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::store::scan;
use crate::files::{hex, io_error};

/// In lower-case hex.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Digest {
    Sha256(String),
    /// The SHA-1 that git gives a file. It is all that the hub has for a small one.
    GitBlob(String),
}

impl Digest {
    /// A file's digest of the same kind.
    pub(super) fn of_file(&self, path: &Path) -> Result<Self> {
        let (mut context, kind): (_, fn(String) -> Self) = match self {
            Self::Sha256(_) => (Context::new(&SHA256), Self::Sha256),
            Self::GitBlob(_) => {
                let size = fs::metadata(path).map_err(io_error("read", path))?.len();
                let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                context.update(format!("blob {size}\0").as_bytes());
                (context, Self::GitBlob)
            }
        };
        scan(path, |block| context.update(block))?;
        Ok(kind(hex(context.finish().as_ref())))
    }

    /// `shown` names the file in an error.
    pub fn verify(&self, path: &Path, shown: &str) -> Result<()> {
        let found = self.of_file(path)?;
        ensure!(
            found == *self,
            Integrity,
            "{shown} has the digest {found}, not {self}; it is damaged, or another version"
        );
        Ok(())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sha256(hex) => write!(out, "sha256:{hex}"),
            Self::GitBlob(hex) => write!(out, "git-blob:{hex}"),
        }
    }
}
