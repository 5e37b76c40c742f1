//! The kernels that can be tuned, the candidates for each, and the choice among them.
//!
//! No candidate is best on every GPU. Packed dot products are four times as cheap as floats where they are an
//! instruction, and dearer where they are emulated. A pass that prepares the input pays for a large matrix, and not
//! for a small one. So each device times them: see `tuner`.

use std::{fmt, rc::Rc};

use minnow_engine::{
    Result, error,
    format::{SUB_BLOCK, TensorType},
    kv_type::KvCacheType,
    spec::Heads,
    tuning::{KernelTuning, Outcome},
};

use crate::{Features, fusion::Epilogue, layout::PANEL_ROWS};

/// The threads that may share a panel in the matvec. Its reduction needs four, and a gate's two panels must be
/// in one workgroup.
const LANES: [usize; 4] = [32, 16, 8, 4];

/// The batch sizes that have a matmul kernel of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tokens {
    One,
    /// Batched decode and draft tokens: the matvec unpacks each weight once for four of them.
    Few,
    Many,
}

/// A matmul, or several that are fused.
#[derive(Clone, Copy, PartialEq)]
pub struct MatMulShape {
    pub kind: TensorType,
    /// Of all its matrices.
    pub rows: usize,
    pub columns: usize,
    pub has_norm: bool,
    pub epilogue: Epilogue,
}

/// A kernel at one shape: what a candidate is chosen for.
#[derive(Clone, Copy, PartialEq)]
pub enum Problem {
    MatMul(Tokens, MatMulShape),
    Attention { is_decode: bool, heads: Heads, cache_type: KvCacheType },
}

/// How a matmul takes its input and multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// In floats, with the norm fused in and no pass before it.
    Fused,
    /// In floats, on a prepared input.
    Float,
    /// With the signed packed dot product, on an input quantised to int8.
    Int8,
    /// The same with the unsigned one, which is all that some GPUs have.
    Uint8,
}

impl Form {
    pub fn is_packed(self) -> bool {
        matches!(self, Self::Int8 | Self::Uint8)
    }
}

/// What a workgroup of the matmul computes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tile {
    pub tokens: usize,
    pub panels: usize,
    pub tokens_per_thread: usize,
}

const SMALL_TILE: Tile = Tile { tokens: 32, panels: 8, tokens_per_thread: 2 };
const MEDIUM_TILE: Tile = Tile { tokens: 32, panels: 16, tokens_per_thread: 4 };
const LARGE_TILE: Tile = Tile { tokens: 64, panels: 16, tokens_per_thread: 4 };

/// One way to compute a kernel. Each is a pipeline of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Candidate {
    /// Each thread takes this many panels.
    MatVec {
        form: Form,
        panels: usize,
        subgroups: bool,
    },
    MatMul {
        form: Form,
        tile: Tile,
    },
    /// A workgroup takes `4 * query_vecs` queries, and `key_lanes` threads share a key.
    Attention {
        query_vecs: usize,
        key_lanes: usize,
        subgroups: bool,
    },
}

impl Candidate {
    pub fn form(self) -> Option<Form> {
        match self {
            Self::MatVec { form, .. } | Self::MatMul { form, .. } => Some(form),
            Self::Attention { .. } => None,
        }
    }

    pub fn uses_subgroups(self) -> bool {
        matches!(self, Self::MatVec { subgroups: true, .. } | Self::Attention { subgroups: true, .. })
    }
}

impl fmt::Display for Form {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(["fused float", "float", "int8", "uint8"][*self as usize])
    }
}

/// The name under which a candidate's trials are stored.
impl fmt::Display for Candidate {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::MatVec { form, panels, .. } => write!(out, "{form}, {} rows", panels * PANEL_ROWS),
            Self::MatMul { form, tile } => {
                write!(out, "{form}, {}x{}", tile.tokens, tile.panels * PANEL_ROWS)
            }
            Self::Attention { query_vecs, key_lanes, .. } => {
                write!(out, "{} queries, {} keys", 4 * query_vecs, 64 / key_lanes)
            }
        }?;
        out.write_str(if self.uses_subgroups() { ", subgroups" } else { "" })
    }
}

impl Problem {
    /// Problems with the same kernel have the same pipelines.
    pub fn kernel(&self) -> String {
        match *self {
            Self::MatMul(tokens, shape) => {
                format!("{} {}", ["matvec", "matvec4", "matmul"][tokens as usize], shape.kind.name())
            }
            Self::Attention { is_decode, heads, cache_type } => {
                let phase = if is_decode { "decode" } else { "prefill" };
                format!("attention {phase} {} {}", KvCacheType::NAMES[cache_type as usize], heads.size)
            }
        }
    }

    pub fn shape(&self) -> String {
        match *self {
            Self::MatMul(_, MatMulShape { rows, columns, has_norm, epilogue, .. }) => {
                let end = match epilogue {
                    Epilogue::Store => "",
                    Epilogue::Add(_) => ", add",
                    Epilogue::Gate(_) => ", gate",
                };
                format!("{}{rows}×{columns}{end}", if has_norm { "norm, " } else { "" })
            }
            Self::Attention { heads, .. } => format!("{} heads, {} KV heads", heads.query, heads.key_value),
        }
    }

    pub fn is_prefill(&self) -> bool {
        matches!(self, Self::MatMul(Tokens::Many, _) | Self::Attention { is_decode: false, .. })
    }

    pub fn is(&self, tuning: &KernelTuning) -> bool {
        tuning.kernel == self.kernel() && tuning.shape == self.shape()
    }

    /// The candidates that a device can run. The first is the default, and the tuner tries them in this order.
    pub fn candidates(&self, features: Features) -> Vec<Candidate> {
        use Form::*;
        let subgroups = features.subgroups;
        let mut list = match *self {
            Self::MatMul(Tokens::Many, shape) => {
                // In floats, the large tile takes all the workgroup memory, and leaves none for a lookup table.
                let has_table = shape.kind.format().is_some_and(|format| format.shape.has_table());
                let tiles = [
                    (Float, MEDIUM_TILE),
                    (Int8, LARGE_TILE),
                    (Float, SMALL_TILE),
                    (Uint8, SMALL_TILE),
                    (Int8, SMALL_TILE),
                    (Float, if has_table { MEDIUM_TILE } else { LARGE_TILE }),
                ];
                tiles.map(|(form, tile)| Candidate::MatMul { form, tile }).to_vec()
            }
            Self::MatMul(tokens, _) => {
                let forms: &[_] = match tokens {
                    Tokens::One => &[(Fused, 1), (Int8, 2), (Float, 2), (Uint8, 2), (Fused, 2), (Int8, 1)],
                    _ => &[(Float, 1), (Int8, 2), (Uint8, 2), (Int8, 1)],
                };
                let matvec = |&(form, panels): &_, subgroups| Candidate::MatVec { form, panels, subgroups };
                // Subgroups are not quicker everywhere, and a driver's may be faulty.
                let without = forms[..2].iter().map(|form| matvec(form, false));
                forms.iter().map(|form| matvec(form, subgroups)).chain(without).collect()
            }
            Self::Attention { is_decode, heads, .. } => {
                // Eight queries of the largest heads would not fit the workgroup memory.
                let is_wide = heads.size <= 256 && (!is_decode || heads.group_size() > 4);
                let query_vecs = if is_wide { 2 } else { 1 };
                let key_lanes = match is_decode {
                    // Such models have few KV heads, and so few workgroups.
                    true if heads.group_size() > 4 || heads.size > 128 => [4, 1],
                    true => [1, 4],
                    false => [1, 1],
                };
                let shapes = [
                    (query_vecs, key_lanes[0], subgroups),
                    (query_vecs, key_lanes[1], subgroups),
                    (1, key_lanes[0], subgroups),
                    (query_vecs, key_lanes[0], false),
                ];
                let attention = |(query_vecs, key_lanes, subgroups)| Candidate::Attention {
                    query_vecs,
                    key_lanes,
                    subgroups,
                };
                shapes.map(attention).to_vec()
            }
        };
        let can_pack =
            features.packed_dot && matches!(self, Self::MatMul(_, shape) if shape.kind.format().is_some());
        let mut seen = Vec::new();
        list.retain(|&candidate| {
            let is_new = !seen.contains(&candidate);
            seen.push(candidate);
            is_new && (can_pack || !candidate.form().is_some_and(Form::is_packed))
        });
        list
    }

    /// The numbers of lanes that a matvec may have, with the default first: the most that keep three quarters of
    /// them busy. Lanes are a uniform, so trying another number compiles nothing. Other kernels have only 0.
    pub fn lanes(&self) -> Vec<usize> {
        let Self::MatMul(Tokens::One | Tokens::Few, shape) = self else { return vec![0] };
        let sub_blocks = shape.columns.div_ceil(SUB_BLOCK);
        let mut lanes = LANES.to_vec();
        lanes.retain(|&lanes| lanes == 4 || lanes < 2 * sub_blocks);
        let is_busy = |&lanes: &usize| lanes == 4 || 4 * sub_blocks >= 3 * sub_blocks.next_multiple_of(lanes);
        let default = lanes.iter().position(is_busy).unwrap_or(0);
        lanes[..=default].rotate_right(1);
        lanes
    }
}

/// What decides a program's shaders and buffers. It needs no device.
#[derive(Clone)]
pub struct Target {
    pub features: Features,
    /// The device's limit on a binding.
    pub binding_bytes: u64,
    /// A larger matrix or KV cache is split into slices.
    pub slice_bytes: u64,
    /// What has been tried on the device.
    pub tuning: Rc<[KernelTuning]>,
    pub forced: Option<Forced>,
}

/// A choice that a check makes, in place of the tuner.
#[derive(Clone)]
pub enum Forced {
    /// The last candidate of this form, for every kernel that has one.
    Form(Form),
    /// A candidate and its lanes, for the kernel of this name.
    Candidate(String, Candidate, usize),
}

impl Target {
    /// A target that takes one candidate for a problem's kernel, at any shape.
    pub fn forcing(&self, problem: &Problem, candidate: Candidate, lanes: usize) -> Self {
        let forced = Some(Forced::Candidate(problem.kernel(), candidate, lanes));
        Self { tuning: Rc::default(), forced, ..self.clone() }
    }

    /// Why a candidate is not to be used, if it failed at any shape of its kernel.
    pub fn fault(&self, kernel: &str, candidate: &str) -> Option<Outcome> {
        let trials =
            self.tuning.iter().filter(|tuning| tuning.kernel == kernel).flat_map(|tuning| &tuning.trials);
        trials.filter(|trial| trial.candidate == candidate).map(|trial| trial.outcome).find(Outcome::is_fault)
    }

    /// The candidate for a problem, and its lanes: the fastest at that shape, or else at another of the same
    /// kernel, or else the default.
    pub fn choose(&self, problem: &Problem) -> Result<(Candidate, usize)> {
        let kernel = problem.kernel();
        let shape = problem.shape();
        let form = match &self.forced {
            Some(Forced::Candidate(name, candidate, lanes)) if *name == kernel => {
                return Ok((*candidate, *lanes));
            }
            Some(Forced::Form(form)) => Some(*form),
            _ => None,
        };
        let all = problem.candidates(self.features);
        let fault = |candidate: &Candidate| self.fault(&kernel, &candidate.to_string());
        let sound: Vec<_> = all.iter().copied().filter(|candidate| fault(candidate).is_none()).collect();
        let named = |name: &str| sound.iter().copied().find(|candidate| candidate.to_string() == name);
        let default_lanes = problem.lanes()[0];

        let of_kernel = || self.tuning.iter().filter(|tuning| tuning.kernel == kernel);
        for tuning in of_kernel().filter(|tuning| tuning.shape == shape).chain(of_kernel()) {
            if let Some(trial) = tuning.fastest(|trial| named(&trial.candidate).is_some())
                && let Some(candidate) = named(&trial.candidate)
            {
                let keeps_lanes = tuning.shape == shape && LANES.contains(&trial.lanes);
                return Ok((candidate, if keeps_lanes { trial.lanes } else { default_lanes }));
            }
        }
        // Attention has no forms, so it takes its second candidate for one of them and its third for the others.
        let of_form = |form: Form| match problem {
            Problem::Attention { .. } => sound.get(if form == Form::Float { 1 } else { 2 }),
            Problem::MatMul(..) => sound.iter().rfind(|candidate| candidate.form() == Some(form)),
        };
        // A refusal may have been for lack of memory, and a loss for sleep. If either recurs, the load says so.
        let with = |outcome| all.iter().find(|candidate| fault(candidate) == Some(outcome));
        let last_resort = || with(Outcome::Refused).or_else(|| with(Outcome::LostDevice));
        let candidate = form.and_then(of_form).or(sound.first()).or_else(last_resort);
        let candidate = candidate
            .ok_or_else(|| error!(BackendUnavailable, "every kernel for {kernel} gave a wrong answer"))?;
        Ok((*candidate, default_lanes))
    }
}
