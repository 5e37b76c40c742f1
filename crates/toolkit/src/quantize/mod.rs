//! Writes a model again in smaller types.

mod balance;
mod budget;
mod grid;
mod importance;
mod layers;
mod mix;
mod noise;
mod packing;
mod round;

use std::path::{Path, PathBuf};

use minnow_engine::{Result, backend::Batch, ensure, gguf::TensorInfo};
use serde_json::{Value, json};

pub use self::mix::{MIXES, Mix};
use self::{budget::Budget, importance::Importance, layers::Layers, mix::is_rounded, noise::noise_for};
pub(crate) use self::{
    grid::Grid,
    layers::Grids,
    mix::{commonest_file_type, layer_of},
};
use crate::{
    Progress,
    corpus::Calibration,
    files::{Output, ensure_distinct},
    inspect::tensor_types,
    math::Workers,
    original::{Original, Rewrite},
    pass::batches_of,
    system::keep_freed_memory,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Rtn,
    Imatrix,
    Awq,
    Gptq,
    Best,
}

impl Method {
    pub const ALL: [Self; 5] = [Self::Rtn, Self::Imatrix, Self::Awq, Self::Gptq, Self::Best];

    pub fn name(self) -> &'static str {
        ["rtn", "imatrix", "awq", "gptq", "best"][self as usize]
    }

    /// Whether it needs each stage's whole Gram matrix, and not only its diagonal.
    fn is_second_order(self) -> bool {
        matches!(self, Self::Gptq | Self::Best)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Size {
    Mix(Mix),
    MaxBytes(u64),
}

#[derive(Clone, Debug)]
pub struct Quantization {
    pub size: Size,
    /// By default, the best that the inputs allow.
    pub method: Option<Method>,
    pub calibration: Option<Calibration>,
    pub imatrix: Option<PathBuf>,
    pub save_imatrix: Option<PathBuf>,
}

impl Quantization {
    fn method(&self) -> Result<Method> {
        let (has_text, has_imatrix) = (self.calibration.is_some(), self.imatrix.is_some());
        let usual = [(has_imatrix, Method::Imatrix), (has_text, Method::Best)];
        let method = self.method.or(usual.iter().find(|it| it.0).map(|it| it.1)).unwrap_or(Method::Rtn);
        let (name, is_diagonal) = (method.name(), matches!(method, Method::Imatrix | Method::Awq));
        ensure!(
            has_text || (matches!(self.size, Size::Mix(_)) && self.save_imatrix.is_none()),
            InvalidArgument,
            "--max-bytes and --save-imatrix measure the model on text; give --calibration"
        );
        ensure!(
            has_text || method == Method::Rtn || (is_diagonal && has_imatrix),
            InvalidArgument,
            "the method {name} needs --calibration{}",
            if is_diagonal { " or --imatrix" } else { "" }
        );
        ensure!(
            is_diagonal || !has_imatrix,
            InvalidArgument,
            "only imatrix and awq read --imatrix, and not {name}"
        );
        Ok(method)
    }

    /// `to_save` is where it goes once it is measured.
    fn importance(
        &self,
        original: &Original,
        (batches, to_save): (&[Batch], Option<Output>),
        workers: &Workers,
        progress: Progress,
    ) -> Result<Importance> {
        let is_needed = to_save.is_some() || matches!(self.method()?, Method::Imatrix | Method::Awq);
        match (&self.imatrix, &self.calibration) {
            (Some(path), _) => Importance::read(path, original),
            (None, Some(calibration)) if is_needed => {
                let importance = Importance::measure(original, batches, workers, progress)?;
                let name = calibration.path.file_name().unwrap_or_default().to_string_lossy();
                to_save.map_or(Ok(()), |output| importance.write(output, original, &name, batches))?;
                Ok(importance)
            }
            _ => Ok(Importance::default()),
        }
    }

    pub fn run(
        &self,
        original: &Original,
        target: &Path,
        workers: &Workers,
        progress: Progress,
    ) -> Result<Value> {
        let method = self.method()?;
        let texts = self.calibration.iter().map(|calibration| &calibration.path).chain(&self.imatrix);
        let inputs: Vec<_> = original.files.paths.iter().chain(texts).collect();
        let output = Output::create_from(target, inputs.iter().copied())?;
        let to_save = self.save_imatrix.as_ref().map(|path| {
            ensure_distinct(path, [&target.to_owned()]).and_then(|()| Output::create_from(path, inputs))
        });
        let (to_save, mut notes) = (to_save.transpose()?, Vec::new());
        let mut header = original.derived_header("quantize");
        header.metadata.0.retain(|key, _| !key.starts_with("quantize.imatrix."));
        header.metadata.set("minnow.quantize.method", method.name());
        header.metadata.set("general.quantization_version", 2);
        let sample =
            |calibration: &Calibration| calibration.sample("quantize", &mut header.metadata, &mut notes);
        let mut text = self.calibration.as_ref().map(sample).transpose()?.unwrap_or_default();
        let batches = batches_of(&text);
        let is_short = |tensor: &TensorInfo| tensor.kind.format().is_some_and(|format| format.shape.bits < 8);
        if header.tensors.iter().any(is_short) {
            notes.push(
                "The source is already quantised, and its errors stay. An F16 source does better.".into(),
            );
        }
        original.check(workers)?;
        keep_freed_memory();

        let mut table_metric = None;
        match self.size {
            Size::Mix(mix) => {
                header.metadata.set("general.file_type", mix.file_type);
                for tensor in header.tensors.iter_mut().filter(|tensor| is_rounded(tensor, &original.spec)) {
                    *tensor = retyped(tensor, mix.type_of(tensor, &original.spec))?;
                }
            }
            Size::MaxBytes(bytes) => {
                table_metric = Budget { original, workers, method, batches: &batches }.fill(
                    &mut header,
                    bytes,
                    progress,
                )?;
            }
        }
        let mut rewrite = Rewrite::start(output, header)?;
        rewrite.copy_alike(original)?;
        let importance = self.importance(original, (&batches, to_save), workers, progress)?;
        if method == Method::Best {
            text.extend(noise_for(&text, original.spec.weights[original.spec.input.tokens].rows));
        }
        Layers {
            original,
            rewrite: &mut rewrite,
            workers,
            method,
            importance,
            table_metric,
            grids: Grids::new(),
        }
        .run(&batches_of(&text), progress)?;
        let header = rewrite.finish()?;
        Ok(json!({
            "method": method.name(),
            "calibrationTokens": batches.iter().map(|batch| batch.rows.len()).sum::<usize>(),
            "tensorTypes": tensor_types(&header),
            "notes": notes,
        }))
    }
}

fn retyped(tensor: &TensorInfo, kind: minnow_engine::format::TensorType) -> Result<TensorInfo> {
    TensorInfo::new(tensor.name.clone(), tensor.shape.clone(), kind)
}
