use super::*;

const CLEAN: &str = "id,name,price,day,ok\n1,Zoë,1234.5,2025-03-14,true\n2,\"a, \"\"b\"\"\",0.25,2025-03-04,false\n3,,,,\n";

fn csv(bytes: impl Into<Vec<u8>>) -> Body {
    Body::detected(bytes.into().into())
}

fn table(text: &str) -> Vec<String> {
    created(&csv(text)).unwrap()
}

fn refusal(text: &str) -> String {
    created(&csv(text)).unwrap_err().to_string()
}

#[test]
fn ordinary_files_give_the_rows_of_the_clean_one() {
    let expected = [
        "id int64|name string|price float64|day date|ok bool",
        "1|Zoë|1234.5|2025-03-14|true",
        "2|a, \"b\"|0.25|2025-03-04|false",
        "3|~|~|~|~",
    ];
    let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(order).collect::<Vec<_>>()
    };
    let rows = CLEAN.split_once('\n').unwrap().1;
    let texts = [
        CLEAN.into(),
        CLEAN.trim_end().into(),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n"),
        CLEAN.replace('\n', ",\n"),
        format!("\n \n{CLEAN},,,,\n\n"),
        format!("Prices\n{CLEAN}"),
        format!("Prices,,,,\nExported today, at noon,,,\n,,,,\n{CLEAN}"),
        format!("# one, two, three, four, five, six\n{CLEAN}"),
        CLEAN.replace(",,,,", ",,NA,NULL,N/A"),
        CLEAN.replace("true", "YES").replace("false", "No"),
        CLEAN.replace("1234.5", "\"1,234.50\"").replace("2025-03-14", "3/14/2025").replace("2025-03-04", "03/04/2025"),
        format!("\"id\",\"name\",\"price\",\"day\",\"ok\"\n{}", rows.replace("1,Z", "\"1\",Z")),
        CLEAN.replace("3,,", "id,name,price,day,ok\n3,,"),
        " id , name,price ,day,ok\n 1 , Zoë , 1234.5, 2025-03-14 ,true \n2, \"a, \"\"b\"\"\" ,0.25,2025-03-04,false\n3, , , , \n".into(),
        "Prices, March\nid;name;price;day;ok\n1;Zoë;1.234,5;14.03.2025;true\n2;a, \"b\";0,25;04.03.2025;false\n3;;;;\n".into(),
        "sep=|\nid|name|price|day|ok\n1|Zoë|1234.5|14/03/2025|true\n2|a, \"b\"|.25|04/03/2025|false\n3||||\n".into(),
        "id\tname\tprice\tday\tok\n1\tZoë\t1234,5\t2025-03-14\ttrue\n2\ta, \"b\"\t0,25\t2025-03-04\tfalse\n3\t\t\t\t\n".into(),
    ];
    let encoded = [
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_be_bytes),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain(encoded) {
        let shown = String::from_utf8_lossy(&bytes).into_owned();
        assert_eq!(
            created(&csv(bytes)).map_err(|error| error.to_string()),
            Ok(expected.map(String::from).into()),
            "{shown}"
        );
    }
}

#[test]
fn an_empty_string_is_not_a_null() {
    assert_eq!(
        table("id,v\n1,\"\"\n2,\n3,\" x \"\n4,NA\n")[1..],
        ["1|", "2|~", "3| x ", "4|NA"]
    );
}

#[test]
fn a_column_gets_the_type_that_holds_all_its_values() {
    let cases = [
        ("12345 01234", "string"),
        ("1 2.5", "float64"),
        ("1 NA -3", "int64"),
        ("1 1e3", "float64"),
        ("1 NaN", "float64"),
        ("1 x", "string"),
        ("18446744073709551615", "uint64"),
        ("-1 18446744073709551615", "decimal(38,0)"),
        ("0.5 9007199254740993", "decimal(38,1)"),
        ("0.30000000000000004 0.10000000000000001", "float64"),
        ("99999999999999.99", "decimal(38,2)"),
        ("1234567890123456.78", "decimal(38,2)"),
        ("12e4567", "string"),
        ("+4930123 +4940456", "string"),
        ("192.168.100.200", "string"),
        ("1.2.10", "string"),
        ("NO", "string"),
        ("no yes", "bool"),
        ("2025-03-04 2025-03-04T05:06:07Z", "timestamp"),
        ("2025-03-04T05:06:07.123456789Z", "timestamp(ns)"),
        ("20250304", "int64"),
        ("12:30 5:06:07", "time"),
    ];
    for (values, expected) in cases {
        let rows: String = values
            .split(' ')
            .map(|value| format!("a,{value}\n"))
            .collect();
        assert_eq!(
            table(&format!("k,v\n{rows}"))[0],
            format!("k string|v {expected}"),
            "{values}"
        );
    }
}

#[test]
fn a_column_without_a_value_waits_and_its_markers_are_reported() {
    let body = csv("id,empty,missing\n1,,NA\n");
    assert_eq!(created(&body).unwrap(), ["id int64", "1"]);
    let decoded = body
        .decode(&target(&[("id", "int64")]), OnError::Reject)
        .unwrap();
    assert_eq!(decoded.left_out, ["missing"]);
}

#[test]
fn other_values_settle_an_ambiguous_one_or_the_error_names_the_option() {
    assert_eq!(table("n,p\n\"1,234\",0.5\n")[1], "1234|0.5");
    assert_eq!(table("n;p\n1.234;0,5\n")[1], "1234|0.5");
    assert_eq!(table("lat;p\n52.520;0,5\n8.25;1\n")[1], "52.52|0.5");
    assert_eq!(table("k,n\na,1.234\n")[1], "a|1.234");
    assert_eq!(
        table("a,b\n03/04/2025,25/12/2025\n")[1],
        "2025-04-03|2025-12-25"
    );
    for (text, option) in [
        ("k,n\na,\"1,234\"\n", "decimal"),
        ("k;n\na;1.234\n", "decimal"),
        ("n,p\n1.234,\"0,5\"\n", "decimal"),
        ("ids,n\n\"1,2\",\"1,234\"\n", "decimal"),
        ("k,d\na,03/04/2025\n", "dates"),
    ] {
        assert!(refusal(text).contains(&format!("set `{option}`")), "{text}");
    }
}

#[test]
fn the_header_is_never_mistaken_for_a_title() {
    assert_eq!(
        table("a,b\n\nx,y\nz,w\n"),
        ["a string|b string", "x|y", "z|w"]
    );
    assert_eq!(table("a,b,c\nx,y,z,\nu,v,w,\n")[1..], ["x|y|z", "u|v|w"]);
    assert_eq!(table(",a\n0,x\n"), ["column_1 int64|a string", "0|x"]);
    assert_eq!(
        table("Sales, 2025\n\na,b\n1,x\n"),
        ["a int64|b string", "1|x"]
    );
    assert_eq!(table("name\nx\ny\n"), ["name string", "x", "y"]);
    for text in [
        "name,note\n\nBob,hi\nAl,\n",
        "name,note\n,\nBob,hi\nAl,\n",
        "name,\nBob,hi\nAl,x\n",
        "name,city,\nBob,Paris,call\nAl,Rome,\n",
    ] {
        let found = table(text);
        assert!(
            found[0].starts_with("name string") && found.len() == 3,
            "{text}"
        );
    }
    assert_eq!(
        table("genres\nDrama\nComedy\nAction|Crime\nDrama|War\n").len(),
        5
    );
    assert_eq!(
        table("Title\na,b,c\nx,y,z\n"),
        ["a string|b string|c string", "x|y|z"]
    );
    assert_eq!(
        table("\u{feff}a.b,c\n1,x\n\u{feff}a.b,c\n2,y\n"),
        ["a.b int64|c string", "1|x", "2|y"]
    );
    assert!(refusal("name\nSmith, John\nDoe, Jane\n").contains("expected 1 fields"));
    assert!(refusal("a,b\nx,y,z\nu,v,w\n").contains("expected 2 fields"));
    assert!(refusal("price\n1,5\n2,5\n").contains("expected 1 fields"));
    assert!(refusal("1,2\n3,4\n").contains("not the columns' names"));
    let told = csv("x,y\na,b\nc,d\n").with_options(options("header_line=2"));
    assert_eq!(created(&told).unwrap(), ["a string|b string", "c|d"]);
}

#[test]
fn bad_rows_are_listed_with_their_lines() {
    let body = csv("ID,V\n1,\"two\nlines\"\n\n2\nx,a\n4,a,b\n5,\"a\"b\n6,\"open\n7,\"ok\"\n");
    let decoded = body
        .decode(&target(&[("id", "int64"), ("v", "string")]), OnError::Skip)
        .unwrap();
    assert_eq!(texts(&decoded), ["1|two\nlines", "7|ok"]);
    let places: Vec<_> = decoded
        .rejected
        .iter()
        .map(|bad| (bad.row, bad.line.unwrap()))
        .collect();
    assert_eq!(places, [(2, 5), (3, 6), (4, 7), (5, 8), (6, 9)]);
    assert_eq!(
        decoded.rejected[1].to_string(),
        "row 3 (line 6): column `id`: expected int64, found \"x\""
    );
}

#[test]
fn a_file_that_cannot_be_read_says_why() {
    assert!(refusal("a,b1,2").contains("--data-binary"));
    assert!(refusal("a,a\n1,2\n").contains("`a` twice"));
    assert!(refusal("a,b\n1,x\n2,\"y\n3,z\n").contains("at line 3"));
    assert!(refusal("PK\x03\x04\x14\0\0\0").contains("not JSON, CSV"));
    let german = encoding_rs::WINDOWS_1252.encode("a\n„Spaß“ für\n").0;
    let mixed = [b"a\n".as_slice(), "é".as_bytes(), b"\n\xe9\n"].concat();
    let unmarked = CLEAN.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [german.into_owned(), mixed, unmarked] {
        let error = created(&csv(bytes)).unwrap_err().to_string();
        assert!(error.contains("`encoding`"), "{error}");
    }
    assert_eq!(
        table("a\tb\n\"x\t5\" disk\n\"open\ty\n")[1..],
        ["\"x|5\" disk", "\"open|y"]
    );
}
