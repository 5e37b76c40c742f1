//! An adapter whose weights are one list of numbers, laid out as in its file.

use std::ops::Range;

use minnow_engine::{
    Result,
    adapter::AdapterId,
    format::TensorType,
    generation::Random,
    gguf::{ALIGNMENT, Header, TensorInfo, write_header},
    plan::{Op, Plan},
    spec::ModelSpec,
    weights::WeightId,
};

use crate::{
    gradient::Network,
    math::Matrix,
    original::{Original, Stored},
    quantize::layer_of,
};

pub const ADAPTER: AdapterId = 1;

pub struct Lora {
    /// Its offsets count from the first weight.
    pub header: Header,
    /// The base's, with the adaptations.
    pub spec: ModelSpec,
    /// The first weight that is not the base's.
    first_half: WeightId,
}

fn span(tensor: &TensorInfo) -> Range<usize> {
    tensor.offset as usize / 4..(tensor.offset + tensor.bytes) as usize / 4
}

impl Lora {
    /// For every matrix in the layers.
    pub fn new(base: &Original, rank: usize, alpha: f32) -> Result<Self> {
        let (mut header, plan, mut offset) = (Header::default(), Plan::new(&base.spec), 0);
        header.metadata.set("general.architecture", base.spec.architecture);
        header.metadata.set("general.type", "adapter");
        header.metadata.set("adapter.type", "lora");
        header.metadata.set("adapter.lora.alpha", alpha);
        let multiplies =
            |op: &Op, name: &str| matches!(*op, Op::MatMul { weight, .. } if base.name(weight) == name);
        for tensor in base.header.tensors.iter().filter(|tensor| layer_of(&tensor.name).is_some()) {
            let (&[columns, rows], true) =
                (&tensor.shape[..], plan.ops.iter().any(|op| multiplies(op, &tensor.name)))
            else {
                continue;
            };
            for (half, shape) in [("a", [columns, rank as u64]), ("b", [rank as u64, rows])] {
                let info =
                    TensorInfo::new(format!("{}.lora_{half}", tensor.name), shape.into(), TensorType::F32)?;
                header.tensors.push(TensorInfo { offset, ..info });
                offset += info.bytes.next_multiple_of(ALIGNMENT);
            }
        }
        let mut spec = base.spec.clone();
        spec.adapt(&base.header.tensors, &header, ADAPTER, 0)?;
        Ok(Self { header, spec, first_half: base.spec.weights.len() })
    }

    /// Values that change nothing yet: the second halves are zeros.
    pub fn start(&self, seed: u64) -> Vec<f32> {
        let mut values = vec![0.0; self.header.tensors.last().map_or(0, |last| span(last).end)];
        let mut random = Random::new(seed);
        for first in self.header.tensors.iter().step_by(2) {
            let reach = (first.shape[0] as f64).sqrt().recip();
            values[span(first)].fill_with(|| (reach * (2.0 * random.unit() - 1.0)) as f32);
        }
        values
    }

    /// Where each row of a half is among the values. The matrices that a tensor joins share their first half.
    fn rows(&self, id: WeightId) -> impl Iterator<Item = Range<usize>> {
        let (weight, source) = (self.spec.weights[id], &self.spec.sources[id]);
        let starts = (0..weight.rows).map(move |row| source.locate(&weight, row).0 as usize / 4);
        starts.map(move |start| start..start + weight.columns)
    }

    pub fn load(&self, values: &[f32], network: &mut Network) -> Result<()> {
        (self.first_half..self.spec.weights.len()).try_for_each(|id| {
            let rows: Vec<_> = self.rows(id).map(|row| &values[row]).collect();
            network.set_half(id, Matrix::new(self.spec.weights[id].columns, rows.concat()))
        })
    }

    /// Takes what a backward pass says of any weight, and keeps what is for a half.
    pub fn gather(&self, id: WeightId, gradient: &Matrix, share: f32, sums: &mut [f32]) {
        for (row, values) in self.rows(id).zip(gradient.rows()).take_while(|_| id >= self.first_half) {
            sums[row].iter_mut().zip(values).for_each(|(sum, value)| *sum += share * value);
        }
    }

    pub fn file(&self, values: &[f32], kind: TensorType) -> Result<Vec<u8>> {
        let retyped = |tensor: &TensorInfo| TensorInfo::new(tensor.name.clone(), tensor.shape.clone(), kind);
        let tensors = self.header.tensors.iter().map(retyped).collect::<Result<_>>()?;
        let mut file = write_header(&mut Header { metadata: self.header.metadata.clone(), tensors });
        for tensor in &self.header.tensors {
            file.extend_from_slice(&Stored::encode(kind, &values[span(tensor)])?.bytes);
            file.resize(file.len().next_multiple_of(ALIGNMENT as usize), 0);
        }
        Ok(file)
    }
}
