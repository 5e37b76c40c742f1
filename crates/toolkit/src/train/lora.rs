//! A LoRA adapter whose parameters are one flat f32 vector, laid out as in its GGUF file. Each adapted matrix,
//! `[outputs, inputs]`, has an A, `[rank, inputs]`, and then a B, `[outputs, rank]`.

use std::ops::Range;

use minnow_engine::{
    Result,
    format::TensorType,
    gguf::{ALIGNMENT, Header, TensorInfo, write_header},
    lora::AdapterId,
    plan::{Op, Plan},
    random::Random,
    spec::ModelSpec,
    weights::WeightId,
};

use crate::common::{
    backward::Network,
    linalg::Matrix,
    model_file::{EncodedWeight, SourceModel},
    quant_types::layer_of,
};

pub const ADAPTER: AdapterId = 1;

pub struct Lora {
    /// Its tensors' offsets count from the first parameter.
    pub header: Header,
    /// The base model's spec, with the adapter.
    pub spec: ModelSpec,
    /// The first weight that belongs to the adapter and not to the base model.
    first_lora_weight: WeightId,
}

fn span(tensor: &TensorInfo) -> Range<usize> {
    tensor.offset as usize / 4..(tensor.offset + tensor.bytes) as usize / 4
}

impl Lora {
    /// Adapts every linear layer in the model's blocks.
    pub fn new(base: &SourceModel, rank: usize, alpha: f32) -> Result<Self> {
        let mut header = Header::default();
        let plan = Plan::new(&base.spec);
        let mut offset = 0;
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
            for (suffix, shape) in [("a", [columns, rank as u64]), ("b", [rank as u64, rows])] {
                let info =
                    TensorInfo::new(format!("{}.lora_{suffix}", tensor.name), shape.into(), TensorType::F32)?;
                header.tensors.push(TensorInfo { offset, ..info });
                offset += info.bytes.next_multiple_of(ALIGNMENT);
            }
        }
        let mut spec = base.spec.clone();
        spec.add_lora(&base.header.tensors, &header, ADAPTER, 0)?;
        Ok(Self { header, spec, first_lora_weight: base.spec.weights.len() })
    }

    /// The usual initialization: A is uniform within ±1/√inputs and B is zero, so the adapter starts by changing
    /// nothing.
    pub fn initial_params(&self, seed: u64) -> Vec<f32> {
        let mut params = vec![0.0; self.header.tensors.last().map_or(0, |last| span(last).end)];
        let mut random = Random::new(seed);
        for lora_a in self.header.tensors.iter().step_by(2) {
            let bound = (lora_a.shape[0] as f64).sqrt().recip();
            params[span(lora_a)].fill_with(|| (bound * (2.0 * random.uniform() - 1.0)) as f32);
        }
        params
    }

    /// Where each row of a LoRA matrix is among the parameters. The matrices of a fused tensor share their A.
    fn rows(&self, id: WeightId) -> impl Iterator<Item = Range<usize>> {
        let weight = self.spec.weights[id];
        let source = &self.spec.sources[id];
        let starts = (0..weight.rows).map(move |row| source.locate(&weight, row).0 as usize / 4);
        starts.map(move |start| start..start + weight.columns)
    }

    pub fn load(&self, params: &[f32], network: &mut Network) -> Result<()> {
        (self.first_lora_weight..self.spec.weights.len()).try_for_each(|id| {
            let rows: Vec<_> = self.rows(id).map(|row| &params[row]).collect();
            network.set_lora_matrix(id, Matrix::new(self.spec.weights[id].columns, rows.concat()))
        })
    }

    /// A backward pass's hook: adds `scale × gradient` to `sums` if `id` is a LoRA matrix, and ignores other
    /// weights.
    pub fn accumulate_gradient(&self, id: WeightId, gradient: &Matrix, scale: f32, sums: &mut [f32]) {
        for (row, slopes) in self.rows(id).zip(gradient.rows()).take_while(|_| id >= self.first_lora_weight) {
            sums[row].iter_mut().zip(slopes).for_each(|(sum, slope)| *sum += scale * slope);
        }
    }

    pub fn file(&self, params: &[f32], kind: TensorType) -> Result<Vec<u8>> {
        let retyped = |tensor: &TensorInfo| TensorInfo::new(tensor.name.clone(), tensor.shape.clone(), kind);
        let tensors = self.header.tensors.iter().map(retyped).collect::<Result<_>>()?;
        let mut file = write_header(&mut Header { metadata: self.header.metadata.clone(), tensors });
        for tensor in &self.header.tensors {
            file.extend_from_slice(&EncodedWeight::encode(kind, &params[span(tensor)])?.bytes);
            file.resize(file.len().next_multiple_of(ALIGNMENT as usize), 0);
        }
        Ok(file)
    }
}
