//! Background compilation outside a browser: a thread for each shader.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    task::{Poll, Waker},
    thread::{self, JoinHandle},
    time::Duration,
};

use minnow_engine::{Result, backend::block_on, error};
use minnow_shaders::Shader;

use super::{Parts, Pipeline};
use crate::readback::{ALL_ERRORS, poll_errors, with_error_scopes};

/// A native caller polls in a loop, so a poll waits a little. Its caller still sees a deadline pass.
const WAIT: Duration = Duration::from_millis(5);

pub struct Compilation {
    thread: Option<JoinHandle<()>>,
    result: Receiver<Result<Pipeline>>,
}

impl Compilation {
    pub fn start(device: &wgpu::Device, name: &str, shader: &Shader) -> Self {
        let device = device.clone();
        let name = name.to_owned();
        let shader = shader.clone();
        let (sender, result) = mpsc::channel();
        let compile = move || {
            let (pipeline, mut errors) = with_error_scopes(&device, &ALL_ERRORS, || {
                Parts::new(&device, &name, &shader).create_pipeline()
            });
            drop(sender.send(block_on(|waker| poll_errors(&mut errors, waker)).map(|()| pipeline)));
        };
        // Drivers' compilers recurse deeply, and expect a main thread's stack.
        Self { thread: thread::Builder::new().stack_size(16 << 20).spawn(compile).ok(), result }
    }

    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<Pipeline>> {
        match self.result.recv_timeout(WAIT) {
            Ok(result) => Poll::Ready(result),
            Err(RecvTimeoutError::Disconnected) => {
                Poll::Ready(Err(error!(Internal, "a shader's compiler stopped")))
            }
            Err(RecvTimeoutError::Timeout) => {
                waker.wake_by_ref();
                Poll::Pending
            }
        }
    }
}

impl Drop for Compilation {
    /// A thread that is still inside the driver when the process exits can crash it.
    fn drop(&mut self) {
        drop(self.thread.take().map(JoinHandle::join));
    }
}
