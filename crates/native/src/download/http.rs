//! HTTP range requests, and retries with exponential backoff and jitter. The browser's downloads retry the same way.

use std::{
    hash::{BuildHasher, RandomState},
    io::Read,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use minnow_engine::{Error, error};
use minnow_runtime::urls::without_secrets;
use ureq::{
    Agent, Body,
    http::Response,
    tls::{RootCerts, TlsConfig},
};
use url::Url;

use super::hub;

/// How long to wait for a connection, or for the next bytes of a body.
const TIMEOUT: Duration = Duration::from_secs(120);
const CHUNK_BYTES: usize = 256 << 10;
const MAX_REDIRECTS: usize = 10;

const INITIAL_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// Consecutive failures with no progress. Their backoffs add up to about eight seconds.
const MAX_FAILURES: u32 = 6;

/// An error, and whether it is worth retrying.
pub struct Failure {
    pub error: Error,
    /// The minimum wait before a retry, or `None` if the failure is permanent.
    pub retry_after: Option<Duration>,
    /// How much it counts towards `MAX_FAILURES`. A timeout counts for more, since it has already taken minutes.
    weight: u32,
}

impl Failure {
    pub fn transient(error: Error) -> Self {
        Self { retry_after: Some(Duration::ZERO), ..error.into() }
    }

    fn stalled(display_url: &str) -> Self {
        let error = error!(Network, "{display_url} sent nothing for {} seconds", TIMEOUT.as_secs());
        Self { weight: MAX_FAILURES / 2, ..Self::transient(error) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None, weight: 1 }
    }
}

/// Retries `attempt` after transient failures. It stores the file offset that it has reached in its argument, and
/// getting further than before resets the count of failures.
pub fn with_retries<T>(mut attempt: impl FnMut(&mut u64) -> Result<T, Failure>) -> Result<T, Failure> {
    let mut failures = 0;
    let mut furthest = 0;
    loop {
        let mut reached = 0;
        let failure = match attempt(&mut reached) {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        failures = if reached > furthest { 0 } else { failures } + failure.weight;
        furthest = furthest.max(reached);
        let Some(min_wait) =
            failure.retry_after.filter(|wait| failures < MAX_FAILURES && *wait <= MAX_BACKOFF)
        else {
            return Err(failure);
        };
        // Jitter keeps many clients from retrying at the same moment.
        let jitter = 0.75 + f64::from(RandomState::new().hash_one(0) as u8) / 512.0;
        thread::sleep(min_wait.max((INITIAL_BACKOFF * (1 << (failures - 1))).mul_f64(jitter)));
    }
}

fn agent() -> Agent {
    #[expect(deprecated, reason = "the other provider adds minutes to every first build")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder()
        .tls_config(tls.build())
        .timeout_connect(Some(TIMEOUT))
        .timeout_recv_response(Some(5 * TIMEOUT))
        .http_status_as_error(false)
        // `send` follows redirects itself, so that the hub's token goes with every hop on the hub and no other.
        .max_redirects(0)
        .build()
        .new_agent()
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// GETs `url` from byte `start` on, following redirects.
fn send(url: &str, start: u64) -> Result<Response<Body>, Failure> {
    let display_url = without_secrets(url);
    let mut next = Url::parse(url)
        .map_err(|cause| error!(InvalidArgument, "{display_url} is not a valid URL: {cause}"))?;
    let agent = agent();
    for _ in 0..MAX_REDIRECTS {
        let mut request = agent.get(next.as_str());
        if let Some(token) = hub::token_for(&next) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        let response = request.call().map_err(|cause| match cause {
            ureq::Error::Timeout(_) => Failure::stalled(&display_url),
            // This error's own message would include the URL's credentials.
            ureq::Error::BadUri(_) => error!(InvalidArgument, "{display_url} is not a valid URL").into(),
            _ => Failure::transient(error!(Network, "cannot reach {display_url}: {cause}")),
        })?;
        let location = header(&response, "location").filter(|_| response.status().is_redirection());
        let Some(location) = location else { return Ok(response) };
        next = next
            .join(location)
            .map_err(|cause| error!(Http, "{display_url} redirects to no valid URL: {cause}"))?;
    }
    Err(error!(Http, "{display_url} redirects more than {MAX_REDIRECTS} times").into())
}

fn status_failure(url: &str, response: &Response<Body>) -> Failure {
    let status = response.status().as_u16();
    let message = format!("{} answered {status}", without_secrets(url));
    match status {
        401 | 403 if Url::parse(url).is_ok_and(|url| hub::is_on_hub(&url)) => {
            error!(Http, "{message}; check the name, and set HF_TOKEN if the model is private or gated")
                .into()
        }
        408 | 425 | 429 | 500.. => {
            let seconds = header(response, "retry-after").and_then(|text| text.parse().ok());
            let retry_after = Some(Duration::from_secs(seconds.unwrap_or(0)));
            Failure { retry_after, ..error!(Http, "{message}; try again later").into() }
        }
        _ => error!(Http, "{message}").into(),
    }
}

/// A response whose body is yet to be read.
pub struct Transfer {
    /// Where the body starts in the file. A server may ignore a range.
    pub start: u64,
    /// The size of the whole file, if the server gives it.
    pub size: Option<u64>,
    /// `ETag`, or else `Last-Modified`: it changes when the file does.
    pub validator: Option<String>,
    display_url: String,
    body: Body,
}

impl Transfer {
    /// Requests the file from byte `start` on.
    pub fn open(url: &str, start: u64) -> Result<Self, Failure> {
        let response = send(url, start)?;
        let (start, size) = match response.status().as_u16() {
            200 => (0, response.body().content_length()),
            206 => {
                let range = header(&response, "content-range").and_then(|text| text.strip_prefix("bytes "));
                let number = |text: &str| text.parse::<u64>().ok();
                let first = range.and_then(|range| number(range.split('-').next()?));
                (first.unwrap_or(start), range.and_then(|range| number(range.rsplit('/').next()?)))
            }
            // Range Not Satisfiable: the file is now shorter than `start`.
            416 if start > 0 => return Self::open(url, 0),
            _ => return Err(status_failure(url, &response)),
        };
        let validator = header(&response, "etag").or(header(&response, "last-modified")).map(str::to_owned);
        Ok(Self { start, size, validator, display_url: without_secrets(url), body: response.into_body() })
    }

    /// Streams the body to `on_chunk`, a chunk at a time.
    pub fn read(self, mut on_chunk: impl FnMut(&[u8]) -> minnow_engine::Result<()>) -> Result<(), Failure> {
        // A blocking read has no time limit of its own, so it runs on another thread.
        let (sender, chunks) = mpsc::sync_channel(4);
        let mut body = self.body.into_reader();
        thread::spawn(move || {
            let mut buffer = vec![0; CHUNK_BYTES];
            while sender.send(body.read(&mut buffer).map(|count| buffer[..count].to_vec())).is_ok() {}
        });
        let interrupted = |cause: &dyn std::fmt::Display| {
            Failure::transient(error!(Network, "the download of {} broke off: {cause}", self.display_url))
        };
        let mut end = self.start;
        loop {
            match chunks.recv_timeout(TIMEOUT) {
                // A server may cap a range, and that looks like a clean end.
                Ok(Ok(chunk)) if chunk.is_empty() && self.size.is_some_and(|size| end < size) => {
                    return Err(interrupted(&"the server sent only a part"));
                }
                Ok(Ok(chunk)) if chunk.is_empty() => return Ok(()),
                Ok(Ok(chunk)) => {
                    end += chunk.len() as u64;
                    on_chunk(&chunk)?;
                }
                Ok(Err(cause)) => return Err(interrupted(&cause)),
                Err(_) => return Err(Failure::stalled(&self.display_url)),
            }
        }
    }
}
