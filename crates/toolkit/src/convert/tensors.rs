//! Maps a checkpoint's tensors to GGUF: their names, the stacking of MoE experts, and the permutations of rows and
//! columns that llama.cpp expects (Q and K for RoPE, and the value heads of Gated DeltaNet).

use std::collections::BTreeMap;

use minnow_engine::{
    Result,
    arch::TensorRole,
    bail, ensure,
    format::TensorType,
    gguf::{ALIGNMENT, Header, TensorInfo, write_header},
};
use minnow_native::{Progress, files::AtomicFile};

use super::{
    checkpoint::{Row, Tensor},
    config::{Config, size},
    heads::Head,
    quantized::{RoundTripError, RowEncoder},
};
use crate::common::quant_types::F32_ROLES;

/// Prefixes that wrap the text model's own tensor names.
const WRAPPER_PREFIXES: [&str; 8] = [
    "model.",
    "language_model.",
    "text_model.",
    "bert.",
    "roberta.",
    "encoder.",
    "transformer.",
    "backbone.",
];

/// Vision and audio encoders, and heads for other tasks.
const IGNORED_PREFIXES: [&str; 10] = [
    "vision_model.",
    "connector.",
    "vision_tower.",
    "multi_modal_projector.",
    "visual.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
    "mtp.",
    "cls.",
];

fn unwrapped(mut name: &str) -> &str {
    while let Some(inner) = WRAPPER_PREFIXES.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = inner;
    }
    name
}

/// The buffers that older checkpoints save: RoPE's frequencies, and GPT-2's causal mask.
const IGNORED_SUFFIXES: [&str; 3] = ["rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

fn is_used(config: &Config, head: &Head, name: &str) -> bool {
    let name = unwrapped(name);
    // BERT's classifier reads the pooler's output. llama.cpp's converter drops it, and so changes the scores.
    let is_for_another_task = match head {
        _ if name.starts_with("pooler.") => {
            !(matches!(head, Head::Classifier) && config.json["model_type"] == "bert")
        }
        Head::Embedding(_) => name.starts_with("lm_head.") && config.architecture.name == "bert",
        _ => false,
    };
    !is_for_another_task
        && !IGNORED_PREFIXES.iter().any(|start| name.starts_with(start))
        && !IGNORED_SUFFIXES.iter().any(|end| name.ends_with(end))
}

/// Identifies a GGUF tensor. Tensors are written in the order of their keys.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TensorKey {
    layer: Option<usize>,
    pub role: TensorRole,
    is_bias: bool,
}

/// A LoRA pair. A is `[rank, inputs]`, and B is `[outputs, rank]`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LoraMatrix {
    A,
    B,
}

/// The GGUF tensor for a name in the checkpoint, and the index of its MoE expert, or 0.
pub fn parse_name(config: &Config, name: &str) -> Option<(TensorKey, usize)> {
    let numbered = |name: &'_ str, starts: &[&str]| {
        let (number, rest) = starts.iter().find_map(|start| name.strip_prefix(start))?.split_once('.')?;
        Some((number.parse::<usize>().ok()?, rest.to_owned()))
    };
    let name = unwrapped(name);
    let (layer, name) = numbered(name, &["layers.", "layer.", "h."])
        .map_or((None, name.into()), |(layer, rest)| (Some(layer), rest));
    let (expert, name) = numbered(&name, &["mlp.experts.", "feed_forward.experts."])
        .map_or((0, name), |(expert, rest)| (expert, format!("mlp.experts.{rest}")));
    let (name, is_bias) = match name.rsplit_once('.') {
        Some((stem, ending @ ("weight" | "bias" | "gamma" | "beta"))) => (stem, ending.starts_with('b')),
        _ => (&name[..], false),
    };
    let own = config.family.tensor_names.iter().find(|own| own.0 == name && layer.is_some());
    let role = own.map(|own| own.1).or_else(|| TensorRole::of_checkpoint_tensor(name))?;
    let is_bias = is_bias || role == TensorRole::ExpertSelection;
    (layer.is_some() == role.is_in_layer()).then_some((TensorKey { layer, role, is_bias }, expert))
}

/// Each GGUF tensor, with the checkpoint's tensors that are stacked in it: one, or one for each expert.
pub fn arrange<'a>(
    config: &Config,
    head: &Head,
    tensors: Vec<(String, Tensor<'a>)>,
) -> Result<BTreeMap<TensorKey, Vec<Tensor<'a>>>> {
    let mut found = BTreeMap::new();
    for (name, tensor) in tensors.into_iter().filter(|(name, _)| is_used(config, head, name)) {
        let Some(key) = parse_name(config, &name) else {
            bail!(UnsupportedModel, "the checkpoint has a tensor that Minnow would not use, {name}");
        };
        let tensor = key.0.reshaped(config, tensor).map_err(|error| error.within(&name))?;
        ensure!(
            found.insert(key, (name.clone(), tensor)).is_none(),
            CorruptModel,
            "tensor {name} appears twice"
        );
    }
    let mut arranged = BTreeMap::<_, Vec<Tensor>>::new();
    for ((key, expert), (name, tensor)) in found {
        let stack = arranged.entry(key).or_default();
        let matches_first = stack
            .first()
            .is_none_or(|first| (&first.shape, first.is_quantized) == (&tensor.shape, tensor.is_quantized));
        ensure!(
            expert == stack.len() && matches_first,
            CorruptModel,
            "tensor {name} does not follow the experts before it"
        );
        stack.push(tensor);
    }
    arranged.retain(|key, _| !(config.ties_embeddings && key.role == TensorRole::Output));
    Ok(arranged)
}

/// Puts a classifier in place of the LM head, made of its rows for `tokens`, if there are any.
pub fn add_label_rows(tensors: &mut BTreeMap<TensorKey, Vec<Tensor>>, tokens: &[usize]) -> Result<()> {
    use TensorRole::*;
    if tokens.is_empty() {
        return Ok(());
    }
    let [output, embedding, classifier] = [Output, Embedding, Classifier].map(TensorKey::outside_layers);
    if let Some(head) = tensors.remove(&output).or_else(|| tensors.get(&embedding).cloned()) {
        tensors.insert(classifier, vec![head[0].select(tokens.into())?]);
    }
    Ok(())
}

/// Writes a file whose tensors are the checkpoint's `sources`, in their order and with nothing rearranged.
pub fn write_in_order(
    mut header: Header,
    sources: &[(String, Tensor)],
    mut output: AtomicFile,
    label: &str,
    progress: Progress,
) -> Result<Header> {
    output.write(&write_header(&mut header))?;
    let mut written = 0;
    let total = header.tensors.iter().map(|tensor| tensor.bytes).sum();
    for ((_, tensor), info) in sources.iter().zip(&header.tensors) {
        let mut encoder = RowEncoder::new(info.kind, false);
        let mut row = Row::new(info.shape[0] as usize);
        for index in 0..info.shape[1..].iter().product::<u64>() as usize {
            (tensor.read_row)(index, &mut row);
            encoder.encode(&row).map_err(|error| error.within(&info.name))?;
            output.write(&encoder.bytes)?;
        }
        output.write(&vec![0; (info.bytes.next_multiple_of(ALIGNMENT) - info.bytes) as usize])?;
        written += info.bytes;
        progress(label, written, total);
    }
    output.finish().map(|()| header)
}

/// A permutation of indices. From `first` on, each run of `across × down` items, each `item_size` long, is read by
/// columns and not by rows.
#[derive(Clone, Copy)]
struct Permutation {
    first: usize,
    across: usize,
    down: usize,
    item_size: usize,
}

impl Permutation {
    const IDENTITY: Self = Self { first: 0, across: 1, down: 1, item_size: 1 };

    fn source(self, index: usize) -> usize {
        let Some(offset) = index.checked_sub(self.first) else { return index };
        let within = offset / self.item_size % (self.across * self.down);
        index - within * self.item_size
            + (within % self.across * self.down + within / self.across) * self.item_size
    }
}

impl TensorKey {
    pub fn outside_layers(role: TensorRole) -> Self {
        Self { layer: None, role, is_bias: false }
    }

    /// The checkpoint's tensor, in the shape that GGUF has it.
    fn reshaped<'a>(self, config: &Config, tensor: Tensor<'a>) -> Result<Tensor<'a>> {
        match self.role {
            TensorRole::Positions => tensor.select((config.first_position..tensor.sides()?[1]).collect()),
            TensorRole::SsmA | TensorRole::SsmD | TensorRole::SsmNorm
                if config.architecture.name == "mamba2" =>
            {
                let length = tensor.shape.iter().product::<u64>();
                let rows = match self.role {
                    TensorRole::SsmNorm => size(&config.json, "n_groups", None)?.into(),
                    _ => length,
                };
                ensure!(length.is_multiple_of(rows), CorruptModel, "its length does not suit n_groups");
                Ok(Tensor { shape: vec![length / rows, rows], ..tensor })
            }
            // GPT-2's Conv1D has a row for each input.
            _ if config.architecture.name == "gpt2" && self.layer.is_some() && tensor.shape.len() == 2 => {
                tensor.transposed()
            }
            _ => Ok(tensor),
        }
    }

    pub fn describe(self, config: &Config, stack: &[Tensor], wanted: TensorType) -> Result<TensorInfo> {
        use TensorRole::*;
        let mut shape = stack[0].shape.clone();
        if matches!(self.role, ShortConvWeight | SsmConv) && shape.get(1) == Some(&1) {
            shape.remove(1);
        }
        shape
            .extend(matches!(self.role, ExpertGates | ExpertUps | ExpertDowns).then_some(stack.len() as u64));
        let head = if config.ties_embeddings { Embedding } else { Output };
        let kind = match wanted {
            _ if shape.len() < 2 => TensorType::F32,
            _ if F32_ROLES.contains(&self.role) => TensorType::F32,
            _ if !shape[0].is_multiple_of(wanted.block().0 as u64) => TensorType::F16,
            // The LM head's errors reach the logits directly.
            TensorType::Q4_0 if self.role == head => TensorType::Q8_0,
            _ => wanted,
        };
        TensorInfo::new(self.name(), shape, kind)
    }

    pub fn name(self) -> String {
        let layer = self.layer.unwrap_or(0);
        if self.is_bias { self.role.bias_name(layer) } else { self.role.name(layer) }
    }

    /// Whether a LoRA matrix's shape suits the permutation that GGUF applies to it.
    pub fn fits(self, config: &Config, lora_matrix: LoraMatrix, shape: &[u64]) -> Result<bool> {
        let [outputs, inputs] = self.permutations(config)?;
        let (order, side) =
            if lora_matrix == LoraMatrix::B { (outputs, shape[1]) } else { (inputs, shape[0]) };
        let run = (order.across * order.down * order.item_size) as u64;
        Ok(run > 0 && side.checked_sub(order.first as u64).is_some_and(|rest| rest.is_multiple_of(run)))
    }

    /// The permutation of a matrix's outputs, and that of its inputs.
    fn permutations(self, config: &Config) -> Result<[Permutation; 2]> {
        use TensorRole::*;
        let identity = Permutation::IDENTITY;
        if config.architecture.permutes_qk_rows && matches!(self.role, Query | Key) {
            return Ok([
                Permutation { across: 2, down: config.dimensions.head_size as usize / 2, ..identity },
                identity,
            ]);
        }
        if config.json["linear_num_key_heads"].is_null() {
            return Ok([identity; 2]);
        }
        // Gated DeltaNet: a checkpoint groups the value heads by their key head, and GGUF cycles through the key
        // heads.
        let count = |key| size(&config.json, key, None).map(|size| size as usize);
        let keys = count("linear_num_key_heads")?;
        let item_size = count("linear_key_head_dim")?;
        let heads = Permutation { across: keys, down: count("linear_num_value_heads")? / keys, ..identity };
        Ok(match self.role {
            QueryKeyValue | SsmConv => {
                [Permutation { first: 2 * keys * item_size, item_size, ..heads }, identity]
            }
            DeltaNetGate => [Permutation { item_size, ..heads }, identity],
            DeltaNetDecay | DeltaNetBeta | SsmA | SsmTimeStepBias => [heads, identity],
            SsmOutput => [identity, Permutation { item_size, ..heads }],
            _ => [identity; 2],
        })
    }

    /// Calls `visit` with each row as GGUF has it, until that returns false. Returns whether all rows were visited.
    /// `info` has passed the architecture's checks, or for a LoRA matrix, [`fits`](Self::fits).
    fn for_each_row(
        self,
        config: &Config,
        (stack, lora_matrix): (&[Tensor], Option<LoraMatrix>),
        info: &TensorInfo,
        mut visit: impl FnMut(&Row) -> Result<bool>,
    ) -> Result<bool> {
        let [mut outputs, mut inputs] = self.permutations(config)?;
        match lora_matrix {
            Some(LoraMatrix::A) => outputs = Permutation::IDENTITY,
            Some(LoraMatrix::B) => inputs = Permutation::IDENTITY,
            None => {}
        }
        let [rows, columns] = if info.shape.len() == 1 { [inputs, outputs] } else { [outputs, inputs] };
        let adds_one = config.family.norm_adds_one
            && info.name.ends_with("norm.weight")
            && self.role != TensorRole::SsmNorm;
        let transform = |x: f32| match self.role {
            TensorRole::SsmA => -x.exp(),
            _ if adds_one => x + 1.0,
            _ => x,
        };
        let length = info.shape[0] as usize;
        let order: Vec<_> = (0..length).map(|at| columns.source(at)).collect();
        let mut stored = Row::new(length);
        let mut ordered = Row::new(length);
        for source in stack {
            for row in 0..source.shape.iter().product::<u64>() as usize / length {
                (source.read_row)(rows.source(row), &mut stored);
                for (at, &from) in order.iter().enumerate() {
                    ordered.values[at] = transform(stored.values[from]);
                    ordered.steps[at] = stored.steps[from];
                }
                if !visit(&ordered)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// The smallest type that holds a quantized matrix losslessly, if any does.
    pub fn lossless_type(
        self,
        config: &Config,
        stack: &[Tensor],
        info: &TensorInfo,
    ) -> Result<Option<TensorType>> {
        for kind in RowEncoder::LOSSLESS_TYPES {
            let mut encoder = RowEncoder::new(kind, true);
            if self.for_each_row(config, (stack, None), info, |row| Ok(encoder.is_lossless(row)))? {
                return Ok(Some(kind));
            }
        }
        Ok(None)
    }

    /// The error that [writing](Self::write) a quantized matrix would add.
    pub fn round_trip_error(
        self,
        config: &Config,
        stack: &[Tensor],
        info: &TensorInfo,
    ) -> Result<RoundTripError> {
        let mut encoder = RowEncoder::new(info.kind, true);
        let mut round_trip = RoundTripError::default();
        self.for_each_row(config, (stack, None), info, |row| {
            encoder.measure(row, &mut round_trip).map(|()| true)
        })?;
        Ok(round_trip)
    }

    pub fn write(
        self,
        config: &Config,
        source: (&[Tensor], Option<LoraMatrix>),
        info: &TensorInfo,
        output: &mut AtomicFile,
    ) -> Result<()> {
        let mut encoder = RowEncoder::new(info.kind, source.0[0].is_quantized);
        self.for_each_row(config, source, info, |row| {
            encoder.encode(row)?;
            output.write(&encoder.bytes).map(|()| true)
        })?;
        output.write(&vec![0; (info.bytes.next_multiple_of(ALIGNMENT) - info.bytes) as usize])
    }
}
