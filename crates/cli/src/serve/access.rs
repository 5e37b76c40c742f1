//! Access control: the `Host` check, CORS origins and the API key. Any web page can send a request to loopback, so
//! listening only there is not enough.

use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue, ORIGIN};
use minnow_engine::{Result, ensure};
use sha2::{Digest, Sha256};

pub struct AccessPolicy {
    /// The API key's SHA-256. Digests are compared, so that timing reveals nothing of the key.
    key: Option<[u8; 32]>,
    origins: Vec<String>,
    hosts: Vec<String>,
}

impl AccessPolicy {
    /// `hosts` are the names to accept beside those of loopback.
    pub fn new(key: Option<&str>, origins: Vec<String>, mut hosts: Vec<String>) -> Result<Self> {
        ensure!(key != Some(""), InvalidArgument, "the API key is empty");
        for origin in &origins {
            let is_origin = origin.split_once("://").is_some_and(|(_, host)| !host.contains('/'));
            ensure!(
                is_origin || origin == "*",
                InvalidArgument,
                "--cors takes * or an origin with no path, such as http://localhost:5173, not {origin}"
            );
        }
        hosts.extend(["127.0.0.1".into(), "localhost".into()]);
        Ok(Self { key: key.map(|key| Sha256::digest(key).into()), origins, hosts })
    }

    /// Returns the origin to allow, if a page sent the request. The error is the reason for a 403.
    pub fn check_host_and_origin(
        &self,
        headers: &HeaderMap,
    ) -> std::result::Result<Option<HeaderValue>, &'static str> {
        // Against DNS rebinding: a page can make its own host name resolve to loopback, but `Host` then has that name.
        let host = headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        let name = host
            .rsplit_once(':')
            .filter(|(_, port)| port.parse::<u16>().is_ok())
            .map_or(host, |(name, _)| name);
        if !self.hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(name)) {
            return Err(
                "the Host header must be 127.0.0.1 or localhost; start the server with --allow-host NAME for another",
            );
        }
        match headers.get(ORIGIN) {
            Some(origin) if !self.origins.iter().any(|allowed| allowed == "*" || origin == allowed) => {
                Err("pages of this origin may not call the server; start it with --cors ORIGIN")
            }
            origin => Ok(origin.cloned()),
        }
    }

    pub fn is_authorized(&self, headers: &HeaderMap) -> bool {
        let given = || {
            let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
            scheme.eq_ignore_ascii_case("bearer").then(|| Sha256::digest(key).into())
        };
        self.key.is_none() || given() == self.key
    }
}
