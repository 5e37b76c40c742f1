//! Backpropagation (reverse-mode differentiation) over the engine's plan. It has one rule for each kind of
//! operation, and knows nothing of any architecture.
//!
//! Training uses it for the gradients of LoRA matrices, and the size budget for each matrix's sensitivity. The base
//! weights are frozen. Gradients of activations are `[tokens, width]`.

mod attention;
mod elementwise;
pub mod loss;
mod tape;
mod transposed;

use std::collections::BTreeMap;

use minnow_engine::{
    Result,
    batch::Batch,
    ensure, error,
    format::{SUB_BLOCK, TensorType},
    lora::LoraDelta,
    plan::{BufferId, Op, Plan},
    spec::ModelSpec,
    weights::WeightId,
};

use self::{attention::Attention, elementwise::InverseRope, tape::Tape, transposed::Transposed};
use crate::common::{
    linalg::{Matrix, Workers},
    model_file::{EncodedWeight, SourceModel, row_chunks},
    segments::{RESIDUAL, Runner, SegmentedPlan},
};

/// The rows that go through the LM head at a time, since each row of logits is as wide as the vocabulary.
pub const HEAD_ROWS: usize = 128;

/// The memory for saved activations. Beyond it, the first segments keep only their inputs and are recomputed in the
/// backward pass (gradient checkpointing).
const TAPE_BYTES: usize = 600 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    AsStored,
    /// Float matrices become Q8_0, which halves their memory and their time.
    Q8_0,
}

/// Gets the indices of some rows of the batch and their logits, `[rows, vocabulary]`. Replaces the logits with the
/// loss's gradient.
pub type Loss<'a> = &'a mut dyn FnMut(&[usize], &mut Matrix) -> Result<()>;

/// Called with the gradient of each frozen matrix's output, `[tokens, outputs]`, and with the gradient of each LoRA
/// matrix, in that matrix's shape.
pub type GradientHook<'a> = &'a mut dyn FnMut(WeightId, &Matrix);

/// The gradient accumulated so far for each buffer.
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

/// A whole model, loaded for forward and backward passes.
pub struct Network<'a> {
    original: &'a SourceModel,
    workers: &'a Workers,
    segmented: SegmentedPlan,
    runner: Runner,
    /// Made at the first backward pass, so a teacher has none.
    transposed: Option<Transposed>,
    lora_matrices: BTreeMap<WeightId, Matrix>,
    inverse_ropes: Vec<InverseRope>,
    pub tape_bytes: usize,
}

impl<'a> Network<'a> {
    pub fn ensure_trainable(spec: &ModelSpec) -> Result<()> {
        let obstacle = Plan::new(spec).ops.iter().find_map(|op| match op {
            _ if op.is_recurrent() => Some("convolutions or recurrences"),
            _ if !spec.matrix_scales.is_empty() => Some("NVFP4 scales"),
            Op::Moe { .. } => Some("experts"),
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

    /// `spec` is the source model's, with any LoRA adapter. Each LoRA matrix must then be
    /// [set](Self::set_lora_matrix).
    pub fn new(
        original: &'a SourceModel,
        spec: ModelSpec,
        precision: Precision,
        workers: &'a Workers,
    ) -> Result<Self> {
        let mut segmented = SegmentedPlan::new(&spec);
        let base = &mut segmented.plan.weights[..original.spec.weights.len()];
        for weight in base.iter_mut().filter(|weight| weight.is_matrix && precision == Precision::Q8_0) {
            if weight.kind.format().is_none() && weight.columns.is_multiple_of(SUB_BLOCK) {
                weight.kind = TensorType::Q8_0;
            }
        }
        let mut runner = Runner::empty(segmented.plan.clone(), workers)?;
        for (id, (weight, stored)) in segmented.plan.weights.iter().zip(&original.spec.weights).enumerate() {
            if weight.kind != stored.kind {
                let encode = |chunk| {
                    Ok(EncodedWeight::encode_rows(weight.kind, &original.rows(id, chunk), workers)?.bytes)
                };
                runner
                    .load(id, &row_chunks(weight.rows).map(encode).collect::<Result<Vec<_>>>()?.concat())?;
            } else if weight.rows > 0 {
                runner
                    .load(id, &original.stored(id).bytes)
                    .map_err(|error| error.within(original.name(id)))?;
            }
            original.release();
        }
        let (lora_matrices, inverse_ropes) = Default::default();
        Ok(Self {
            original,
            workers,
            segmented,
            runner,
            transposed: None,
            lora_matrices,
            inverse_ropes,
            tape_bytes: TAPE_BYTES,
        })
    }

    pub fn set_lora_matrix(&mut self, id: WeightId, values: Matrix) -> Result<()> {
        self.runner.load(id, &EncodedWeight::encode(TensorType::F32, &values.values)?.bytes)?;
        self.lora_matrices.insert(id, values);
        Ok(())
    }

    /// The final hidden states, which the LM head takes: `[tokens, width]`.
    pub fn hidden(&mut self, batch: &Batch) -> Result<Matrix> {
        self.runner.start(batch, &[], &[])?;
        self.runner.run(0..self.segmented.head().ops.start)?;
        Ok(self.runner.read(RESIDUAL))
    }

    /// `[rows, vocabulary]`, for at most [`HEAD_ROWS`] rows.
    pub fn logits(&mut self, hidden: &Matrix) -> Result<Matrix> {
        self.runner.start_rows(RESIDUAL, hidden)?;
        self.runner.run(self.segmented.head().ops.clone())?;
        Ok(self.runner.read(self.segmented.plan.logits))
    }

    /// A forward and a backward pass over whole sequences, with a loss at the rows `scored`. Returns the gradient
    /// of the first layer's input.
    pub fn backward(
        &mut self,
        batch: &Batch,
        scored: &[usize],
        loss: Loss,
        on_gradient: GradientHook,
    ) -> Result<Matrix> {
        let segments = self.segmented.segments.clone();
        let head = self.segmented.head().clone();
        let blocks = &segments[1..segments.len() - 1];
        let mut remaining_row_bytes: usize =
            blocks.iter().map(|block| Tape::row_bytes(&self.segmented, block)).sum();
        self.runner.start(batch, &[], &[])?;
        self.runner.run(segments[0].ops.clone())?;
        let mut records = Vec::new();
        for block in blocks {
            if remaining_row_bytes * batch.rows.len() <= self.tape_bytes {
                records.push(Ok(Tape::record(&self.segmented, block, &mut self.runner)?));
            } else {
                records.push(Err(self.runner.read_all(&block.inputs)));
                self.runner.run(block.ops.clone())?;
                remaining_row_bytes -= Tape::row_bytes(&self.segmented, block);
            }
        }

        let hidden = self.runner.read(RESIDUAL);
        let mut gradients = Gradients::default();
        let mut hidden_grad = Matrix::zeros(hidden.row_count(), hidden.columns);
        for rows in scored.chunks(HEAD_ROWS) {
            self.runner.start_rows(RESIDUAL, &hidden.select_rows(rows))?;
            let tape = Tape::record(&self.segmented, &head, &mut self.runner)?;
            let mut logits = self.runner.read(self.segmented.plan.logits);
            loss(rows, &mut logits)?;
            gradients.add(self.segmented.plan.logits, logits);
            self.backward_segment(tape, batch, &mut gradients, on_gradient)?;
            let part = gradients.take(RESIDUAL)?;
            rows.iter()
                .zip(part.rows())
                .for_each(|(&row, values)| hidden_grad.row_mut(row).copy_from_slice(values));
        }
        gradients.add(RESIDUAL, hidden_grad);
        for (block, record) in blocks.iter().zip(records).rev() {
            let tape = record.or_else(|inputs| {
                self.runner.start(batch, &block.inputs, &inputs)?;
                Tape::record(&self.segmented, block, &mut self.runner)
            })?;
            self.backward_segment(tape, batch, &mut gradients, on_gradient)?;
        }
        gradients.take(RESIDUAL)
    }

    fn vector(&self, id: Option<WeightId>) -> Option<Vec<f32>> {
        id.map(|id| self.original.matrix(id).values)
    }

    /// Backpropagates through one segment's tape, last operation first.
    fn backward_segment(
        &mut self,
        Tape(mut steps): Tape,
        batch: &Batch,
        gradients: &mut Gradients,
        on_gradient: GradientHook,
    ) -> Result<()> {
        let workers = self.workers;
        while let Some((op, values)) = steps.pop() {
            let Some(out) = op.writes() else { continue };
            let mut gradient = gradients.take(out)?;
            // Where the gradient goes next. An operation that works in place passes it on to its own buffer.
            let mut target = out;
            match op {
                Op::Norm { input, norm, .. } => {
                    elementwise::norm(
                        &mut gradient,
                        &values[0],
                        norm,
                        self.vector(norm.weight).as_deref(),
                        workers,
                    );
                    target = input;
                }
                Op::MatMul { input, weight, .. } => {
                    on_gradient(weight, &gradient);
                    let transposed = match &mut self.transposed {
                        Some(made) => made,
                        slot => slot.insert(Transposed::new(&self.segmented.plan, self.original, workers)?),
                    };
                    gradient = transposed.multiply(weight, &gradient)?;
                    target = input;
                }
                Op::Lora { input, delta, .. } => {
                    let sum = gradients.0.entry(input);
                    let sum = sum.or_insert_with(|| Matrix::zeros(gradient.row_count(), values[0].columns));
                    self.backward_lora(delta, &values[0], &gradient, sum, on_gradient);
                }
                Op::Rope { head_size, rope, .. } => {
                    let known =
                        self.inverse_ropes.iter().position(|known| known.rope == rope).unwrap_or_else(|| {
                            self.inverse_ropes
                                .push(InverseRope::new(rope, self.vector(rope.freq_factors).as_deref()));
                            self.inverse_ropes.len() - 1
                        });
                    self.inverse_ropes[known].apply(&mut gradient, head_size, batch, workers);
                }
                Op::Attention { cache, query, scores, .. } => {
                    let Some((Op::KvCacheWrite { key, value, .. }, cached)) = steps.last() else {
                        return Err(error!(Internal, "attention does not follow its keys"));
                    };
                    let shape = self.segmented.plan.kv_caches[cache];
                    let inputs = [&*values[0], &cached[0], &cached[1]];
                    let [query_grad, key_grad, value_grad] =
                        Attention { batch, shape, scores, inputs }.backward(&gradient, workers);
                    gradients.add(*key, key_grad);
                    gradients.add(*value, value_grad);
                    gradient = query_grad;
                    target = query;
                }
                Op::Activate { activation, multiplier, .. } => {
                    let factors = multiplier.map(|(_, first)| (&*values[1], first));
                    let multiplier_grads =
                        elementwise::activate(&mut gradient, &values[0], activation, factors, workers);
                    multiplier
                        .zip(multiplier_grads)
                        .into_iter()
                        .for_each(|((buffer, _), multiplier_grads)| gradients.add(buffer, multiplier_grads));
                }
                Op::Add { input, factor, .. } => {
                    let mut scaled = gradient.clone();
                    scaled.scale(factor);
                    gradients.add(input, scaled);
                }
                Op::Scale { by, .. } => gradient.scale(self.original.matrix(by).values[0]),
                _ => return Err(error!(Internal, "{op:?} has no derivative")),
            }
            gradients.add(target, gradient);
        }
        Ok(())
    }

    /// The backward pass of LoRA, `y += scale × x · Aᵀ · Bᵀ`. A: `[rank, inputs]`; B: `[outputs,
    /// rank]`.
    fn backward_lora(
        &self,
        delta: LoraDelta,
        input: &Matrix,
        gradient: &Matrix,
        input_grad: &mut Matrix,
        on_gradient: GradientHook,
    ) {
        let workers = self.workers;
        let [lora_a, lora_b] = [delta.lora_a, delta.lora_b].map(|id| self.lora_matrices[&id].view());
        let mut low_rank = workers.product(input.view(), lora_a.transpose());
        let mut low_rank_grad = workers.product(gradient.view(), lora_b);
        [&mut low_rank, &mut low_rank_grad].into_iter().for_each(|matrix| matrix.scale(delta.scale));
        on_gradient(delta.lora_b, &workers.product(gradient.view().transpose(), low_rank.view()));
        on_gradient(delta.lora_a, &workers.product(low_rank_grad.view().transpose(), input.view()));
        workers.add_product(input_grad.view_mut(), 1.0, low_rank_grad.view(), lora_a);
    }
}
