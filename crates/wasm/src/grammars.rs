//! The compiler that the grammars' own wasm module runs.

use std::rc::Rc;

use minnow_engine::{Error, Result, Token, error, generation::Constraint};
use minnow_runtime::Compiler;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    /// The worker's class of this name.
    #[wasm_bindgen(typescript_type = "object")]
    pub type Grammars;
    #[wasm_bindgen(method, getter, js_name = needsVocabulary)]
    fn needs_vocabulary(this: &Grammars) -> bool;
    #[wasm_bindgen(method, catch)]
    fn learn(this: &Grammars, vocabulary: &[u8]) -> std::result::Result<(), JsValue>;
    #[wasm_bindgen(method, catch)]
    fn compile(this: &Grammars, grammar: &str) -> std::result::Result<u32, JsValue>;
    #[wasm_bindgen(method, catch)]
    fn ask(this: &Grammars, question: &str, id: u32, token: Token) -> std::result::Result<i32, JsValue>;
    #[wasm_bindgen(method, catch)]
    fn mask(this: &Grammars, id: u32) -> std::result::Result<Vec<u32>, JsValue>;
}

fn to_error(thrown: JsValue) -> Error {
    let message = thrown.dyn_ref::<js_sys::Error>().map(|error| String::from(error.message()));
    error!(Schema, "{}", message.unwrap_or_default())
}

pub struct RemoteCompiler(pub Rc<Grammars>);

impl Compiler for RemoteCompiler {
    fn compile(&mut self, grammar: &str, vocabulary: &dyn Fn() -> Vec<u8>) -> Result<Box<dyn Constraint>> {
        if self.0.needs_vocabulary() {
            self.0.learn(&vocabulary()).map_err(to_error)?;
        }
        Ok(Box::new(Remote { id: self.0.compile(grammar).map_err(to_error)?, grammars: Rc::clone(&self.0) }))
    }
}

struct Remote {
    grammars: Rc<Grammars>,
    id: u32,
}

impl Constraint for Remote {
    fn allows(&mut self, token: Token) -> Result<bool> {
        Ok(self.grammars.ask("allows", self.id, token).map_err(to_error)? == 1)
    }

    fn mask(&mut self) -> Result<Vec<u32>> {
        self.grammars.mask(self.id).map_err(to_error)
    }

    fn accept(&mut self, token: Token) -> Result<()> {
        self.grammars.ask("accept", self.id, token).map(drop).map_err(to_error)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // After a trap it is gone already.
        drop(self.grammars.ask("release", self.id, 0));
    }
}
