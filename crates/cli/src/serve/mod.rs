//! `minnow serve`: OpenAI's HTTP interface on loopback. One thread runs the model, and another the connections.

mod compiling;
mod guard;
mod http;
mod jobs;
mod metrics;

use std::{
    net::{Ipv4Addr, TcpListener},
    sync::mpsc,
    thread,
};

use minnow_engine::{Result, error};
use minnow_runtime::urls::without_secrets;
use minnow_toolkit::Progress;
use serde_json::json;

use self::{guard::Guard, http::Front, jobs::Jobs};
use crate::{args::Serve, run::open_model, terminal::print};

pub struct Server {
    listener: TcpListener,
    guard: Guard,
    max_body: usize,
    jobs: Jobs,
}

impl Server {
    pub fn open(args: Serve, progress: Progress) -> Result<Self> {
        let guard = Guard::new(args.api_key.as_deref(), args.cors)?;
        // Before a download that may be long.
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port)).map_err(|cause| {
            error!(Network, "cannot listen on port {}: {cause}; choose another with --port", args.port)
        })?;
        let model = open_model(&args.model, &args.setup, Some(args.max_concurrent), &args.adapter, progress)?;
        // A folder's name or a URL's query is not the clients' business.
        let path = &without_secrets(&args.model.name)[..];
        let name =
            if path.starts_with("hf:") { path } else { path.rsplit(['/', '\\']).next().unwrap_or(path) };
        let jobs = Jobs::new(model, name.trim_end_matches(".gguf").into());
        Ok(Self { listener, guard, max_body: usize::try_from(args.max_body).unwrap_or(usize::MAX), jobs })
    }

    /// Returns only if it can serve no more.
    pub fn run(self, json: bool) -> Result<()> {
        let failed = |cause| error!(Network, "cannot serve: {cause}");
        let url = format!("http://{}/v1", self.listener.local_addr().map_err(failed)?);
        let (sender, orders) = mpsc::channel();
        let name = self.jobs.name.clone();
        let line = if json {
            json!({ "url": url, "model": name }).to_string()
        } else {
            format!("Serving {name} at {url}")
        };
        let front = Front { orders: sender, guard: self.guard, max_body: self.max_body, name };
        let connections = thread::spawn(move || front.listen(self.listener));
        print(&format!("{line}\n"))?;
        self.jobs.run(&orders)?;
        connections.join().map_err(|_| error!(Internal, "the server's thread failed"))?.map_err(failed)
    }
}
