//! Reads feed-forward sublayers: MLPs, gated or not, and mixtures of experts.

use super::{SpecBuilder, TensorRole};
use crate::{
    Result,
    activation::Activation,
    bail, ensure,
    spec::{Gating, Moe, Sublayer},
};

impl SpecBuilder<'_> {
    pub fn intermediate_size(&self) -> Result<usize> {
        self.keys.layer_size("feed_forward_length", self.layer, None)
    }

    /// An MLP with these tensors.
    pub fn mlp_with(
        &mut self,
        gate: Option<TensorRole>,
        [up, down]: [TensorRole; 2],
        size: usize,
        activation: Activation,
    ) -> Result<Sublayer> {
        Ok(Sublayer::FeedForward {
            gate: gate.map(|gate| self.linear(gate, self.hidden_size, size)).transpose()?,
            up: self.linear(up, self.hidden_size, size)?,
            down: self.linear(down, size, self.hidden_size)?,
            activation,
        })
    }

    pub fn gated_mlp(&mut self, activation: Activation) -> Result<Sublayer> {
        self.mlp_with(
            Some(TensorRole::Gate),
            [TensorRole::Up, TensorRole::Down],
            self.intermediate_size()?,
            activation,
        )
    }

    /// The original transformer's MLP, with no gate.
    pub fn gelu_mlp(&mut self) -> Result<Sublayer> {
        self.mlp_with(None, [TensorRole::Up, TensorRole::Down], self.intermediate_size()?, Activation::Gelu)
    }

    /// SwiGLU experts, whose intermediate size is under `size_key`, or one SwiGLU MLP if the layer has no router.
    pub fn moe_or_mlp(&mut self, size_key: &str, renormalises: bool) -> Result<Sublayer> {
        if !self.has(TensorRole::Router) {
            return self.gated_mlp(Activation::Silu);
        }
        let keys = self.keys;
        let hidden_size = self.hidden_size;
        let size = keys.layer_size(size_key, self.layer, None)?;
        // The back ends keep one set of buffers for the experts of all layers.
        let is_uniform = *self.expert_size.get_or_insert(size) == size;
        ensure!(is_uniform, UnsupportedModel, "experts of different sizes are not supported");
        let count = keys.size("expert_count", None)?;
        let top_k = keys.size("expert_used_count", None)?;
        ensure!(
            top_k <= count.min(Moe::MAX_TOP_K),
            UnsupportedModel,
            "cannot use {top_k} of {count} experts at once"
        );
        let gating = match keys.int("expert_gating_func")? {
            None | Some(0 | 1) => Gating::Softmax,
            Some(2) => {
                let name = TensorRole::ExpertSelection.bias_name(self.layer);
                Gating::Sigmoid { selection_bias: self.tensors.optional_vector(&name, count)? }
            }
            Some(other) => bail!(UnsupportedModel, "expert_gating_func {other} is not supported"),
        };
        let router = self.matrix(TensorRole::Router, hidden_size, count)?;
        let mut stack = |role: TensorRole, columns, rows| {
            self.tensors.stack(&role.name(self.layer), [columns, rows, count])
        };
        let experts = Moe {
            count,
            top_k,
            gating,
            renormalises: keys.flag("expert_weights_norm")?.unwrap_or(renormalises),
            gate: stack(TensorRole::ExpertGates, hidden_size, size)?,
            up: stack(TensorRole::ExpertUps, hidden_size, size)?,
            down: stack(TensorRole::ExpertDowns, size, hidden_size)?,
            activation: Activation::Silu,
        };
        Ok(Sublayer::Moe { router, experts })
    }

    /// The MLP that every token uses beside its routed experts, if the layer has one.
    pub fn shared_expert(&mut self) -> Result<Option<Sublayer>> {
        if !self.has(TensorRole::SharedExpertUp) {
            return Ok(None);
        }
        let size = self.keys.size("expert_shared_feed_forward_length", None)?;
        let roles = [TensorRole::SharedExpertUp, TensorRole::SharedExpertDown];
        self.mlp_with(Some(TensorRole::SharedExpertGate), roles, size, Activation::Silu).map(Some)
    }
}
