//! Image files and `data:` URLs. Nothing here fetches anything.

use std::io::Cursor;

use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, RgbaImage, metadata::Orientation};
use minnow_engine::{
    Error, Result, bail, error,
    vision::{Picture, Preprocessing},
};

use crate::{ensure_size, prepare};

/// The file in a `data:` URL. Any other URL is an error.
pub fn data_url_bytes(url: &str) -> Result<Vec<u8>> {
    let (head, data) = url.split_once(',').unwrap_or_default();
    let head = head.to_ascii_lowercase();
    if !(head.starts_with("data:") && head.ends_with(";base64")) {
        bail!(
            InvalidArgument,
            "an image's URL must be a base64 data: URL, since no URL in a message is fetched"
        );
    }
    let digits: Vec<u8> = data.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    STANDARD_PAD_INDIFFERENT
        .decode(digits)
        .map_err(|_| error!(InvalidArgument, "the image's data: URL is not valid base64"))
}

/// Decodes a PNG, JPEG, WebP or GIF file, and turns it as its EXIF data says. An animation gives its first frame.
pub fn decode(file: &[u8]) -> Result<RgbaImage> {
    let reader = ImageReader::new(Cursor::new(file))
        .with_guessed_format()
        .map_err(|cause| undecodable(cause.into()))?;
    let mut decoder = reader.into_decoder().map_err(undecodable)?;
    let (width, height) = decoder.dimensions();
    ensure_size(width as usize, height as usize)?;
    // Browsers also ignore EXIF data that they cannot read.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image = DynamicImage::from_decoder(decoder).map_err(undecodable)?;
    image.apply_orientation(orientation);
    Ok(image.into_rgba8())
}

/// [`decode`], and then [`prepare`].
pub fn prepare_file(file: &[u8], preprocessing: &Preprocessing) -> Result<Picture> {
    let image = decode(file)?;
    prepare(&image, image.width() as usize, image.height() as usize, preprocessing)
}

fn undecodable(cause: ImageError) -> Error {
    error!(InvalidArgument, "cannot decode the image; it must be a PNG, JPEG, WebP or GIF file ({cause})")
}
