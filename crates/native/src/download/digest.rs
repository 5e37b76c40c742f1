//! Checks a file against its expected digest.

use std::{fmt, fs, path::Path};

use minnow_engine::{Result, ensure};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::store::for_each_block;
use crate::files::{hex, io_error};

/// A digest in lower-case hex.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Digest {
    Sha256(String),
    /// The file's git blob id (SHA-1). The hub lists no other digest for small files, which are not in LFS.
    GitBlob(String),
}

impl Digest {
    /// Hashes a file with the same algorithm as `self`.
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
        for_each_block(path, |block| context.update(block))?;
        Ok(kind(hex(context.finish().as_ref())))
    }

    /// `display_name` is the name to use for the file in an error.
    pub fn verify(&self, path: &Path, display_name: &str) -> Result<()> {
        let found = self.of_file(path)?;
        ensure!(
            found == *self,
            Integrity,
            "{display_name} has the digest {found}, not {self}; it is damaged, or another version"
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
