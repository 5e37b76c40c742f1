//! `minnow serve`: an OpenAI-compatible HTTP server on loopback.
//!
//! The main thread runs the models ([`engine_loop`]), and a second one handles connections ([`http`]). They talk through
//! channels.

mod access;
mod engine_loop;
mod form;
mod http;
mod metrics;
mod models;
mod served_model;
mod transcription;
mod work_queue;

use std::{
    net::{Ipv4Addr, TcpListener},
    sync::mpsc,
    thread,
};

use minnow_engine::{Result, error};
use minnow_native::Progress;
use minnow_runtime::openai::{MAX_AUDIO_BODY, ModelList, default_max_body};
use serde_json::json;

use self::{access::AccessPolicy, http::HttpServer, served_model::ServedModel};
use crate::{args::Serve, terminal::print};

pub struct Server {
    listener: TcpListener,
    access: AccessPolicy,
    max_body: Option<usize>,
    models: Vec<ServedModel>,
}

impl Server {
    pub fn open(args: Serve, progress: Progress) -> Result<Self> {
        let access = AccessPolicy::new(args.api_key.as_deref(), args.cors.clone(), args.allow_host.clone())?;
        // Bound first, so that a port in use is reported before a long download.
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port)).map_err(|cause| {
            error!(Network, "cannot listen on port {}: {cause}; choose another with --port", args.port)
        })?;
        let models = models::open_all(&args, progress)?;
        let max_body = args.max_body.map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        Ok(Self { listener, access, max_body, models })
    }

    /// Returns only on a fatal error, such as a lost GPU.
    pub fn run(self, json: bool) -> Result<()> {
        let failed = |cause| error!(Network, "cannot serve: {cause}");
        let url = format!("http://{}/v1", self.listener.local_addr().map_err(failed)?);
        let (sender, jobs) = mpsc::channel();
        let names = Vec::from_iter(self.models.iter().map(|model| &model.name[..]));
        let line = if json {
            json!({ "url": url, "model": names.first(), "models": names }).to_string()
        } else {
            format!("Serving {} at {url}", names.join(", "))
        };
        let models = ModelList(self.models.iter().map(|model| (model.name.clone(), model.kind())).collect());
        let takes_images = self.models.iter().any(ServedModel::takes_images);
        let http = HttpServer {
            jobs: sender,
            access: self.access,
            max_body: self.max_body.unwrap_or(default_max_body(takes_images)),
            max_audio_body: self.max_body.unwrap_or(MAX_AUDIO_BODY),
            models,
        };
        let connections = thread::spawn(move || http.listen(self.listener));
        print(&format!("{line}\n"))?;
        engine_loop::run(self.models, &jobs)?;
        connections.join().map_err(|_| error!(Internal, "the server's thread failed"))?.map_err(failed)
    }
}
