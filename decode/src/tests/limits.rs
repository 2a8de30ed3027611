use ::parquet::basic::{Compression, Encoding};
use ::parquet::file::properties::WriterProperties;

use super::*;

fn decode_within_a_megabyte(bytes: Vec<u8>, type_text: &str) -> Result<Decoded, Error> {
    let mut target = target(&[("v", type_text)]);
    target.limits.decoded_bytes = 1 << 20;
    Body::detected(bytes.into()).decode(&target, OnError::Skip)
}

fn one_column(column: impl Array + 'static) -> RecordBatch {
    RecordBatch::try_from_iter([("v", Arc::new(column) as _)]).unwrap()
}

#[test]
fn small_bodies_that_would_fill_memory_are_refused() {
    let zeros = Int64Array::from(vec![0; 1 << 18]);
    let long = one_column(StringArray::from(vec!["x".repeat(100_000); 100]));
    let plain = || WriterProperties::builder().set_dictionary_enabled(false);
    let spaces = vec![b' '; 2 << 20];
    let bodies = [
        ("vector(768)", "{}".repeat(10_000).into_bytes()),
        (
            "vector(768)",
            format!(r#"{{"v": {}"#, "[".repeat(100_000)).into_bytes(),
        ),
        (
            "vector(768)",
            format!("v\n{}", "NA\n".repeat(10_000)).into_bytes(),
        ),
        (
            "vector(768)",
            stream_bytes(Arc::new(NullArray::new(1 << 16)), None),
        ),
        (
            "int64",
            stream_bytes(Arc::new(zeros.clone()), Some(CompressionType::ZSTD)),
        ),
        ("int64", gzip(&spaces)),
        ("int64", zstd::encode_all(&spaces[..], 1).unwrap()),
        ("int64", ("a,".repeat(5000) + "\n").into_bytes()),
        (
            "int64",
            parquet_bytes(&one_column(zeros), WriterProperties::builder()),
        ),
        ("string", parquet_bytes(&long, WriterProperties::builder())),
        (
            "string",
            parquet_bytes(&long, plain().set_encoding(Encoding::DELTA_BYTE_ARRAY)),
        ),
        (
            "string",
            parquet_bytes(
                &long,
                plain().set_compression(Compression::GZIP(Default::default())),
            ),
        ),
        (
            "string",
            parquet_bytes(&long, plain().set_compression(Compression::SNAPPY)),
        ),
        (
            "string",
            parquet_bytes(&long, plain().set_compression(Compression::LZ4_RAW)),
        ),
    ];
    for (index, (type_text, bytes)) in bodies.into_iter().enumerate() {
        assert!(bytes.len() < 1 << 20);
        let outcome = decode_within_a_megabyte(bytes, type_text).map(drop);
        assert!(
            matches!(outcome, Err(Error::TooLarge(_))),
            "body {index}: {outcome:?}"
        );
    }
}

#[test]
fn a_parquet_footer_cannot_claim_more_than_it_holds() {
    let file = |footer: &[u8]| {
        [
            b"PAR1",
            footer,
            &(footer.len() as u32).to_le_bytes(),
            b"PAR1",
        ]
        .concat()
    };
    let huge = b"\xff\xff\xff\xff\x07";
    // In Thrift's compact form: a version, a list of schema elements, no rows, and no row groups.
    let with_schema = |count: &[u8], elements: &[u8]| {
        file(
            &[
                b"\x15\x02\x19\xfc",
                count,
                elements,
                b"\x16\x00\x19\x0c\x00",
            ]
            .concat(),
        )
    };
    let group_of = |children: &[u8]| [b"\x35\x00\x18\x01a\x15", children, b"\x00"].concat();
    // A group with a name of 16 KiB and 1,000 children, each of which would get a copy of that name.
    let long_group = [
        &b"\x35\x00\x18\x80\x80\x01"[..],
        &[b'a'; 1 << 14],
        b"\x15\xd0\x0f\x00",
    ]
    .concat();
    let long_paths = [long_group, group_of(b"\x00").repeat(1000)].concat();
    let cases = [
        (
            with_schema(b"\xe9\x07", &long_paths),
            "names of the Parquet columns",
        ),
        (with_schema(huge, b""), "footer is damaged"),
        (
            with_schema(b"\x01", &group_of(b"\xfe\xff\xff\xff\x0f")),
            "schema is damaged",
        ),
        (
            with_schema(b"\x88\x27", &group_of(b"\x02").repeat(5000)),
            "may nest",
        ),
        // The schema is stored as bytes, which the library would read as the start of a huge list.
        (
            file(b"\x15\x02\x18\x06\xfc\xff\xff\xff\xff\x07\x00"),
            "footer is damaged",
        ),
        (b"PAR1\x15\xff\xff\xff\x7fPAR1".to_vec(), "cut short"),
    ];
    for (bytes, expected) in cases {
        let error = decode_within_a_megabyte(bytes, "int64")
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_lz4_buffer_cannot_hold_more_than_it_claims() {
    let mut bytes = stream_bytes(
        Arc::new(Int64Array::from(vec![0; 1 << 20])),
        Some(CompressionType::LZ4_FRAME),
    );
    let claim = (8_i64 << 20).to_le_bytes();
    let at = bytes
        .windows(8)
        .rposition(|window| window == claim)
        .unwrap();
    bytes[at..at + 8].copy_from_slice(&8_i64.to_le_bytes());
    let error = decode_within_a_megabyte(bytes, "int64").unwrap_err();
    assert!(
        error.to_string().contains("headers do not match"),
        "{error}"
    );
}

#[test]
fn parts_of_a_parquet_dictionary_keep_to_their_size() {
    let long = one_column(StringArray::from(vec!["x".repeat(10_000); 500]));
    let file = std::io::Cursor::new(parquet_bytes(&long, WriterProperties::builder()));
    let sizes: Vec<_> = Parts::of_stream(file, &options(""), 100_000)
        .unwrap()
        .map(|part| part.unwrap().body.bytes().len())
        .collect();
    assert!(
        sizes.len() >= 45 && sizes.iter().all(|size| *size < 120_000),
        "{sizes:?}"
    );
}

#[test]
fn only_the_first_of_many_bad_rows_are_kept() {
    for text in [
        format!("v\n{}1\n", "x\n".repeat(50_000)),
        format!("{}{{\"v\": 1}}", "{\"v\": x}\n".repeat(50_000)),
    ] {
        let decoded = decode_within_a_megabyte(text.into_bytes(), "int64").unwrap();
        assert_eq!(
            (decoded.rejected.len(), decoded.rejected_count),
            (1000, 50_000)
        );
        assert_eq!(texts(&decoded), ["1"]);
    }
}
