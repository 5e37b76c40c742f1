//! Post-training quantization of a GGUF model's weights.
//!
//! `Size` gives each tensor its type: a named mix, or a search within a budget of bytes (`budget`). Then `layers`
//! goes through the model in order, and quantizes each matrix by the chosen [`Method`].

mod awq;
mod budget;
mod gptq;
mod layers;

use std::path::{Path, PathBuf};

use minnow_engine::{Result, batch::Batch, ensure, gguf::TensorInfo};
use minnow_native::{
    Progress,
    files::{AtomicFile, ensure_distinct},
    inspect::tensor_types,
    system::keep_freed_memory,
};
use serde_json::{Value, json};

pub(crate) use self::layers::Grids;
use self::{budget::Budget, layers::LayerQuantizer};
pub use crate::common::quant_types::mix::{MIXES, Mix};
use crate::{
    calibrate::{Calibration, imatrix::ImportanceMatrix, random_tokens::random_sequences},
    common::{
        linalg::Workers,
        model_file::{ModelWriter, SourceModel},
        quant_types::mix::is_quantizable,
        segments::batches::batches_of,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Round-to-nearest, with a search for each group's scale. It needs no calibration.
    Rtn,
    /// Weights each column's error by the importance matrix, as llama.cpp does.
    Imatrix,
    /// The importance matrix, and AWQ's per-channel scaling.
    Awq,
    /// GPTQ: later columns compensate for each column's error, through the Hessian.
    Gptq,
    /// A least-squares refit to the original model's outputs, then AWQ, then GPTQ.
    Best,
}

impl Method {
    pub const ALL: [Self; 5] = [Self::Rtn, Self::Imatrix, Self::Awq, Self::Gptq, Self::Best];

    pub fn name(self) -> &'static str {
        ["rtn", "imatrix", "awq", "gptq", "best"][self as usize]
    }

    /// Whether it needs the whole Hessian, and not only its diagonal.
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
        let has_text = self.calibration.is_some();
        let has_imatrix = self.imatrix.is_some();
        let defaults = [(has_imatrix, Method::Imatrix), (has_text, Method::Best)];
        let method = self.method.or(defaults.iter().find(|it| it.0).map(|it| it.1)).unwrap_or(Method::Rtn);
        let name = method.name();
        let is_diagonal = matches!(method, Method::Imatrix | Method::Awq);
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

    /// Reads or measures the importance matrix. A measured one is written to `to_save`.
    fn importance(
        &self,
        original: &SourceModel,
        (batches, to_save): (&[Batch], Option<AtomicFile>),
        workers: &Workers,
        progress: Progress,
    ) -> Result<ImportanceMatrix> {
        let is_needed = to_save.is_some() || matches!(self.method()?, Method::Imatrix | Method::Awq);
        match (&self.imatrix, &self.calibration) {
            (Some(path), _) => ImportanceMatrix::read(path, original),
            (None, Some(calibration)) if is_needed => {
                let importance = ImportanceMatrix::measure(original, batches, workers, progress)?;
                let name = calibration.path.file_name().unwrap_or_default().to_string_lossy();
                to_save.map_or(Ok(()), |output| importance.write(output, original, &name, batches))?;
                Ok(importance)
            }
            _ => Ok(ImportanceMatrix::default()),
        }
    }

    pub fn run(
        &self,
        original: &SourceModel,
        target: &Path,
        workers: &Workers,
        progress: Progress,
    ) -> Result<Value> {
        let method = self.method()?;
        let texts = self.calibration.iter().map(|calibration| &calibration.path).chain(&self.imatrix);
        let inputs: Vec<_> = original.files.paths.iter().chain(texts).collect();
        let output = AtomicFile::create_from(target, inputs.iter().copied())?;
        let to_save = self.save_imatrix.as_ref().map(|path| {
            ensure_distinct(path, [&target.to_owned()]).and_then(|()| AtomicFile::create_from(path, inputs))
        });
        let to_save = to_save.transpose()?;
        let mut notes = Vec::new();
        let mut header = original.derived_header("quantize");
        header.metadata.0.retain(|key, _| !key.starts_with("quantize.imatrix."));
        header.metadata.set("minnow.quantize.method", method.name());
        header.metadata.set("general.quantization_version", 2);
        let sample =
            |calibration: &Calibration| calibration.sample("quantize", &mut header.metadata, &mut notes);
        let mut text = self.calibration.as_ref().map(sample).transpose()?.unwrap_or_default();
        let batches = batches_of(&text);
        let is_low_bit =
            |tensor: &TensorInfo| tensor.kind.format().is_some_and(|format| format.shape.bits < 8);
        if header.tensors.iter().any(is_low_bit) {
            notes.push(
                "The source is already quantised, and its errors stay. An F16 source does better.".into(),
            );
        }
        original.check(workers)?;
        keep_freed_memory();

        let mut tied_metric = None;
        match self.size {
            Size::Mix(mix) => {
                header.metadata.set("general.file_type", mix.file_type);
                for tensor in
                    header.tensors.iter_mut().filter(|tensor| is_quantizable(tensor, &original.spec))
                {
                    *tensor = retyped(tensor, mix.type_of(tensor, &original.spec))?;
                }
            }
            Size::MaxBytes(bytes) => {
                tied_metric = Budget { original, workers, method, batches: &batches }.assign_types(
                    &mut header,
                    bytes,
                    progress,
                )?;
            }
        }
        let mut writer = ModelWriter::start(output, header)?;
        writer.copy_unchanged(original)?;
        let importance = self.importance(original, (&batches, to_save), workers, progress)?;
        if method == Method::Best {
            text.extend(random_sequences(&text, original.spec.weights[original.spec.input.tokens].rows));
        }
        LayerQuantizer {
            original,
            writer: &mut writer,
            workers,
            method,
            importance,
            tied_metric,
            grids: Grids::new(),
        }
        .run(&batches_of(&text), progress)?;
        let header = writer.finish()?;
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
