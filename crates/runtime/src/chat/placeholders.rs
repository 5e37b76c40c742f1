//! Replaces the placeholders that a chat template wrote for images, as a model's processor in transformers does.

use minnow_engine::{
    Error, Result, Token, ensure, error,
    tokenizer::{TextGuard, Tokenizer},
    vision::{Picture, Piece},
};
use minnow_jinja::Text;

use super::{ImageSource, Message};
use crate::decode::vision::Vision;

pub fn no_projector() -> Error {
    error!(UnsupportedModel, "this model takes no images; load a vision model with its projector")
}

/// A conversation's pictures, in the order that it shows them.
#[derive(Default)]
pub struct ShownPictures<'a>(Vec<(&'a Picture, &'a Vision)>);

impl<'a> ShownPictures<'a> {
    pub fn new(messages: &[Message], pictures: &'a [Picture], vision: Option<&'a Vision>) -> Result<Self> {
        let mut shown = Vec::new();
        for image in messages.iter().flat_map(|message| &message.images) {
            let vision = vision.ok_or_else(no_projector)?;
            let picture = match image.source {
                ImageSource::Picture(index) => pictures.get(index),
                ImageSource::Url(_) => None,
            };
            shown.push((
                picture.ok_or_else(|| error!(InvalidArgument, "an image part has no image"))?,
                vision,
            ));
        }
        Ok(Self(shown))
    }

    /// The placeholders and markers, which a user's text must not be able to inject.
    pub fn markup(&self) -> Vec<&str> {
        let mut markup = Vec::new();
        for (picture, _) in &self.0 {
            markup.push(&picture.placeholder[..]);
            for piece in &picture.pieces {
                if let Piece::Marker(text) = piece {
                    markup.push(text);
                }
            }
        }
        markup
    }

    /// Tokenizes a template's output. A marker is tokenized together with the text beside it, since the two may merge.
    pub fn encode(&self, tokenizer: &Tokenizer, text: &Text, guard: &TextGuard) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        let mut pending = String::new();
        let mut placed = 0;
        for (mut run, is_input) in text.runs_by_origin() {
            if is_input {
                pending += &guard.protect(run);
                continue;
            }
            while let Some((picture, vision)) = self.0.get(placed)
                && let Some((before, after)) = run.split_once(&picture.placeholder[..])
            {
                pending += before;
                for piece in &picture.pieces {
                    match piece {
                        Piece::Marker(text) => pending += text,
                        Piece::Tile(tile) => {
                            tokens.append(&mut tokenizer.encode_guarded(&pending, Some(guard)));
                            tokens.extend(vision.tokens(tile));
                            pending.clear();
                        }
                    }
                }
                placed += 1;
                run = after;
            }
            pending += run;
        }
        ensure!(
            placed == self.0.len(),
            Template,
            "the chat template did not write {} for each image; pass another as chatTemplate",
            self.0[placed].0.placeholder
        );
        tokens.append(&mut tokenizer.encode_guarded(&pending, Some(guard)));
        Ok(tokens)
    }
}
