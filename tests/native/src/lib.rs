//! Tests of the engine, the runtime and the toolkit, through their public interfaces.

#![cfg(test)]

mod architectures;
mod chat;
mod convert;
mod formats;
mod fuzzing;
mod gguf;
mod gpu;
mod hub;
mod loading;
mod outside;
mod pacing;
mod pool;
mod requests;
mod sampling;
mod scheduling;
mod serving;
mod structure;
mod support;
mod tokenizers;
mod tuning;
mod vocabularies;
