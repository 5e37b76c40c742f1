//! A tunable problem as a plan of its own: at its real shape for timing, or a small one whose answer the reference
//! back end can check.

use std::future::poll_fn;

use minnow_engine::{
    Result,
    backend::{Backend, Capacity},
    batch::Batch,
    format::TensorType,
    kv_cache::{KvCacheSize, PAGE_TOKENS, PageId},
    plan::{Op, Plan},
    random::Random,
    reference::Reference,
    spec::{AttentionMask, Heads, KvCacheShape, Norm, ScoreParams},
    weights::Weight,
};

use crate::{
    Device, Gpu,
    candidates::{Candidate, Form, MatMulShape, Problem, Target, Tokens},
    fusion::Epilogue,
    inputs::MAX_DECODE_ROWS,
    kernels::{Kernel, Program},
};

/// Prefill is timed on this many rows, and attention at this many positions.
pub const TIMED_PREFILL_ROWS: usize = 64;
const TIMED_POSITIONS: usize = 512;
/// More matrix rows than this fill no more of a GPU, and an output head's would take much memory.
const MAX_TIMED_MATRIX_ROWS: usize = 8192;

// A check fills a whole workgroup of every candidate, and then part of another.
const CHECKED_MATRIX_ROWS: usize = 76;
const CHECKED_PREFILL_ROWS: usize = 67;
/// A sub-block for each of the matvec's lanes, and then one more for some of them.
const CHECKED_MATVEC_COLUMNS: usize = 1280;
const CHECKED_MATMUL_COLUMNS: usize = 256;
const CHECKED_POSITIONS: usize = 150;
const CHECKED_PAGES: usize = 2;

/// The largest relative L2 error of a checked row. The reference rounds as the candidate does, so only an
/// activation that rounds the other way comes near it.
const TOLERANCE: f32 = 0.005;

/// `‖found − expected‖ / ‖expected‖`.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let error: f32 = found.iter().zip(expected).map(|(x, y)| (x - y) * (x - y)).sum();
    (error / expected.iter().map(|y| y * y).sum::<f32>().max(f32::MIN_POSITIVE)).sqrt()
}

/// A NaN is close to nothing.
pub fn is_close(found: &[f32], expected: &[f32], tolerance: f32) -> bool {
    relative_error(found, expected) <= tolerance
}

/// Random contents for each weight that a plan uses, which keep activations near 1.
pub fn random_weights(plan: &Plan, random: &mut Random) -> Vec<(usize, Vec<u8>)> {
    let contents = |(id, weight): (usize, &Weight)| {
        let mut matmuls = plan.ops.iter().filter(|op| matches!(op, Op::MatMul { .. } | Op::Moe { .. }));
        let is_multiplied = matmuls.any(|op| op.weights().any(|weight| weight == id));
        let size = if is_multiplied { (weight.columns as f32).sqrt().recip() } else { 1.0 };
        (id, weight.kind.random(weight.columns * weight.rows, size, random))
    };
    plan.weights.iter().enumerate().filter(|(_, weight)| weight.rows > 0).map(contents).collect()
}

fn matmul_plan(MatMulShape { kind, rows, columns, has_norm, epilogue }: MatMulShape) -> Plan {
    let [input, normed, out, other] = [0, 1, 2, 3];
    let [norm_weight, weight, up_weight] = [0, 1, 2];
    let rows = if matches!(epilogue, Epilogue::Gate(_)) { rows / 2 } else { rows };
    let matrix = Weight { kind, columns, rows, is_matrix: true };
    let vector = Weight { kind: TensorType::F32, columns, rows: 1, is_matrix: false };
    let mut ops = vec![Op::Receive { index: 0, out: input }];
    if let Epilogue::Add(_) = epilogue {
        ops.push(Op::Receive { index: 1, out });
    }
    if has_norm {
        let norm = Norm { weight: Some(norm_weight), ..Norm::rms(columns, 1e-5) };
        ops.push(Op::Norm { input, norm, out: normed });
    }
    let matmul =
        |weight, out| Op::MatMul { input: if has_norm { normed } else { input }, weight, bias: None, out };
    match epilogue {
        Epilogue::Store => ops.push(matmul(weight, out)),
        Epilogue::Add(factor) => {
            ops.extend([matmul(weight, other), Op::Add { input: other, factor, sum: out }])
        }
        Epilogue::Gate(activation) => ops.extend([
            matmul(weight, out),
            matmul(up_weight, other),
            Op::Activate { buffer: out, activation, multiplier: Some((other, 0)) },
        ]),
    }
    let buffers = vec![columns, columns, rows, rows];
    Plan { ops, buffers, weights: vec![vector, matrix, matrix], logits: out, ..Plan::default() }
        .without_unused_weights()
}

fn attention_plan(heads: Heads) -> Plan {
    let [query, key, value, out] = [0, 1, 2, 3];
    let mut ops: Vec<_> = [query, key, value].map(|out| Op::Receive { index: out, out }).into();
    ops.push(Op::KvCacheWrite { cache: 0, key, value });
    ops.push(Op::Attention { cache: 0, query, scores: ScoreParams::for_head_size(heads.size), out });
    Plan {
        ops,
        buffers: vec![heads.query_width(), heads.kv_width(), heads.kv_width(), heads.query_width()],
        kv_caches: vec![KvCacheShape { heads, mask: AttentionMask::Causal }],
        logits: out,
        ..Plan::default()
    }
}

/// A plan that has one problem, and batches for it. The last batch is the one that matters.
pub struct Case {
    problem: Problem,
    plan: Plan,
    pub batches: Vec<Batch>,
    /// The share of the real problem's work that the last batch does.
    pub share: f64,
}

impl Case {
    fn new(problem: Problem, share: f64) -> Self {
        let plan = match problem {
            Problem::MatMul(_, shape) => matmul_plan(shape),
            Problem::Attention { heads, cache_type, .. } => Plan { cache_type, ..attention_plan(heads) },
        };
        Self { problem, plan, batches: Vec::new(), share }
    }

    /// Adds a batch of `rows` that ends at position `end`. Its block table goes round `pages` pages.
    fn push(&mut self, rows: usize, end: usize, pages: usize) {
        let table: Vec<_> = (0..end.div_ceil(PAGE_TOKENS)).map(|page| (page % pages) as PageId).collect();
        let mut batch = Batch::default();
        batch.push(&vec![0; rows], end - rows, &table, rows);
        self.batches.push(batch);
    }

    /// No kernel's time depends on its data, so this one has none.
    pub fn for_timing(problem: Problem) -> Self {
        let mut case = match problem {
            Problem::MatMul(tokens, shape) => {
                let rows = shape.rows.min(MAX_TIMED_MATRIX_ROWS);
                Self::new(
                    Problem::MatMul(tokens, MatMulShape { rows, ..shape }),
                    rows as f64 / shape.rows as f64,
                )
            }
            Problem::Attention { .. } => Self::new(problem, 1.0),
        };
        case.push(problem.timed_rows(), TIMED_POSITIONS, usize::MAX);
        case
    }

    pub fn for_check(problem: Problem) -> Self {
        match problem {
            Problem::MatMul(tokens, shape) => {
                let (batch_rows, columns) = match tokens {
                    Tokens::One => (1, CHECKED_MATVEC_COLUMNS),
                    Tokens::Few => (5, CHECKED_MATVEC_COLUMNS),
                    Tokens::Many => (CHECKED_PREFILL_ROWS, CHECKED_MATMUL_COLUMNS),
                };
                let shape =
                    MatMulShape { rows: CHECKED_MATRIX_ROWS, columns: shape.columns.min(columns), ..shape };
                let mut case = Self::new(Problem::MatMul(tokens, shape), 0.0);
                case.push(batch_rows, batch_rows, usize::MAX);
                case
            }
            Problem::Attention { is_decode, heads, cache_type } => {
                let key_value = heads.key_value.min(2);
                let heads = Heads { query: key_value * heads.group_size(), key_value, ..heads };
                let mut case = Self::new(Problem::Attention { is_decode, heads, cache_type }, 0.0);
                // The first batches fill the pages, with the same kernel.
                let filled = CHECKED_PAGES * PAGE_TOKENS;
                let step = if is_decode { MAX_DECODE_ROWS } else { filled };
                (step..=filled).step_by(step).for_each(|end| case.push(step, end, CHECKED_PAGES));
                case.push(if is_decode { 1 } else { MAX_DECODE_ROWS + 3 }, CHECKED_POSITIONS, CHECKED_PAGES);
                case
            }
        }
    }

    pub fn program(&self, target: &Target, candidate: Candidate, lanes: usize) -> Result<Program> {
        let rows = self.batches.iter().map(|batch| batch.rows.len()).max().unwrap_or(0);
        let cache = KvCacheSize { pages: TIMED_POSITIONS / PAGE_TOKENS, ..KvCacheSize::default() };
        let capacity = Capacity { rows, outputs: rows, cache, samples: false };
        Program::new(&self.plan, capacity, &target.forcing(&self.problem, candidate, lanes))
    }

    /// The kernels of one of its programs that its last batch runs.
    pub fn kernels<'a>(&self, program: &'a Program) -> impl Iterator<Item = &'a Kernel> + Clone + use<'a> {
        let rows = self.batches.last().map_or(0, |batch| batch.rows.len());
        program.kernels().filter(move |kernel| kernel.rows.contains(&rows))
    }
}

impl Problem {
    /// The rows of the batch that it is timed on.
    pub fn timed_rows(&self) -> usize {
        match self {
            _ if self.is_prefill() => TIMED_PREFILL_ROWS,
            Self::MatMul(Tokens::Few, _) => 4,
            _ => 1,
        }
    }

    /// The multiply-adds of that batch.
    pub fn timed_work(&self) -> f64 {
        let per_row = match *self {
            Self::MatMul(_, shape) => shape.rows as f64 * shape.columns as f64,
            Self::Attention { heads, .. } => (2 * heads.query_width() * TIMED_POSITIONS) as f64,
        };
        self.timed_rows() as f64 * per_row
    }
}

/// A small case with random contents, against which candidates are checked.
pub struct Check {
    pub case: Case,
    weights: Vec<(usize, Vec<u8>)>,
    /// The reference's outputs, once they are needed: exact, and with activations rounded to int8.
    expected: [Option<Vec<Vec<f32>>>; 2],
}

impl Check {
    pub fn new(problem: Problem) -> Self {
        let mut case = Case::for_check(problem);
        let mut random = Random::new(0);
        let weights = random_weights(&case.plan, &mut random);
        for batch in &mut case.batches {
            for op in &case.plan.ops {
                if let Op::Receive { out, .. } = *op {
                    let values = 0..batch.rows.len() * case.plan.buffers[out];
                    batch.inputs.push(values.map(|_| 4.0 * random.uniform() as f32 - 2.0).collect());
                }
            }
        }
        Self { case, weights, expected: [None, None] }
    }

    /// Submits the case on a candidate.
    pub fn start(&self, device: &Device, candidate: Candidate, lanes: usize) -> Result<Gpu> {
        let program = self.case.program(&device.target(), candidate, lanes)?;
        let mut gpu = Gpu::with_program(device, self.case.plan.clone(), program);
        self.weights.iter().try_for_each(|(id, bytes)| gpu.load(*id, 0, bytes))?;
        self.case.batches.iter().try_for_each(|batch| gpu.submit(batch.clone()))?;
        Ok(gpu)
    }

    /// Whether what was [started](Self::start) gives the right answer.
    pub async fn passes(&mut self, mut gpu: Gpu, candidate: Candidate) -> Result<bool> {
        let rounds = candidate.form().is_some_and(Form::is_packed);
        let expected = match &mut self.expected[usize::from(rounds)] {
            Some(expected) => expected,
            empty => {
                let mut reference = Reference::new(self.case.plan.clone())?;
                reference.quantises_activations = rounds;
                self.weights.iter().try_for_each(|(id, bytes)| reference.load(*id, 0, bytes))?;
                self.case.batches.iter().try_for_each(|batch| reference.run(batch.clone()))?;
                let rows = self.case.batches.last().map_or(0, |batch| batch.rows.len());
                empty.insert((0..rows).map(|row| reference.logits(row).to_vec()).collect())
            }
        };
        poll_fn(|context| gpu.poll(context.waker())).await?;
        Ok(expected.iter().enumerate().all(|(row, expected)| is_close(gpu.logits(row), expected, TOLERANCE)))
    }
}
