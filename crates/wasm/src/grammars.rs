//! A proxy for the grammar compiler, which is a separate wasm module.

use std::rc::Rc;

use minnow_engine::{Error, Result, Token, error, generation::Constraint};
use minnow_runtime::GrammarCompiler;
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
    fn tell(
        this: &Grammars,
        name: &str,
        id: u32,
        schema: usize,
        json: &str,
    ) -> std::result::Result<(), JsValue>;
    #[wasm_bindgen(method, catch)]
    fn mask(this: &Grammars, id: u32) -> std::result::Result<Vec<u32>, JsValue>;
    #[wasm_bindgen(method, catch, js_name = forcedText)]
    fn forced_text(this: &Grammars, id: u32) -> std::result::Result<String, JsValue>;
}

fn to_error(thrown: JsValue) -> Error {
    let message = thrown.dyn_ref::<js_sys::Error>().map(|error| String::from(error.message()));
    error!(Schema, "{}", message.unwrap_or_default())
}

pub struct CompilerProxy(pub Rc<Grammars>);

impl GrammarCompiler for CompilerProxy {
    fn compile(&mut self, grammar: &str, vocabulary: &dyn Fn() -> Vec<u8>) -> Result<Box<dyn Constraint>> {
        if self.0.needs_vocabulary() {
            self.0.learn(&vocabulary()).map_err(to_error)?;
        }
        Ok(Box::new(ConstraintProxy {
            id: self.0.compile(grammar).map_err(to_error)?,
            grammars: Rc::clone(&self.0),
        }))
    }
}

struct ConstraintProxy {
    grammars: Rc<Grammars>,
    id: u32,
}

impl Constraint for ConstraintProxy {
    fn allows(&mut self, token: Token) -> Result<bool> {
        Ok(self.grammars.ask("allows", self.id, token).map_err(to_error)? == 1)
    }

    fn mask(&mut self) -> Result<Vec<u32>> {
        self.grammars.mask(self.id).map_err(to_error)
    }

    fn accept(&mut self, token: Token) -> Result<()> {
        self.grammars.ask("accept", self.id, token).map(drop).map_err(to_error)
    }

    fn forced_text(&mut self) -> String {
        // This fails only after a trap, which the next mask reports.
        self.grammars.forced_text(self.id).unwrap_or_default()
    }

    fn observe_json(&mut self, schema: usize, json: &str) {
        // This fails only after a trap, which the next mask reports.
        drop(self.grammars.tell("observe", self.id, schema, json));
    }

    fn validate_json(&mut self, schema: usize, json: &str) -> Result<()> {
        self.grammars.tell("validate", self.id, schema, json).map_err(to_error)
    }
}

impl Drop for ConstraintProxy {
    fn drop(&mut self) {
        // This fails after a trap, when the grammar is already gone.
        drop(self.grammars.ask("release", self.id, 0));
    }
}
