use memwal_schema::type_name;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::Inference;

const AVRO: &str = r#"{"type": "record", "name": "Node", "namespace": "shop", "fields": [
    {"name": "price", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}},
    {"name": "tags", "type": {"type": "array", "items": "string"}},
    {"name": "either", "type": ["null", "long", "string"]},
    {"name": "next", "type": ["null", "Node"]},
    {"name": "note", "type": ["null", "string"], "default": 7}]}"#;
const AVRO_ROW: &[u8] = b"\x02\xff\x02\x02a\x00\x02\x06\x00\x02\x04hi";

const PROTO: &str = r#"syntax = "proto3";
    import "google/protobuf/timestamp.proto";
    message First {}
    message Outer { message Row {
        int32 n = 1; optional string note = 2; repeated float xs = 3; google.protobuf.Timestamp at = 4;
    } }"#;
const PROTO_ROW: &[u8] = b"\x04\x02\x00\x08\x07\x22\x02\x08\x01";

fn schemas() -> [(WriterSchema, &'static [u8]); 2] {
    [("AVRO", AVRO, AVRO_ROW), ("PROTOBUF", PROTO, PROTO_ROW)]
        .map(|(kind, text, row)| (WriterSchema::new(kind, text, &[]).unwrap(), row))
}

#[test]
fn messages_decode_to_their_values() {
    let decoded = schemas().map(|(schema, row)| {
        schema
            .decode(row.into(), &Limits::default())
            .unwrap()
            .to_string()
    });
    assert_eq!(
        decoded[0],
        r#"{"price":-0.01,"tags":["a"],"either":3,"next":null,"note":"hi"}"#
    );
    assert_eq!(
        decoded[1],
        r#"{"n":7,"note":null,"xs":[],"at":"1970-01-01T00:00:01Z"}"#
    );
}

#[test]
fn the_schema_types_columns_that_have_no_value_yet() {
    let types = schemas().map(|(schema, row)| {
        let mut inference = Inference::new(&Limits::default());
        inference.expect(&schema.fields(row.into()));
        inference
            .finish()
            .fields()
            .iter()
            .map(|field| type_name(field))
            .collect::<Vec<_>>()
    });
    assert_eq!(
        types[0],
        ["decimal(9,2)", "list<string>", "json", "json", "string"]
    );
    assert_eq!(types[1], ["int32", "string", "list<float32>", "timestamp"]);
}

#[test]
fn an_avro_record_that_is_cut_short_or_padded_is_refused() {
    let [(schema, row), _] = schemas();
    for length in 0..row.len() {
        assert!(
            schema
                .decode(row[..length].into(), &Limits::default())
                .is_err(),
            "{length}"
        );
    }
    assert!(
        schema
            .decode([row, b"\0"].concat()[..].into(), &Limits::default())
            .is_err()
    );
}

#[test]
fn damaged_messages_never_panic() {
    let mut random = StdRng::seed_from_u64(3);
    for (schema, row) in schemas() {
        let refused = (0..5000).filter(|_| {
            let mut damaged = row.to_vec();
            damaged[random.random_range(0..row.len())] = random.random();
            schema
                .decode(damaged[..].into(), &Limits::default())
                .is_err()
        });
        assert!(refused.count() > 1000);
    }
}

#[test]
fn absent_protobuf_fields_count_towards_the_limit_on_values() {
    let fields: String = (1..=100).map(|n| format!("int32 f{n} = {n};")).collect();
    let text = format!(
        r#"syntax = "proto3"; message Row {{ repeated Wide all = 1; }} message Wide {{ {fields} }}"#
    );
    let schema = WriterSchema::new("PROTOBUF", &text, &[]).unwrap();
    let payload = [b"\0".as_slice(), &b"\x0a\0".repeat(30_000)].concat();
    assert_eq!(
        schema
            .decode(payload[..].into(), &Limits::default())
            .unwrap_err(),
        "invalid Protobuf: it holds too many values"
    );
}
