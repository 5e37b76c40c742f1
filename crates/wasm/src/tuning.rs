//! The bindings for tuning the GPU before a load.

use std::{sync::Arc, task::Poll};

use minnow_engine::{gguf::merge_shards, plan::Plan};
use minnow_runtime::tuning::{Autotune, CpuAccess, Record, TUNING_BUDGET_MS, plan_to_tune};
use serde_json::json;
use wasm_bindgen::prelude::*;

use crate::{
    Thrown,
    engine::{WakeFlag, clock},
    gpu,
    loader::{Options, cpu_factory},
    model_files::Headers,
};

/// The plan of a model that is to be tuned.
#[wasm_bindgen]
pub struct TunedPlan(Plan);

#[wasm_bindgen]
impl TunedPlan {
    #[wasm_bindgen(constructor)]
    pub fn new(headers: Headers, options: &Options) -> Result<Self, Thrown> {
        Ok(Self(plan_to_tune(&merge_shards(headers.done)?, &options.0)?))
    }
}

#[wasm_bindgen]
pub struct Tuning {
    autotune: Autotune,
    woken: Arc<WakeFlag>,
}

#[wasm_bindgen]
impl Tuning {
    /// `stored` is the record of earlier loads, which counts only if it has this `identity`.
    #[wasm_bindgen(constructor)]
    pub fn new(
        plan: &TunedPlan,
        options: &Options,
        threads: usize,
        device: &gpu::Device,
        stored: &str,
        identity: &str,
    ) -> Result<Self, Thrown> {
        let cpu = CpuAccess { make: cpu_factory(threads), threads, clock };
        let record = Record::read(stored, identity);
        let autotune = Autotune::new(plan.0.clone(), &options.0, record, TUNING_BUDGET_MS, cpu, |job| {
            gpu::start_tuner(device, &job)
        })?;
        Ok(Self { autotune, woken: Arc::default() })
    }

    /// Says that the load now waits for it. Returns the most milliseconds until it should be polled again.
    pub fn hurry(&mut self) -> f64 {
        self.autotune.hurry();
        TUNING_BUDGET_MS
    }

    /// Does a short piece of work. Returns JSON once it has finished.
    pub fn poll(&mut self) -> Result<Option<String>, Thrown> {
        let Poll::Ready(outcome) = self.autotune.poll(&Arc::clone(&self.woken).into())? else {
            return Ok(None);
        };
        let outcome = json!({
            "record": outcome.has_changed.then(|| outcome.record.to_json().to_string()),
            "report": outcome.report,
            "cpuReason": outcome.cpu_reason,
            "isDeviceLost": outcome.is_device_lost,
        });
        Ok(Some(outcome.to_string()))
    }

    /// Whether the last poll ended in a wait for the GPU.
    #[wasm_bindgen(js_name = isWaiting)]
    pub fn is_waiting(&self) -> bool {
        !self.woken.take()
    }
}
