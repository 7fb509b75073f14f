//! Requests to one BMC, with bounds on their time, size and retries.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::{CertificateError, ClientConfig};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::Agent;
use ureq::http::{HeaderValue, Method, Request, Response, header};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, TcpConnector};

use crate::error::BmcError;
use crate::resources::{ErrorBody, ResourcePath};
use crate::tls::TlsConnector;

/// Includes the TLS handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(20);

/// The BMC holds a write for up to 60 seconds.
const WRITE_TIMEOUT: Duration = Duration::from_secs(65);

const MAX_ATTEMPTS: u32 = 3;
const DEFAULT_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);

/// The largest resource in use has about 10 kB.
const MAX_RESPONSE_SIZE: u64 = 1 << 20;

/// The arguments of `AsyncError`.
const GPU_BUSY_CODE: &str = "0x50A";
const GPU_TIMEOUT_CODE: &str = "0x600";

pub(crate) struct Client {
    agent: Agent,
    address: String,
    authorization: HeaderValue,
    timeout: Duration,
    deadline: Instant,
}

impl Client {
    /// `timeout` is for all requests together.
    pub fn new(
        address: String,
        authorization: HeaderValue,
        tls_config: Arc<ClientConfig>,
        timeout: Duration,
    ) -> Self {
        let config = Agent::config_builder()
            .https_only(true)
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .user_agent(concat!("gpupower/", env!("CARGO_PKG_VERSION")))
            .accept("application/json")
            .build();
        let connector = ().chain(TcpConnector::default()).chain(TlsConnector(tls_config));
        Self {
            agent: Agent::with_parts(config, connector, DefaultResolver::default()),
            address,
            authorization,
            timeout,
            deadline: Instant::now() + timeout,
        }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &ResourcePath) -> Result<T, BmcError> {
        let body = self.send_with_retries(Method::GET, path, "")?;
        // serde's message would quote the response.
        serde_json::from_slice(&body)
            .map_err(|_| BmcError::InvalidResponse("it is not the expected JSON"))
    }

    pub fn patch(&self, path: &ResourcePath, body: Value) -> Result<(), BmcError> {
        (self.send_with_retries(Method::PATCH, path, &body.to_string())).map(drop)
    }

    pub fn post(&self, path: &ResourcePath, body: Value) -> Result<(), BmcError> {
        (self.send_with_retries(Method::POST, path, &body.to_string())).map(drop)
    }

    pub fn get_remaining_time(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Returns false, at once, if `delay` would end after the deadline.
    pub fn sleep_within_deadline(&self, delay: Duration) -> bool {
        let has_time = delay < self.get_remaining_time();
        if has_time {
            std::thread::sleep(delay);
        }
        has_time
    }

    /// Every request is idempotent, so any may be repeated.
    fn send_with_retries(
        &self,
        method: Method,
        path: &ResourcePath,
        body: &str,
    ) -> Result<Vec<u8>, BmcError> {
        let mut attempt_count = 0;
        loop {
            let result = self.send(method.clone(), path, body);
            attempt_count += 1;
            if attempt_count == MAX_ATTEMPTS
                || !get_retry_delay(&result).is_some_and(|delay| self.sleep_within_deadline(delay))
            {
                return result.and_then(check_status);
            }
        }
    }

    fn send(
        &self,
        method: Method,
        path: &ResourcePath,
        body: &str,
    ) -> Result<Response<Vec<u8>>, BmcError> {
        let remaining = self.get_remaining_time();
        if remaining.is_zero() {
            return Err(BmcError::Deadline(self.timeout));
        }
        let request = Request::builder()
            .method(&method)
            .uri(format!("https://{}{path}", self.address))
            .header(header::AUTHORIZATION, &self.authorization);
        let result = if method == Method::GET {
            self.run(request.body(()), READ_TIMEOUT.min(remaining))
        } else {
            // Some BMCs require If-Match, and live readings make every real ETag stale.
            let request = request
                .header(header::IF_MATCH, "*")
                .header(header::CONTENT_TYPE, "application/json");
            // The other half is for the other GPUs and for reading back.
            self.run(request.body(body), WRITE_TIMEOUT.min(remaining / 2))
        };
        result.map_err(convert_error)
    }

    fn run(
        &self,
        request: ureq::http::Result<Request<impl ureq::AsSendBody>>,
        timeout: Duration,
    ) -> Result<Response<Vec<u8>>, ureq::Error> {
        let request = self.agent.configure_request(request?);
        let request = request.timeout_global(Some(timeout)).build();
        let (parts, body) = self.agent.run(request)?.into_parts();
        let body = body.into_with_config().limit(MAX_RESPONSE_SIZE);
        Ok(Response::from_parts(parts, body.read_to_vec()?))
    }
}

/// For a full queue, and for a connection that the BMC closed.
fn get_retry_delay(result: &Result<Response<Vec<u8>>, BmcError>) -> Option<Duration> {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    match result {
        Ok(response) if matches!(response.status().as_u16(), 429 | 503) => {
            let header = response.headers().get(header::RETRY_AFTER);
            let seconds = header.and_then(|value| value.to_str().ok()?.parse().ok());
            let delay = seconds.map_or(DEFAULT_RETRY_DELAY, Duration::from_secs);
            Some(delay.min(MAX_RETRY_DELAY))
        }
        Err(BmcError::Unreachable(error)) => {
            let kinds = [
                BrokenPipe,
                ConnectionAborted,
                ConnectionReset,
                UnexpectedEof,
            ];
            kinds.contains(&error.kind()).then_some(DEFAULT_RETRY_DELAY)
        }
        _ => None,
    }
}

fn check_status(response: Response<Vec<u8>>) -> Result<Vec<u8>, BmcError> {
    let status = match response.status().as_u16() {
        200..=299 => return Ok(response.into_body()),
        status @ 300..=399 => return Err(BmcError::Redirect(status)),
        401 => return Err(BmcError::Unauthorized),
        403 => return Err(BmcError::Forbidden),
        status => status,
    };
    let error: ErrorBody = serde_json::from_slice(response.body()).unwrap_or_default();
    Err(match error.get_message_id() {
        "AsyncError" if error.has_argument(GPU_BUSY_CODE) => BmcError::GpuBusy,
        "AsyncError" if error.has_argument(GPU_TIMEOUT_CODE) => BmcError::GpuTimeout,
        message_id => BmcError::Status {
            status,
            message_id: message_id.to_owned(),
        },
    })
}

fn convert_error(error: ureq::Error) -> BmcError {
    match error {
        ureq::Error::Timeout(_) => BmcError::Timeout,
        ureq::Error::BodyExceedsLimit(limit) => BmcError::ResponseTooLarge(limit),
        ureq::Error::Protocol(_) | ureq::Error::LargeResponseHeader(..) => {
            BmcError::InvalidResponse("it is not HTTP/1.1")
        }
        error => {
            let error = error.into_io();
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(cause)) => match cause {
                    CertificateError::ApplicationVerificationFailure => BmcError::NotPinned,
                    cause => BmcError::Certificate(cause.clone()),
                },
                _ => BmcError::Unreachable(error),
            }
        }
    }
}
