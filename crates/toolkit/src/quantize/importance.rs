//! The mean square of each matrix's inputs, and llama.cpp's importance matrix files, which hold the same.

use std::{collections::BTreeMap, path::Path};

use minnow_engine::{
    Result,
    backend::Batch,
    ensure, error,
    format::TensorType,
    gguf::{ALIGNMENT, Array, Header, TensorInfo, read_header, write_header},
    weights::WeightId,
};

use crate::{
    Progress,
    files::Output,
    math::Workers,
    original::{Original, Stored},
    pass::{Pass, walk::Walk},
    system::MappedFile,
};

/// By the name of the tensor.
#[derive(Default)]
pub struct Importance(BTreeMap<String, Vec<f32>>);

/// Takes the next bytes of the older format, in which all numbers have four.
fn take<'a>(rest: &mut &'a [u8], bytes: usize) -> Option<&'a [u8]> {
    rest.split_off(..bytes)
}

fn number(rest: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(take(rest, 4)?.try_into().ok()?) as usize)
}

/// A count of entries, each with a name, a number of calls, and sums.
fn read_older(mut rest: &[u8]) -> Option<BTreeMap<String, Vec<f32>>> {
    let entry = |rest: &mut &[u8]| {
        let name = number(rest).and_then(|length| str::from_utf8(take(rest, length)?).ok())?.to_owned();
        let (_calls, count) = (number(rest)?, number(rest)?);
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
    (0..number(&mut rest)?).map(|_| entry(&mut rest)).collect()
}

fn read_gguf(file: &[u8]) -> Result<BTreeMap<String, Vec<f32>>> {
    let sums = |tensor: TensorInfo| {
        let stored = Stored {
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

impl Importance {
    /// Only its proportions mean anything.
    pub fn of(&self, original: &Original, id: WeightId) -> Option<&[f32]> {
        self.0.get(original.name(id)).map(Vec::as_slice)
    }

    pub fn measure(
        original: &Original,
        batches: &[Batch],
        workers: &Workers,
        progress: Progress,
    ) -> Result<Self> {
        let (pass, mut found) = (Pass::new(&original.spec), BTreeMap::new());
        let mut walk = Walk::new(original, &pass, workers, batches);
        for (done, segment) in (0..).zip(&pass.segments) {
            progress("Measuring importance", done, pass.segments.len() as u64);
            let stages = pass.stages(segment);
            for (stage, energies) in stages.iter().zip(walk.energies(segment, &stages)?) {
                found.extend(
                    stage.matrices.iter().map(|&id| (original.name(id).to_owned(), energies.clone())),
                );
            }
        }
        // As a table of inputs, a tied head needs all its columns alike.
        found.remove(original.name(original.spec.input.tokens));
        Ok(Self(found))
    }

    pub fn read(path: &Path, original: &Original) -> Result<Self> {
        let (file, name) = (MappedFile::open(path)?, path.display());
        let entries = match file.bytes().starts_with(b"GGUF") {
            true => read_gguf(file.bytes()).map_err(|error| error.within(&name.to_string()))?,
            false => read_older(file.bytes())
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
            // Experts are pooled.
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

    /// `dataset` names the text that was measured.
    pub fn write(
        &self,
        mut output: Output,
        original: &Original,
        dataset: &str,
        batches: &[Batch],
    ) -> Result<()> {
        let (mut header, mut data) = (Header::default(), Vec::new());
        let tokens: usize = batches.iter().map(|batch| batch.rows.len()).sum();
        header.metadata.set("general.type", "imatrix");
        header.metadata.set("imatrix.datasets", Array::of_strings([dataset]));
        header.metadata.set("imatrix.chunk_count", batches.len() as u32);
        header.metadata.set("imatrix.chunk_size", tokens.div_ceil(batches.len()) as u32);
        for tensor in &original.header.tensors {
            let Some(means) = self.0.get(&tensor.name) else { continue };
            let experts = tensor.shape.get(2).copied().unwrap_or(1);
            let sums = means.iter().map(|mean| mean * tokens as f32).collect();
            for (ending, row) in [("in_sum2", sums), ("counts", vec![tokens as f32])] {
                let (name, shape) = (format!("{}.{ending}", tensor.name), vec![row.len() as u64, experts]);
                header.tensors.push(TensorInfo::new(name, shape, TensorType::F32)?);
                TensorType::F32.encode(&row.repeat(experts as usize), &mut data)?;
                data.resize(data.len().next_multiple_of(ALIGNMENT as usize), 0);
            }
        }
        output.write(&[write_header(&mut header), data].concat())?;
        output.finish()
    }
}
