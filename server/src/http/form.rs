//! A multipart form as one row. Each file is a blob, and each other field is read like a field of a CSV file.

use std::convert::Infallible;

use bytes::Bytes;
use futures::stream;
use memwal_decode::{Body, Constants, Format, row_of_blobs};
use memwal_schema::shorten;

use super::error::{ApiError, Result};

pub(super) struct Form {
    /// `None` for a file input that was left empty.
    files: Vec<(String, Option<Bytes>)>,
    texts: Vec<(String, String)>,
}

impl Form {
    pub(super) async fn parse(bytes: Bytes, boundary: &str, max_parts: usize) -> Result<Self> {
        let malformed = |error| ApiError::bad_request(format!("the form is malformed: {error}"));
        let mut parts =
            multer::Multipart::new(stream::iter([Ok::<_, Infallible>(bytes)]), boundary);
        let (mut form, mut names) = (
            Self {
                files: Vec::new(),
                texts: Vec::new(),
            },
            Vec::new(),
        );
        while let Some(part) = parts.next_field().await.map_err(malformed)? {
            let name = part.name().unwrap_or_default().to_owned();
            if names.contains(&name) {
                return Err(ApiError::bad_request(format!(
                    "a form is one row, but this has `{}` twice",
                    shorten(&name)
                )));
            }
            if names.len() == max_parts {
                return Err(ApiError::bad_request(format!(
                    "the form has more than {max_parts} fields"
                )));
            }
            names.push(name.clone());
            let is_chosen = part.file_name().map(|file_name| !file_name.is_empty());
            let content = part.bytes().await.map_err(malformed)?;
            match is_chosen {
                Some(false) if content.is_empty() => form.files.push((name, None)),
                Some(_) => form.files.push((name, Some(content))),
                None => {
                    let not_text = |_| {
                        ApiError::bad_request(format!(
                            "`{}` is not UTF-8; send it as a file",
                            shorten(&name)
                        ))
                    };
                    let text = String::from_utf8(content.into()).map_err(not_text)?;
                    form.texts.push((name, text));
                }
            }
        }
        Ok(form)
    }

    /// The name of its one part, if that is a file.
    pub(super) fn lone_file(&self) -> Option<&str> {
        match (&self.files[..], &self.texts[..]) {
            ([(name, _)], []) => Some(name),
            _ => None,
        }
    }

    /// The fields are added to `constants`.
    pub(super) fn into_body(self, mut constants: Constants) -> Result<Body> {
        if self.files.is_empty() {
            return Err(ApiError::bad_request(
                "the form has no file; send rows without blobs as JSON",
            ));
        }
        for (name, text) in self.texts {
            constants.set(&name, Some(text));
        }
        let bytes = tokio::task::block_in_place(|| row_of_blobs(self.files));
        let body = Body::new(bytes.map_err(ApiError::bad_request)?.into(), Format::Arrow);
        Ok(body.with_constants(constants))
    }
}
