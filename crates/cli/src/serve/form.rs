//! Parses the multipart form of a request that has an audio file.

use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use minnow_engine::{Result, bail, error};
use multer::Multipart;
use serde_json::{Value, json};

/// Returns the form's `file`, and its other fields as text. One whose name ends in `[]` is a list.
pub async fn parse(content_type: &str, body: Bytes) -> Result<(Bytes, Value)> {
    let Ok(boundary) = multer::parse_boundary(content_type) else {
        bail!(InvalidArgument, "the body must be multipart/form-data, with the audio as its file");
    };
    let malformed = |cause| error!(InvalidArgument, "the body is not a valid form: {cause}");
    let mut form = Multipart::new(Full::new(body).into_data_stream(), boundary);
    let (mut file, mut fields) = (None, json!({}));
    while let Some(field) = form.next_field().await.map_err(malformed)? {
        let name = field.name().unwrap_or_default().to_owned();
        if name == "file" {
            if file.replace(field.bytes().await.map_err(malformed)?).is_some() {
                bail!(InvalidArgument, "the form has more than one file");
            }
            continue;
        }
        let text = field.text().await.map_err(malformed)?;
        match &mut fields[&name] {
            Value::Array(list) => list.push(text.into()),
            value if name.ends_with("[]") => *value = json!([text]),
            value => *value = text.into(),
        }
    }
    Ok((file.ok_or_else(|| error!(InvalidArgument, "file is missing"))?, fields))
}
