//! The importance matrix (llama.cpp's imatrix): the mean square of each input channel of each linear layer, which
//! is the diagonal of its Hessian. It is measured here, or read from llama.cpp's GGUF or legacy file.

use std::{collections::BTreeMap, path::Path};

use minnow_engine::{
    Result,
    batch::Batch,
    ensure, error,
    format::TensorType,
    gguf::{ALIGNMENT, Array, Header, TensorInfo, read_header, write_header},
    weights::WeightId,
};
use minnow_native::{Progress, files::AtomicFile, system::MappedFile};

use crate::{
    calibrate::calibrator::Calibrator,
    common::{
        linalg::Workers,
        model_file::{EncodedWeight, SourceModel},
        segments::SegmentedPlan,
    },
};

/// `[inputs]` for each tensor, by its name.
#[derive(Default)]
pub struct ImportanceMatrix(BTreeMap<String, Vec<f32>>);

/// Takes the next bytes of the legacy format.
fn take<'a>(rest: &mut &'a [u8], bytes: usize) -> Option<&'a [u8]> {
    rest.split_off(..bytes)
}

fn take_u32(rest: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(take(rest, 4)?.try_into().ok()?) as usize)
}

/// The legacy format: a count of entries, each with a name, a number of calls, and sums. Every number has four
/// bytes.
fn read_legacy(mut rest: &[u8]) -> Option<BTreeMap<String, Vec<f32>>> {
    let entry = |rest: &mut &[u8]| {
        let name = take_u32(rest).and_then(|length| str::from_utf8(take(rest, length)?).ok())?.to_owned();
        let _calls = take_u32(rest)?;
        let count = take_u32(rest)?;
        Some((
            name,
            take(rest, count.checked_mul(4)?)?
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(f32::from_le_bytes)
                .collect(),
        ))
    };
    (0..take_u32(&mut rest)?).map(|_| entry(&mut rest)).collect()
}

fn read_gguf(file: &[u8]) -> Result<BTreeMap<String, Vec<f32>>> {
    let sums = |tensor: TensorInfo| {
        let stored = EncodedWeight {
            kind: tensor.kind,
            bytes: file[tensor.offset as usize..][..tensor.bytes as usize].into(),
        };
        Some((
            tensor.name.strip_suffix(".in_sum2")?.into(),
            stored.decode(tensor.elements() as usize, 0..1).values,
        ))
    };
    Ok(read_header(file)?.tensors.into_iter().filter_map(sums).collect())
}

impl ImportanceMatrix {
    /// Only the ratios between the values matter.
    pub fn of(&self, original: &SourceModel, id: WeightId) -> Option<&[f32]> {
        self.0.get(original.name(id)).map(Vec::as_slice)
    }

    pub fn measure(
        original: &SourceModel,
        batches: &[Batch],
        workers: &Workers,
        progress: Progress,
    ) -> Result<Self> {
        let segmented = SegmentedPlan::new(&original.spec);
        let mut found = BTreeMap::new();
        let mut calibrator = Calibrator::new(original, &segmented, workers, batches);
        for (done, segment) in (0..).zip(&segmented.segments) {
            progress("Measuring importance", done, segmented.segments.len() as u64);
            let groups = segmented.linear_groups(segment);
            for (group, mean_squares) in groups.iter().zip(calibrator.mean_squares(segment, &groups)?) {
                found.extend(
                    group.matrices.iter().map(|&id| (original.name(id).to_owned(), mean_squares.clone())),
                );
            }
        }
        // A tied LM head is also the embedding table, where all columns matter equally.
        found.remove(original.name(original.spec.input.tokens));
        Ok(Self(found))
    }

    pub fn read(path: &Path, original: &SourceModel) -> Result<Self> {
        let file = MappedFile::open(path)?;
        let name = path.display();
        let entries = match file.bytes().starts_with(b"GGUF") {
            true => read_gguf(file.bytes()).map_err(|error| error.within(&name.to_string()))?,
            false => read_legacy(file.bytes())
                .ok_or_else(|| error!(InvalidArgument, "{name} is not an importance matrix"))?,
        };
        let mut found = BTreeMap::new();
        for tensor in &original.header.tensors {
            let (Some(sums), columns) = (entries.get(&tensor.name), tensor.shape[0] as usize) else {
                continue;
            };
            ensure!(
                sums.len() as u64 == tensor.shape[0] * tensor.shape.get(2).unwrap_or(&1),
                InvalidArgument,
                "{name} is for another model: it has {} values for {}, whose rows have {columns}",
                sums.len(),
                tensor.name
            );
            // The experts of an MoE tensor share one vector.
            let pooled: Vec<f32> =
                (0..columns).map(|column| sums[column..].iter().step_by(columns).sum()).collect();
            ensure!(
                pooled.iter().all(|sum| sum.is_finite() && *sum >= 0.0),
                InvalidArgument,
                "{name} is damaged: a value for {} is negative or not finite",
                tensor.name
            );
            found.insert(tensor.name.clone(), pooled);
        }
        ensure!(!found.is_empty(), InvalidArgument, "{name} is not an importance matrix for this model");
        Ok(Self(found))
    }

    /// Writes llama.cpp's GGUF imatrix format. `dataset` names the calibration file.
    pub fn write(
        &self,
        mut output: AtomicFile,
        original: &SourceModel,
        dataset: &str,
        batches: &[Batch],
    ) -> Result<()> {
        let mut header = Header::default();
        let mut data = Vec::new();
        let tokens: usize = batches.iter().map(|batch| batch.rows.len()).sum();
        header.metadata.set("general.type", "imatrix");
        header.metadata.set("imatrix.datasets", Array::of_strings([dataset]));
        header.metadata.set("imatrix.chunk_count", batches.len() as u32);
        header.metadata.set("imatrix.chunk_size", tokens.div_ceil(batches.len()) as u32);
        for tensor in &original.header.tensors {
            let Some(means) = self.0.get(&tensor.name) else { continue };
            let experts = tensor.shape.get(2).copied().unwrap_or(1);
            let sums = means.iter().map(|mean| mean * tokens as f32).collect();
            for (suffix, row) in [("in_sum2", sums), ("counts", vec![tokens as f32])] {
                let name = format!("{}.{suffix}", tensor.name);
                let shape = vec![row.len() as u64, experts];
                header.tensors.push(TensorInfo::new(name, shape, TensorType::F32)?);
                TensorType::F32.encode(&row.repeat(experts as usize), &mut data)?;
                data.resize(data.len().next_multiple_of(ALIGNMENT as usize), 0);
            }
        }
        output.write(&[write_header(&mut header), data].concat())?;
        output.finish()
    }
}
