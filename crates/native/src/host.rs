//! What this machine offers to a load, beside its back ends: its memory's size, and reads from the model's files.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::PathBuf,
    task::Poll,
};

use minnow_engine::{Result, Token, error};
use minnow_runtime::{Host, RowReader, TableLocation};

use crate::{files::io_error, system::memory_bytes};

/// An open file stays readable after it is deleted or replaced. A memory map would too, but `--mlock` would make all of
/// it resident, and truncating the file would kill the process.
struct FileRows {
    file: File,
    table: TableLocation,
    rows: Vec<Token>,
}

impl RowReader for FileRows {
    fn start(&mut self, rows: Vec<Token>) {
        self.rows = rows;
    }

    fn poll(&mut self) -> Poll<Result<Vec<u8>>> {
        let TableLocation { offset, row_bytes, .. } = self.table;
        let mut bytes = vec![0; self.rows.len() * row_bytes];
        for (&row, bytes) in self.rows.iter().zip(bytes.chunks_mut(row_bytes)) {
            let start = SeekFrom::Start(offset + u64::from(row) * row_bytes as u64);
            self.file.seek(start).and_then(|_| self.file.read_exact(bytes)).map_err(|cause| {
                error!(CorruptModel, "the model's file cannot be read ({cause}); it may have changed or gone")
            })?;
        }
        Poll::Ready(Ok(bytes))
    }
}

/// `shards` are the paths of the model's files.
pub fn host(shards: &[PathBuf]) -> Host {
    let shards = shards.to_vec();
    let open = move |table: TableLocation| -> Result<Box<dyn RowReader>> {
        let path = &shards[table.shard];
        Ok(Box::new(FileRows {
            file: File::open(path).map_err(io_error("read", path))?,
            table,
            rows: Vec::new(),
        }))
    };
    Host { memory_bytes: memory_bytes(), row_reader: Some(Box::new(open)), has_projector: false }
}
