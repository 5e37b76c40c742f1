//! Storage for a saved KV cache: a file in the origin private file system (OPFS), which the worker opens and
//! closes.

use minnow_engine::{Error, Result, ensure, error};
use minnow_runtime::Storage;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(typescript_type = "FileSystemSyncAccessHandle")]
    pub type File;
    #[wasm_bindgen(method, catch, js_name = getSize)]
    fn get_size(this: &File) -> std::result::Result<f64, JsValue>;
    #[wasm_bindgen(method, catch, js_name = read)]
    fn read_some(this: &File, bytes: &mut [u8], options: &JsValue) -> std::result::Result<f64, JsValue>;
    #[wasm_bindgen(method, catch, js_name = write)]
    fn write_some(this: &File, bytes: &[u8], options: &JsValue) -> std::result::Result<f64, JsValue>;
    #[wasm_bindgen(method, catch, js_name = truncate)]
    fn set_size(this: &File, size: f64) -> std::result::Result<(), JsValue>;
}

fn storage_error(_: JsValue) -> Error {
    error!(Quota, "the browser's storage failed; free some space")
}

/// Repeats a read or a write, which may be partial, until all `bytes` are done. `transfer` gets the number
/// done so far and the `{ at }` options.
fn transfer_all(
    at: u64,
    bytes: usize,
    mut transfer: impl FnMut(usize, &JsValue) -> std::result::Result<f64, JsValue>,
) -> Result<()> {
    let options = js_sys::Object::new();
    let mut done = 0;
    while done < bytes {
        js_sys::Reflect::set(&options, &"at".into(), &((at + done as u64) as f64).into())
            .map_err(storage_error)?;
        let count = transfer(done, &options).map_err(storage_error)?;
        ensure!(count >= 1.0 && count <= (bytes - done) as f64, Quota, "{}", storage_error(JsValue::NULL));
        done += count as usize;
    }
    Ok(())
}

impl Storage for File {
    fn size(&mut self) -> Result<u64> {
        Ok(self.get_size().map_err(storage_error)? as u64)
    }

    fn read(&mut self, at: u64, bytes: &mut [u8]) -> Result<()> {
        transfer_all(at, bytes.len(), |done, options| self.read_some(&mut bytes[done..], options))
    }

    fn write(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        transfer_all(at, bytes.len(), |done, options| self.write_some(&bytes[done..], options))
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        self.set_size(size as f64).map_err(storage_error)
    }
}
