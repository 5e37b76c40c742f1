//! The plan for a part of an image or audio encoder, which takes rows of features in place of tokens.

use alloc::vec::Vec;

use super::{
    EmbedIndex, Op, Plan,
    builder::{BufferRole, Builder},
};
use crate::{
    activation::Activation,
    spec::{Layer, Linear, Norm},
    weights::{Weight, WeightId},
};

/// `head(norm(layers(x)))`, where `x` is the batch's first input, `[rows, width]`.
#[derive(Default)]
pub struct EncoderStage<'a> {
    pub width: usize,
    /// Position embeddings, `[rows, width]`, that take the place of the first input.
    pub position_table: Option<WeightId>,
    /// If there are any, `x` is the position embeddings, and these projections of the next input are added to it.
    pub projections: &'a [Linear],
    /// What each projection goes through first.
    pub projection_activation: Option<Activation>,
    /// All their attention has one shape.
    pub layers: &'a [Layer],
    pub norm: Option<Norm>,
    pub head: &'a [(Linear, Activation)],
    /// Matrices whose input and output are clamped, each with the input's two bounds and then the output's.
    pub clamps: &'a [(WeightId, [WeightId; 4])],
}

impl EncoderStage<'_> {
    pub fn plan(&self, weights: Vec<Weight>) -> Plan {
        let mut builder = Builder::new(Plan { weights, pools_rows: true, ..Plan::default() }, self.width);
        builder.clamps = self.clamps;
        builder.reuses_kv_cache = true;
        let sum = builder.residual;
        match self.position_table {
            Some(table) => _ = builder.embed(table, EmbedIndex::Position { first: 0 }, BufferRole::Residual),
            None => builder.plan.ops.push(Op::Receive { index: 0, out: sum }),
        }
        if let Some(first) = self.projections.first() {
            let features = builder.buffer(BufferRole::Received, builder.plan.weights[first.weight].columns);
            builder.plan.ops.push(Op::Receive { index: self.position_table.is_none().into(), out: features });
            for &projection in self.projections {
                let input = builder.matmul(features, projection, BufferRole::SublayerOutput);
                builder.activate(input, self.projection_activation.unwrap_or(Activation::IDENTITY), None);
                builder.plan.ops.push(Op::Add { input, factor: 1.0, sum });
            }
        }
        self.layers.iter().enumerate().for_each(|(index, layer)| builder.layer(layer, index));
        builder.plan.logits = builder.normed(self.norm);
        builder.dense_head(self.head);
        builder.plan.without_unused_weights()
    }
}
