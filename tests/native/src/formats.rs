//! Quantisation formats, against results recorded from the `gguf` Python package, and for Q1_0 from ggml.

use minnow_engine::{ErrorCode, format::TensorType};

use crate::support::{assert_refused, recorded, sha256};

/// Pseudo-random bytes. The recording script generates the same ones.
fn bytes(count: usize) -> Vec<u8> {
    let states = std::iter::successors(Some(1u32), |state| {
        Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223))
    });
    states.skip(1).take(count).map(|state| (state >> 24) as u8).collect()
}

#[test]
fn every_type_decodes_as_gguf_py_does() {
    let expected = recorded("formats.json");
    for &kind in TensorType::ALL {
        let mut values = vec![0.0; 16_384];
        kind.decode(&bytes(kind.bytes(values.len())), &mut values);
        // Random scales are sometimes not finite, and the sign of a zero does not matter.
        let bits: Vec<u8> =
            values.iter().flat_map(|x| if x.is_finite() { x + 0.0 } else { 0.0 }.to_le_bytes()).collect();
        assert_eq!(sha256(bits), expected["decoded"][kind.name()], "{kind:?}");
    }
}

/// An MXFP4 scale is a bare exponent, so the scale alone does not show whether the weights are finite.
#[test]
fn an_mxfp4_block_counts_as_finite_unless_its_largest_weight_overflows() {
    let format = TensorType::MXFP4.format().unwrap();
    for exponent in 0..=255 {
        let mut block = [0xff; 17];
        let mut values = [0.0; 32];
        block[0] = exponent;
        format.decode(&block, &mut values);
        assert_eq!(format.are_finite(format.scale_bits(&block)), values[0].is_finite(), "{exponent}");
    }
}

#[test]
fn writable_types_encode_as_gguf_py_does() {
    let values: Vec<_> = bytes(8192)
        .chunks(2)
        .map(|pair| f32::from(i16::from_le_bytes([pair[0], pair[1]])) / 9973.0)
        .collect();
    for (name, expected) in recorded("formats.json")["encoded"].as_object().unwrap() {
        let mut encoded = Vec::new();
        TensorType::named(name).unwrap().encode(&values, &mut encoded).unwrap();
        assert_eq!(&sha256(encoded), expected, "{name}");
    }
}

#[test]
fn values_that_a_type_cannot_hold_are_refused() {
    for value in [f32::NAN, f32::INFINITY, 1e6] {
        assert_refused(
            TensorType::F16.encode(&[value], &mut Vec::new()),
            ErrorCode::CorruptModel,
            "too large for F16",
        );
    }
}
