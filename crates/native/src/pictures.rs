//! Turns the `data:` URLs in a request's messages into its pictures.

use std::collections::HashMap;

use minnow_engine::{
    Result, bail,
    vision::{Piece, Preprocessing},
};
use minnow_image::{data_url_bytes, prepare_file};
use minnow_runtime::{ImageSource, Input, Model, Request};
use serde_json::Value;

/// What it takes to prepare a request's pictures. It holds nothing of the model, so another thread can do the work.
pub struct PicturePreparer {
    preprocessing: Preprocessing,
    context_length: usize,
}

impl PicturePreparer {
    /// Returns `None` if the request has no images.
    pub fn new(model: &Model, request: &Request) -> Result<Option<Self>> {
        if !request.has_images() {
            return Ok(None);
        }
        let preprocessing = model.preprocessing(request.image_tokens)?;
        Ok(Some(Self { preprocessing, context_length: model.loaded.placement.context_length }))
    }

    /// Works back from the newest image, and decodes no more once the context is full.
    pub fn prepare(&self, mut request: Request) -> Result<Request> {
        let Input::Messages(messages) = &mut request.input else { return Ok(request) };
        let pictures = &mut request.pictures;
        let token_pixels = (self.preprocessing.patch_size * self.preprocessing.merge_size).pow(2);
        let mut indices = HashMap::new();
        let mut tokens = 0;
        for image in messages.iter_mut().flat_map(|message| &mut message.images).rev() {
            let ImageSource::Url(url) = std::mem::replace(&mut image.source, ImageSource::Picture(0)) else {
                bail!(InvalidArgument, "an image must be a base64 data: URL");
            };
            if tokens >= self.context_length {
                // No prompt that fits can have this image, so the newest picture serves to measure those that do not.
                if request.drops_oldest {
                    continue;
                }
                bail!(
                    ContextOverflow,
                    "the images alone fill a context of {}; send fewer, or lower imageTokens",
                    self.context_length
                );
            }
            let index = indices.get(&url).copied().unwrap_or(pictures.len());
            if index == pictures.len() {
                pictures.push(prepare_file(&data_url_bytes(&url)?, &self.preprocessing)?);
                indices.insert(url, index);
            }
            image.source = ImageSource::Picture(index);
            for piece in &pictures[index].pieces {
                if let Piece::Tile(tile) = piece {
                    tokens += tile.width * tile.height / token_pixels;
                }
            }
        }
        Ok(request)
    }
}

/// [`Request::from_json`], for an input that may have `{ "type": "image", "image": "data:…" }` parts.
pub fn request_with_pictures(model: &Model, input: &Value, options: &Value, seed: u64) -> Result<Request> {
    let request = Request::from_json(input, options, seed)?;
    match PicturePreparer::new(model, &request)? {
        Some(preparer) => preparer.prepare(request),
        None => Ok(request),
    }
}
