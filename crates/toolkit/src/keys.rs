//! Ed25519 keys. A private one is stored as PKCS #8 in PEM, as OpenSSL stores it.

use std::{fs, io::Write, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use minnow_engine::{Result, error};
use ring::{
    rand::{SecureRandom, SystemRandom},
    signature::{Ed25519KeyPair, KeyPair},
};

use crate::files::{hex, io_error, read_text};

const BEGIN: &str = "-----BEGIN PRIVATE KEY-----";
const END: &str = "-----END PRIVATE KEY-----";
/// The DER that comes before the seed, by RFC 8410.
const BEFORE_SEED: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    /// It never replaces a file: apps trust the key that is there, and it cannot be made again.
    pub fn generate(path: &Path) -> Result<Self> {
        let mut seed = [0; 32];
        SystemRandom::new()
            .fill(&mut seed)
            .map_err(|_| error!(Internal, "the system gave no random bytes"))?;
        let text = format!("{BEGIN}\n{}\n{END}\n", STANDARD.encode([&BEFORE_SEED[..], &seed].concat()));
        let mut options = fs::File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file = options.write(true).create_new(true).open(path).map_err(io_error("create", path))?;
        file.write_all(text.as_bytes())
            .and_then(|()| file.sync_all())
            .inspect_err(|_| drop(fs::remove_file(path)))
            .map_err(io_error("write", path))?;
        Self::read(path)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let parse = || {
            let body: String = text.split_once(BEGIN)?.1.split_once(END)?.0.split_whitespace().collect();
            Ed25519KeyPair::from_pkcs8_maybe_unchecked(&STANDARD.decode(body).ok()?).ok()
        };
        parse().map(Self).ok_or_else(|| {
            let path = path.display();
            error!(InvalidArgument, "{path} is not a plain Ed25519 private key; `minnow keygen` makes one")
        })
    }

    pub fn public_hex(&self) -> String {
        hex(self.0.public_key().as_ref())
    }

    pub fn sign_hex(&self, message: &[u8]) -> String {
        hex(self.0.sign(message).as_ref())
    }
}
