//! The models' thread. It steps the busy models in turn, so that each has every core for its step. Between steps it
//! accepts new requests from the HTTP thread.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use hyper::body::Bytes;
use minnow_engine::{Error, Result};
use minnow_runtime::openai::Endpoint;
use serde_json::Value;
use tokio::sync::{mpsc::UnboundedReceiver, oneshot};

use super::{metrics, served_model::ServedModel};

/// How often idle models check whether a grammar, a picture or a window of audio is ready.
const PREPARATION_POLL: Duration = Duration::from_millis(1);

/// A few at a time, so that a flood of jobs cannot stall the replies that are under way.
const JOBS_PER_STEP: usize = 16;

pub enum Task {
    Metrics,
    /// `model` is an index into the server's models.
    Request {
        model: usize,
        endpoint: Endpoint,
        /// For audio, the form's text fields.
        body: Value,
        /// Empty, except for audio.
        file: Bytes,
    },
}

/// The answer to the HTTP thread.
pub enum Output {
    Json(Value),
    Text {
        content_type: &'static str,
        text: String,
    },
    /// Server-sent events. The response ends when the channel closes.
    Stream(UnboundedReceiver<String>),
    Failed(Error),
}

/// A request from the HTTP thread.
pub struct Job {
    pub task: Task,
    /// Closed when the client disconnects.
    pub client: oneshot::Sender<Output>,
}

fn accept(models: &mut [ServedModel], Job { task, client }: Job) {
    match task {
        Task::Metrics => {
            drop(client.send(Output::Text {
                content_type: "text/plain; version=0.0.4",
                text: metrics::render(models),
            }))
        }
        Task::Request { model, endpoint, body, file } => models[model].accept(endpoint, &body, file, client),
    }
}

/// Returns when no more jobs can come, or the GPU is lost.
pub fn run(mut models: Vec<ServedModel>, jobs: &Receiver<Job>) -> Result<()> {
    loop {
        if models.iter().all(ServedModel::is_idle) {
            let is_preparing = models.iter().any(ServedModel::is_preparing);
            match jobs.recv_timeout(if is_preparing { PREPARATION_POLL } else { Duration::MAX }) {
                Ok(job) => accept(&mut models, job),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
        models.iter_mut().for_each(ServedModel::cancel_abandoned);
        jobs.try_iter().take(JOBS_PER_STEP).for_each(|job| accept(&mut models, job));
        models.iter_mut().try_for_each(ServedModel::step)?;
    }
}
