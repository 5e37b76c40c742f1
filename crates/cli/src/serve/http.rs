//! The HTTP thread: accepts connections, routes requests, and sends responses as JSON or server-sent events. When a
//! client disconnects, hyper drops the receiver of its outputs, and the engine loop then cancels its request.
//!
//! It uses hyper without axum. The timeout on headers needs our own accept loop, and draining an oversized body needs
//! our own reader, and the routes are the runtime's, which would leave axum nothing to do.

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
    Request, Response, StatusCode,
    body::{Body, Bytes, Frame, Incoming},
    header::{self, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use minnow_engine::ErrorCode;
use minnow_runtime::openai::{ApiError, Endpoint, ModelList, Route, parse_body};
use serde_json::Value;
use tokio::{
    sync::{mpsc::UnboundedReceiver, oneshot},
    time::{sleep, timeout},
};

use super::{
    access::AccessPolicy,
    engine_loop::{Job, Output, Task},
    form,
};

/// How long a request's body may take to arrive. Hyper allows the same for its headers.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

type HttpResponse = Response<Either<Full<Bytes>, EventStream>>;

/// A response body of server-sent events.
struct EventStream(UnboundedReceiver<String>);

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(context).map(|text| text.map(|text| Ok(Frame::data(text.into()))))
    }
}

fn error_response(error: ApiError) -> HttpResponse {
    let mut response = json_response(&error.body());
    *response.status_mut() = StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response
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
    pub max_audio_body: usize,
    pub models: ModelList,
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
            Err(why) => return Ok(error_response(ApiError::new(403, "forbidden", why))),
        };
        let requested_headers = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let mut response = self.route(request).await.unwrap_or_else(error_response);
        let headers = response.headers_mut();
        headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
        headers.extend(requested_headers.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
        Ok(response)
    }

    async fn route(&self, request: Request<Incoming>) -> Result<HttpResponse, ApiError> {
        let (method, path) = (request.method().as_str(), request.uri().path());
        // A CORS preflight never has the API key.
        let is_public = matches!((method, path), ("OPTIONS", _) | ("GET", "/health"));
        if !is_public && !self.access.is_authorized(request.headers()) {
            let message = "send the server's API key as Authorization: Bearer KEY";
            return Err(ApiError::new(401, "invalid_api_key", message));
        }
        let task = match (method, path) {
            ("GET", "/metrics") => Task::Metrics,
            _ => match Route::find(method, path, &self.models)? {
                Route::Answered(value) => return Ok(json_response(&value)),
                Route::Endpoint(endpoint) => {
                    let (file, body) = self.read_request(endpoint, request).await?;
                    Task::Request { model: self.models.choose(endpoint, &body)?, endpoint, body, file }
                }
            },
        };
        let (client, output) = oneshot::channel();
        drop(self.jobs.send(Job { task, client }));
        match output.await {
            Ok(Output::Json(value)) => Ok(json_response(&value)),
            Ok(Output::Text { content_type, text }) => Ok(response(content_type, Either::Left(text.into()))),
            Ok(Output::Stream(events)) => {
                Ok(response("text/event-stream", Either::Right(EventStream(events))))
            }
            Ok(Output::Failed(error)) => Err(error.into()),
            Err(_) => Err(ApiError::new(503, ErrorCode::Internal.as_str(), "the model has stopped")),
        }
    }

    /// A request's audio file, which most have not, and its fields.
    async fn read_request(
        &self,
        endpoint: Endpoint,
        request: Request<Incoming>,
    ) -> Result<(Bytes, Value), ApiError> {
        let (head, body) = request.into_parts();
        if !matches!(endpoint, Endpoint::Speech(_)) {
            return Ok((Bytes::new(), parse_body(&read_body(body, self.max_body).await?)?));
        }
        let content_type = head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let body = read_body(body, self.max_audio_body).await?;
        Ok(form::parse(content_type.unwrap_or_default(), body).await?)
    }
}

async fn read_body(mut body: Incoming, max_bytes: usize) -> Result<Bytes, ApiError> {
    match timeout(BODY_TIMEOUT, Limited::new(&mut body, max_bytes).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(cause)) if cause.is::<LengthLimitError>() => {
            // A client that is still sending would get a TCP reset in place of the 413, so the rest is drained.
            drop(timeout(BODY_TIMEOUT, async { while let Some(Ok(_)) = body.frame().await {} }).await);
            let mut error = ApiError::body_too_large(max_bytes);
            error.message += "; the server's --max-body raises that";
            Err(error)
        }
        _ => Err(ApiError::new(408, ErrorCode::InvalidArgument.as_str(), "the body did not arrive whole")),
    }
}
