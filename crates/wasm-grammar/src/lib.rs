//! The grammar compiler as a wasm module of its own, which is fetched only when a request needs constrained
//! decoding.
//!
//! llguidance relies on catching its own panics, but in wasm they are traps. So the worker starts a new
//! instance after one, which wasm-bindgen's bindings would not allow; hence the plain C exports. Bytes go in
//! and out through one buffer. A negative result is a failure, and the buffer then holds its message.

#![cfg(target_arch = "wasm32")]
#![expect(unsafe_code, reason = "exports need fixed names")]

use std::{cell::RefCell, collections::BTreeMap};

use minnow_engine::{Result, Token, error, generation::Constraint};
use minnow_grammar::{Grammar, GrammarFactory};
use minnow_wasm_heap::Heap;

#[global_allocator]
static ALLOCATOR: Heap = Heap;

#[derive(Default)]
struct State {
    buffer: Vec<u8>,
    factory: Option<GrammarFactory>,
    /// The compiled grammars of running requests, by id.
    grammars: BTreeMap<u32, Grammar>,
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

/// Runs an export's body. On failure it puts the message in the buffer, and returns -1.
fn with_state(work: impl FnOnce(&mut State) -> Result<i32>) -> i32 {
    STATE.with_borrow_mut(|state| {
        work(state).unwrap_or_else(|error| {
            state.buffer = error.message.into_bytes();
            -1
        })
    })
}

impl State {
    fn text(&self) -> String {
        String::from_utf8_lossy(&self.buffer).into()
    }

    fn grammar(&mut self, id: u32) -> Result<&mut Grammar> {
        self.grammars
            .get_mut(&id)
            .ok_or_else(|| error!(Schema, "another request's grammar crashed the compiler; try again"))
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn resize(bytes: usize) {
    STATE.with_borrow_mut(|state| state.buffer.resize(bytes, 0));
}

#[unsafe(no_mangle)]
pub extern "C" fn address() -> *mut u8 {
    STATE.with_borrow_mut(|state| state.buffer.as_mut_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn length() -> usize {
    STATE.with_borrow(|state| state.buffer.len())
}

/// Builds the token trie from the vocabulary in the buffer.
#[unsafe(no_mangle)]
pub extern "C" fn learn() -> i32 {
    with_state(|state| {
        state.factory = Some(GrammarFactory::new(&state.buffer)?);
        Ok(0)
    })
}

/// Compiles the grammar in the buffer, and stores it under `id`.
#[unsafe(no_mangle)]
pub extern "C" fn compile(id: u32) -> i32 {
    with_state(|state| {
        let factory = state.factory.as_ref().ok_or_else(|| error!(Internal, "there is no vocabulary"))?;
        state.grammars.insert(id, factory.compile(&state.text())?);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn allows(id: u32, token: Token) -> i32 {
    with_state(|state| state.grammar(id)?.allows(token).map(i32::from))
}

/// Writes the token mask to the buffer: a bit for each token, in little-endian 32-bit words.
#[unsafe(no_mangle)]
pub extern "C" fn mask(id: u32) -> i32 {
    with_state(|state| {
        state.buffer = state.grammar(id)?.mask()?.iter().flat_map(|word| word.to_le_bytes()).collect();
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn accept(id: u32, token: Token) -> i32 {
    with_state(|state| state.grammar(id)?.accept(token).map(|()| 0))
}

/// Writes the text that the grammar forces next to the buffer.
#[unsafe(no_mangle)]
pub extern "C" fn forced(id: u32) -> i32 {
    with_state(|state| {
        state.buffer = state.grammar(id)?.forced_text().into_bytes();
        Ok(0)
    })
}

/// The buffer has the JSON so far.
#[unsafe(no_mangle)]
pub extern "C" fn observe(id: u32, schema: usize) -> i32 {
    with_state(|state| {
        let json = state.text();
        state.grammar(id)?.observe_json(schema, &json);
        Ok(0)
    })
}

/// The buffer has the whole JSON.
#[unsafe(no_mangle)]
pub extern "C" fn validate(id: u32, schema: usize) -> i32 {
    with_state(|state| {
        let json = state.text();
        state.grammar(id)?.validate_json(schema, &json).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn release(id: u32) -> i32 {
    with_state(|state| Ok(state.grammars.remove(&id).is_some().into()))
}
