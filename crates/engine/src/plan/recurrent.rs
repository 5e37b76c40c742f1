//! Lowers the recurrent token mixers to operations. Each function returns the input of its mixer's output
//! projection.

use super::{
    BufferId, Op,
    builder::{BufferRole, Builder},
};
use crate::{
    activation::Activation,
    spec::{Conv1d, GatedDeltaNet, LowRank, Mamba, RwkvTimeMix, Selection, Wkv7},
    weights::WeightId,
};

impl Builder<'_> {
    fn state(&mut self, floats: usize) -> usize {
        self.plan.states.push(floats);
        self.plan.states.len() - 1
    }

    fn conv(&mut self, input: BufferId, conv: Conv1d, out: BufferId) {
        let state = self.state((conv.kernel_size - 1) * self.plan.buffers[input]);
        self.plan.ops.push(Op::Conv1d { state, input, conv, out });
    }

    pub fn token_shift(&mut self, input: BufferId, weight: WeightId) -> BufferId {
        let out = self.buffer(BufferRole::Shifted, self.plan.buffers[input]);
        self.conv(input, Conv1d::token_shift(weight), out);
        out
    }

    pub fn short_conv(
        &mut self,
        input: BufferId,
        [input_gate, value, output_gate]: [WeightId; 3],
        conv: Conv1d,
    ) -> BufferId {
        let input_gate = self.matmul(input, input_gate, BufferRole::Key);
        let value = self.matmul(input, value, BufferRole::Value);
        let output_gate = self.matmul(input, output_gate, BufferRole::Query);
        self.activate(value, Activation::IDENTITY, Some(input_gate));
        self.conv(value, conv, value);
        self.activate(value, Activation::IDENTITY, Some(output_gate));
        value
    }

    pub fn delta_net(&mut self, input: BufferId, delta_net: &GatedDeltaNet) -> BufferId {
        let rule = delta_net.rule;
        let qkv = self.matmul(input, delta_net.qkv, BufferRole::Query);
        let decay = self.matmul(input, delta_net.decay, BufferRole::Decay);
        let beta = self.matmul(input, delta_net.beta, BufferRole::LearningRate);
        self.conv(qkv, delta_net.conv, qkv);
        self.activate(qkv, Activation::Silu, None);
        let width = rule.value_heads * rule.head_size;
        let state = self.state(width * rule.head_size);
        let out = self.buffer(BufferRole::MixerOutput, width);
        self.plan.ops.push(Op::GatedDeltaNet { state, qkv, decay, beta, rule, out });
        self.normalise(out, Some(delta_net.norm));
        self.gated(input, delta_net.gate, Activation::Silu, out)
    }

    pub fn mamba(&mut self, input: BufferId, mamba: &Mamba) -> BufferId {
        let scan = mamba.scan;
        let gate = self.matmul(input, mamba.gate, BufferRole::Gate);
        let x = self.matmul(input, mamba.input, BufferRole::Query);
        let convolve = |builder: &mut Self| {
            builder.conv(x, mamba.conv, x);
            builder.activate(x, Activation::Silu, None);
        };
        let (dt, b, c) = match mamba.selection {
            Selection::Parallel { dt } => {
                let dt = self.matmul(input, dt, BufferRole::Decay);
                convolve(self);
                (dt, (x, scan.channels()), (x, scan.channels() + scan.groups * scan.state_size))
            }
            Selection::Sequential { projections: [low_rank, b, c], norms, dt } => {
                convolve(self);
                let low_rank = self.matmul(x, low_rank, BufferRole::LowRank);
                let b = self.matmul(x, b, BufferRole::Key);
                let c = self.matmul(x, c, BufferRole::Value);
                for (buffer, norm) in [low_rank, b, c].into_iter().zip(norms) {
                    self.normalise(buffer, Some(norm));
                }
                (self.matmul(low_rank, dt, BufferRole::Decay), (b, 0), (c, 0))
            }
        };
        let state = self.state(scan.channels() * scan.state_size);
        let out = self.buffer(BufferRole::MixerOutput, scan.channels());
        self.plan.ops.push(Op::SelectiveScan { state, x, dt, b, c, scan, out });
        self.activate(gate, Activation::Silu, Some(out));
        self.normalise(gate, mamba.norm);
        gate
    }

    fn low_rank(
        &mut self,
        input: BufferId,
        LowRank { down, up }: LowRank,
        activation: Activation,
        role: BufferRole,
    ) -> BufferId {
        let middle = self.matmul(input, down, BufferRole::LowRank);
        self.activate(middle, activation, None);
        self.matmul(middle, up, role)
    }

    pub fn time_mix(&mut self, input: BufferId, mix: &RwkvTimeMix) -> BufferId {
        let [receptance, decay, key, value, learning_rate, gate] = mix.shifts;
        let shifted = self.token_shift(input, receptance);
        let receptance = self.matmul(shifted, mix.receptance, BufferRole::Query);
        let shifted = self.token_shift(input, key);
        let key = self.matmul(shifted, mix.key, BufferRole::Key);
        let shifted = self.token_shift(input, value);
        let value = self.value_with_residual(shifted, mix);
        let shifted = self.token_shift(input, decay);
        let decay = self.low_rank(shifted, mix.decay, Activation::TANH, BufferRole::Decay);
        let shifted = self.token_shift(input, learning_rate);
        let learning_rate =
            self.low_rank(shifted, mix.learning_rate, Activation::IDENTITY, BufferRole::LearningRate);

        let state = self.state(self.plan.buffers[key] * Wkv7::HEAD_SIZE);
        let inputs = [key, value, decay, learning_rate];
        self.plan.ops.push(Op::Wkv7 { state, receptance, inputs, wkv: mix.wkv });

        let shifted = self.token_shift(input, gate);
        let gate = self.low_rank(shifted, mix.gate, Activation::Sigmoid, BufferRole::Gate);
        self.activate(gate, Activation::IDENTITY, Some(receptance));
        gate
    }

    /// `value + sigmoid(gate) × (first − value)`, computed in place as `first + sigmoid(−gate) × (value − first)`.
    fn value_with_residual(&mut self, shifted: BufferId, mix: &RwkvTimeMix) -> BufferId {
        let (Some(first), Some(gate)) = (self.first_value, mix.value_gate) else {
            let first = self.matmul(shifted, mix.value, BufferRole::FirstValue);
            return *self.first_value.insert(first);
        };
        let value = self.matmul(shifted, mix.value, BufferRole::Value);
        let mixed = self.low_rank(shifted, gate, Activation::IDENTITY, BufferRole::Up);
        self.plan.ops.push(Op::Add { input: first, factor: -1.0, sum: value });
        self.activate(mixed, Activation::Scale(-1.0), None);
        self.activate(mixed, Activation::Sigmoid, Some(value));
        self.plan.ops.push(Op::Add { input: first, factor: 1.0, sum: mixed });
        mixed
    }
}
