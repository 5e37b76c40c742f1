//! One HTTP request for some of a file, and the rule for trying again. It is the page's rule too.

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

/// A server that sends nothing for this long is given up on.
const PATIENCE: Duration = Duration::from_secs(120);
const CHUNK_BYTES: usize = 256 << 10;
const MAX_REDIRECTS: usize = 10;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Failures in a row that bring nothing new. Their pauses add up to about eight seconds.
const MAX_FAILURES: u32 = 6;

pub struct Failure {
    pub error: Error,
    /// If the failure may pass: the least time to wait before another try.
    pub retry_after: Option<Duration>,
    /// How many failures it counts as.
    weight: u32,
}

impl Failure {
    pub fn transient(error: Error) -> Self {
        Self { retry_after: Some(Duration::ZERO), ..error.into() }
    }

    fn stalled(shown: &str) -> Self {
        let error = error!(Network, "{shown} sent nothing for {} seconds", PATIENCE.as_secs());
        Self { weight: MAX_FAILURES / 2, ..Self::transient(error) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None, weight: 1 }
    }
}

/// `attempt` is given the offset that it has reached to update. Getting further makes up for the failures so far.
pub fn retrying<T>(mut attempt: impl FnMut(&mut u64) -> Result<T, Failure>) -> Result<T, Failure> {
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
        let Some(asked) =
            failure.retry_after.filter(|asked| failures < MAX_FAILURES && *asked <= LONGEST_PAUSE)
        else {
            return Err(failure);
        };
        // At random, so that many clients do not come back at once.
        let jitter = 0.75 + f64::from(RandomState::new().hash_one(0) as u8) / 512.0;
        thread::sleep(asked.max((FIRST_PAUSE * (1 << (failures - 1))).mul_f64(jitter)));
    }
}

fn agent() -> Agent {
    #[expect(deprecated, reason = "the other provider adds minutes to every first build")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder()
        .tls_config(tls.build())
        .timeout_connect(Some(PATIENCE))
        .timeout_recv_response(Some(5 * PATIENCE))
        .http_status_as_error(false)
        // They are followed here, so that each hop gets the hub's token if, and only if, it is on the hub.
        .max_redirects(0)
        .build()
        .new_agent()
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn send(url: &str, start: u64) -> Result<Response<Body>, Failure> {
    let shown = without_secrets(url);
    let mut next =
        Url::parse(url).map_err(|cause| error!(InvalidArgument, "{shown} is not a valid URL: {cause}"))?;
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
            ureq::Error::Timeout(_) => Failure::stalled(&shown),
            // Its message has the whole URL.
            ureq::Error::BadUri(_) => error!(InvalidArgument, "{shown} is not a valid URL").into(),
            _ => Failure::transient(error!(Network, "cannot reach {shown}: {cause}")),
        })?;
        let location = header(&response, "location").filter(|_| response.status().is_redirection());
        let Some(location) = location else { return Ok(response) };
        next = next
            .join(location)
            .map_err(|cause| error!(Http, "{shown} redirects to no valid URL: {cause}"))?;
    }
    Err(error!(Http, "{shown} redirects more than {MAX_REDIRECTS} times").into())
}

fn refusal(url: &str, response: &Response<Body>) -> Failure {
    let status = response.status().as_u16();
    let said = format!("{} answered {status}", without_secrets(url));
    match status {
        401 | 403 if Url::parse(url).is_ok_and(|url| hub::is_on_hub(&url)) => {
            error!(Http, "{said}; check the name, and set HF_TOKEN if the model is private or gated").into()
        }
        408 | 425 | 429 | 500.. => {
            let seconds = header(response, "retry-after").and_then(|text| text.parse().ok());
            let retry_after = Some(Duration::from_secs(seconds.unwrap_or(0)));
            Failure { retry_after, ..error!(Http, "{said}; try again later").into() }
        }
        _ => error!(Http, "{said}").into(),
    }
}

pub struct Transfer {
    /// Where the body starts in the file. A server may ignore a range.
    pub start: u64,
    /// Of the whole file, if the server says.
    pub size: Option<u64>,
    /// The ETag or the date: what changes when the file does.
    pub validator: Option<String>,
    shown: String,
    body: Body,
}

impl Transfer {
    /// Asks for the file from `start` on.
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
            // The file has shrunk.
            416 if start > 0 => return Self::open(url, 0),
            _ => return Err(refusal(url, &response)),
        };
        let validator = header(&response, "etag").or(header(&response, "last-modified")).map(str::to_owned);
        Ok(Self { start, size, validator, shown: without_secrets(url), body: response.into_body() })
    }

    /// Passes the body to `take` in pieces.
    pub fn read(self, mut take: impl FnMut(&[u8]) -> minnow_engine::Result<()>) -> Result<(), Failure> {
        // A blocking read has no time limit of its own, so it runs on another thread.
        let (sender, chunks) = mpsc::sync_channel(4);
        let mut body = self.body.into_reader();
        thread::spawn(move || {
            let mut buffer = vec![0; CHUNK_BYTES];
            while sender.send(body.read(&mut buffer).map(|count| buffer[..count].to_vec())).is_ok() {}
        });
        let broke_off = |cause: &dyn std::fmt::Display| {
            Failure::transient(error!(Network, "the download of {} broke off: {cause}", self.shown))
        };
        let mut end = self.start;
        loop {
            match chunks.recv_timeout(PATIENCE) {
                // A server may cap a range, and that looks like a clean end.
                Ok(Ok(chunk)) if chunk.is_empty() && self.size.is_some_and(|size| end < size) => {
                    return Err(broke_off(&"the server sent only a part"));
                }
                Ok(Ok(chunk)) if chunk.is_empty() => return Ok(()),
                Ok(Ok(chunk)) => {
                    end += chunk.len() as u64;
                    take(&chunk)?;
                }
                Ok(Err(cause)) => return Err(broke_off(&cause)),
                Err(_) => return Err(Failure::stalled(&self.shown)),
            }
        }
    }
}
