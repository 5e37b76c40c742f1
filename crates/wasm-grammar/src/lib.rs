//! The grammar compiler as a wasm module of its own, which is fetched only when a request needs it.
//!
//! llguidance relies on catching its panics, and here they are traps. So the worker starts a new instance after one,
//! which generated bindings would not allow. Bytes go in and out through one buffer. A result below zero is a failure,
//! and the buffer then has its message.

#![cfg(target_arch = "wasm32")]
#![expect(unsafe_code, reason = "exports need fixed names")]

use std::{cell::RefCell, collections::BTreeMap};

use minnow_engine::{Result, Token, error, generation::Constraint};
use minnow_grammar::{Grammar, Grammars};

#[derive(Default)]
struct State {
    buffer: Vec<u8>,
    grammars: Option<Grammars>,
    live: BTreeMap<u32, Grammar>,
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

fn attempt(work: impl FnOnce(&mut State) -> Result<i32>) -> i32 {
    STATE.with_borrow_mut(|state| {
        work(state).unwrap_or_else(|error| {
            state.buffer = error.message.into_bytes();
            -1
        })
    })
}

impl State {
    fn grammar(&mut self, id: u32) -> Result<&mut Grammar> {
        self.live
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

/// Takes the vocabulary from the buffer.
#[unsafe(no_mangle)]
pub extern "C" fn learn() -> i32 {
    attempt(|state| {
        state.grammars = Some(Grammars::new(&state.buffer)?);
        Ok(0)
    })
}

/// Takes a grammar from the buffer.
#[unsafe(no_mangle)]
pub extern "C" fn compile(id: u32) -> i32 {
    attempt(|state| {
        let grammars = state.grammars.as_ref().ok_or_else(|| error!(Internal, "there is no vocabulary"))?;
        state.live.insert(id, grammars.compile(&String::from_utf8_lossy(&state.buffer))?);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn allows(id: u32, token: Token) -> i32 {
    attempt(|state| state.grammar(id)?.allows(token).map(i32::from))
}

/// Leaves it in the buffer.
#[unsafe(no_mangle)]
pub extern "C" fn mask(id: u32) -> i32 {
    attempt(|state| {
        state.buffer = state.grammar(id)?.mask()?.iter().flat_map(|word| word.to_le_bytes()).collect();
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn accept(id: u32, token: Token) -> i32 {
    attempt(|state| state.grammar(id)?.accept(token).map(|()| 0))
}

#[unsafe(no_mangle)]
pub extern "C" fn release(id: u32) -> i32 {
    attempt(|state| Ok(state.live.remove(&id).is_some().into()))
}
