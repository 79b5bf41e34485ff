//! Every reply is checked, and every refusal understood.

use etsi_client::ErrorKind::*;
use etsi_client::v014::MAX_REPLY_LEN;
use etsi_client::v014::parse::{Call, key_container, refusal, status};

use crate::mock::{Act, Http, Mock, container, http, key_of, reply};
use crate::pki::Pki;
use crate::{assert_well_worded, fails, ids, later};

const KEY: &str = "+/+/AwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";

fn one_key(key: &str) -> String {
    format!(r#"{{"keys": [{{"key_ID": "a", "key": "{key}"}}]}}"#)
}

#[test]
fn each_spelling_of_a_refusal_is_understood() {
    use Call::{Collect, Draw, Status};
    let page = "<html><title>400 Bad Request</title></html>";
    for (call, code, message, kind) in [
        (Draw, 503, "", OutOfKeys),
        (Draw, 503, "error 17", OutOfKeys),
        (Draw, 400, "Not enough key material available", OutOfKeys),
        (Draw, 404, "No keys available for this SAE", OutOfKeys),
        (Draw, 500, "Key pool exhausted", OutOfKeys),
        (Draw, 503, "Internal error", Server),
        (Draw, 503, "key data access error", Server),
        (Draw, 503, "<html>Service Unavailable</html>", Server),
        (Draw, 500, "", Server),
        (Draw, 400, "size shall be a multiple of 8", Rejected),
        (Draw, 400, "Unknown mandatory extension", Rejected),
        (Draw, 429, "no keys for you this second", Rejected),
        (Draw, 404, "SAE not found", UnknownSae),
        (Status, 400, "slave SAE is unknown", UnknownSae),
        (Collect, 400, "unknown master SAE", UnknownSae),
        (Status, 404, "<html>Not Found</html>", Rejected),
        (Collect, 404, "no such route", Rejected),
        (Draw, 400, page, Refused),
        (Collect, 400, page, Refused),
        (Draw, 400, "Client certificate not trusted", Refused),
        (Draw, 400, "Invalid token", Refused),
        (Draw, 400, "Unexpected token", Rejected),
        (Collect, 400, "Invalid JSON token near key_IDs", Rejected),
        (
            Draw,
            400,
            "<pre>SyntaxError: Unexpected token</pre>",
            Rejected,
        ),
        (Draw, 401, "Unexpected token", Refused),
        (Draw, 401, "", Refused),
        (Collect, 401, "Bad token", Refused),
        (Collect, 403, "Forbidden", Refused),
        (
            Collect,
            400,
            "one or more keys specified are not found on KME",
            KeyNotFound,
        ),
        (Collect, 400, "Key not found for this SAE", KeyNotFound),
        (Collect, 404, "Key not found", KeyNotFound),
        (Collect, 403, "Key expired", KeyNotFound),
        (Collect, 503, "key does not exist", KeyNotFound),
        (Collect, 401, "", KeyNotFound),
        (Draw, 302, "", BadReply),
    ] {
        let json = format!(r#"{{"message": "{message}"}}"#);
        for body in [
            message,
            if message.starts_with('<') {
                message
            } else {
                &json
            },
        ] {
            let error = refusal(call, code, false, body.as_bytes());
            assert_eq!(
                (error.kind(), error.status()),
                (kind, Some(code.into())),
                "{error}"
            );
            assert_eq!(error.may_have_spent_keys(), kind == Server && code == 500);
            assert_well_worded(&error);
        }
    }
    let bad_id = br#"{"message": "Invalid value", "details": [{"name": "key_ID"}]}"#;
    assert_eq!(refusal(Collect, 400, false, bad_id).kind(), KeyNotFound);
    assert_eq!(refusal(Collect, 401, true, b"").kind(), Refused);
}

#[test]
fn no_message_repeats_a_key() {
    let errors = [
        refusal(
            Call::Draw,
            500,
            false,
            format!("failed to store {KEY} today").as_bytes(),
        ),
        key_container(format!(r#"{{"keys": "{KEY}"}}"#).as_bytes()).unwrap_err(),
        key_container(one_key(&format!("{KEY}!")).as_bytes()).unwrap_err(),
    ];
    assert!(
        errors[0]
            .to_string()
            .contains("failed to store [redacted] today")
    );
    for error in errors {
        assert!(
            !format!("{error} {error:?}").contains(&KEY[8..16]),
            "{error}"
        );
    }
}

#[test]
fn base64_as_encoders_write_it() {
    let expected: Vec<u8> = [0xfb, 0xff, 0xbf].into_iter().chain(3..32).collect();
    for body in [
        one_key(KEY),
        one_key(&KEY.replace('/', "\\/")),
        one_key(&KEY.replace('+', "\\u002B").replace('=', "\\u003d")),
        one_key(&KEY.replace('+', "-").replace('/', "_").replace('=', "")),
        one_key(&format!("{KEY}\\r\\n")),
        format!("\u{feff}{}", one_key(KEY).replace("keys", "Keys")),
    ] {
        assert_eq!(
            key_container(body.as_bytes()).unwrap().keys[0]
                .key
                .bytes
                .expose(),
            expected
        );
    }
}

#[test]
fn a_status_may_lack_fields_or_quote_its_numbers() {
    let sparse =
        status(br#"{"stored_key_count": "12", "max_key_count": null, "key_size": -1}"#).unwrap();
    assert_eq!(
        (
            sparse.stored_key_count,
            sparse.max_key_count,
            sparse.key_size
        ),
        (Some(12), None, None)
    );
    fails(status(br#"{"hello": 1}"#), BadReply, "none of the fields");
}

#[tokio::test]
async fn a_bad_reply_fails_the_draw_and_is_not_repeated() {
    let pki = Pki::new();
    let endless = format!("HTTP/1.1 200 OK\r\n\r\n{}", " ".repeat(MAX_REPLY_LEN + 1));
    let long_head = format!("HTTP/1.1 200 OK\r\nX: {}", "x".repeat(1 << 20));
    let moved = "HTTP/1.1 307 X\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n";
    for (bytes, kind, words) in [
        (http(200, "<html>"), BadReply, "not JSON"),
        (http(200, "{}"), BadReply, "not a key container"),
        (http(200, &one_key("!")), BadReply, "not base64"),
        (
            http(200, &one_key(&format!("{}=", "A".repeat(43)))),
            BadReply,
            "all zero",
        ),
        (
            http(200, &container(&["a"], 16)),
            BadReply,
            "128 bits instead of 256",
        ),
        (http(200, &container(&["a", "A"], 32)), BadReply, "twice"),
        (
            http(200, &container(&["a", "b", "c"], 32)),
            BadReply,
            "3 keys for a request of 2",
        ),
        (
            http(200, &container(&["x".repeat(256)], 32)),
            BadReply,
            "longer than 255",
        ),
        (
            b"HTTP/1.1 200 OK\r\nContent-Length: 999999999999\r\n\r\n".into(),
            BadReply,
            "1 MiB",
        ),
        (endless.into(), BadReply, "1 MiB"),
        (long_head.into(), BadReply, "not HTTP"),
        (
            b"\x01\x00\x01\x03 what\r\n\r\n".into(),
            BadReply,
            "not HTTP",
        ),
        (moved.into(), BadReply, "redirect"),
        (
            http(200, &one_key(KEY))[..60].into(),
            Unreachable,
            "without a full reply",
        ),
        (http(500, "\x1b[2J\nboom"), Server, r"\u{1b}[2J\nboom"),
    ] {
        let mock = Mock::start(Some(&pki), move |_: &Http| Act::SendAndClose(bytes.clone()));
        let error = fails(
            mock.kme(&pki).draw("bob", 2, 256, later()).await,
            kind,
            words,
        );
        assert_eq!(error.may_have_spent_keys(), words != "redirect", "{error}");
        assert_eq!(mock.summary(), "POST2", "{error}");
    }
}

#[tokio::test]
async fn a_key_under_another_id_is_refused() {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), |_: &Http| {
        reply(200, &container(&["other"], 32))
    });
    let mut results = mock
        .kme(&pki)
        .collect("bob", &ids(&["a"]), 256, later())
        .await;
    fails(results.remove(0), BadReply, "not asked for");
}

#[tokio::test]
async fn a_chunked_reply_is_read_and_its_connection_kept() {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), |request: &Http| {
        let body = container(&request.ids(), 32);
        let chunks = body
            .as_bytes()
            .chunks(7)
            .map(|part| format!("{:x}\r\n{}\r\n", part.len(), str::from_utf8(part).unwrap()));
        let head = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
        Act::Send(format!("{head}{}0\r\n\r\n", chunks.collect::<String>()).into())
    });
    let kme = mock.kme(&pki);
    for _ in 0..2 {
        let keys = kme.draw("bob", 500, 256, later()).await.unwrap();
        assert_eq!(
            (keys.len(), keys[127].bytes.expose()),
            (128, &key_of("id127", 32)[..])
        );
    }
    assert_eq!(mock.accepted(), 1);
}

#[tokio::test]
async fn a_reply_may_end_with_its_connection_but_not_early() {
    let pki = Pki::new();
    let ending_with = |body: &str| {
        let bytes = format!("HTTP/1.0 200 OK\r\n\r\n{body}").into_bytes();
        Mock::<Http>::start(Some(&pki), move |_| Act::SendAndClose(bytes.clone()))
    };
    let body = container(&["a"], 32);
    let (whole, cut) = (ending_with(&body), ending_with(&body[..body.len() - 1]));
    let keys = whole.kme(&pki).draw("bob", 1, 256, later()).await.unwrap();
    assert_eq!(keys[0].bytes.expose(), key_of("a", 32));
    let keys = cut.kme(&pki).draw("bob", 1, 256, later()).await;
    assert!(fails(keys, BadReply, "JSON").may_have_spent_keys());
}

#[test]
fn keys_may_lack_their_list_or_their_container() {
    let [a, b] = ["a", "b"].map(|id| format!(r#"{{"key_ID": "{id}", "key": "{KEY}"}}"#));
    for (body, ids) in [
        (format!(r#"{{"keys": {a}}}"#), "a"),
        (a.clone(), "a"),
        (format!(" [{a}, {b}]"), "ab"),
    ] {
        let keys = key_container(body.as_bytes()).unwrap().keys;
        assert_eq!(
            String::from_iter(keys.iter().map(|it| it.key.id.as_str())),
            ids
        );
        assert!(keys.iter().all(|it| it.key.bytes.expose()[31] == 31));
    }
    for body in [
        r#"{"keys": {}}"#,
        r#"{"keys": {"key_ID": "a"}}"#,
        "[1]",
        "null",
    ] {
        fails(
            key_container(body.as_bytes()),
            BadReply,
            "not a key container",
        );
    }
}

#[tokio::test]
async fn a_head_that_bends_the_rules_is_read() {
    let pki = Pki::new();
    for lines in [
        "Server: one\r\n two\r\n",
        "Server: one\r\n\ttwo\r\n",
        "Server : one\r\n",
        "Key Count: 1\r\n",
        "Server: one\n",
        &"X: y\r\n".repeat(999),
    ] {
        let body = one_key(KEY);
        let len = body.len();
        let reply = format!("HTTP/1.1 200 OK\r\n{lines}Content-Length: {len}\r\n\r\n{body}");
        let mock = Mock::<Http>::start(Some(&pki), move |_| Act::Send(reply.clone().into()));
        let keys = mock.kme(&pki).draw("bob", 1, 256, later()).await;
        assert_eq!(keys.expect(lines).len(), 1);
    }
}
