//! Groups a plan's operations into the stages that one shader can do.

use minnow_engine::{
    activation::Activation,
    adapter::Adaptation,
    plan::{BufferId, Index, Op, Plan},
    rope::Rope,
    spec::{DeltaRule, Experts, Norm, Scores},
    weights::WeightId,
};

/// With their outputs, the input and the vectors, three fill WebGPU's eight storage bindings.
pub const MAX_MATRICES: usize = 3;

#[derive(Clone, Copy)]
pub enum Finish {
    Store,
    /// This many times the product is added.
    Add(f32),
    /// The first product gates the second.
    Gate(Activation),
}

pub struct Output {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub out: BufferId,
}

pub struct Products {
    pub input: BufferId,
    pub norm: Option<Norm>,
    pub outputs: Vec<Output>,
    pub finish: Finish,
}

#[derive(Default)]
pub struct RotateStore {
    pub rope: Option<Rope>,
    /// For each head of the query, the key and the value.
    pub norms: [Option<Norm>; 3],
    /// The buffer to change in place, and its head size.
    pub query: Option<(BufferId, usize)>,
    /// The cache, the key and the value.
    pub store: Option<(usize, BufferId, BufferId)>,
}

/// The arguments of the operations of the same names.
pub enum Change {
    Activate(Activation, Option<(BufferId, usize)>),
    Add(BufferId, f32),
    Scale(WeightId),
}

pub enum Stage {
    Embed { table: WeightId, index: Index, out: BufferId },
    Norm { input: BufferId, norm: Norm, out: BufferId, added: Option<f32> },
    Products(Products),
    Adapt { input: BufferId, adaptation: Adaptation, sum: BufferId },
    RotateStore(RotateStore),
    Keep,
    Attention { cache: usize, query: BufferId, scores: Scores, out: BufferId },
    Elementwise { out: BufferId, change: Change },
    Convolve { state: usize, buffer: BufferId, taps: WeightId },
    Recur { state: usize, inputs: [BufferId; 3], rule: DeltaRule, out: BufferId },
    Experts { input: BufferId, scores: BufferId, experts: Experts, out: BufferId },
}

struct Fuser<'a> {
    plan: &'a Plan,
    /// Whether a matrix is in one binding.
    is_whole: &'a dyn Fn(WeightId) -> bool,
}

pub fn stages(plan: &Plan, is_whole: &dyn Fn(WeightId) -> bool) -> Vec<Stage> {
    let (fuser, mut rest, mut stages) = (Fuser { plan, is_whole }, &plan.ops[..], Vec::new());
    while let [op, after @ ..] = rest {
        let alone = |stage| (stage, after);
        let elementwise = |out, change| alone(Stage::Elementwise { out, change });
        let (stage, after) = match *op {
            // The host writes it, before the pass.
            Op::Receive { .. } => {
                rest = after;
                continue;
            }
            Op::Embed { table, index, out } => alone(Stage::Embed { table, index, out }),
            Op::Norm { input, norm, out } => (fuser.heads_and_store(rest))
                .or_else(|| fuser.normed_products(input, norm, out, after))
                .unwrap_or_else(|| fuser.norm(input, norm, out, after)),
            Op::MatMul { input, .. } => {
                let (products, after) = fuser.products(input, rest);
                (Stage::Products(products), after)
            }
            Op::Rope { buffer, head_size, rope } => fuser.heads_and_store(rest).unwrap_or_else(|| {
                let query = Some((buffer, head_size));
                alone(Stage::RotateStore(RotateStore { rope: Some(rope), query, ..RotateStore::default() }))
            }),
            Op::CacheWrite { cache, key, value } => alone(Stage::RotateStore(RotateStore {
                store: Some((cache, key, value)),
                ..RotateStore::default()
            })),
            Op::Adapt { input, adaptation, sum } => alone(Stage::Adapt { input, adaptation, sum }),
            Op::KeepOutputRows => alone(Stage::Keep),
            Op::Attention { cache, query, scores, out } => {
                alone(Stage::Attention { cache, query, scores, out })
            }
            Op::Activate { buffer, activation, times } => {
                elementwise(buffer, Change::Activate(activation, times))
            }
            Op::Add { input, factor, sum } => elementwise(sum, Change::Add(input, factor)),
            Op::Scale { buffer, by } => elementwise(buffer, Change::Scale(by)),
            Op::Convolve { state, buffer, taps } => alone(Stage::Convolve { state, buffer, taps }),
            Op::Recur { state, mixed, decay, strength, rule, out } => {
                alone(Stage::Recur { state, inputs: [mixed, decay, strength], rule, out })
            }
            Op::Experts { input, scores, experts, out } => {
                alone(Stage::Experts { input, scores, experts, out })
            }
        };
        stages.push(stage);
        rest = after;
    }
    stages
}

/// Whether it is a plain root-mean-square norm of runs of `size`.
fn is_plain(norm: Norm, size: usize) -> bool {
    norm.size == size && !norm.is_centred && norm.bias.is_none()
}

impl Fuser<'_> {
    /// Whether nothing after this point needs what the buffer now holds.
    fn is_spent(&self, buffer: BufferId, later: &[Op]) -> bool {
        !self.plan.needs(buffer, later)
    }

    /// The factor and the sum, if `ops` start by adding `added` to a buffer other than `input`, and need it no more.
    fn sum_after<'a>(
        &self,
        input: BufferId,
        added: BufferId,
        ops: &'a [Op],
    ) -> Option<(f32, BufferId, &'a [Op])> {
        let [Op::Add { input: next, factor, sum }, after @ ..] = ops else { return None };
        (*next == added && *sum != input && self.is_spent(added, after)).then_some((*factor, *sum, after))
    }

    fn norm<'a>(&self, input: BufferId, norm: Norm, out: BufferId, ops: &'a [Op]) -> (Stage, &'a [Op]) {
        match self.sum_after(input, out, ops) {
            Some((factor, sum, after)) => (Stage::Norm { input, norm, out: sum, added: Some(factor) }, after),
            None => (Stage::Norm { input, norm, out, added: None }, ops),
        }
    }

    /// The products of `input` that `ops` start with, and the operations after them.
    fn products<'a>(&self, input: BufferId, mut ops: &'a [Op]) -> (Products, &'a [Op]) {
        let mut outputs: Vec<Output> = Vec::new();
        while let &[Op::MatMul { input: next, weight, bias, out }, ref after @ ..] = ops
            && next == input
            && outputs.len() < MAX_MATRICES
            && outputs
                .iter()
                .all(|other| other.out != out && (self.is_whole)(other.weight) && (self.is_whole)(weight))
        {
            outputs.push(Output { weight, bias, out });
            ops = after;
        }
        let mut finish = Finish::Store;
        if let [only] = &mut outputs[..]
            && let Some((factor, sum, after)) = self.sum_after(input, only.out, ops)
        {
            (only.out, finish, ops) = (sum, Finish::Add(factor), after);
        } else if let [first @ Output { bias: None, .. }, second @ Output { bias: None, .. }] =
            &mut outputs[..]
            && let &[Op::Activate { buffer, activation, times: Some((up, 0)) }, ref after @ ..] = ops
            && (first.out, second.out) == (buffer, up)
            && self.is_spent(up, after)
        {
            // The second product writes the result.
            (first.out, second.out, finish, ops) = (up, buffer, Finish::Gate(activation), after);
        }
        (Products { input, norm: None, outputs, finish }, ops)
    }

    fn normed_products<'a>(
        &self,
        input: BufferId,
        norm: Norm,
        normed: BufferId,
        ops: &'a [Op],
    ) -> Option<(Stage, &'a [Op])> {
        let (products, after) = self.products(normed, ops);
        let writes_input = products.outputs.iter().any(|output| output.out == input);
        let suits = is_plain(norm, self.plan.buffers[input]) && norm.gains.is_some();
        (suits && !products.outputs.is_empty() && !writes_input && self.is_spent(normed, after))
            .then_some((Stage::Products(Products { input, norm: Some(norm), ..products }), after))
    }

    /// A cache write, with whatever norms and rotations of its heads and of a query's come just before it.
    fn heads_and_store<'a>(&self, ops: &'a [Op]) -> Option<(Stage, &'a [Op])> {
        let count = ops.iter().position(|op| !matches!(op, Op::Norm { .. } | Op::Rope { .. }))?;
        let (mut before, &[Op::CacheWrite { cache, key, value }, ref after @ ..]) = ops.split_at(count)
        else {
            return None;
        };
        let (heads, query) = (self.plan.caches[cache].heads, before.first()?.writes()?);
        let mut stage = RotateStore {
            query: Some((query, heads.size)),
            store: Some((cache, key, value)),
            ..RotateStore::default()
        };
        for (slot, buffer) in stage.norms.iter_mut().zip([query, key, value]) {
            if let &[Op::Norm { input, norm, out }, ref rest @ ..] = before
                && [input, out] == [buffer; 2]
                && is_plain(norm, heads.size)
            {
                (*slot, before) = (Some(norm), rest);
            }
        }
        if let &[Op::Rope { rope, .. }, ..] = before
            && before == [query, key].map(|buffer| Op::Rope { buffer, head_size: heads.size, rope })
        {
            (stage.rope, before) = (Some(rope), &[]);
        }
        let are_apart = query != key && query != value && key != value;
        let suits = before.is_empty() && are_apart && self.plan.buffers[query] == heads.query_width();
        (suits && self.is_spent(key, after) && self.is_spent(value, after))
            .then_some((Stage::RotateStore(stage), after))
    }
}
