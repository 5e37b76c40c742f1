//! The backward pass. It walks the engine's plan in reverse, with one rule for each kind of operation, and
//! knows nothing of any model.

mod attention;
pub mod loss;
mod rules;
mod tape;
mod transposed;

use std::collections::BTreeMap;

use minnow_engine::{
    Result,
    adapter::Adaptation,
    backend::Batch,
    ensure, error,
    format::{PART, TensorType},
    plan::{BufferId, Op, Plan},
    spec::ModelSpec,
    weights::WeightId,
};

use self::{attention::Attention, rules::Unrotation, tape::Tape, transposed::Transposed};
use crate::{
    math::{Matrix, Workers},
    original::{Original, Stored, slabs},
    pass::{Pass, RESIDUAL, Runner},
};

/// Rows of logits at a time, since each is as wide as the vocabulary.
pub const HEAD_ROWS: usize = 128;

/// Beyond this, the first segments keep only their inputs, and are run again.
const TAPE_BYTES: usize = 600 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    AsStored,
    /// Float matrices become Q8_0, which halves their memory and their time.
    Bytes,
}

/// Replaces the logits of some rows of the batch with the gradient at them.
pub type Loss<'a> = &'a mut dyn FnMut(&[usize], &mut Matrix) -> Result<()>;

/// Hears the gradient at a frozen matrix's product, and at the weights of each half of an adaptation.
pub type Listener<'a> = &'a mut dyn FnMut(WeightId, &Matrix);

/// The gradient so far at each buffer.
#[derive(Default)]
struct Gradients(BTreeMap<BufferId, Matrix>);

impl Gradients {
    fn add(&mut self, buffer: BufferId, gradient: Matrix) {
        match self.0.get_mut(&buffer) {
            Some(sum) => sum.add(1.0, &gradient),
            None => drop(self.0.insert(buffer, gradient)),
        }
    }

    fn take(&mut self, buffer: BufferId) -> Result<Matrix> {
        self.0.remove(&buffer).ok_or_else(|| error!(Internal, "an operation's result is never used"))
    }
}

/// A whole model, loaded to run in both directions.
pub struct Network<'a> {
    original: &'a Original,
    workers: &'a Workers,
    pass: Pass,
    runner: Runner,
    /// Made at the first backward pass, so a teacher has none.
    transposed: Option<Transposed>,
    halves: BTreeMap<WeightId, Matrix>,
    unrotations: Vec<Unrotation>,
    pub tape_bytes: usize,
}

impl<'a> Network<'a> {
    pub fn ensure_trainable(spec: &ModelSpec) -> Result<()> {
        let obstacle = Plan::new(spec).ops.iter().find_map(|op| match op {
            Op::Convolve { .. } | Op::Recur { .. } => Some("convolutions or recurrences"),
            Op::Experts { .. } => Some("experts"),
            _ => spec.pooling().map(|_| "no head that predicts tokens"),
        });
        ensure!(
            obstacle.is_none(),
            UnsupportedModel,
            "this needs a language model with dense attention layers, and this {} model has {}",
            spec.architecture,
            obstacle.unwrap_or_default()
        );
        Ok(())
    }

    /// `spec` is the original's, with any adaptations. Each half of those must be [set](Self::set_half).
    pub fn new(
        original: &'a Original,
        spec: ModelSpec,
        precision: Precision,
        workers: &'a Workers,
    ) -> Result<Self> {
        let mut pass = Pass::new(&spec);
        let base = &mut pass.plan.weights[..original.spec.weights.len()];
        for weight in base.iter_mut().filter(|weight| weight.is_matrix && precision == Precision::Bytes) {
            if weight.kind.format().is_none() && weight.columns.is_multiple_of(PART) {
                weight.kind = TensorType::Q8_0;
            }
        }
        let mut runner = Runner::empty(pass.plan.clone(), workers)?;
        for (id, (weight, stored)) in pass.plan.weights.iter().zip(&original.spec.weights).enumerate() {
            if weight.kind != stored.kind {
                let encode =
                    |slab| Ok(Stored::encode_rows(weight.kind, &original.rows(id, slab), workers)?.bytes);
                runner.load(id, &slabs(weight.rows).map(encode).collect::<Result<Vec<_>>>()?.concat())?;
            } else if weight.rows > 0 {
                runner
                    .load(id, &original.stored(id).bytes)
                    .map_err(|error| error.within(original.name(id)))?;
            }
            original.release();
        }
        let (halves, unrotations) = Default::default();
        Ok(Self {
            original,
            workers,
            pass,
            runner,
            transposed: None,
            halves,
            unrotations,
            tape_bytes: TAPE_BYTES,
        })
    }

    pub fn set_half(&mut self, id: WeightId, values: Matrix) -> Result<()> {
        self.runner.load(id, &Stored::encode(TensorType::F32, &values.values)?.bytes)?;
        self.halves.insert(id, values);
        Ok(())
    }

    /// The residual stream that the head takes.
    pub fn hidden(&mut self, batch: &Batch) -> Result<Matrix> {
        self.runner.start(batch, &[], &[])?;
        self.runner.run(0..self.pass.head().ops.start)?;
        Ok(self.runner.read(RESIDUAL))
    }

    /// Of at most [`HEAD_ROWS`] rows.
    pub fn logits(&mut self, hidden: &Matrix) -> Result<Matrix> {
        self.runner.start_rows(RESIDUAL, hidden)?;
        self.runner.run(self.pass.head().ops.clone())?;
        Ok(self.runner.read(self.pass.plan.logits))
    }

    /// Runs whole sequences, of which the rows `scored` have a loss. Gives the gradient at the first layer's input.
    pub fn backward(
        &mut self,
        batch: &Batch,
        scored: &[usize],
        loss: Loss,
        listener: Listener,
    ) -> Result<Matrix> {
        let (segments, head) = (self.pass.segments.clone(), self.pass.head().clone());
        let blocks = &segments[1..segments.len() - 1];
        let mut unkept: usize = blocks.iter().map(|block| Tape::row_bytes(&self.pass, block)).sum();
        self.runner.start(batch, &[], &[])?;
        self.runner.run(segments[0].ops.clone())?;
        let mut records = Vec::new();
        for block in blocks {
            if unkept * batch.rows.len() <= self.tape_bytes {
                records.push(Ok(Tape::record(&self.pass, block, &mut self.runner)?));
            } else {
                records.push(Err(self.runner.read_all(&block.inputs)));
                self.runner.run(block.ops.clone())?;
                unkept -= Tape::row_bytes(&self.pass, block);
            }
        }

        let (hidden, mut gradients) = (self.runner.read(RESIDUAL), Gradients::default());
        let mut at_hidden = Matrix::zeros(hidden.height(), hidden.columns);
        for rows in scored.chunks(HEAD_ROWS) {
            self.runner.start_rows(RESIDUAL, &hidden.select_rows(rows))?;
            let tape = Tape::record(&self.pass, &head, &mut self.runner)?;
            let mut logits = self.runner.read(self.pass.plan.logits);
            loss(rows, &mut logits)?;
            gradients.add(self.pass.plan.logits, logits);
            self.rewind(tape, batch, &mut gradients, listener)?;
            let part = gradients.take(RESIDUAL)?;
            rows.iter()
                .zip(part.rows())
                .for_each(|(&row, values)| at_hidden.row_mut(row).copy_from_slice(values));
        }
        gradients.add(RESIDUAL, at_hidden);
        for (block, record) in blocks.iter().zip(records).rev() {
            let tape = record.or_else(|inputs| {
                self.runner.start(batch, &block.inputs, &inputs)?;
                Tape::record(&self.pass, block, &mut self.runner)
            })?;
            self.rewind(tape, batch, &mut gradients, listener)?;
        }
        gradients.take(RESIDUAL)
    }

    fn vector(&self, id: Option<WeightId>) -> Option<Vec<f32>> {
        id.map(|id| self.original.matrix(id).values)
    }

    fn rewind(
        &mut self,
        Tape(mut steps): Tape,
        batch: &Batch,
        gradients: &mut Gradients,
        listener: Listener,
    ) -> Result<()> {
        let workers = self.workers;
        while let Some((op, values)) = steps.pop() {
            let Some(out) = op.writes() else { continue };
            let mut gradient = gradients.take(out)?;
            // Where the gradient goes next. An operation that works in place passes it on to its own buffer.
            let mut target = out;
            match op {
                Op::Norm { input, norm, .. } => {
                    rules::norm(&mut gradient, &values[0], norm, self.vector(norm.gains).as_deref(), workers);
                    target = input;
                }
                Op::MatMul { input, weight, .. } => {
                    listener(weight, &gradient);
                    let transposed = match &mut self.transposed {
                        Some(made) => made,
                        room => room.insert(Transposed::new(&self.pass.plan, self.original, workers)?),
                    };
                    (gradient, target) = (transposed.multiply(weight, &gradient)?, input);
                }
                Op::Adapt { input, adaptation, .. } => {
                    let sum = gradients.0.entry(input);
                    let sum = sum.or_insert_with(|| Matrix::zeros(gradient.height(), values[0].columns));
                    self.adapt(adaptation, &values[0], &gradient, sum, listener);
                }
                Op::Rope { head_size, rope, .. } => {
                    let known =
                        self.unrotations.iter().position(|known| known.rope == rope).unwrap_or_else(|| {
                            self.unrotations
                                .push(Unrotation::new(rope, self.vector(rope.divisors).as_deref()));
                            self.unrotations.len() - 1
                        });
                    self.unrotations[known].apply(&mut gradient, head_size, batch, workers);
                }
                Op::Attention { cache, query, scores, .. } => {
                    let Some((Op::CacheWrite { key, value, .. }, cached)) = steps.last() else {
                        return Err(error!(Internal, "attention does not follow its keys"));
                    };
                    let (shape, inputs) =
                        (self.pass.plan.caches[cache], [&*values[0], &cached[0], &cached[1]]);
                    let [at_query, at_key, at_value] =
                        Attention { batch, shape, scores, inputs }.backward(&gradient, workers);
                    gradients.add(*key, at_key);
                    gradients.add(*value, at_value);
                    (gradient, target) = (at_query, query);
                }
                Op::Activate { activation, times, .. } => {
                    let factors = times.map(|(_, first)| (&*values[1], first));
                    let at_times = rules::activate(&mut gradient, &values[0], activation, factors, workers);
                    times
                        .zip(at_times)
                        .into_iter()
                        .for_each(|((buffer, _), at_times)| gradients.add(buffer, at_times));
                }
                Op::Add { input, factor, .. } => {
                    let mut share = gradient.clone();
                    share.scale(factor);
                    gradients.add(input, share);
                }
                Op::Scale { by, .. } => gradient.scale(self.original.matrix(by).values[0]),
                _ => return Err(error!(Internal, "{op:?} has no derivative")),
            }
            gradients.add(target, gradient);
        }
        Ok(())
    }

    fn adapt(
        &self,
        adaptation: Adaptation,
        input: &Matrix,
        gradient: &Matrix,
        at_input: &mut Matrix,
        listener: Listener,
    ) {
        let (workers, [down, up]) =
            (self.workers, [adaptation.down, adaptation.up].map(|id| self.halves[&id].view()));
        let mut middle = workers.product(input.view(), down.transpose());
        let mut at_middle = workers.product(gradient.view(), up);
        [&mut middle, &mut at_middle].into_iter().for_each(|matrix| matrix.scale(adaptation.scale));
        listener(adaptation.up, &workers.product(gradient.view().transpose(), middle.view()));
        listener(adaptation.down, &workers.product(at_middle.view().transpose(), input.view()));
        workers.add_product(at_input.view_mut(), 1.0, at_middle.view(), down);
    }
}
