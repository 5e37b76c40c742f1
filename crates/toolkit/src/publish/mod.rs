//! Prepares models for delivery: GGUF shards, Ed25519 signing keys, and signed manifests of releases.

pub mod keys;
pub mod manifest;
pub mod split;
