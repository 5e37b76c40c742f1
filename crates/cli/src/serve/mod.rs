//! `minnow serve`: an OpenAI-compatible HTTP server on loopback.
//!
//! The main thread runs the model ([`engine_loop`]), and a second one handles connections ([`http`]). They talk through
//! channels.

mod access;
mod engine_loop;
mod grammar_queue;
mod http;
mod metrics;

use std::{
    net::{Ipv4Addr, TcpListener},
    sync::mpsc,
    thread,
};

use minnow_engine::{Result, error};
use minnow_native::Progress;
use minnow_runtime::urls::without_secrets;
use serde_json::json;

use self::{access::AccessPolicy, engine_loop::EngineLoop, http::HttpServer};
use crate::{args::Serve, load::open_model, terminal::print};

pub struct Server {
    listener: TcpListener,
    access: AccessPolicy,
    max_body: usize,
    engine: EngineLoop,
}

impl Server {
    pub fn open(args: Serve, progress: Progress) -> Result<Self> {
        let access = AccessPolicy::new(args.api_key.as_deref(), args.cors)?;
        // Bound first, so that a port in use is reported before a long download.
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port)).map_err(|cause| {
            error!(Network, "cannot listen on port {}: {cause}; choose another with --port", args.port)
        })?;
        let model = open_model(&args.model, &args.load, Some(args.max_concurrent), &args.adapter, progress)?;
        // Clients see only the file's name, with no folder or URL query.
        let path = &without_secrets(&args.model.name)[..];
        let name =
            if path.starts_with("hf:") { path } else { path.rsplit(['/', '\\']).next().unwrap_or(path) };
        let engine = EngineLoop::new(model, name.trim_end_matches(".gguf").into());
        Ok(Self { listener, access, max_body: usize::try_from(args.max_body).unwrap_or(usize::MAX), engine })
    }

    /// Returns only on a fatal error, such as a lost GPU.
    pub fn run(self, json: bool) -> Result<()> {
        let failed = |cause| error!(Network, "cannot serve: {cause}");
        let url = format!("http://{}/v1", self.listener.local_addr().map_err(failed)?);
        let (sender, jobs) = mpsc::channel();
        let name = self.engine.name.clone();
        let line = if json {
            json!({ "url": url, "model": name }).to_string()
        } else {
            format!("Serving {name} at {url}")
        };
        let http = HttpServer { jobs: sender, access: self.access, max_body: self.max_body, name };
        let connections = thread::spawn(move || http.listen(self.listener));
        print(&format!("{line}\n"))?;
        self.engine.run(&jobs)?;
        connections.join().map_err(|_| error!(Internal, "the server's thread failed"))?.map_err(failed)
    }
}
