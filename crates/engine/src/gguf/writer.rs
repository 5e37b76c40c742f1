//! Writes a GGUF header.

use alloc::vec::Vec;

use super::{Header, Value, ValueType};

/// GGUF's default alignment, and the one that Minnow writes.
pub const ALIGNMENT: u64 = 32;

/// Encodes a version 3 header, and gives its tensors their offsets. Their data follows in the same
/// order, each padded to [`ALIGNMENT`].
pub fn write_header(header: &mut Header) -> Vec<u8> {
    header.metadata.0.remove("general.alignment");
    let mut out = b"GGUF".to_vec();
    out.extend(3u32.to_le_bytes());
    out.extend((header.tensors.len() as u64).to_le_bytes());
    out.extend((header.metadata.0.len() as u64).to_le_bytes());
    for (key, value) in &header.metadata.0 {
        write_string(key.as_bytes(), &mut out);
        write_value(value, &mut out);
    }
    let mut offset = 0;
    for tensor in &mut header.tensors {
        write_string(tensor.name.as_bytes(), &mut out);
        out.extend((tensor.shape.len() as u32).to_le_bytes());
        out.extend(tensor.shape.iter().flat_map(|size| size.to_le_bytes()));
        out.extend((tensor.kind as u32).to_le_bytes());
        out.extend(u64::to_le_bytes(offset));
        tensor.offset = offset;
        offset += tensor.bytes.next_multiple_of(ALIGNMENT);
    }
    out.resize(out.len().next_multiple_of(ALIGNMENT as usize), 0);
    header.tensors.iter_mut().for_each(|tensor| tensor.offset += out.len() as u64);
    out
}

fn write_string(string: &[u8], out: &mut Vec<u8>) {
    out.extend((string.len() as u64).to_le_bytes());
    out.extend(string);
}

fn write_value(value: &Value, out: &mut Vec<u8>) {
    let kind = match value {
        Value::Int(_, kind) | Value::Float(_, kind) => *kind,
        Value::Bool(_) => ValueType::Bool,
        Value::String(_) => ValueType::String,
        Value::Array(_) => ValueType::Array,
    };
    out.extend((kind as u32).to_le_bytes());
    match value {
        Value::Int(int, _) => out.extend(&int.to_le_bytes()[..kind.min_bytes()]),
        Value::Float(float, ValueType::F32) => out.extend((*float as f32).to_le_bytes()),
        Value::Float(float, _) => out.extend(float.to_le_bytes()),
        Value::Bool(flag) => out.push(u8::from(*flag)),
        Value::String(text) => write_string(text.as_bytes(), out),
        Value::Array(array) => {
            out.extend((array.kind as u32).to_le_bytes());
            out.extend((array.len() as u64).to_le_bytes());
            if array.kind == ValueType::String {
                array.items().for_each(|item| write_string(item, out));
            } else {
                out.extend(&array.bytes);
            }
        }
    }
}
