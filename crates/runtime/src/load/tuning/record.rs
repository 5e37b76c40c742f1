//! The stored results of tuning on one adapter, as JSON. Everything in it can be measured again, so a record that
//! is damaged, or that another build or driver wrote, counts as empty.

use minnow_engine::tuning::{KernelTuning, Outcome, Speed, Trial};
use serde_json::{Value, json};

const VERSION: u64 = 1;

/// The outcomes that have no time, by their stored names.
const UNTIMED: [(&str, Outcome); 4] = [
    ("skipped", Outcome::Skipped),
    ("wrong", Outcome::Wrong),
    ("refused", Outcome::Refused),
    ("lost-device", Outcome::LostDevice),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// The adapter, its driver or browser, and the build of the shaders.
    pub identity: String,
    pub readback_ms: f64,
    pub kernels: Vec<KernelTuning>,
    /// Keyed by a model's matrices and the number of threads.
    pub cpu_speeds: Vec<(String, Speed)>,
}

pub fn kernel_to_json(KernelTuning { kernel, shape, trials, .. }: &KernelTuning) -> Value {
    let trial = |Trial { candidate, lanes, outcome }: &Trial| {
        let name = UNTIMED.iter().find(|(_, known)| known == outcome).map_or("ok", |(name, _)| name);
        let mut trial = json!({ "name": candidate, "check": name });
        if *lanes > 0 {
            trial["lanes"] = (*lanes).into();
        }
        outcome.ms().inspect(|&ms| trial["ms"] = ms.into());
        trial
    };
    json!({ "kernel": kernel, "shape": shape, "candidates": trials.iter().map(trial).collect::<Value>() })
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

fn ms(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&ms| ms >= 0.0)
}

fn list<T>(value: &Value, read: impl Fn(&Value) -> Option<T>) -> Option<Vec<T>> {
    value.as_array()?.iter().map(read).collect()
}

fn read_kernel(kernel: &Value) -> Option<KernelTuning> {
    let read_trial = |trial: &Value| {
        let untimed = UNTIMED.iter().find(|(name, _)| trial["check"] == *name).map(|(_, outcome)| *outcome);
        Some(Trial {
            candidate: text(&trial["name"])?,
            lanes: trial["lanes"].as_u64().unwrap_or(0) as usize,
            outcome: untimed.or(ms(&trial["ms"]).map(Outcome::Timed))?,
        })
    };
    Some(KernelTuning {
        kernel: text(&kernel["kernel"])?,
        shape: text(&kernel["shape"])?,
        trials: list(&kernel["candidates"], read_trial)?,
        is_finished: kernel["isFinished"] == true,
    })
}

impl Record {
    /// `newer`, with what only this record has measured, such as other models' shapes.
    pub fn updated(self, newer: &Self) -> Self {
        let mut all = newer.clone();
        let is_new = |old: &KernelTuning| {
            newer.kernels.iter().any(|new| (&new.kernel, &new.shape) == (&old.kernel, &old.shape))
        };
        all.kernels.extend(self.kernels.into_iter().filter(|old| !is_new(old)));
        let is_new = |key: &String| newer.cpu_speeds.iter().any(|(new, _)| new == key);
        all.cpu_speeds.extend(self.cpu_speeds.into_iter().filter(|(key, _)| !is_new(key)));
        all
    }

    /// What `stored` has for this identity.
    pub fn read(stored: &str, identity: &str) -> Self {
        let read = |record: Value| {
            let read_speed = |cpu: &Value| {
                Some((
                    text(&cpu["key"])?,
                    Speed { decode_ms: ms(&cpu["decodeMs"])?, prefill_ms: ms(&cpu["prefillMs"]) },
                ))
            };
            Some(Self {
                identity: identity.into(),
                readback_ms: ms(&record["readbackMs"])?,
                kernels: list(&record["kernels"], read_kernel)?,
                cpu_speeds: list(&record["cpu"], read_speed)?,
            })
        };
        let is_current = |record: &Value| record["version"] == VERSION && record["identity"] == identity;
        let record = serde_json::from_str(stored).ok().filter(is_current).and_then(read);
        record.unwrap_or_else(|| Self { identity: identity.into(), ..Self::default() })
    }

    pub fn to_json(&self) -> Value {
        let kernel = |tuning: &KernelTuning| {
            let mut kernel = kernel_to_json(tuning);
            kernel["isFinished"] = tuning.is_finished.into();
            kernel
        };
        let speed = |(key, speed): &(String, Speed)| json!({ "key": key, "decodeMs": speed.decode_ms, "prefillMs": speed.prefill_ms });
        json!({
            "version": VERSION,
            "identity": self.identity,
            "readbackMs": self.readback_ms,
            "kernels": self.kernels.iter().map(kernel).collect::<Value>(),
            "cpu": self.cpu_speeds.iter().map(speed).collect::<Value>(),
        })
    }
}
