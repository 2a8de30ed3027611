mod csv;
mod formats;
mod limits;
mod text_formats;

use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::{Float64Type, Int32Type, Schema};
use arrow::util::display::array_value_to_string;
use arrow_ipc::CompressionType;
use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use memwal_schema::{parse_type, type_name};

use crate::*;

fn target(columns: &[(&str, &str)]) -> Target {
    let fields = columns
        .iter()
        .map(|(name, type_text)| parse_type(name, type_text).unwrap());
    let schema = Schema::new(fields.collect::<Vec<_>>());
    Target::new(schema.into(), UnknownFields::Reject, Limits::default())
}

fn json(text: &str) -> Body {
    Body::new(text.to_owned().into(), Format::Json)
}

fn options(pairs: &str) -> ReadOptions {
    let mut options = ReadOptions::default();
    for (name, value) in pairs.split('&').filter_map(|pair| pair.split_once('=')) {
        options.set(name, value).unwrap();
    }
    options
}

/// Each row as its cells between bars, with `~` for a null.
fn texts(decoded: &Decoded) -> Vec<String> {
    let line = |batch, row| {
        row_texts(batch, row)
            .map(|cell| cell.unwrap_or("~".into()))
            .collect::<Vec<_>>()
            .join("|")
    };
    decoded
        .batches
        .iter()
        .flat_map(|batch| (0..batch.num_rows()).map(move |row| line(batch, row)))
        .collect()
}

/// The table that the body would create: its columns, then its rows.
fn created(body: &Body) -> Result<Vec<String>, Error> {
    let schema = body.infer(&Limits::default())?;
    let columns: Vec<_> = schema
        .fields()
        .iter()
        .map(|f| format!("{} {}", f.name(), type_name(f)))
        .collect();
    let target = Target::new(schema.into(), UnknownFields::Reject, Limits::default());
    Ok([
        vec![columns.join("|")],
        texts(&body.decode(&target, OnError::Reject)?),
    ]
    .concat())
}

fn parquet_bytes(
    batch: &RecordBatch,
    properties: ::parquet::file::properties::WriterPropertiesBuilder,
) -> Vec<u8> {
    let mut writer = ::parquet::arrow::ArrowWriter::try_new(
        Vec::new(),
        batch.schema(),
        Some(properties.build()),
    )
    .unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, bytes).unwrap();
    encoder.finish().unwrap()
}

fn stream_bytes(column: ArrayRef, compression: Option<CompressionType>) -> Vec<u8> {
    let batch = RecordBatch::try_from_iter([("v", column)]).unwrap();
    let options = IpcWriteOptions::default()
        .try_with_compression(compression)
        .unwrap();
    let mut writer =
        StreamWriter::try_new_with_options(Vec::new(), &batch.schema(), options).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

fn arrow(column: impl Array + 'static) -> Body {
    Body::new(stream_bytes(Arc::new(column), None).into(), Format::Arrow)
}

/// The stored cells of column `v`, and the numbers of the rejected rows.
fn outcome(body: &Body, type_text: &str) -> (Vec<String>, Vec<usize>) {
    let decoded = body
        .decode(&target(&[("v", type_text)]), OnError::Skip)
        .unwrap();
    let cells = decoded.batches.iter().flat_map(|batch| {
        (0..batch.num_rows()).map(|row| array_value_to_string(batch.column(0), row).unwrap())
    });
    (
        cells.collect(),
        decoded.rejected.iter().map(|bad| bad.row).collect(),
    )
}

#[test]
fn a_json_value_is_stored_as_meant_or_rejected() {
    let cases = [
        ("int64", "5.7", None),
        ("int64", "5.0", Some("5")),
        ("int64", r#""42""#, Some("42")),
        ("int64", "1e3", Some("1000")),
        ("int64", "9007199254740993", Some("9007199254740993")),
        ("int64", "9223372036854775808", None),
        ("int64", "1e999999999999", None),
        ("int64", r#""""#, Some("")),
        ("int64", "true", None),
        ("int8", "-128", Some("-128")),
        ("int8", "128", None),
        ("uint8", "-1", None),
        (
            "uint64",
            "18446744073709551615",
            Some("18446744073709551615"),
        ),
        ("float64", "0.1", Some("0.1")),
        ("float64", "9007199254740993", None),
        ("float64", "-9007199254740994", Some("-9007199254740994.0")),
        ("float64", "1e400", None),
        ("float64", r#""NaN""#, Some("NaN")),
        ("float64", r#""-Infinity""#, Some("-inf")),
        ("float64", "-Infinity", Some("-inf")),
        ("int64", "NaN", None),
        ("float32", "16777217", None),
        ("float32", "1e39", None),
        ("decimal(10,2)", "1.005", None),
        ("decimal(10,2)", "1.5e2", Some("150.00")),
        ("decimal(10,2)", r#""-0.01""#, Some("-0.01")),
        ("decimal(4,2)", "100", None),
        ("bool", "true", Some("true")),
        ("string", r#""a\u00e9\n""#, Some("aé\n")),
        ("string", "5", None),
        ("binary", r#""AP8=""#, Some("00ff")),
        ("binary", r#""*""#, None),
        ("date", r#""2024-02-29""#, Some("2024-02-29")),
        ("date", r#""2023-02-29""#, None),
        ("date", r#""2024-02-29T01:00:00Z""#, None),
        ("time", r#""23:59:59.5""#, Some("23:59:59.500")),
        (
            "timestamp",
            r#""2024-01-01T02:00:00+02:00""#,
            Some("2024-01-01T00:00:00Z"),
        ),
        ("timestamp", r#""2024-01-01T00:00:00.1234567Z""#, None),
        ("timestamp", r#""2024-01-01T00:00:00.0000000001Z""#, None),
        ("timestamp", "1704067200", None),
        (
            "json",
            r#"{"a": [1.10, "x\""]}"#,
            Some(r#"{"a":[1.10,"x\""]}"#),
        ),
        ("vector(2)", "[1, 2.5]", Some("[1.0, 2.5]")),
        ("vector(2)", "[1, null]", None),
        ("list<int8>", "[1, null]", Some("[1, ]")),
        (
            "struct<a: int8, b: string>",
            r#"{"b": "x", "a": 1}"#,
            Some("{a: 1, b: x}"),
        ),
        ("struct<a: int8>", r#"{"a": 1, "a": 2}"#, None),
        ("struct<a: int8>", r#"{"a": 1, "z": 2}"#, None),
    ];
    for (type_text, value, stored) in cases {
        let (cells, _) = outcome(&json(&format!(r#"{{"v": {value}}}"#)), type_text);
        assert_eq!(
            cells.first().map(String::as_str),
            stored,
            "{value} as {type_text}"
        );
    }
}

#[test]
fn a_skipped_row_leaves_nothing_behind() {
    let body = json(r#"{"v": [["a"], ["b", 1]]} {"v": [["c"]]}"#);
    assert_eq!(
        outcome(&body, "list<list<string>>"),
        (vec!["[[c]]".into()], vec![1])
    );
}

#[test]
fn a_vector_of_the_wrong_length_is_rejected_with_both_lengths() {
    let body = json(r#"[{"v": [1,2,3]}, {"v": []}, {"v": [4,5,6]}]"#);
    let decoded = body
        .decode(&target(&[("v", "vector(3)")]), OnError::Skip)
        .unwrap();
    assert_eq!(decoded.batches[0].num_rows(), 2);
    let messages: Vec<_> = decoded.rejected.iter().map(Rejection::to_string).collect();
    assert_eq!(messages, ["row 2: column `v`: expected 3 numbers, found 0"]);
}

#[test]
fn arrow_columns_follow_the_same_rules() {
    let floats = arrow(Float64Array::from(vec![5.7, 5.0, 1.005, 150.0]));
    assert_eq!(
        outcome(&floats, "int64"),
        (vec!["5".into(), "150".into()], vec![1, 3])
    );
    assert_eq!(outcome(&floats, "decimal(10,2)").1, [3]);

    let nanos = arrow(TimestampNanosecondArray::from(vec![1_000, 1_001]));
    let expected = vec!["1970-01-01T00:00:00.000001Z".to_owned()];
    assert_eq!(outcome(&nanos, "timestamp"), (expected, vec![2]));

    let infinity = arrow(TimestampMicrosecondArray::from(vec![i64::MAX]));
    assert_eq!(
        infinity
            .decode(&target(&[("v", "timestamp")]), OnError::Reject)
            .unwrap()
            .batches[0]
            .column(0)
            .null_count(),
        0
    );

    let words: DictionaryArray<Int32Type> = ["a", "b", "a"].into_iter().collect();
    assert_eq!(outcome(&arrow(words), "string").0, ["a", "b", "a"]);

    let lists = [
        Some(vec![Some(0.5), Some(2.0)]),
        Some(vec![Some(1.0)]),
        None,
    ];
    let lists = arrow(ListArray::from_iter_primitive::<Float64Type, _, _>(lists));
    assert_eq!(
        outcome(&lists, "vector(2)"),
        (vec!["[0.5, 2.0]".into(), "".into()], vec![2])
    );

    let documents = arrow(StringArray::from(vec![r#"{"a": 1}"#, "{"]));
    assert_eq!(
        outcome(&documents, "json"),
        (vec![r#"{"a": 1}"#.into()], vec![2])
    );
}

#[test]
fn an_arrow_file_reads_like_a_stream() {
    let batch =
        RecordBatch::try_from_iter([("v", Arc::new(Int8Array::from(vec![7])) as _)]).unwrap();
    let mut writer = FileWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    writer.write(&batch).unwrap();
    let bytes = writer.into_inner().unwrap();
    let format = Format::detect(&bytes);
    assert_eq!(outcome(&Body::new(bytes.into(), format), "int64").0, ["7"]);
}

#[test]
fn inference_looks_at_every_row() {
    let embedding = format!("[{}0.5]", "1,".repeat(31));
    let body = json(&format!(
        r#"{{"n": 1, "x": 1, "zip": "01234", "d": "2024-01-01", "t": "2024-01-01", "none": null}}
           {{"x": 1.5, "t": "2024-01-01 10:00:00", "e": {embedding}, "tags": [], "s": {{"a": [1]}}}}"#
    ));
    let schema = body.infer(&Limits::default()).unwrap();
    let found: Vec<_> = schema
        .fields()
        .iter()
        .map(|f| format!("{} {}", f.name(), type_name(f)))
        .collect();
    let expected = [
        "n int64",
        "x float64",
        "zip string",
        "d date",
        "t timestamp",
        "e vector(32)",
        "tags json",
        "s struct<a: list<int64>>",
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_string_that_looks_like_a_null_is_a_string() {
    let body = json(r#"{"n": "n/a", "code": "NA"}"#);
    assert_eq!(created(&body).unwrap(), ["n string|code string", "n/a|NA"]);
    let error = created(&json(r#"{"n": "n/a"} {"n": 5}"#)).unwrap_err();
    assert!(error.to_string().contains("expected string, found 5"));
}

#[test]
fn type_names_read_back() {
    for type_text in [
        "decimal(10,2)",
        "list<json>",
        "struct<a: vector(3), `b c`: time>",
    ] {
        assert_eq!(type_name(&parse_type("v", type_text).unwrap()), type_text);
    }
    let deep = "list<".repeat(100_000);
    for wrong in [
        "int",
        "vector(0)",
        "decimal(2,3)",
        "list<int8",
        "struct<>",
        "int8 x",
        &deep,
    ] {
        assert!(parse_type("v", wrong).is_err());
    }
}

#[test]
fn a_broken_line_of_ndjson_is_skipped_like_any_bad_row() {
    let body = json("{\"v\": 1}\n\n{\"v\": 2\n{\"v\": 3}\n{\"v\": \"x\"}\n{\"v");
    let target = target(&[("v", "int64")]);
    let decoded = body.decode(&target, OnError::Skip).unwrap();
    assert_eq!(texts(&decoded), ["1", "3"]);
    let places: Vec<_> = decoded
        .rejected
        .iter()
        .map(|bad| (bad.row, bad.line.unwrap()))
        .collect();
    assert_eq!(places, [(2, 3), (4, 5), (5, 6)]);
    assert!(matches!(
        body.decode(&target, OnError::Reject),
        Err(Error::Syntax { .. })
    ));

    let indented = json("{\n \"a\": oops,\n \"b\": [\n  {\"v\": 1}\n ]\n}");
    assert!(matches!(
        indented.decode(&target, OnError::Skip),
        Err(Error::Syntax { .. })
    ));
}
