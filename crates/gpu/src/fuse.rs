//! Groups a plan's operations into the stages that one shader can do.

use minnow_engine::{
    plan::{BufferId, Op, Plan},
    rope::Rope,
    spec::Norm,
    weights::WeightId,
};

/// With their outputs, the input and a norm's gains, three fill WebGPU's eight storage bindings.
pub const MAX_MATRICES: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    Store,
    Add,
    /// The first product gates the second.
    Gate,
}

pub struct Products {
    pub input: BufferId,
    pub norm: Option<Norm>,
    pub outputs: Vec<(WeightId, BufferId)>,
    pub finish: Finish,
}

pub struct RotateStore {
    pub rope: Option<Rope>,
    /// The buffer to rotate in place, and its head size.
    pub query: Option<(BufferId, usize)>,
    /// The cache, the key and the value.
    pub store: Option<(usize, BufferId, BufferId)>,
}

pub enum Stage {
    Embed { table: WeightId, out: BufferId },
    Norm { input: BufferId, norm: Norm, out: BufferId },
    Products(Products),
    RotateStore(RotateStore),
    Keep([BufferId; 2]),
    Attention { cache: usize, query: BufferId, out: BufferId },
    Elementwise { input: BufferId, out: BufferId, finish: Finish },
}

struct Fuser<'a> {
    plan: &'a Plan,
    /// Whether a matrix is in one binding.
    is_whole: &'a dyn Fn(WeightId) -> bool,
}

pub fn stages(plan: &Plan, is_whole: &dyn Fn(WeightId) -> bool) -> Vec<Stage> {
    let (fuser, mut rest, mut stages) = (Fuser { plan, is_whole }, &plan.ops[..], Vec::new());
    while let [op, after @ ..] = rest {
        let (stage, after) = match *op {
            // The host writes it, before the pass.
            Op::Receive { .. } => {
                rest = after;
                continue;
            }
            Op::Embed { table, out } => (Stage::Embed { table, out }, after),
            Op::Norm { input, norm, out } => fuser
                .normed_products(input, norm, out, after)
                .unwrap_or((Stage::Norm { input, norm, out }, after)),
            Op::MatMul { input, .. } => {
                let (products, after) = fuser.products(input, rest);
                (Stage::Products(products), after)
            }
            Op::Rope { buffer, head_size, rope } => {
                let (store, after) = fuser.store_after(buffer, head_size, rope, after);
                (
                    Stage::RotateStore(RotateStore {
                        rope: Some(rope),
                        query: Some((buffer, head_size)),
                        store,
                    }),
                    after,
                )
            }
            Op::CacheWrite { cache, key, value } => (
                Stage::RotateStore(RotateStore { rope: None, query: None, store: Some((cache, key, value)) }),
                after,
            ),
            Op::KeepOutputRows { buffers } => (Stage::Keep(buffers), after),
            Op::Attention { cache, query, out } => (Stage::Attention { cache, query, out }, after),
            Op::GatedActivation { gate, up } => {
                (Stage::Elementwise { input: up, out: gate, finish: Finish::Gate }, after)
            }
            Op::Add { input, sum } => (Stage::Elementwise { input, out: sum, finish: Finish::Add }, after),
        };
        stages.push(stage);
        rest = after;
    }
    stages
}

impl Fuser<'_> {
    /// Whether nothing after this point needs what the buffer now holds.
    fn is_spent(&self, buffer: BufferId, later: &[Op]) -> bool {
        let next_use = later.iter().find(|op| op.reads().contains(&buffer) || op.writes() == Some(buffer));
        next_use.map_or(buffer != self.plan.logits, |op| !op.reads().contains(&buffer))
    }

    /// The products of `input` that `ops` start with, and the operations after them.
    fn products<'a>(&self, input: BufferId, mut ops: &'a [Op]) -> (Products, &'a [Op]) {
        let mut outputs: Vec<(WeightId, BufferId)> = Vec::new();
        while let [Op::MatMul { input: next, weight, out }, after @ ..] = ops
            && *next == input
            && outputs.len() < MAX_MATRICES
            && outputs
                .iter()
                .all(|other| other.1 != *out && (self.is_whole)(other.0) && (self.is_whole)(*weight))
        {
            outputs.push((*weight, *out));
            ops = after;
        }
        let (finish, after) = match (&mut outputs[..], ops) {
            ([(_, out)], [Op::Add { input: added, sum }, after @ ..])
                if added == out && *sum != input && self.is_spent(*added, after) =>
            {
                *out = *sum;
                (Finish::Add, after)
            }
            ([first, second], [Op::GatedActivation { gate, up }, after @ ..])
                if (first.1, second.1) == (*gate, *up) && self.is_spent(*up, after) =>
            {
                // The second product writes the result.
                (first.1, second.1) = (*up, *gate);
                (Finish::Gate, after)
            }
            _ => (Finish::Store, ops),
        };
        (Products { input, norm: None, outputs, finish }, after)
    }

    fn normed_products<'a>(
        &self,
        input: BufferId,
        norm: Norm,
        normed: BufferId,
        ops: &'a [Op],
    ) -> Option<(Stage, &'a [Op])> {
        let (products, after) = self.products(normed, ops);
        let writes_input = products.outputs.iter().any(|output| output.1 == input);
        (!products.outputs.is_empty() && !writes_input && self.is_spent(normed, after))
            .then_some((Stage::Products(Products { input, norm: Some(norm), ..products }), after))
    }

    /// The cache write that follows a query's rotation, if its key is rotated in the same way.
    fn store_after<'a>(
        &self,
        query: BufferId,
        head_size: usize,
        rope: Rope,
        ops: &'a [Op],
    ) -> (Option<(usize, BufferId, BufferId)>, &'a [Op]) {
        if let [rotation, Op::CacheWrite { cache, key, value }, after @ ..] = ops
            && *rotation == (Op::Rope { buffer: *key, head_size, rope })
            && (self.plan.caches[*cache].size, self.plan.caches[*cache].query * head_size)
                == (head_size, self.plan.buffers[query])
            && (query != *key && query != *value && key != value)
            && self.is_spent(*key, after)
        {
            return (Some((*cache, *key, *value)), after);
        }
        (None, ops)
    }
}
