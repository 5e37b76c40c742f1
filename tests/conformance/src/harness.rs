//! The harness: builds a small plan with its weights, runs it on a back end under several batch schedules,
//! and compares the outputs with the reference's.

use minnow_cpu::{Cpu, Isa, Pool};
use minnow_engine::{
    Token, arch,
    backend::Backend,
    batch::Batch,
    format::TensorType,
    gguf::read_header,
    kv_cache::{PAGE_TOKENS, PageId},
    plan::{BufferId, EmbedIndex, Op, Plan},
    random::Random,
    reference::Reference,
    weights::{LOAD_ROW_MULTIPLE, Weight, WeightId},
};

/// How many outputs a check compared, or what went wrong.
pub type CheckResult = Result<usize, String>;

/// Makes a back end for a plan. The second argument is the schedule's index, with which to vary what should
/// not matter, such as the thread count.
pub type MakeBackend = Box<dyn Fn(Plan, usize) -> minnow_engine::Result<Box<dyn Backend>>>;

/// A back end under test.
pub struct TestBackend {
    pub name: String,
    pub make: MakeBackend,
    /// Whether every schedule must give the same bits.
    pub is_batch_invariant: bool,
    pub rounding: Rounding,
}

/// Whether matmuls with quantised weights quantise their activations to int8.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    Never,
    /// As [`Reference::quantises_activations`] does.
    Always,
}

/// The CPU back end, on every instruction set of this processor.
pub fn cpu_backends() -> Vec<TestBackend> {
    let tested = |isa: Isa| TestBackend {
        name: isa.name().into(),
        // Where threads cannot start, as in wasm, the calling thread steals all the work. With a clock, the second
        // decode step reads the weights in the other order. This one stands still, so nothing else changes.
        make: Box::new(move |plan, index| {
            Ok(Box::new(Cpu::new(plan, isa, Pool::spawn_with(1 + index % 3, Some(|| 0.0)))?))
        }),
        is_batch_invariant: true,
        rounding: Rounding::Always,
    };
    Isa::available().into_iter().map(tested).collect()
}

/// A plan with its weights. Token `n` selects row `n` of each input.
#[derive(Default)]
pub struct Case {
    pub plan: Plan,
    pub weights: Vec<Vec<u8>>,
    /// See [`Reference::quantises_activations`].
    pub quantises_activations: bool,
}

/// How the rows of a case are cut into batches: for each step, how many rows each sequence gives.
pub type Schedule = Vec<Vec<usize>>;

pub fn uniform(count: usize, size: f32, random: &mut Random) -> Vec<f32> {
    (0..count).map(|_| (2.0 * random.uniform() as f32 - 1.0) * size).collect()
}

pub fn float_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

impl Case {
    pub fn of_file(file: &[u8], context_length: usize) -> minnow_engine::Result<Self> {
        let mut spec = arch::describe(&read_header(file)?)?;
        spec.set_context_length(context_length);
        let plan = Plan::new(&spec);
        let weights = spec
            .sources
            .iter()
            .zip(&plan.weights)
            .map(|(source, weight)| source.read(weight, &[file]).into());
        Ok(Self { weights: weights.collect(), plan, quantises_activations: false })
    }

    pub fn vector(&mut self, values: &[f32]) -> WeightId {
        self.weight(TensorType::F32, values.len(), false, float_bytes(values))
    }

    pub fn weight(&mut self, kind: TensorType, columns: usize, is_matrix: bool, bytes: Vec<u8>) -> WeightId {
        self.plan.weights.push(Weight { kind, columns, rows: bytes.len() / kind.bytes(columns), is_matrix });
        self.weights.push(bytes);
        self.weights.len() - 1
    }

    /// A new buffer. The last one made is the case's result, unless `plan.logits` is set afterwards.
    pub fn buffer(&mut self, width: usize) -> BufferId {
        self.plan.logits = self.plan.buffers.len();
        self.plan.buffers.push(width);
        self.plan.logits
    }

    pub fn embed(&mut self, kind: TensorType, width: usize, bytes: Vec<u8>) -> BufferId {
        let table = self.weight(kind, width, true, bytes);
        let out = self.buffer(width);
        self.plan.ops.push(Op::Embed { table, index: EmbedIndex::Token, out });
        out
    }

    pub fn input(&mut self, width: usize, values: &[f32]) -> BufferId {
        self.embed(TensorType::F32, width, float_bytes(values))
    }

    /// Runs a schedule, and returns each sequence's outputs in turn. Sequence `n` has the tokens `n`, `n +
    /// 1`, ….
    pub fn outputs(&self, backend: &mut dyn Backend, schedule: &Schedule) -> minnow_engine::Result<Vec<f32>> {
        for (id, (weight, bytes)) in self.plan.weights.iter().zip(&self.weights).enumerate() {
            for (index, rows) in bytes.chunks(2 * LOAD_ROW_MULTIPLE * weight.row_bytes()).enumerate() {
                backend.load(id, index * 2 * LOAD_ROW_MULTIPLE, rows)?;
            }
        }
        let sequences = schedule[0].len();
        let tokens = self.plan.weights[0].rows;
        let pages_each = schedule.iter().flatten().sum::<usize>().div_ceil(PAGE_TOKENS);
        // The block tables are reversed and interleaved, so that nothing can rely on the order of pages.
        let pages = |sequence| {
            (0..pages_each).rev().map(|page| (page * sequences + sequence) as PageId).collect::<Vec<_>>()
        };
        let mut positions = vec![0; sequences];
        let mut outputs = vec![Vec::new(); sequences];
        // A sliding window gets a ring of just enough pages, which it reuses.
        let most_rows = schedule.iter().flatten().max().copied().unwrap_or(0);
        let ring = (self.plan.cache_needs().window.unwrap_or(0) + most_rows).div_ceil(PAGE_TOKENS) + 1;
        let mut states: Vec<Option<PageId>> = vec![None; sequences];
        for (number, step) in schedule.iter().enumerate() {
            let mut batch = Batch::default();
            let mut owners = Vec::new();
            for (sequence, &rows) in step.iter().enumerate().filter(|&(_, &rows)| rows > 0) {
                let first = positions[sequence];
                let ids: Vec<_> =
                    (first..first + rows).map(|position| ((position + sequence) % tokens) as Token).collect();
                let block_table = batch.push(&ids, first, &pages(sequence), rows);
                let in_ring = |page| (page % ring * sequences + sequence) as PageId;
                block_table.window_pages = (0..block_table.pages.len()).map(in_ring).collect();
                // A recurrent state is updated in place in some steps, and moves to another slot in others.
                block_table.state_out = (2 * sequence + number / 2 % 2) as PageId;
                block_table.state_in = states[sequence].replace(block_table.state_out);
                positions[sequence] += rows;
                owners.extend(std::iter::repeat_n(sequence, rows));
            }
            backend.run(batch)?;
            owners
                .iter()
                .enumerate()
                .for_each(|(output, &owner)| outputs[owner].extend_from_slice(backend.logits(output)));
        }
        Ok(outputs.concat())
    }

    /// Every back end must be within `tolerance` of the reference, relative to the root mean square of the
    /// reference's outputs. A batch-invariant one must also give the same bits on every schedule.
    pub fn check(
        &self,
        backends: &[TestBackend],
        name: &str,
        tolerance: f32,
        schedules: &[Schedule],
    ) -> CheckResult {
        let describe = |error: minnow_engine::Error| format!("{name}: {error}");
        let mut reference = Reference::new(self.plan.clone()).map_err(describe)?;
        reference.quantises_activations = self.quantises_activations;
        let expected = self.outputs(&mut reference, &schedules[0]).map_err(describe)?;
        let rms = (expected.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / expected.len() as f64).sqrt()
            as f32;
        if !rms.is_normal() {
            return Err(format!(
                "{name}: the reference's outputs have an RMS of {rms}, so they prove nothing"
            ));
        }
        let mut compared = 0;
        for tested in backends {
            let mut first: Option<Vec<f32>> = None;
            for (index, schedule) in schedules.iter().enumerate() {
                let mut backend = (tested.make)(self.plan.clone(), index).map_err(describe)?;
                let found = self.outputs(&mut *backend, schedule).map_err(describe)?;
                let (wanted, allowed) =
                    first.as_ref().map_or((&expected, tolerance * rms), |first| (first, 0.0));
                let is_close =
                    |at: usize| found.len() == wanted.len() && (found[at] - wanted[at]).abs() <= allowed;
                if let Some(at) = (0..wanted.len()).find(|&at| !is_close(at)) {
                    let tested = &tested.name;
                    let found = found.get(at);
                    let wanted = wanted[at];
                    return Err(format!(
                        "{name}, {tested}, schedule {index}: output {at} is {found:?}, not {wanted} ± {allowed}"
                    ));
                }
                compared += found.len();
                first = first.or(tested.is_batch_invariant.then_some(found));
            }
        }
        Ok(compared)
    }
}

/// One sequence of `rows`: all at once, one at a time, and in batches of 1, 2, 3, ….
pub fn schedules(rows: usize) -> Vec<Schedule> {
    let mut growing = Vec::new();
    let mut left = rows;
    while left > 0 {
        growing.push(vec![left.min(growing.len() + 1)]);
        left -= growing[growing.len() - 1][0];
    }
    vec![vec![vec![rows]], vec![vec![1]; rows], growing]
}
