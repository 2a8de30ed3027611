//! Seeded properties: the format does not matter, cutting does not matter, and damage never panics.

use ::parquet::basic::Compression;
use parquet::file::properties::{WriterProperties, WriterVersion};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::json;

use super::*;
use crate::format::ipc;
use crate::value::{temporal, text_format};

const COLUMNS: [(&str, &str); 14] = [
    ("id", "int64"),
    ("flag", "bool"),
    ("small", "int8"),
    ("large", "uint64"),
    ("single", "float32"),
    ("double", "float64"),
    ("money", "decimal(20,2)"),
    ("text", "string"),
    ("bytes", "binary"),
    ("day", "date"),
    ("clock", "time"),
    ("at", "timestamp"),
    ("embedding", "vector(3)"),
    ("nested", "struct<tags: list<string>, extra: json>"),
];

fn random_rows(random: &mut StdRng, rows: usize) -> RecordBatch {
    let pieces = [
        "a", " ", ",", ";", "\t", "\"", "\n", "\r\n", "é", "NA", "1,5", "=", "}\n{", "\\", "🙂",
    ];
    let text = |random: &mut StdRng| {
        (0..random.random_range(0..5))
            .map(|_| *pieces.choose(random).unwrap())
            .collect::<String>()
    };
    let mut lines = String::new();
    for id in 0..rows {
        let mut row = json!({
            "flag": random.random::<bool>(),
            "small": random.random::<i8>(),
            "large": random.random::<u64>(),
            "single": random.random::<f32>(),
            "double": (random.random::<f64>() - 0.5) * 10_f64.powi(random.random_range(-30..30)),
            "money": format!("{}.{:02}", random.random::<i32>(), random.random_range(0..100)),
            "text": text(random),
            "bytes": *["", "AP8=", "NULL"].choose(random).unwrap(),
            "day": temporal::date_text(random.random_range(-99_999..99_999)),
            "clock": temporal::time_text(random.random_range(0..86_400_000_000) * 1000),
            "at": temporal::timestamp_text(random.random_range(-(1 << 53)..1 << 53) * 1000),
            "embedding": random.random::<[f32; 3]>(),
            "nested": {"tags": [text(random), null], "extra": {"n": [id, text(random)]}},
        });
        row.as_object_mut()
            .unwrap()
            .retain(|_, _| random.random_ratio(4, 5));
        row["id"] = id.into();
        lines += &format!("{row}\n");
    }
    json(&lines)
        .decode(&target(&COLUMNS), OnError::Reject)
        .unwrap()
        .batches
        .remove(0)
}

fn in_every_format(batch: &RecordBatch) -> Vec<Vec<u8>> {
    let encode = |encoding| {
        let mut encoder = Encoder::new(encoding, batch.schema_ref(), &[]).unwrap();
        [encoder.write(batch).unwrap(), encoder.finish().unwrap()].concat()
    };
    let objects: Vec<_> = (0..batch.num_rows())
        .map(|row| {
            let mut object = String::new();
            write_json_row(&mut object, batch, row);
            object
        })
        .collect();
    let lz4 = IpcWriteOptions::default()
        .try_with_compression(Some(CompressionType::LZ4_FRAME))
        .unwrap();
    let mut file = FileWriter::try_new_with_options(Vec::new(), batch.schema_ref(), lz4).unwrap();
    file.write(batch).unwrap();
    let csv = encode(Encoding::RawCsv);
    let mut bodies = vec![
        objects.join("\n").into_bytes(),
        objects.concat().into_bytes(),
        format!("[\n{}\n]", objects.join(",\n")).into_bytes(),
        gzip(&csv),
        zstd::encode_all(&csv[..], 1).unwrap(),
        csv,
        encode(Encoding::Arrow),
        file.into_inner().unwrap(),
    ];
    let codecs = [
        Compression::UNCOMPRESSED,
        Compression::SNAPPY,
        Compression::GZIP(Default::default()),
        Compression::ZSTD(Default::default()),
        Compression::BROTLI(Default::default()),
        Compression::LZ4,
        Compression::LZ4_RAW,
    ];
    for (index, codec) in codecs.into_iter().enumerate() {
        // Without dictionaries, the second version of the format uses its delta encodings.
        let version = [WriterVersion::PARQUET_2_0, WriterVersion::PARQUET_1_0][index % 2];
        let properties = WriterProperties::builder()
            .set_compression(codec)
            .set_writer_version(version)
            .set_dictionary_enabled(index % 3 == 1)
            .set_max_row_group_row_count(Some(150));
        bodies.push(parquet_bytes(batch, properties));
    }
    bodies
}

fn joined<'a>(bodies: impl IntoIterator<Item = &'a Body>) -> RecordBatch {
    let target = target(&COLUMNS);
    let batches: Vec<_> = bodies
        .into_iter()
        .flat_map(|body| body.decode(&target, OnError::Reject).unwrap().batches)
        .collect();
    ::arrow::compute::concat_batches(&target.schema, &batches).unwrap()
}

#[test]
fn the_same_rows_in_every_format_give_the_same_table_whole_or_in_parts() {
    for seed in 0..6 {
        let mut random = StdRng::seed_from_u64(seed);
        let batch = random_rows(&mut random, [1, 20, 200][seed as usize % 3]);
        for (index, bytes) in in_every_format(&batch).into_iter().enumerate() {
            assert_eq!(
                joined([&Body::detected(bytes.clone().into())]),
                batch,
                "seed {seed}, format {index}"
            );
            let parts = Parts::of_stream(
                std::io::Cursor::new(bytes),
                &options(""),
                random.random_range(1..5000),
            );
            let parts: Vec<_> = parts
                .unwrap()
                .flat_map(|part| part.unwrap().split().unwrap())
                .collect();
            assert!(parts.len() * 20 >= batch.num_rows());
            assert_eq!(
                joined(parts.iter().map(|part| &part.body)),
                batch,
                "seed {seed}, format {index} in parts"
            );
        }
    }
}

#[test]
fn arrow_that_is_cut_short_or_goes_on_is_not_taken_for_whole() {
    let bodies = in_every_format(&random_rows(&mut StdRng::seed_from_u64(0), 3));
    let [stream, file] = [ipc::CONTINUATION, ipc::FILE_MAGIC]
        .map(|start| bodies.iter().find(|body| body.starts_with(start)).unwrap());
    for bytes in [stream.repeat(2), file[..file.len() - 20].to_vec()] {
        let parts = Parts::of_stream(std::io::Cursor::new(bytes), &options(""), 1 << 20);
        assert!(
            parts
                .and_then(Iterator::collect::<Result<Vec<_>, _>>)
                .is_err()
        );
    }
}

#[test]
fn parts_report_the_lines_of_their_file() {
    let target = target(&[("id", "int64"), ("v", "string")]);
    let files = [
        (
            "Title\r\n\r\nid,v\r\n1,\"a\r\nb\"\r\nx,c\r\n\r\n3,d\r\ny,e",
            [6, 9],
        ),
        (
            "[\n{\"id\": 1},\n{\"id\": \"x\"},\n\n{\"id\": 3}, {\"id\": \"y\"}]",
            [3, 5],
        ),
        (
            "{\"id\": 1}\n{\"id\": \"x\"}\n\n{\"id\": 3}\n{\"id\": \"y\"}\n",
            [2, 5],
        ),
    ];
    for (text, expected) in files {
        for part_bytes in 1..text.len() {
            let lines = |part: Result<Part, Error>| {
                let Part { body, line_shift } = part.unwrap();
                let rejected = body.decode(&target, OnError::Skip).unwrap().rejected;
                rejected
                    .into_iter()
                    .map(move |bad| bad.line.unwrap() + line_shift)
            };
            let found: Vec<_> = Parts::of_stream(text.as_bytes(), &options(""), part_bytes)
                .unwrap()
                .flat_map(lines)
                .collect();
            assert_eq!(found, expected, "{text} in parts of {part_bytes}");
        }
    }
}

#[test]
fn mutated_bodies_give_an_error_or_valid_rows() {
    let mut random = StdRng::seed_from_u64(1);
    let originals = in_every_format(&random_rows(&mut random, 3));
    let mut target = target(&COLUMNS);
    target.limits.decoded_bytes = 1 << 20;
    let mut decoded_rows = 0;
    for round in 0..6000 {
        let mut bytes = originals[round % originals.len()].clone();
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..bytes.len());
            match random.random_range(0..4) {
                0 => drop(bytes.remove(at)),
                1 => bytes[at] = *b"\"\n,.:-/ \xff\x7f".choose(&mut random).unwrap(),
                _ => bytes[at] = random.random(),
            }
        }
        let body = Body::detected(bytes.into());
        drop(body.infer(&target.limits));
        for batch in body
            .decode(&target, OnError::Skip)
            .unwrap_or_default()
            .batches
        {
            batch
                .columns()
                .iter()
                .for_each(|column| column.to_data().validate_full().unwrap());
            decoded_rows += batch.num_rows();
        }
    }
    assert!(decoded_rows > 1000);
}

#[test]
fn no_text_makes_a_spelling_panic() {
    let pieces = [
        "1",
        "03",
        "2025",
        "20250304",
        "T",
        ":",
        ".",
        ",",
        "-",
        "/",
        " ",
        "+",
        "e",
        "Mar",
        "Fri",
        "PM",
        "Z",
        "UTC",
        "−",
        "\u{202f}",
        "é",
        "th",
        "99999999999999999999",
    ];
    let mut random = StdRng::seed_from_u64(2);
    let mut readable = 0;
    for _ in 0..200_000 {
        let text: String = (0..random.random_range(1..10))
            .map(|_| *pieces.choose(&mut random).unwrap())
            .collect();
        readable += usize::from(
            text_format::DateTime::parse(&text)
                .is_some_and(|datetime| datetime.nanos(None).is_ok()),
        );
        readable += usize::from(text_format::clock(&text).is_some());
        readable += text_format::Digits::readings(&text)
            .iter()
            .flatten()
            .filter(|digits| digits.plain().parse::<f64>().is_ok())
            .count();
    }
    assert!(readable > 1000);
}
