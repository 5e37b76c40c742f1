//! Fetches files once, into the user's cache folder.

use std::{
    env, fs,
    io::Read,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use minnow_engine::{ErrorCode, Result, bail, error};
use minnow_runtime::hub::{HubName, Listing};
use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

use crate::{
    Progress,
    files::{Output, hex, io_error},
};

/// A server that sends nothing for this long is given up on.
const PATIENCE: Duration = Duration::from_secs(120);
const CHUNK_BYTES: usize = 256 << 10;

/// The version of the cache's layout is in its path.
fn cache_path(url: &str) -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let system = || {
        variable("XDG_CACHE_HOME")
            .or(variable("LOCALAPPDATA"))
            .or(env::home_dir().map(|home| home.join(".cache")))
    };
    let Some(root) = variable("MINNOW_CACHE").or_else(|| Some(system()?.join("minnow"))) else {
        bail!(InvalidArgument, "there is no cache folder for downloads; set MINNOW_CACHE");
    };
    let folder = root.join("downloads-v1");
    fs::create_dir_all(&folder).map_err(io_error("create", &folder))?;
    Ok(folder.join(hex(&Sha256::digest(url)[..16])))
}

/// Passes the body to `take` in pieces, with the size that the server gave or 0.
fn get(url: &str, mut take: impl FnMut(&[u8], u64) -> Result<()>) -> Result<()> {
    #[expect(deprecated, reason = "the other provider adds minutes to every first build")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_connect(Some(PATIENCE))
        .timeout_recv_response(Some(5 * PATIENCE))
        .http_status_as_error(false);
    let mut request = config.build().new_agent().get(url);
    if let Some(token) =
        env::var("HF_TOKEN").ok().filter(|token| !token.is_empty() && HubName::is_hub_url(url))
    {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    let response = request.call().map_err(|cause| error!(Network, "cannot reach {url}: {cause}"))?;
    match response.status().as_u16() {
        200 => {}
        status @ (401 | 403) if HubName::is_hub_url(url) => {
            bail!(
                Http,
                "{url} answered {status}; check the name, and set HF_TOKEN if the model is private or gated"
            )
        }
        status => bail!(Http, "{url} answered {status}"),
    }
    let total = response.body().content_length().unwrap_or(0);

    // A blocking read has no time limit of its own, so it runs on another thread.
    let (sender, chunks) = mpsc::sync_channel(4);
    let mut body = response.into_body().into_reader();
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        while sender.send(body.read(&mut buffer).map(|count| buffer[..count].to_vec())).is_ok() {}
    });
    loop {
        match chunks.recv_timeout(PATIENCE) {
            Ok(Ok(chunk)) if chunk.is_empty() => return Ok(()),
            Ok(Ok(chunk)) => take(&chunk, total)?,
            Ok(Err(cause)) => bail!(Network, "the download of {url} broke off: {cause}"),
            Err(_) => bail!(Network, "{url} sent nothing for {} seconds", PATIENCE.as_secs()),
        }
    }
}

fn save(url: &str, mut check: impl FnMut(&[u8], u64) -> Result<()>) -> Result<PathBuf> {
    let path = cache_path(url)?;
    let mut output = Output::create(&path)?;
    get(url, |chunk, total| check(chunk, total).and_then(|()| output.write(chunk)))?;
    output.finish().map(|()| path)
}

/// Gives the path of a copy of `url`, and downloads it if there is none. `check` sees each new piece.
pub fn fetch(url: &str, progress: Progress, mut check: impl FnMut(&[u8]) -> Result<()>) -> Result<PathBuf> {
    let path = cache_path(url)?;
    if path.is_file() {
        return Ok(path);
    }
    let label = format!(
        "Downloading {}",
        url.split(['?', '#']).next().and_then(|path| path.rsplit('/').next()).unwrap_or(url)
    );
    let mut loaded = 0;
    save(url, |chunk, total| {
        loaded += chunk.len() as u64;
        progress(&label, loaded, total);
        check(chunk)
    })
}

/// Asks the hub for a repository's files. Without a network, the last answer serves.
pub fn listing(name: &HubName) -> Result<Listing> {
    let url = name.listing_url();
    let path = match save(&url, |_, _| Ok(())) {
        Err(error) if error.code == ErrorCode::Network => {
            Some(cache_path(&url)?).filter(|path| path.is_file()).ok_or(error)?
        }
        other => other?,
    };
    name.listing(&String::from_utf8_lossy(&fs::read(&path).map_err(io_error("read", &path))?))
}
