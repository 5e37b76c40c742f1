//! Gives a checkpoint's tensors their names, orders and values in GGUF.

use std::collections::BTreeMap;

use minnow_engine::{
    Result,
    arch::Role,
    bail, ensure,
    format::TensorType,
    gguf::{ALIGNMENT, TensorInfo},
};

use super::{
    EXACT_ROLES,
    checkpoint::{Row, Tensor},
    config::{Config, size},
    packed::{Encoder, Fit},
};
use crate::files::Output;

/// What wraps the text model's own names.
const WRAPPERS: [&str; 4] = ["model.", "language_model.", "bert.", "encoder."];

/// Other senses, and heads for other tasks.
const UNUSED: [&str; 9] = [
    "vision_tower.",
    "multi_modal_projector.",
    "visual.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
    "mtp.",
    "pooler.",
    "cls.",
];

fn unwrapped(mut name: &str) -> &str {
    while let Some(inner) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = inner;
    }
    name
}

fn is_used(name: &str) -> bool {
    !UNUSED.iter().any(|start| unwrapped(name).starts_with(start)) && !name.ends_with("rotary_emb.inv_freq")
}

/// Which tensor of GGUF. They are written in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    layer: Option<usize>,
    pub role: Role,
    is_bias: bool,
}

/// Of an adapter's change to a matrix: the first has its inputs, and the second its outputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Half {
    Down,
    Up,
}

/// With the number of its expert, or 0.
pub fn place(config: &Config, name: &str) -> Option<(Place, usize)> {
    let numbered = |name: &'_ str, starts: &[&str]| {
        let (number, rest) = starts.iter().find_map(|start| name.strip_prefix(start))?.split_once('.')?;
        Some((number.parse::<usize>().ok()?, rest.to_owned()))
    };
    let name = unwrapped(name);
    let (layer, name) = numbered(name, &["layers.", "layer."])
        .map_or((None, name.into()), |(layer, rest)| (Some(layer), rest));
    let (expert, name) = numbered(&name, &["mlp.experts."])
        .map_or((0, name), |(expert, rest)| (expert, format!("mlp.experts.{rest}")));
    let (name, is_bias) = match name.rsplit_once('.') {
        Some((stem, ending @ ("weight" | "bias" | "gamma" | "beta"))) => (stem, ending.starts_with('b')),
        _ => (&name[..], false),
    };
    let role = if name == "post_attention_layernorm" {
        config.family.second_norm
    } else {
        Role::of_checkpoint_tensor(name)?
    };
    (layer.is_some() == role.is_in_layer()).then_some((Place { layer, role, is_bias }, expert))
}

/// Each tensor of GGUF, with the checkpoint's that are stacked in it.
pub fn arrange<'a>(
    config: &Config,
    tensors: Vec<(String, Tensor<'a>)>,
) -> Result<BTreeMap<Place, Vec<Tensor<'a>>>> {
    let mut found = BTreeMap::new();
    for (name, tensor) in tensors.into_iter().filter(|(name, _)| is_used(name)) {
        let Some(place) = place(config, &name) else {
            bail!(UnsupportedModel, "the checkpoint has a tensor that Minnow would not use, {name}");
        };
        ensure!(
            found.insert(place, (name.clone(), tensor)).is_none(),
            CorruptModel,
            "tensor {name} appears twice"
        );
    }
    let mut arranged = BTreeMap::<_, Vec<Tensor>>::new();
    for ((place, expert), (name, tensor)) in found {
        let stack = arranged.entry(place).or_default();
        let is_alike = stack
            .first()
            .is_none_or(|first| (&first.shape, first.is_packed) == (&tensor.shape, tensor.is_packed));
        ensure!(
            expert == stack.len() && is_alike,
            CorruptModel,
            "tensor {name} does not follow the experts before it"
        );
        stack.push(tensor);
    }
    arranged.retain(|place, _| !(config.ties_embeddings && place.role == Role::Output));
    Ok(arranged)
}

/// Reads runs of `across × down` items, each `grain` long, by columns and not by rows. It starts at `first`.
#[derive(Clone, Copy)]
struct Transposition {
    first: usize,
    across: usize,
    down: usize,
    grain: usize,
}

impl Transposition {
    const NONE: Self = Self { first: 0, across: 1, down: 1, grain: 1 };

    fn source(self, index: usize) -> usize {
        let Some(offset) = index.checked_sub(self.first) else { return index };
        let within = offset / self.grain % (self.across * self.down);
        index - within * self.grain + (within % self.across * self.down + within / self.across) * self.grain
    }
}

impl Place {
    pub fn outside_layers(role: Role) -> Self {
        Self { layer: None, role, is_bias: false }
    }

    pub fn describe(self, config: &Config, stack: &[Tensor], wanted: TensorType) -> Result<TensorInfo> {
        use Role::*;
        let mut shape = stack[0].shape.clone();
        if matches!(self.role, ConvolutionTaps | RecurrenceTaps) && shape.get(1) == Some(&1) {
            shape.remove(1);
        }
        shape
            .extend(matches!(self.role, ExpertGates | ExpertUps | ExpertDowns).then_some(stack.len() as u64));
        let head = if config.ties_embeddings { Embedding } else { Output };
        let kind = match wanted {
            _ if shape.len() < 2 => TensorType::F32,
            _ if EXACT_ROLES.contains(&self.role) => TensorType::F32,
            _ if !shape[0].is_multiple_of(wanted.block().0 as u64) => TensorType::F16,
            // Its errors reach the logits directly.
            TensorType::Q4_0 if self.role == head => TensorType::Q8_0,
            _ => wanted,
        };
        TensorInfo::new(self.name(), shape, kind)
    }

    pub fn name(self) -> String {
        let layer = self.layer.unwrap_or(0);
        if self.is_bias { self.role.bias_name(layer) } else { self.role.name(layer) }
    }

    /// Whether a half of an adapter has whole runs of what GGUF reorders.
    pub fn fits(self, config: &Config, half: Half, shape: &[u64]) -> Result<bool> {
        let [outputs, inputs] = self.orders(config)?;
        let (order, side) = if half == Half::Up { (outputs, shape[1]) } else { (inputs, shape[0]) };
        let run = (order.across * order.down * order.grain) as u64;
        Ok(run > 0 && side.checked_sub(order.first as u64).is_some_and(|rest| rest.is_multiple_of(run)))
    }

    /// The order of a product's outputs, and that of its inputs.
    fn orders(self, config: &Config) -> Result<[Transposition; 2]> {
        use Role::*;
        let none = Transposition::NONE;
        if config.architecture.interleaves_rotary_rows && matches!(self.role, Query | Key) {
            return Ok([
                Transposition { across: 2, down: config.dimensions.head_size as usize / 2, ..none },
                none,
            ]);
        }
        if config.json["linear_num_key_heads"].is_null() {
            return Ok([none; 2]);
        }
        // A checkpoint groups the value heads by their key head. In GGUF they take the key heads in turn.
        let count = |key| size(&config.json, key, None).map(|size| size as usize);
        let (keys, grain) = (count("linear_num_key_heads")?, count("linear_key_head_dim")?);
        let heads = Transposition { across: keys, down: count("linear_num_value_heads")? / keys, ..none };
        Ok(match self.role {
            QueryKeyValue | RecurrenceTaps => {
                [Transposition { first: 2 * keys * grain, grain, ..heads }, none]
            }
            RecurrenceGate => [Transposition { grain, ..heads }, none],
            RecurrenceDecay | RecurrenceStrength | RecurrenceRates | RecurrenceBias => [heads, none],
            RecurrenceOutput => [none, Transposition { grain, ..heads }],
            _ => [none; 2],
        })
    }

    /// Gives `take` each row as GGUF has it, until it says false. Says whether it took them all.
    /// `info` has passed the architecture's checks, or for a half, [`fits`](Self::fits).
    fn each_row(
        self,
        config: &Config,
        (stack, half): (&[Tensor], Option<Half>),
        info: &TensorInfo,
        mut take: impl FnMut(&Row) -> Result<bool>,
    ) -> Result<bool> {
        let [mut outputs, mut inputs] = self.orders(config)?;
        match half {
            Some(Half::Down) => outputs = Transposition::NONE,
            Some(Half::Up) => inputs = Transposition::NONE,
            None => {}
        }
        let [rows, columns] = if info.shape.len() == 1 { [inputs, outputs] } else { [outputs, inputs] };
        let is_shifted = config.family.shifts_norms
            && info.name.ends_with("norm.weight")
            && self.role != Role::RecurrenceNorm;
        let change = |x: f32| match self.role {
            Role::RecurrenceRates => -x.exp(),
            _ if is_shifted => x + 1.0,
            _ => x,
        };
        let length = info.shape[0] as usize;
        let order: Vec<_> = (0..length).map(|at| columns.source(at)).collect();
        let (mut stored, mut ordered) = (Row::new(length), Row::new(length));
        for source in stack {
            for row in 0..source.shape.iter().product::<u64>() as usize / length {
                (source.read_row)(rows.source(row), &mut stored);
                for (at, &from) in order.iter().enumerate() {
                    (ordered.values[at], ordered.steps[at]) =
                        (change(stored.values[from]), stored.steps[from]);
                }
                if !take(&ordered)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// The smallest type that holds a quantised matrix exactly, if any does.
    pub fn exact_type(
        self,
        config: &Config,
        stack: &[Tensor],
        info: &TensorInfo,
    ) -> Result<Option<TensorType>> {
        for kind in Encoder::EXACT_TYPES {
            let mut encoder = Encoder::new(kind, true);
            if self.each_row(config, (stack, None), info, |row| Ok(encoder.holds(row)))? {
                return Ok(Some(kind));
            }
        }
        Ok(None)
    }

    /// What [writing](Self::write) a quantised matrix would change.
    pub fn fit(self, config: &Config, stack: &[Tensor], info: &TensorInfo) -> Result<Fit> {
        let (mut encoder, mut fit) = (Encoder::new(info.kind, true), Fit::default());
        self.each_row(config, (stack, None), info, |row| encoder.measure(row, &mut fit).map(|()| true))?;
        Ok(fit)
    }

    pub fn write(
        self,
        config: &Config,
        source: (&[Tensor], Option<Half>),
        info: &TensorInfo,
        output: &mut Output,
    ) -> Result<()> {
        let mut encoder = Encoder::new(info.kind, source.0[0].is_packed);
        self.each_row(config, source, info, |row| {
            encoder.encode(row)?;
            output.write(&encoder.bytes).map(|()| true)
        })?;
        output.write(&vec![0; (info.bytes.next_multiple_of(ALIGNMENT) - info.bytes) as usize])
    }
}
