//! The calls of librdkafka for which `rdkafka` has no safe wrapper: topic ids, leader epochs, and headers
//! whose names are not UTF-8.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char};
use std::ptr::{self, NonNull};
use std::time::Duration;

use rdkafka::client::Client;
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr as Code;
use rdkafka::{ClientContext, bindings as native};
use uuid::Uuid;

/// A topic as the cluster has it now.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Topic {
    pub(crate) name: String,
    /// Nil on brokers older than Kafka 2.8.
    pub(crate) id: Uuid,
    pub(crate) partitions: i32,
}

#[derive(Default)]
pub(crate) struct Described {
    pub(crate) topics: Vec<Topic>,
    /// The topics that the brokers would not describe, by name, with the reasons.
    pub(crate) refused: BTreeMap<String, String>,
    /// Those of `topics` that have a partition without a leader. Their offsets cannot be asked for.
    pub(crate) leaderless: BTreeSet<String>,
}

impl Described {
    pub(crate) fn with_leaders(&self) -> Vec<Topic> {
        let led = self
            .topics
            .iter()
            .filter(|topic| !self.leaderless.contains(&topic.name));
        led.cloned().collect()
    }
}

/// A librdkafka object, and the function that frees it.
struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Result<Self, String> {
        NonNull::new(object)
            .map(|object| Self(object, destroy))
            .ok_or_else(|| "no broker answered".into())
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours alone, and this is its type's destructor.
        unsafe { (self.1)(self.0.as_ptr()) }
    }
}

/// The epoch of the leader that wrote this record. Old record formats have none.
pub(crate) fn leader_epoch(record: &BorrowedMessage<'_>) -> Option<i32> {
    // SAFETY: the pointer is valid for as long as `record` is borrowed.
    let epoch = unsafe { native::rd_kafka_message_leader_epoch(record.ptr()) };
    (epoch >= 0).then_some(epoch)
}

/// Calls `visit` with the name and the value of each of the record's headers.
pub(crate) fn for_each_header(
    record: &BorrowedMessage<'_>,
    mut visit: impl FnMut(&str, Option<&[u8]>),
) {
    const OK: Code = Code::RD_KAFKA_RESP_ERR_NO_ERROR;
    let mut headers = ptr::null_mut();
    // SAFETY: the headers belong to the record, which is borrowed. A name is a C string, and a value is
    // null or has `size` bytes.
    unsafe {
        if native::rd_kafka_message_headers(record.ptr(), &mut headers) != OK {
            return;
        }
        let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
        for index in 0.. {
            if native::rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut size)
                != OK
            {
                return;
            }
            let value = (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size));
            visit(&CStr::from_ptr(name).to_string_lossy(), value);
        }
    }
}

/// Blocks for up to `timeout`. Topics that do not exist are left out.
pub(crate) fn describe<C: ClientContext>(
    client: &Client<C>,
    names: &[String],
    timeout: Duration,
) -> Result<Described, String> {
    let mut described = Described::default();
    if names.is_empty() {
        return Ok(described);
    }
    let names = names.iter().map(|name| CString::new(name.as_str()));
    let names = names
        .collect::<Result<Vec<_>, _>>()
        .map_err(|error| error.to_string())?;
    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    let (client, timeout_ms) = (client.native_ptr(), timeout.as_millis() as i32);

    // SAFETY: the client outlives this call, and librdkafka copies the names and the options. The
    // request holds its own reference to the queue, so it may finish after we have given up. All
    // that is read from the event is copied before the event is freed.
    unsafe {
        let topics =
            native::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let topics = Owned::new(topics, native::rd_kafka_TopicCollection_destroy)?;
        let operation = native::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS;
        let options = native::rd_kafka_AdminOptions_new(client, operation);
        let options = Owned::new(options, native::rd_kafka_AdminOptions_destroy)?;
        native::rd_kafka_AdminOptions_set_request_timeout(
            options.0.as_ptr(),
            timeout_ms,
            ptr::null_mut(),
            0,
        );
        let queue = native::rd_kafka_queue_new(client);
        let queue = Owned::new(queue, native::rd_kafka_queue_destroy)?;
        native::rd_kafka_DescribeTopics(
            client,
            topics.0.as_ptr(),
            options.0.as_ptr(),
            queue.0.as_ptr(),
        );

        let event = native::rd_kafka_queue_poll(queue.0.as_ptr(), timeout_ms + 1000);
        let event = Owned::new(event, native::rd_kafka_event_destroy)?;
        let result = native::rd_kafka_event_DescribeTopics_result(event.0.as_ptr());
        if result.is_null()
            || native::rd_kafka_event_error(event.0.as_ptr()) != Code::RD_KAFKA_RESP_ERR_NO_ERROR
        {
            return Err(text(native::rd_kafka_event_error_string(event.0.as_ptr())));
        }
        let mut count = 0;
        let descriptions = native::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        for index in 0..count {
            read_description(*descriptions.add(index), &mut described);
        }
    }
    Ok(described)
}

/// # Safety
/// `description` must belong to a live event.
unsafe fn read_description(
    description: *const native::rd_kafka_TopicDescription_t,
    described: &mut Described,
) {
    // SAFETY: each getter returns a part of the description, which is checked for null before use.
    unsafe {
        let name = text(native::rd_kafka_TopicDescription_name(description));
        let error = native::rd_kafka_TopicDescription_error(description);
        match native::rd_kafka_error_code(error) {
            Code::RD_KAFKA_RESP_ERR_NO_ERROR => {}
            Code::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART => return,
            _ => {
                let problem = text(native::rd_kafka_error_string(error));
                described.refused.insert(name, problem);
                return;
            }
        }
        let id = native::rd_kafka_TopicDescription_topic_id(description)
            .as_ref()
            .map_or(Uuid::nil(), |id| {
                let high = native::rd_kafka_Uuid_most_significant_bits(id);
                let low = native::rd_kafka_Uuid_least_significant_bits(id);
                Uuid::from_u64_pair(high as u64, low as u64)
            });
        let mut partitions = 0;
        let each = native::rd_kafka_TopicDescription_partitions(description, &mut partitions);
        if (0..partitions)
            .any(|index| native::rd_kafka_TopicPartitionInfo_leader(*each.add(index)).is_null())
        {
            described.leaderless.insert(name.clone());
        }
        described.topics.push(Topic {
            name,
            id,
            partitions: partitions as i32,
        });
    }
}

/// # Safety
/// `string` must be null or point to a live C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(string) }
        .to_string_lossy()
        .into_owned()
}
