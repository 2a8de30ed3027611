//! Decides whether a tombstone precedes a truncate. A tombstone has no position in the source's log, so that
//! of the delete event just before it is used.

use std::collections::HashMap;

use super::partition::SourcePartition;
use crate::format::convert::Converter;
use crate::format::message::Seen;
use crate::source::brokers::OffsetSpec;
use crate::source::probe::Probe;
use crate::source::share::Share;
use crate::{Context, Result};

/// Marks the tombstones whose delete events the `converter` drops as truncated.
pub(crate) async fn mark_truncated(
    context: &Context,
    converter: &Converter<'_>,
    probe: &mut Probe,
    partitions: &[SourcePartition],
    share: &mut Share<'_>,
) -> Result<()> {
    let mut previous = HashMap::new();
    for (message, &index) in share.messages.iter_mut().zip(&share.partition_indexes) {
        let (partition, mut before) = (&partitions[index], previous.insert(index, *message));
        if message.value.is_some() {
            continue;
        }
        let fetched;
        if before.is_none() {
            let earliest = context
                .brokers
                .topic_offsets(&partition.topic, OffsetSpec::Earliest)
                .await?;
            if earliest
                .get(&partition.key())
                .is_some_and(|first| *first < message.offset)
            {
                fetched = probe.fetch(partition, message.offset - 1).await?;
                before = fetched.messages_of(message.topic, message.partition).pop();
            }
        }
        if let Some(delete) = before.filter(|before| before.key == message.key)
            && converter.is_truncated(&delete).await?
        {
            message.seen = Seen::Truncated;
        }
    }
    Ok(())
}
