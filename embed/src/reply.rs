//! Reads and checks a provider's answer. There is no I/O here.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::Deserialize;

use crate::Error;

#[derive(Deserialize)]
struct Reply {
    data: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    index: usize,
    /// Many servers write a number that is not finite as null.
    embedding: Vec<Option<f32>>,
}

/// One vector for each of `texts` texts, in their order.
pub(crate) fn vectors(
    body: &[u8],
    texts: usize,
    dimensions: usize,
) -> Result<Vec<Vec<f32>>, Error> {
    // Other servers write a bare `NaN`, which is not JSON.
    let Reply { data } = serde_json::from_slice(body)
        .map_err(|_| Error::TextSuspected("its answer is not a list of embeddings".into()))?;
    if data.len() != texts {
        let problem = format!("it gave {} vectors for {texts} texts", data.len());
        return Err(Error::ProviderFault(problem));
    }
    let finite = |number: Option<f32>| {
        let number = number.filter(|number| number.is_finite());
        number.ok_or_else(|| Error::TextSuspected("it gave a number that is not finite".into()))
    };
    let checked = |(position, Item { index, embedding }): (usize, Item)| match embedding.len() {
        _ if index != position => Err(Error::ProviderFault("its vectors are out of order".into())),
        length if length != dimensions => Err(Error::ProviderFault(format!(
            "it gave a vector of {length} numbers, but the column has {dimensions}"
        ))),
        _ => embedding.into_iter().map(finite).collect(),
    };
    data.into_iter().enumerate().map(checked).collect()
}

/// The wait that a `Retry-After` header asks for, in seconds or as a date.
pub(crate) fn retry_after(header: &str) -> Option<Duration> {
    match header.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => (DateTime::parse_from_rfc2822(header).ok()?.to_utc() - Utc::now())
            .to_std()
            .ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_complete_answer_in_order_is_taken() {
        let item = |index, numbers| format!(r#"{{"index": {index}, "embedding": [{numbers}]}}"#);
        let read = |items: &[String]| {
            vectors(
                format!(r#"{{"data": [{}]}}"#, items.join(",")).as_bytes(),
                2,
                1,
            )
        };
        assert_eq!(read(&[item(0, "1"), item(1, "2")]).unwrap(), [[1.0], [2.0]]);
        for wrong in [
            &[item(0, "1")][..],
            &[item(1, "2"), item(0, "1")],
            &[item(0, "1"), item(1, "2, 3")],
            &[item(0, "1"), item(1, "1e99")],
            &[item(0, "1"), item(1, "null")],
        ] {
            assert!(read(wrong).is_err(), "{wrong:?}");
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(retry_after("2"), Some(Duration::from_secs(2)));
        assert!(retry_after("Wed, 21 Oct 2099 07:28:00 GMT") > Some(Duration::from_secs(1 << 20)));
        assert_eq!(retry_after("-1").or(retry_after("soon")), None);
    }
}
