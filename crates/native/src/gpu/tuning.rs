//! Tunes the GPU before a load, and keeps the results in the cache folder. Also behind `minnow tune` and
//! `minnow shaders`.

use std::{fs, path::Path};

use minnow_cpu::Pool;
use minnow_engine::{Result, backend::block_on, ensure, error, gguf::Header};
use minnow_gpu::{Device, Tuner, shader_sources};
use minnow_runtime::{
    BackendChoice, GpuFactory, LoadOptions,
    tuning::{Autotune, CpuAccess, Record, TUNING_BUDGET_MS, TuningOutcome, plan_to_tune},
};
use serde_json::{Value, json};

use super::{gpu_factory, open_device};
use crate::{
    devices::{cpu_factory, thread_count},
    download::cache_path,
    files::{io_error, write_atomically},
    system::now_ms,
};

/// Each lost device rules one candidate out. After this many, the GPU is given up.
const MAX_DEVICE_LOSSES: u32 = 3;

/// Opens the GPU and tunes it for a model. With `is_exhaustive`, earlier results are ignored and there is no budget.
fn tune_device(
    header: &Header,
    options: &LoadOptions,
    pool: &Pool,
    is_exhaustive: bool,
) -> Result<(Device, TuningOutcome)> {
    let plan = plan_to_tune(header, options)?;
    let mut known = None;
    for losses in 0..MAX_DEVICE_LOSSES {
        let device = open_device(options.allows_software_gpu() || is_exhaustive)?.after_losses(losses);
        // Without a cache folder, every load is tuned.
        let path = cache_path("tuning-v1", &device.name()).ok();
        let text = path.as_ref().and_then(|path| fs::read_to_string(path).ok());
        let stored = Record::read(&text.unwrap_or_default(), &device.identity());
        let record = known.take().unwrap_or_else(|| match is_exhaustive {
            true => Record::read("", &device.identity()),
            false => stored.clone(),
        });
        let cpu = CpuAccess { make: cpu_factory(pool.clone()), threads: pool.threads(), clock: now_ms };
        let budget_ms = if is_exhaustive { f64::INFINITY } else { TUNING_BUDGET_MS };
        let mut autotune = Autotune::new(plan.clone(), options, record, budget_ms, cpu, |job| {
            Ok(Box::new(Tuner::start(&device, job, now_ms)))
        })?;
        autotune.hurry();
        let outcome = block_on(|waker| autotune.poll(waker))?;
        if let Some(path) = path.filter(|_| outcome.has_changed) {
            drop(write_atomically(&path, stored.updated(&outcome.record).to_json().to_string().as_bytes()));
        }
        if !outcome.is_device_lost {
            return Ok((device, outcome));
        }
        known = Some(outcome.record);
    }
    Err(error!(BackendUnavailable, "the GPU device is lost again and again"))
}

/// The GPU, tuned for a model. The error says why the model should not run on it.
pub fn open(header: &Header, options: &LoadOptions, pool: &Pool) -> Result<GpuFactory> {
    let (device, outcome) = tune_device(header, options, pool, false)?;
    outcome
        .cpu_reason
        .map_or_else(|| Ok(gpu_factory(device)), |reason| Err(error!(BackendUnavailable, "{reason}")))
}

/// Checks and times every candidate, and stores the results for later loads.
pub fn tune(header: &Header) -> Result<Value> {
    let options = LoadOptions { backend: BackendChoice::Auto, ..LoadOptions::default() };
    let (device, outcome) = tune_device(header, &options, &Pool::spawn(thread_count(&options)), true)?;
    let mut report = outcome.report;
    report["version"] = 1.into();
    report["adapter"] = device.name().into();
    report["isSoftware"] = device.is_software().into();
    report["features"] = device.features.describe().into();
    Ok(report)
}

/// Writes each candidate's WGSL to a file in `folder`.
pub fn write_shaders(header: &Header, folder: &Path) -> Result<Value> {
    let sources = shader_sources(&plan_to_tune(header, &LoadOptions::default())?)?;
    ensure!(!folder.is_file(), InvalidArgument, "{} is a file; name a folder", folder.display());
    fs::create_dir_all(folder).map_err(io_error("create", folder))?;
    let mut names: Vec<String> = Vec::new();
    for (name, text) in sources {
        let stem = name.to_ascii_lowercase().replace(", ", "-").replace(' ', "-");
        // One kernel may have a shader for each tensor type or head size.
        let numbered = (1..)
            .map(|number| if number == 1 { format!("{stem}.wgsl") } else { format!("{stem}-{number}.wgsl") });
        let name = numbered.into_iter().find(|name| !names.contains(name)).unwrap_or_default();
        write_atomically(&folder.join(&name), text.as_bytes())?;
        names.push(name);
    }
    Ok(json!({ "folder": folder.to_string_lossy(), "files": names }))
}
