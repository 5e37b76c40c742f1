//! Dequantizes checkpoints from GPTQ, AWQ, compressed-tensors and bitsandbytes. Each stores a matrix as several
//! tensors: packed codes, scales, and perhaps zero points.

mod bitsandbytes;
mod grouped;
mod lossless;

use std::collections::BTreeMap;

use minnow_engine::{Result, bail, ensure, error};
use safetensors::Dtype;
use serde_json::Value;

pub use self::lossless::{RoundTripError, RowEncoder};
use super::checkpoint::Tensor;
use crate::convert::safetensors::RawTensor;

/// The tensors that no matrix has taken yet.
struct RemainingTensors<'a>(BTreeMap<String, RawTensor<'a>>);

/// One of the tensors that make up a matrix.
struct Component<'a> {
    name: String,
    raw: RawTensor<'a>,
}

impl<'a> RemainingTensors<'a> {
    fn optional(&mut self, module: &str, suffix: &str) -> Option<Component<'a>> {
        self.0.remove_entry(&format!("{module}.{suffix}")).map(|(name, raw)| Component { name, raw })
    }

    fn take(&mut self, module: &str, suffix: &str) -> Result<Component<'a>> {
        self.optional(module, suffix)
            .ok_or_else(|| error!(CorruptModel, "tensor {module}.{suffix} is missing"))
    }
}

impl<'a> Component<'a> {
    fn shape_error(&self) -> minnow_engine::Error {
        let RawTensor { dtype, shape, .. } = &self.raw;
        error!(CorruptModel, "tensor {} is {dtype:?} {shape:?}, which does not suit its matrix", self.name)
    }

    fn require(&self, fits: bool) -> Result<()> {
        if fits { Ok(()) } else { Err(self.shape_error()) }
    }

    /// Its rows and its columns.
    fn dims(&self) -> Result<[usize; 2]> {
        self.raw.shape[..].try_into().map_err(|_| self.shape_error())
    }

    fn words(&self) -> Result<&'a [[u8; 4]]> {
        self.require(self.raw.dtype == Dtype::I32).map(|()| self.raw.bytes.as_chunks().0)
    }

    fn floats(&self) -> Result<Vec<f32>> {
        let kind = self.raw.float_type().ok_or_else(|| self.shape_error())?;
        let mut values = vec![0.0; self.raw.bytes.len() / kind.bytes(1)];
        kind.decode(self.raw.bytes, &mut values);
        Ok(values)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QuantScheme {
    /// GPTQ's first checkpoint format stores each zero point minus one.
    Gptq {
        zeros_minus_one: bool,
    },
    Awq,
    Compressed,
    BitsAndBytes,
}

impl QuantScheme {
    /// From a checkpoint's `quantization_config`. None if it has none.
    pub fn read(settings: &Value) -> Result<Option<Self>> {
        let text = |key: &str| settings[key].as_str().map(str::to_ascii_lowercase);
        let refuse = |what: String| error!(UnsupportedModel, "a checkpoint with {what} cannot be converted");
        let method = text("quant_method");
        let layout = text("checkpoint_format").or(text("version")).or(text("format"));
        let is_empty = |value: &Value| value.as_object().is_none_or(|fields| fields.is_empty());
        Ok(Some(match (method.as_deref(), layout.as_deref()) {
            _ if settings.is_null() => return Ok(None),
            _ if settings["is_marlin_format"] == true => return Err(refuse("Marlin's layout".into())),
            _ if !is_empty(&settings["transform_config"]) || !settings["rotation"].is_null() => {
                return Err(refuse("rotated weights".into()));
            }
            (Some("gptq") | None, Some("gptq") | None) => Self::Gptq { zeros_minus_one: true },
            (Some("gptq"), Some("gptq_v2")) => Self::Gptq { zeros_minus_one: false },
            (Some("awq"), Some("gemm") | None) => Self::Awq,
            (Some("compressed-tensors"), _) if settings["format"] == "pack-quantized" => Self::Compressed,
            (Some("compressed-tensors"), _) => {
                return Err(refuse(format!("the format {}", settings["format"])));
            }
            (Some("bitsandbytes"), _) if settings["load_in_8bit"] != true => Self::BitsAndBytes,
            (Some("bitsandbytes"), _) => return Err(refuse("8-bit bitsandbytes".into())),
            (Some("gptq" | "awq") | None, Some(layout)) => {
                return Err(refuse(format!("the layout {layout:?}")));
            }
            (Some(method), _) => bail!(
                UnsupportedModel,
                "the checkpoint is quantised by {method:?}; the known ways are gptq, awq, compressed-tensors and bitsandbytes"
            ),
        }))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gptq { .. } => "gptq",
            Self::Awq => "awq",
            Self::Compressed => "compressed-tensors",
            Self::BitsAndBytes => "bitsandbytes",
        }
    }

    /// The module's name, if this is the tensor that marks a quantized module.
    fn module(self, name: &str) -> Option<&str> {
        name.strip_suffix(match self {
            Self::Gptq { .. } | Self::Awq => ".qweight",
            Self::Compressed => ".weight_packed",
            Self::BitsAndBytes => ".weight.quant_map",
        })
    }
}

/// Joins the tensors of each quantized matrix into one, named `MODULE.weight`. Float tensors pass through.
pub fn tensors(
    scheme: Option<QuantScheme>,
    all: Vec<(String, RawTensor<'_>)>,
) -> Result<Vec<(String, Tensor<'_>)>> {
    let mut remaining = RemainingTensors(BTreeMap::new());
    let mut tensors = Vec::new();
    for (name, raw) in all {
        ensure!(remaining.0.insert(name.clone(), raw).is_none(), CorruptModel, "tensor {name} appears twice");
    }
    let modules = remaining.0.keys().filter_map(|name| Some((scheme?, scheme?.module(name)?.to_owned())));
    for (scheme, module) in modules.collect::<Vec<_>>() {
        let matrix = match scheme {
            QuantScheme::Gptq { zeros_minus_one } => grouped::gptq(&mut remaining, &module, zeros_minus_one),
            QuantScheme::Awq => grouped::awq(&mut remaining, &module),
            QuantScheme::Compressed => grouped::compressed(&mut remaining, &module),
            QuantScheme::BitsAndBytes => bitsandbytes::read(&mut remaining, &module),
        };
        tensors.push((format!("{module}.weight"), matrix?));
        // AutoGPTQ gives every matrix a bias, which is zeros where the model has none.
        let bias = format!("{module}.bias");
        if remaining.0.get(&bias).is_some_and(|raw| raw.bytes.iter().all(|&byte| byte == 0)) {
            remaining.0.remove(&bias);
        }
    }
    for (name, raw) in remaining.0 {
        tensors.extend(raw.weights(&name)?.map(|plain| (name, plain.into())));
    }
    Ok(tensors)
}
