//! Reads the rows of a table that stays in the model's file, through js/worker/table-rows.ts.

use std::task::Poll;

use minnow_engine::{Result, Token, error};
use minnow_runtime::{RowReader, RowReaderFactory, TableLocation};
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(
        typescript_type = "{ open(shard: number, offset: number, rowBytes: number, rows: number): object }"
    )]
    pub type Tables;
    #[wasm_bindgen(method)]
    fn open(this: &Tables, shard: usize, offset: f64, row_bytes: usize, rows: usize) -> TableRows;

    type TableRows;
    #[wasm_bindgen(method)]
    fn start(this: &TableRows, rows: &[Token]);
    /// It throws a string, with the reason that the rows cannot be read.
    #[wasm_bindgen(method, catch)]
    fn take(this: &TableRows) -> std::result::Result<Option<Vec<u8>>, JsValue>;
    #[wasm_bindgen(method)]
    fn close(this: &TableRows);
}

struct RowsProxy(TableRows);

pub fn row_reader_factory(tables: Tables) -> RowReaderFactory {
    Box::new(move |TableLocation { shard, offset, row_bytes, rows }| {
        Ok(Box::new(RowsProxy(tables.open(shard, offset as f64, row_bytes, rows))))
    })
}

impl RowReader for RowsProxy {
    fn start(&mut self, rows: Vec<Token>) {
        self.0.start(&rows);
    }

    fn poll(&mut self) -> Poll<Result<Vec<u8>>> {
        let taken =
            self.0.take().map_err(|cause| error!(CorruptModel, "{}", cause.as_string().unwrap_or_default()));
        taken.transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for RowsProxy {
    fn drop(&mut self) {
        self.0.close();
    }
}
