use super::*;

/// The stored cell or the reason, which must be the same in JSON, CSV and Arrow.
fn read(type_text: &str, text: &str, pairs: &str) -> Result<String, String> {
    let bodies = [
        json(&serde_json::json!({ "v": text }).to_string()),
        Body::new(
            format!("v\n\"{}\"", text.replace('"', "\"\"")).into(),
            Format::Csv,
        ),
        arrow(StringArray::from(vec![text])),
    ];
    let [first, others @ ..] = bodies.map(|body| {
        match body
            .with_options(options(pairs))
            .decode(&target(&[("v", type_text)]), OnError::Reject)
        {
            Ok(decoded) => Ok(texts(&decoded).concat()),
            Err(Error::Row(rejection)) => Err(rejection.problem.reason),
            Err(other) => Err(other.to_string()),
        }
    });
    assert_eq!(others, [first.clone(), first.clone()], "{text}");
    first
}

#[test]
fn the_usual_spellings_mean_the_same_in_every_format() {
    let cases: [(&str, &str, &[&str]); 14] = [
        (
            "bool",
            "true",
            &["TRUE", "True", "yes", " Y ", "t", "1", "on"],
        ),
        ("bool", "false", &["FALSE", "no", "N", "0"]),
        (
            "int64",
            "~",
            &["", " ", "NA", "n/a", "NULL", "null", "\\N", "#N/A", "NaN"],
        ),
        ("date", "~", &["", "NA", "NULL", "NaT"]),
        ("string", "NA", &["NA"]),
        (
            "int64",
            "-1234567",
            &[
                " -1234567 ",
                "-1,234,567",
                "-1.234.567",
                "−1 234 567",
                "-1'234'567",
                "-12,34,567",
                "-1234567,00",
            ],
        ),
        (
            "decimal(10,2)",
            "1234.50",
            &[
                "1,234.5",
                "1.234,50",
                "1234,5",
                "1\u{a0}234,5",
                "+1234.500",
                "1,2345E3",
            ],
        ),
        ("float64", "-inf", &[" -inf", "-Infinity"]),
        (
            "date",
            "2025-03-14",
            &[
                "2025-3-14",
                "2025/03/14",
                "20250314",
                "14/03/2025",
                "3/14/2025",
                "14.3.2025",
                "14-Mar-2025",
                "14 March 2025",
                "Mar 14, 2025",
                "Friday, March 14th, 2025",
                "2025-03-14 00:00:00",
            ],
        ),
        ("date", "2025-03-04", &["04.03.2025", "4 mar 2025"]),
        (
            "time",
            "17:06:00",
            &["17:06", "5:06 PM", "05:06:00pm", "5:06 p.m."],
        ),
        (
            "time",
            "00:00:01.500",
            &["12:00:01,5 AM", "0:00:01.500000000000"],
        ),
        (
            "timestamp",
            "2025-03-14T17:06:07Z",
            &[
                "2025-03-14 17:06:07",
                "2025-03-14 17:06:07 UTC",
                "2025-03-14 19:06:07+02",
                "2025-03-14 12:06:07 -0500 EST",
                "2025/03/14 17:06:07",
                "3/14/2025 5:06:07 PM",
                "14.03.2025, 17:06:07",
                "Fri, 14 Mar 2025 17:06:07 GMT",
                "Fri Mar 14 17:06:07 2025",
                "Fri Mar 14 17:06:07 UTC 2025",
                "14/Mar/2025:18:06:07 +0100",
                "20250314T170607Z",
            ],
        ),
        ("list<int8>", "[1,2]", &["[1, 2]"]),
    ];
    for (type_text, stored, texts) in cases {
        for text in texts {
            assert_eq!(
                read(type_text, text, "").as_deref(),
                Ok(stored),
                "{text} as {type_text}"
            );
        }
    }
}

#[test]
fn text_that_only_looks_like_a_value_is_rejected() {
    let cases: [(&str, &[&str]); 6] = [
        (
            "int64",
            &[
                "5.7",
                "5,7",
                "1,23,4",
                "12,34.5",
                "$5",
                "5%",
                "0,123,456",
                "1_000",
                "0x10",
                "-",
                "1 2",
            ],
        ),
        ("decimal(10,2)", &["1.005", "1,0055"]),
        ("bool", &["2", "maybe"]),
        (
            "date",
            &[
                "31/02/2025",
                "2025-13-01",
                "Mon, 14 Mar 2025",
                "14 Mar",
                "2025-03-14 01:00",
            ],
        ),
        (
            "time",
            &[
                "24:00",
                "12:30:60",
                "13:00 PM",
                "12:00:00.0000001",
                "12:00+02:00",
            ],
        ),
        (
            "timestamp",
            &["2025-03-14 17:06 CST", "14/03/2025 17:06:07.1234567"],
        ),
    ];
    for (type_text, texts) in cases {
        for text in texts {
            let reason = read(type_text, text, "").unwrap_err();
            assert!(
                reason.contains(type_text) && reason.contains(text),
                "{reason}"
            );
        }
    }
}

#[test]
fn an_ambiguous_value_names_the_option_that_settles_it() {
    let cases = [
        ("date", "03/04/2025", "dates=dmy", "2025-04-03"),
        ("date", "03/04/2025", "dates=mdy", "2025-03-04"),
        ("date", "3/14/25", "dates=mdy", "2025-03-14"),
        ("date", "14-Mar-70", "dates=dmy", "1970-03-14"),
        ("date", "25-03-14", "dates=ymd", "2025-03-14"),
        ("float64", "1,234", "decimal=point", "1234.0"),
        ("float64", "1,234", "decimal=comma", "1.234"),
        ("timestamp", "1704067200", "epoch=s", "2024-01-01T00:00:00Z"),
        (
            "timestamp",
            "1704067200.5",
            "epoch=s",
            "2024-01-01T00:00:00.500Z",
        ),
        (
            "timestamp",
            "1704067200",
            "epoch=ms",
            "1970-01-20T17:21:07.200Z",
        ),
    ];
    for (type_text, text, option, stored) in cases {
        let reason = read(type_text, text, "").unwrap_err();
        let (name, _) = option.split_once('=').unwrap();
        assert!(
            reason.contains(text) && reason.contains(&format!("set `{name}`")),
            "{reason}"
        );
        assert_eq!(read(type_text, text, option).as_deref(), Ok(stored));
    }
    assert_eq!(
        read("int64", "1.234", "decimal=comma").as_deref(),
        Ok("1234")
    );
    assert!(read("float64", "1.5", "decimal=comma").is_err());
    assert!(read("date", "3/14/2025", "dates=dmy").is_err());
}
