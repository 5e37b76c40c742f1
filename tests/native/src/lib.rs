//! Tests of the engine, the runtime, the native host and the toolkit, through their public interfaces.

#![cfg(test)]

mod architectures;
mod chat;
mod constrained;
mod convert;
mod formats;
mod fuzzing;
mod ggml;
mod gguf;
mod gpu;
mod gpu_pipelining;
mod hub;
mod interleaving;
mod llama_cpp;
mod loading;
mod memory;
mod pictures;
mod pool;
mod prompts;
mod requests;
mod sampling;
mod scheduling;
mod search;
mod serving;
mod speech;
mod support;
mod tokenizers;
mod tuning;
mod unigram;
mod vocabularies;
