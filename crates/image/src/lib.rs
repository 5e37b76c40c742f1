//! Turns pixels into the [`Picture`] that a vision encoder takes. Sizes, filters, tiles and markers are those of
//! each model's processor in transformers. The feature `decode` adds image files and `data:` URLs.

#[cfg(feature = "decode")]
mod decode;
mod processors;
mod rgb;
mod sizes;

#[cfg(feature = "decode")]
pub use decode::{data_url_bytes, decode, prepare_file};
use minnow_engine::{
    Result, ensure,
    vision::{Picture, Preprocessing},
};
use rgb::Rgb;

/// The most pixels in a picture: 8192 × 8192, which take 256 MiB.
pub const MAX_PIXELS: u64 = 1 << 26;

/// The longest side of a picture. A resize takes one axis at a time, so this bounds what it holds in between.
pub const MAX_SIDE: u64 = 1 << 15;

/// Refuses a picture that is empty or too large. Call it before decoding.
pub fn ensure_size(width: usize, height: usize) -> Result<()> {
    let (width, height) = (width as u64, height as u64);
    ensure!(width > 0 && height > 0, InvalidArgument, "the image is empty: it is {width} by {height} pixels");
    ensure!(
        width.max(height) <= MAX_SIDE && width * height <= MAX_PIXELS,
        InvalidArgument,
        "the image is too large: it is {width} by {height} pixels, and the limit is {MAX_PIXELS} pixels and \
         {MAX_SIDE} on a side; scale it down"
    );
    Ok(())
}

/// `rgba` is `[height, width, 4]`, and is not premultiplied. What is transparent becomes white.
pub fn prepare(rgba: &[u8], width: usize, height: usize, preprocessing: &Preprocessing) -> Result<Picture> {
    ensure_size(width, height)?;
    ensure!(
        rgba.len() == 4 * width * height,
        InvalidArgument,
        "an image of {width} by {height} RGBA pixels has {} bytes, not {}",
        4 * width * height,
        rgba.len()
    );
    processors::process(Rgb::on_white(rgba, width, height)?, preprocessing)
}
