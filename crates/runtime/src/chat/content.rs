//! A message's content in parts: text, and the images that stand in it.

use minnow_engine::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::fields::{Fields, UNBOUNDED, invalid_value};

#[derive(Clone, Debug, PartialEq)]
pub enum ImageSource {
    /// An index into [`Request::pictures`](crate::Request::pictures).
    Picture(usize),
    /// A `data:` URL, which the host must turn into a picture.
    Url(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// The bytes of the message's text that come before it.
    pub offset: usize,
    pub source: ImageSource,
}

impl ImageSource {
    /// OpenAI's shapes have only a URL, so a host that has prepared a picture writes `picture:N` there.
    fn from_url(url: &str) -> Result<Self> {
        if let Some(index) = url.strip_prefix("picture:").and_then(|index| index.parse().ok()) {
            return Ok(Self::Picture(index));
        }
        ensure!(
            url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")),
            InvalidArgument,
            "an image's URL must be a base64 data: URL, since no URL in a message is fetched"
        );
        Ok(Self::Url(url.into()))
    }
}

/// Reads a string, or a list of parts. Texts that follow each other are joined by a line break.
pub fn read(content: &Value) -> Result<(String, Vec<Image>)> {
    let parts = match content {
        Value::String(text) => return Ok((text.clone(), Vec::new())),
        Value::Array(parts) => parts,
        other => return Err(invalid_value("content", "a string, or a list of parts", other)),
    };
    let (mut text, mut images) = (String::new(), Vec::new());
    let mut separator = "";
    for part in parts {
        let mut fields = Fields::new(part, "a part", "field")?;
        if fields.choice("type", &["text", "image"])? == Some("image") {
            let source = match (fields.text("image")?, fields.count("picture", 0..=UNBOUNDED)?) {
                (Some(url), None) => ImageSource::from_url(url)?,
                (None, Some(index)) => ImageSource::Picture(index),
                _ => bail!(InvalidArgument, "an image part needs an image"),
            };
            images.push(Image { offset: text.len(), source });
            separator = "";
        } else {
            let Some(next) = fields.text("text")?.filter(|_| part["type"] == "text") else {
                bail!(InvalidArgument, "a part needs a type, and a text or an image");
            };
            text.extend([separator, next]);
            separator = "\n";
        }
        fields.finish()?;
    }
    Ok((text, images))
}

/// The list of parts that transformers gives a template. It is never empty, since templates look at the first.
pub fn template_parts(text: &str, images: &[Image]) -> Value {
    let text_part = |text: &str| json!({ "type": "text", "text": text });
    let mut parts = Vec::new();
    let mut start = 0;
    for &Image { offset, .. } in images {
        parts.extend(text.get(start..offset).filter(|text| !text.is_empty()).map(text_part));
        parts.push(json!({ "type": "image" }));
        start = offset;
    }
    parts.extend(text.get(start..).filter(|text| !text.is_empty() || images.is_empty()).map(text_part));
    parts.into()
}
