//! A file in the origin's storage, which the worker has opened and will close.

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
    fn read_some(this: &File, bytes: &mut [u8], place: &JsValue) -> std::result::Result<f64, JsValue>;
    #[wasm_bindgen(method, catch, js_name = write)]
    fn write_some(this: &File, bytes: &[u8], place: &JsValue) -> std::result::Result<f64, JsValue>;
    #[wasm_bindgen(method, catch, js_name = truncate)]
    fn set_size(this: &File, size: f64) -> std::result::Result<(), JsValue>;
}

fn refused(_: JsValue) -> Error {
    error!(Quota, "the browser's storage failed; free some space")
}

/// Calls `transfer` with how much is done, until all is.
fn in_full(
    at: u64,
    bytes: usize,
    mut transfer: impl FnMut(usize, &JsValue) -> std::result::Result<f64, JsValue>,
) -> Result<()> {
    let (place, mut done) = (js_sys::Object::new(), 0);
    while done < bytes {
        js_sys::Reflect::set(&place, &"at".into(), &((at + done as u64) as f64).into()).map_err(refused)?;
        let count = transfer(done, &place).map_err(refused)?;
        ensure!(count >= 1.0 && count <= (bytes - done) as f64, Quota, "{}", refused(JsValue::NULL));
        done += count as usize;
    }
    Ok(())
}

impl Storage for File {
    fn size(&mut self) -> Result<u64> {
        Ok(self.get_size().map_err(refused)? as u64)
    }

    fn read(&mut self, at: u64, bytes: &mut [u8]) -> Result<()> {
        in_full(at, bytes.len(), |done, place| self.read_some(&mut bytes[done..], place))
    }

    fn write(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        in_full(at, bytes.len(), |done, place| self.write_some(&bytes[done..], place))
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        self.set_size(size as f64).map_err(refused)
    }
}
