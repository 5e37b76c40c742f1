//! The connections' side of the server. When a client leaves, its receiver is dropped, and that cancels its order.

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
    guard::Guard,
    jobs::{Answer, Order, Task},
};

/// For a request's body. Hyper gives its head as long.
const PATIENCE: Duration = Duration::from_secs(30);

type Reply = Response<Either<Full<Bytes>, Events>>;

struct Events(UnboundedReceiver<Answer>);

impl Body for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let event = |answer| {
            let data = match answer {
                Answer::Chunk(chunk) => chunk.to_string(),
                Answer::Failed(error) => Refusal::from(error).body().to_string(),
                _ => "[DONE]".into(),
            };
            Ok(Frame::data(format!("data: {data}\n\n").into()))
        };
        self.0.poll_recv(context).map(|answer| answer.map(event))
    }
}

/// A status, a code and a message.
struct Refusal(StatusCode, &'static str, String);

impl From<Error> for Refusal {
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
        Self(status, if code == ContextOverflow { "context_length_exceeded" } else { code.as_str() }, message)
    }
}

impl Refusal {
    fn body(&self) -> Value {
        let kind = if self.0.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({ "error": { "message": self.2, "type": kind, "param": null, "code": self.1 } })
    }

    fn into_reply(self) -> Reply {
        let mut reply = json_reply(&self.body());
        *reply.status_mut() = self.0;
        reply
    }
}

fn reply(kind: &'static str, body: Either<Full<Bytes>, Events>) -> Reply {
    let mut reply = Response::new(body);
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    reply.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    reply
}

fn json_reply(value: &Value) -> Reply {
    reply("application/json", Either::Left(value.to_string().into()))
}

pub struct Front {
    pub orders: Sender<Order>,
    pub guard: Guard,
    pub max_body: usize,
    pub name: String,
}

impl Front {
    pub fn listen(self, listener: TcpListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let front = Arc::new(self);
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            loop {
                let Ok((stream, _)) = listener.accept().await else {
                    // Out of files, most likely, until some connections end.
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                drop(stream.set_nodelay(true));
                let front = Arc::clone(&front);
                let service = service_fn(move |request| Arc::clone(&front).answer(request));
                let connection = http1::Builder::new()
                    .timer(TokioTimer::new())
                    .serve_connection(TokioIo::new(stream), service);
                tokio::spawn(connection);
            }
        })
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Reply, Infallible> {
        let origin = match self.guard.admit(request.headers()) {
            Ok(origin) => origin,
            Err(why) => return Ok(Refusal(StatusCode::FORBIDDEN, "forbidden", why.into()).into_reply()),
        };
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let mut reply = self.route(request).await.unwrap_or_else(Refusal::into_reply);
        let headers = reply.headers_mut();
        headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
        headers.extend(asked.map(|asked| (header::ACCESS_CONTROL_ALLOW_HEADERS, asked)));
        Ok(reply)
    }

    async fn route(&self, request: Request<Incoming>) -> Result<Reply, Refusal> {
        let model = || json!({ "id": self.name, "object": "model", "created": 0, "owned_by": "minnow" });
        let task = match (request.method(), request.uri().path()) {
            // A browser asks this before it sends any key.
            (&Method::OPTIONS, _) => return Ok(json_reply(&json!({}))),
            (&Method::GET, "/health") => return Ok(json_reply(&json!({ "status": "ok" }))),
            _ if !self.guard.has_key(request.headers()) => {
                let message = "send the server's API key as Authorization: Bearer KEY";
                return Err(Refusal(StatusCode::UNAUTHORIZED, "invalid_api_key", message.into()));
            }
            (&Method::GET, "/v1/models") => {
                return Ok(json_reply(&json!({ "object": "list", "data": [model()] })));
            }
            (&Method::GET, path) if path.starts_with("/v1/models/") => return Ok(json_reply(&model())),
            (&Method::GET, "/metrics") => Task::Metrics,
            (&Method::POST, "/v1/chat/completions") => Task::Chat,
            (&Method::POST, "/v1/completions") => Task::Complete,
            (&Method::POST, "/v1/embeddings") => Task::Embed,
            (method, path) => {
                let routes = "POST /v1/chat/completions, /v1/completions and /v1/embeddings; GET /v1/models, /health and /metrics";
                let message = format!("there is no {method} {path}; the routes are {routes}");
                return Err(Refusal(StatusCode::NOT_FOUND, "not_found", message));
            }
        };
        let body = if task == Task::Metrics { Value::Null } else { self.read(request.into_body()).await? };
        let (client, mut answers) = unbounded_channel();
        drop(self.orders.send(Order { task, body, client }));
        match answers.recv().await {
            Some(Answer::Whole(value)) => Ok(json_reply(&value)),
            Some(Answer::Metrics(text)) => Ok(reply("text/plain; version=0.0.4", Either::Left(text.into()))),
            Some(Answer::Streaming) => Ok(reply("text/event-stream", Either::Right(Events(answers)))),
            Some(Answer::Failed(error)) => Err(error.into()),
            _ => Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, "internal", "the model has stopped".into())),
        }
    }

    async fn read(&self, mut body: Incoming) -> Result<Value, Refusal> {
        let bad = |status, message| Refusal(status, ErrorCode::InvalidArgument.as_str(), message);
        let bytes = match timeout(PATIENCE, Limited::new(&mut body, self.max_body).collect()).await {
            Ok(Ok(collected)) => collected.to_bytes(),
            Ok(Err(cause)) if cause.is::<LengthLimitError>() => {
                // A client that is still sending would otherwise get a reset in place of the reason.
                drop(timeout(PATIENCE, async { while let Some(Ok(_)) = body.frame().await {} }).await);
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
