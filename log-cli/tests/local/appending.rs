use std::io::Write;

use crate::shell::{Outcome, Shell, lines};

#[test]
fn any_file_comes_back_exactly_with_a_last_newline() {
    let shell = Shell::new();
    let file = [&b"\xEF\xBB\xBFmark\r\n\n\xFF\x00\n"[..], &vec![b'x'; 3 << 20], b"\nlast"].concat();
    std::fs::write(shell.path("file"), &file).unwrap();
    assert_eq!(shell.ok("append deep/er/log file --print-offsets"), "0\n1\n2\n3\n4\n");
    assert!(shell.feed("cat deep/er/log", "").out == [&file[..], b"\n"].concat());
}

#[test]
fn a_line_is_acknowledged_without_waiting_for_the_next() {
    let shell = Shell::new();
    let mut append = shell.start("append log --print-offsets");
    for offset in 0..3 {
        write!(append.input, "end\nstart of the next, ").unwrap();
        assert_eq!(append.line(), offset.to_string());
        assert_eq!(shell.stat()["high_watermark"], offset + 1);
    }
}

#[test]
fn a_second_writer_is_locked_out_until_the_first_is_killed() {
    let shell = Shell::new();
    let mut first = shell.start("append log --print-offsets");
    writeln!(first.input, "line 0").unwrap();
    first.line();
    for command in
        ["append log", "trim log --before 0", "truncate log --from 0", "compact log", "repair log"]
    {
        shell.fails(command, 5, "locked by another writer");
    }
    drop(first.process);
    assert_eq!(shell.feed("append log --print-offsets", "line 1").out, b"1\n");
    assert_eq!(shell.ok("cat log"), lines(0..2));
}

#[test]
fn an_oversized_line_is_named_and_those_before_it_are_stored() {
    for (size, ending) in [((16 << 20) + 1, "\nafter\n"), (40 << 20, "")] {
        let shell = Shell::new();
        let outcome = shell
            .feed("append log --print-offsets", format!("line 0\n{}{ending}", "x".repeat(size)));
        assert_eq!((outcome.code, &outcome.out[..]), (2, &b"0\n"[..]));
        assert!(
            outcome.err.contains("line 2: ") && outcome.err.contains("16777216"),
            "{}",
            outcome.err
        );
        assert_eq!(shell.ok("cat log"), "line 0\n");
    }
}

#[test]
fn a_wrong_file_or_url_makes_no_log() {
    let shell = Shell::new();
    shell.fails("append log missing.txt", 2, "missing.txt");
    shell.fails("append log .", 2, "is a directory");
    shell.fails("append log --segment-bytes 0", 2, "above zero");
    shell.fails("append log --segment-bytes lots", 2, "64MiB");
    shell.fails("append tidlog://127.0.0.1:1", 2, "tidelog://HOST:PORT");
    shell.fails("verify tidelog://127.0.0.1:1", 2, "one is needed here");
    shell.fails("serve tidelog://127.0.0.1:1", 2, "one is needed here");
    assert_eq!(std::fs::read_dir(&shell.0).unwrap().count(), 0);
}

const RECORDS: &str = r#"{"offset":0,"timestamp":5,"key":"é\n","value":"\u001b[2J","headers":{"z":"1","a":""}}
{"offset":1,"timestamp":-1,"key_base64":"/w==","value":null,"headers":{}}
{"offset":2,"timestamp":0,"key":null,"value_base64":"gAo=","headers":[{"name":"a","value":"1"},{"name":"a","value_base64":"/g=="}]}
{"offset":3,"timestamp":7,"key":"","value":"","headers":{}}
"#;

#[test]
fn json_reads_back_as_written_however_the_file_was_saved() {
    let saved = [
        RECORDS.to_owned(),
        format!("\u{feff}\r\n{}  ", RECORDS.replace('\n', "\r\n\r\n")),
        RECORDS
            .replace("\"value", "\"Value")
            .replace("\"key", "\"KEY")
            .replace("\"offset\":", "\"offset\":9"),
    ];
    for input in saved {
        let shell = Shell::new();
        assert_eq!(shell.feed("append log --format json", input).code, 0);
        assert_eq!(shell.ok("cat log --format json"), RECORDS);
    }
}

#[test]
fn a_bad_json_record_is_named_with_its_cause() {
    let records: [(&[u8], _); 9] = [
        (b"{\"value\": ", "not JSON"),
        (b"[\"value\"]", "no object"),
        (b"{\"key\": \"k\"}", "no `value`"),
        (b"{\"value\": null}", "no `key`"),
        (b"{\"value\": 5}", "must be a string"),
        (b"{\"value\": \"\", \"kye\": \"k\"}", "\"kye\" is unknown"),
        (b"{\"value_base64\": \"!\"}", "not base64"),
        (b"{\"value\": \"\", \"timestamp\": 1.5}", "whole Unix milliseconds"),
        (b"{\"value\": \"\xE9\"}", "not UTF-8"),
    ];
    for (record, cause) in records {
        let shell = Shell::new();
        let good = b"{\"value\": \"good\"}\n";
        let outcome = shell
            .feed("append log --format json", [good, &b"\n"[..], record, b"\n", good].concat());
        assert!(
            outcome.code == 2 && outcome.err.contains("line 3: ") && outcome.err.contains(cause),
            "{outcome:?}"
        );
        assert_eq!(shell.ok("cat log"), "good\n");
    }
}

#[test]
fn a_json_line_that_has_a_name_twice_is_refused() {
    let shell = Shell::new();
    for line in [r#"{"value":"a","value":"b"}"#, r#"{"value":"a","headers":{"h":"1","h":"2"}}"#] {
        let outcome = shell.feed("append log --format json", line);
        assert!(outcome.code == 2 && outcome.err.contains("twice"), "{outcome:?}");
    }
}

fn keys(shell: &Shell) -> Vec<String> {
    let key = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["key"].take();
    let printed = shell.ok("cat log --format json");
    printed.lines().map(|line| key(line).as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_key_field_is_a_string_or_a_number_by_its_text_and_the_line_stays_unchanged() {
    let shell = Shell::new();
    let input = r#"{"id": "caf\u00e9", "n": 1e999}
 { "inner": {"id": 1}, "id" : 1.50 }
{"i\u0064":123456789012345678901234567890}
{"id":-0,"a":1,"a":2}
{"id":""}
"#;
    assert_eq!(shell.feed("append log --key-field id", input).code, 0);
    assert_eq!(keys(&shell), ["café", "1.50", "123456789012345678901234567890", "-0", ""]);
    assert_eq!(shell.ok("cat log"), input);
    assert_eq!(shell.ok("cat log --key -0"), "{\"id\":-0,\"a\":1,\"a\":2}\n");
}

#[test]
fn a_file_saved_on_windows_gives_the_same_keys() {
    let shell = Shell::new();
    let input = "\u{feff}{\"id\":1}\r\n\r\n \n{\"id\":\"b\"}\r\n\r\n";
    assert_eq!(shell.feed("append log --key-field id --print-offsets", input).out, b"0\n1\n");
    assert_eq!(keys(&shell), ["1", "b"]);
    assert_eq!(shell.ok("cat log"), "\u{feff}{\"id\":1}\r\n{\"id\":\"b\"}\r\n");
}

#[test]
fn a_line_without_a_key_is_named_and_those_before_it_are_stored() {
    let long = format!(r#"{{"id":"{}"}}"#, "x".repeat(70_000));
    for (line, cause) in [
        (&b"id=2"[..], "not JSON"),
        (br#"{"id":2,"cut":"#, "not JSON"),
        (br#"{"id":2}{"id":3}"#, "not JSON"),
        (br#"{"id":2,"ms":NaN}"#, r#"column 14, at "NaN}""#),
        (b"{\"id\":2}\r{\"id\":3}", "carriage return"),
        (br#"[{"id":2}]"#, "expected an object, not a list"),
        (b"2", "expected an object"),
        (br#"{"ID":2}"#, r#"no field "id""#),
        (br#"{"id":2,"id":3}"#, "twice"),
        (br#"{"id":null}"#, "is null"),
        (br#"{"id":[2]}"#, "is a list"),
        (br#"{"id":"\ud800"}"#, "surrogate"),
        (b"{\"id\":\"caf\xE9\"}", "not UTF-8"),
        (long.as_bytes(), "65536"),
    ] {
        let shell = Shell::new();
        let input = [b"{\"id\":1}\n\n", line, b"\n{\"id\":4}\n"].concat();
        let Outcome { code, err, .. } = shell.feed("append log --key-field id", input);
        assert!(code == 2 && err.contains("line 3: ") && err.contains(cause), "{code} {err}");
        assert_eq!(keys(&shell), ["1"]);
    }
    Shell::new().fails("append log --key-field id --format json", 2, "drop one");
}
