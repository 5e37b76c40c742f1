//! Ed25519 signing keys. A private key is stored as PKCS #8 in PEM, as OpenSSL stores it.

use std::{fs, io::Write, path::Path};

use minnow_engine::{Result, error};
use minnow_native::files::{hex, io_error, read_text};
use pem::{EncodeConfig, LineEnding, Pem};
use ring::{
    rand::{SecureRandom, SystemRandom},
    signature::{Ed25519KeyPair, KeyPair},
};

const PEM_LABEL: &str = "PRIVATE KEY";
/// The DER that comes before the seed, by RFC 8410.
const PKCS8_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    /// Never replaces a file: apps trust the key that is there, and it cannot be made again.
    pub fn generate(path: &Path) -> Result<Self> {
        let mut seed = [0; 32];
        SystemRandom::new()
            .fill(&mut seed)
            .map_err(|_| error!(Internal, "the system gave no random bytes"))?;
        let block = Pem::new(PEM_LABEL, [&PKCS8_PREFIX[..], &seed].concat());
        let text = pem::encode_config(&block, EncodeConfig::new().set_line_ending(LineEnding::LF));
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
            // Other blocks, such as a certificate, may come first. Line feeds become spaces, since the parser
            // would take a blank line in a pasted key for the end of PEM headers.
            let start = text.find(&format!("-----BEGIN {PEM_LABEL}-----"))?;
            let block = pem::parse(text[start..].replace('\n', " ")).ok()?;
            Ed25519KeyPair::from_pkcs8_maybe_unchecked(block.contents()).ok()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_written_as_openssl_writes_it_and_read_however_it_was_pasted() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key.pem");
        let public = SigningKey::generate(&path).unwrap().public_hex();
        let text = fs::read_to_string(&path).unwrap();
        let body = text.strip_prefix("-----BEGIN PRIVATE KEY-----\n").unwrap();
        assert_eq!(&body[64..], "\n-----END PRIVATE KEY-----\n");
        let read = |contents: String| {
            fs::write(&path, contents).unwrap();
            SigningKey::read(&path).ok().map(|key| key.public_hex())
        };
        for line_end in ["\r\n", "\n\n", "\r\n\r\n", "\n  ", " ", ""] {
            assert_eq!(read(text.replace('\n', line_end)).as_ref(), Some(&public), "{line_end:?}");
        }
        let certificate = "-----BEGIN CERTIFICATE-----\n...\n-----END CERTIFICATE-----\n";
        assert_eq!(read(format!("\u{feff}A note\n{certificate}{text}{certificate}")), Some(public));
        assert_eq!(read(text.replace("PRIVATE", "ENCRYPTED PRIVATE")), None);
        assert_eq!(read(text[..60].into()), None);
    }
}
