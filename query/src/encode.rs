//! Turns the rows of a read into the bytes of an answer.

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use memwal_decode::{Encoder, Encoding};

use crate::{Error, Result, Rows};

/// The first item comes only with the first rows, so a read that fails before then has sent nothing.
pub fn encode(
    rows: Rows,
    encoding: Encoding,
    numbers: &[(&str, u64)],
) -> Result<BoxStream<'static, Result<Bytes>>> {
    let encoder = Encoder::new(encoding, &rows.schema, numbers).map_err(unwritable)?;
    let batches = rows
        .batches
        .try_filter(|batch| std::future::ready(batch.num_rows() > 0))
        .boxed();
    let next = |state: Option<(Encoder, BoxStream<'static, Result<_>>)>| async move {
        let Some((mut encoder, mut batches)) = state else {
            return Ok(None);
        };
        Ok(Some(match batches.try_next().await? {
            Some(batch) => (
                encoder.write(&batch).map_err(unwritable)?.into(),
                Some((encoder, batches)),
            ),
            None => (encoder.finish().map_err(unwritable)?.into(), None),
        }))
    };
    Ok(stream::try_unfold(Some((encoder, batches)), next).boxed())
}

fn unwritable(error: memwal_decode::Error) -> Error {
    memwal_table::Error::Invalid(error.to_string()).into()
}
