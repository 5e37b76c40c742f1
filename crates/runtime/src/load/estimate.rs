//! `inspect`: what a load would do, worked out from the headers by the code that loads.

use std::rc::Rc;

use minnow_engine::{Error, Result, error, gguf::Header, plan::Plan, spec::ModelSpec};

use super::{loader::describe, placement::Placer, projector};
use crate::{Devices, GpuFactory, Host, LoadOptions, Placement};

pub struct Estimate {
    pub architecture: &'static str,
    /// The longest context that the model allows.
    pub max_context_length: usize,
    /// The bytes of one position's keys and values, in the layers with no sliding window.
    pub cache_bytes_per_token: u64,
    /// The first placement that a load would try. If there is a `problem`, it is the one that was asked for.
    pub placement: Placement,
    /// The load's error, if the model does not fit.
    pub problem: Option<Error>,
    spec: Rc<ModelSpec>,
}

fn runs_nothing<T>() -> Result<T> {
    Err(error!(Internal, "an estimate runs nothing"))
}

impl Estimate {
    /// Fails as a load would, unless that is for lack of memory. It counts no adapters, and is for a host that
    /// has a [`row_reader`](Host::row_reader).
    pub fn new(
        header: &Header,
        options: &LoadOptions,
        device_bytes: Option<u64>,
        has_gpu: bool,
    ) -> Result<Self> {
        let (spec, _) = describe(header, Vec::new(), options, false)?;
        let (architecture, max_context_length) = (spec.architecture, spec.context_length);
        let cache_bytes_per_token = Plan::new(&spec).cache_bytes_per_token(false);
        let mut devices = Devices::cpu_only(Box::new(|_| runs_nothing()));
        if has_gpu {
            devices.gpu = Ok(Box::new(|_| runs_nothing()) as GpuFactory);
        }
        let host = Host {
            memory_bytes: device_bytes,
            row_reader: Some(Box::new(|_| runs_nothing())),
            has_projector: false,
        };
        let placer = Placer::new(devices, host, options.clone(), Rc::clone(&spec), None)?;
        let (placement, problem) = match placer.choose() {
            Ok(placement) => (placement, None),
            Err(error) => (placer.wanted(), Some(error)),
        };
        Ok(Self { architecture, max_context_length, cache_bytes_per_token, placement, problem, spec })
    }

    /// The memory that a projector would add, and the load's error if it does not fit. It fails as that load would.
    pub fn projector(&self, header: &Header, options: &LoadOptions) -> Result<(u64, Option<Error>)> {
        projector::estimate(header, &self.spec, &self.placement, options)
    }
}
