//! The HTTP thread: accepts connections, routes requests, and sends responses as JSON or server-sent events. When a
//! client disconnects, hyper drops the receiver of its outputs, and the engine loop then cancels its request.
//!
//! It uses hyper without axum. The timeout on headers needs our own accept loop, and draining an oversized body needs
//! our own reader, which would leave axum only the `match` in `route`.

use std::{
    convert::Infallible,
    io,
    net::TcpListener,
    pin::Pin,
    sync::{Arc, mpsc::Sender},
    task::{Context, Poll},
    time::Duration,
};

use http_body_util::{BodyExt, Either, Full, LengthLimitError, Limited};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Body, Bytes, Frame, Incoming},
    header::{self, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use minnow_engine::{Error, ErrorCode};
use serde_json::{Value, json};
use tokio::{
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    time::{sleep, timeout},
};

use super::{
    access::AccessPolicy,
    engine_loop::{Endpoint, Job, JobOutput},
};

/// How long a request's body may take to arrive. Hyper allows the same for its headers.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

type HttpResponse = Response<Either<Full<Bytes>, EventStream>>;

/// A response body of server-sent events.
struct EventStream(UnboundedReceiver<JobOutput>);

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let event = |output| {
            let data = match output {
                JobOutput::Chunk(chunk) => chunk.to_string(),
                JobOutput::Failed(error) => ApiError::from(error).body().to_string(),
                _ => "[DONE]".into(),
            };
            Ok(Frame::data(format!("data: {data}\n\n").into()))
        };
        self.0.poll_recv(context).map(|output| output.map(event))
    }
}

/// An error response, in OpenAI's shape.
struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl From<Error> for ApiError {
    fn from(Error { code, message }: Error) -> Self {
        use ErrorCode::*;
        let status = match code {
            InvalidArgument | Schema | Template | ContextOverflow | UnsupportedModel => {
                StatusCode::BAD_REQUEST
            }
            Busy => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        // Clients act on OpenAI's name for this one.
        Self::new(
            status,
            if code == ContextOverflow { "context_length_exceeded" } else { code.as_str() },
            message,
        )
    }
}

impl ApiError {
    fn new(status: StatusCode, code: &'static str, message: String) -> Self {
        Self { status, code, message }
    }

    fn body(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({ "error": { "message": self.message, "type": kind, "param": null, "code": self.code } })
    }

    fn into_response(self) -> HttpResponse {
        let mut response = json_response(&self.body());
        *response.status_mut() = self.status;
        response
    }
}

fn response(content_type: &'static str, body: Either<Full<Bytes>, EventStream>) -> HttpResponse {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn json_response(value: &Value) -> HttpResponse {
    response("application/json", Either::Left(value.to_string().into()))
}

pub struct HttpServer {
    pub jobs: Sender<Job>,
    pub access: AccessPolicy,
    pub max_body: usize,
    pub name: String,
}

impl HttpServer {
    pub fn listen(self, listener: TcpListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let server = Arc::new(self);
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            loop {
                let Ok((stream, _)) = listener.accept().await else {
                    // Most likely out of file descriptors, until some connections close.
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                drop(stream.set_nodelay(true));
                let server = Arc::clone(&server);
                let service = service_fn(move |request| Arc::clone(&server).handle(request));
                let connection = http1::Builder::new()
                    .timer(TokioTimer::new())
                    .serve_connection(TokioIo::new(stream), service);
                tokio::spawn(connection);
            }
        })
    }

    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Result<HttpResponse, Infallible> {
        let origin = match self.access.check_host_and_origin(request.headers()) {
            Ok(origin) => origin,
            Err(why) => {
                return Ok(ApiError::new(StatusCode::FORBIDDEN, "forbidden", why.into()).into_response());
            }
        };
        let requested_headers = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let mut response = self.route(request).await.unwrap_or_else(ApiError::into_response);
        let headers = response.headers_mut();
        headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
        headers.extend(requested_headers.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
        Ok(response)
    }

    async fn route(&self, request: Request<Incoming>) -> Result<HttpResponse, ApiError> {
        let model = || json!({ "id": self.name, "object": "model", "created": 0, "owned_by": "minnow" });
        let endpoint = match (request.method(), request.uri().path()) {
            // A CORS preflight never has the API key.
            (&Method::OPTIONS, _) => return Ok(json_response(&json!({}))),
            (&Method::GET, "/health") => return Ok(json_response(&json!({ "status": "ok" }))),
            _ if !self.access.is_authorized(request.headers()) => {
                let message = "send the server's API key as Authorization: Bearer KEY";
                return Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message.into()));
            }
            (&Method::GET, "/v1/models") => {
                return Ok(json_response(&json!({ "object": "list", "data": [model()] })));
            }
            (&Method::GET, path) if path.starts_with("/v1/models/") => return Ok(json_response(&model())),
            (&Method::GET, "/metrics") => Endpoint::Metrics,
            (&Method::POST, "/v1/chat/completions") => Endpoint::ChatCompletions,
            (&Method::POST, "/v1/completions") => Endpoint::Completions,
            (&Method::POST, "/v1/embeddings") => Endpoint::Embeddings,
            (method, path) => {
                let routes = "POST /v1/chat/completions, /v1/completions and /v1/embeddings; GET /v1/models, /health and /metrics";
                let message = format!("there is no {method} {path}; the routes are {routes}");
                return Err(ApiError::new(StatusCode::NOT_FOUND, "not_found", message));
            }
        };
        let body = if endpoint == Endpoint::Metrics {
            Value::Null
        } else {
            self.read_json(request.into_body()).await?
        };
        let (client, mut outputs) = unbounded_channel();
        drop(self.jobs.send(Job { endpoint, body, client }));
        match outputs.recv().await {
            Some(JobOutput::Json(value)) => Ok(json_response(&value)),
            Some(JobOutput::Metrics(text)) => {
                Ok(response("text/plain; version=0.0.4", Either::Left(text.into())))
            }
            Some(JobOutput::StreamStart) => {
                Ok(response("text/event-stream", Either::Right(EventStream(outputs))))
            }
            Some(JobOutput::Failed(error)) => Err(error.into()),
            _ => Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "internal",
                "the model has stopped".into(),
            )),
        }
    }

    async fn read_json(&self, mut body: Incoming) -> Result<Value, ApiError> {
        let bad = |status, message| ApiError::new(status, ErrorCode::InvalidArgument.as_str(), message);
        let bytes = match timeout(BODY_TIMEOUT, Limited::new(&mut body, self.max_body).collect()).await {
            Ok(Ok(collected)) => collected.to_bytes(),
            Ok(Err(cause)) if cause.is::<LengthLimitError>() => {
                // A client that is still sending would get a TCP reset in place of the 413, so the rest is drained.
                drop(timeout(BODY_TIMEOUT, async { while let Some(Ok(_)) = body.frame().await {} }).await);
                let message =
                    format!("the body is over {} bytes; the server's --max-body raises that", self.max_body);
                return Err(bad(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            _ => return Err(bad(StatusCode::REQUEST_TIMEOUT, "the body did not arrive whole".into())),
        };
        serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes))
            .map_err(|cause| bad(StatusCode::BAD_REQUEST, format!("the body is not JSON: {cause}")))
    }
}
