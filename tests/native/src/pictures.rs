//! Decoding, resizing and tiling, against results recorded from transformers' processors and from Pillow.

use minnow_engine::{
    ErrorCode::InvalidArgument,
    vision::{Picture, Piece, Preprocessing, ProjectorType, Tile},
};
use minnow_image::{data_url_bytes, prepare, prepare_file};
use serde_json::Value;

use crate::support::{assert_refused, recorded, sha256};

/// As in the published mmproj files.
fn published(family: &str, max_tokens: usize) -> Preprocessing {
    let (projector, image_size, patch_size, merge_size, longest_edge) = match family {
        "idefics3" => (ProjectorType::Idefics3, 512, 16, 4, 2048),
        "lfm2" => (ProjectorType::Lfm2, 256, 16, 2, 0),
        "gemma3" => (ProjectorType::Gemma3, 896, 14, 4, 0),
        "gemma4" => (ProjectorType::Gemma4, 224, 16, 3, 0),
        _ => (ProjectorType::Qwen3Vl, 768, 16, 2, 0),
    };
    Preprocessing { projector, image_size, patch_size, merge_size, longest_edge, max_tokens }
}

/// The recording script makes the same pixels.
fn prepare_pattern(width: usize, height: usize, preprocessing: &Preprocessing) -> Picture {
    let value = |index: usize| match (index / 4 % width, index / 4 / width, index % 4) {
        (_, _, 3) => 255,
        (x, y, channel) => ((x * (3 + channel)) ^ (y * (5 - channel))) as u8,
    };
    prepare(&Vec::from_iter((0..4 * width * height).map(value)), width, height, preprocessing).unwrap()
}

fn tiles(picture: &Picture) -> impl Iterator<Item = &Tile> {
    picture.pieces.iter().filter_map(|piece| if let Piece::Tile(tile) = piece { Some(tile) } else { None })
}

fn tokens(tile: &Tile, preprocessing: &Preprocessing) -> usize {
    tile.width * tile.height / (preprocessing.patch_size * preprocessing.merge_size).pow(2)
}

#[test]
fn markers_and_pixels_are_those_of_transformers() {
    for case in recorded("pictures.json")["expansions"].as_array().unwrap() {
        let number = |key: &str| case[key].as_u64().unwrap() as usize;
        let preprocessing = published(case["family"].as_str().unwrap(), number("maxTokens"));
        let picture = prepare_pattern(number("width"), number("height"), &preprocessing);
        let describe = |piece: &Piece| match piece {
            Piece::Marker(text) => text.clone(),
            Piece::Tile(tile) => {
                let hash = sha256(tile.rgb.clone());
                format!("[{}x{} {} {}]", tile.width, tile.height, tokens(tile, &preprocessing), &hash[..8])
            }
        };
        assert_eq!(String::from_iter(picture.pieces.iter().map(describe)), case["text"], "{case}");
        assert_eq!(Preprocessing::from_bytes(&preprocessing.to_bytes()), Some((preprocessing, &[][..])));
        assert!(Picture::from_bytes(&picture.to_bytes()) == Some(picture));
    }
}

#[test]
fn a_picture_of_any_shape_stays_within_its_tokens() {
    for family in ["idefics3", "lfm2", "gemma4", "qwen3vl"] {
        for max_tokens in [1, 7, 64, 200, 800] {
            // Small patches keep this quick. SmolVLM's tile still has 64 tokens.
            let preprocessing = Preprocessing {
                patch_size: 1,
                image_size: 32,
                longest_edge: 128,
                ..published(family, max_tokens)
            };
            for (width, height) in [(1, 1), (32_768, 1), (2, 9000), (13, 7), (300, 200)] {
                let picture = prepare_pattern(width, height, &preprocessing);
                let total: usize = tiles(&picture).map(|tile| tokens(tile, &preprocessing)).sum();
                let most = if family == "idefics3" { max_tokens.max(64) } else { max_tokens };
                assert!((1..=most).contains(&total), "{family} {max_tokens} {width}×{height}: {total}");
            }
        }
    }
}

#[test]
fn a_digest_depends_on_every_pixel_and_on_the_shape() {
    let preprocessing = Preprocessing { patch_size: 1, ..published("qwen3vl", 8) };
    let digest = |rgba: &[u8], width| {
        tiles(&prepare(rgba, width, 32 / width, &preprocessing).unwrap()).next().unwrap().digest
    };
    let mut other = [255; 128];
    other[126] = 254;
    assert_eq!(digest(&[255; 128], 8), digest(&[0; 128], 8), "what is transparent is white");
    assert_ne!(digest(&[255; 128], 8), digest(&other, 8));
    assert_ne!(digest(&[255; 128], 8), digest(&[255; 128], 4));
}

/// It leaves the recorded files, which show 32 by 16 pixels, at their own size.
fn unscaled() -> Preprocessing {
    Preprocessing { patch_size: 4, ..published("qwen3vl", 8) }
}

fn file_of(case: &Value) -> Vec<u8> {
    data_url_bytes(&format!("data:image/png;base64,{}", case["base64"].as_str().unwrap())).unwrap()
}

#[test]
fn files_decode_as_in_pillow() {
    for case in recorded("pictures.json")["files"].as_array().unwrap() {
        let picture = prepare_file(&file_of(case), &unscaled()).unwrap();
        let tile = tiles(&picture).next().unwrap();
        assert_eq!((tile.width, tile.height), (32, 16), "{}", case["name"]);
        // JPEG leaves its decoders' rounding open.
        let tolerance = if case["name"].as_str().unwrap().ends_with("JPEG") { 2 } else { 0 };
        for index in 0..24 {
            let expected =
                u8::from_str_radix(&case["colours"].as_str().unwrap()[2 * index..][..2], 16).unwrap();
            let (row, column) = (index / 12 * 8 + 4, index / 3 % 4 * 8 + 4);
            let found = tile.rgb[3 * (32 * row + column) + index % 3];
            assert!(found.abs_diff(expected) <= tolerance, "{}: {found} is not {expected}", case["name"]);
        }
    }
}

#[test]
fn damaged_files_never_panic() {
    for case in recorded("pictures.json")["files"].as_array().unwrap() {
        let file = file_of(case);
        for at in 0..file.len() {
            let mut damaged = file.clone();
            damaged[at] ^= 1 << (at % 3);
            for bytes in [&damaged, &file[..at]] {
                let error = prepare_file(bytes, &unscaled()).err();
                assert!(error.is_none_or(|error| error.code == InvalidArgument));
            }
        }
    }
}

#[test]
fn bad_pictures_and_urls_are_refused() {
    assert_refused(prepare(&[], 0, 5, &unscaled()), InvalidArgument, "empty");
    assert_refused(prepare(&[0; 12], 2, 2, &unscaled()), InvalidArgument, "16 bytes, not 12");
    assert_refused(prepare(&[], usize::MAX, usize::MAX, &unscaled()), InvalidArgument, "too large");
    assert_refused(prepare_file(b"<svg/>", &unscaled()), InvalidArgument, "cannot decode");
    let files = recorded("pictures.json");
    let mut gif = file_of(files["files"].as_array().unwrap().last().unwrap());
    gif[6..10].copy_from_slice(&[9000u16.to_le_bytes(); 2].concat());
    assert_refused(prepare_file(&gif, &unscaled()), InvalidArgument, "too large: it is 9000 by 9000");
    for url in ["https://pictures.example/a;base64,AAAA", "a.png", "data:image/svg+xml,<svg/>"] {
        assert_refused(data_url_bytes(url), InvalidArgument, "no URL in a message is fetched");
    }
    assert_refused(data_url_bytes("data:image/png;base64,?"), InvalidArgument, "not valid base64");
}
