//! Devices' habits are met with no setting. Each test pins the exact requests that it takes.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use etsi_client::ErrorKind::{BadReply, KeyNotFound, OutOfKeys, Rejected, Server, UnknownSae};
use etsi_client::v014::Kme;

use crate::mock::{Act, Http, Mock, container, key_of, refuse, reply};
use crate::pki::Pki;
use crate::{fails, ids, later};

fn start(script: impl Fn(&Http) -> Act + Send + Sync + 'static) -> (Mock<Http>, Kme) {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), script);
    let kme = mock.kme(&pki);
    (mock, kme)
}

/// A KME that takes at most `limit` keys a request, and whose status says `stated`, if it has one.
fn limited(limit: usize, stated: Option<usize>) -> (Mock<Http>, Kme) {
    start(move |request| match (request.is_status(), stated) {
        (true, Some(stated)) => reply(200, &format!(r#"{{"max_key_per_request": {stated}}}"#)),
        (true, None) => reply(404, "<html>Not Found</html>"),
        _ if request.ids().len() > limit => refuse(400, "bad request"),
        _ => request.serve(),
    })
}

async fn drawn(kme: &Kme, up_to: usize) -> usize {
    kme.draw("bob", up_to, 256, later()).await.unwrap().len()
}

/// Collects `names`, checks each key, and returns the names that were not found.
async fn missing<'a>(kme: &Kme, names: &[&'a str]) -> Vec<&'a str> {
    let results = kme.collect("bob", &ids(names), 256, later()).await;
    assert_eq!(results.len(), names.len());
    let mut missing = Vec::new();
    for (&name, result) in names.iter().zip(results) {
        if let Ok(key) = &result {
            assert_eq!(
                (key.id.as_str(), key.bytes.expose()),
                (name, &key_of(name, 32)[..])
            );
        } else {
            fails(result, KeyNotFound, "no such key");
            missing.push(name);
        }
    }
    missing
}

#[tokio::test]
async fn one_key_takes_one_request_that_names_its_size() {
    let (mock, kme) = start(Http::serve);
    assert_eq!(drawn(&kme, 1).await, 1);
    let requests = mock.take();
    assert_eq!(requests.len(), 1);
    assert_eq!(
        requests[0].body,
        serde_json::json!({"number": 1, "size": 256})
    );
}

#[tokio::test]
async fn a_stated_limit_is_fetched_after_the_first_refusal() {
    let (mock, kme) = limited(1, Some(1));
    assert_eq!(
        (
            drawn(&kme, 64).await,
            drawn(&kme, 64).await,
            kme.draw_limit()
        ),
        (1, 1, 1)
    );
    assert!(missing(&kme, &["a", "b"]).await.is_empty());
    assert_eq!(mock.summary(), "POST64 status POST1 POST1 POST1 POST1");
}

#[tokio::test]
async fn a_limit_that_is_wrong_zero_or_unstated_is_found_by_trial() {
    for stated in [Some(100), Some(0), None] {
        let (mock, kme) = limited(5, stated);
        assert_eq!(
            (
                drawn(&kme, 16).await,
                drawn(&kme, 16).await,
                kme.draw_limit()
            ),
            (4, 4, 4)
        );
        assert_eq!(mock.summary(), "POST16 status POST8 POST4 POST4");
    }
}

#[tokio::test]
async fn collecting_has_a_limit_of_its_own() {
    let (mock, kme) =
        start(
            |request| match request.line.contains("dec_keys") && request.ids().len() > 1 {
                true => refuse(400, "bad request"),
                false => request.serve(),
            },
        );
    assert!(missing(&kme, &["a", "b", "c", "d"]).await.is_empty());
    assert_eq!(mock.summary(), "POST4 status POST2 POST1 POST1 POST1 POST1");
    assert!(missing(&kme, &["e", "f"]).await.is_empty());
    assert_eq!(drawn(&kme, 8).await, 8);
    assert_eq!(mock.summary(), "POST1 POST1 POST8");
}

#[tokio::test]
async fn a_refusal_that_is_not_about_the_batch_teaches_nothing() {
    let (mock, kme) = start(|_| refuse(400, "size too large"));
    fails(
        kme.draw("bob", 4, 256, later()).await,
        Rejected,
        "size too large",
    );
    assert_eq!(
        (kme.draw_limit(), mock.summary().as_str()),
        (128, "POST4 status POST2 POST1 GET1")
    );

    let (mock, kme) = start(|_| refuse(404, "SAE not found"));
    fails(kme.draw("bob", 4, 256, later()).await, UnknownSae, "SAE ID");
    for result in kme.collect("bob", &ids(&["a", "b"]), 256, later()).await {
        fails(result, UnknownSae, "SAE ID");
    }
    assert_eq!(mock.summary(), "POST4 POST2");
}

#[tokio::test]
async fn a_low_store_is_drained_and_an_empty_one_is_not_hammered() {
    let stock = AtomicUsize::new(3);
    let (mock, kme) = start(move |request| {
        match stock.fetch_update(SeqCst, SeqCst, |n| n.checked_sub(request.ids().len())) {
            Ok(_) => request.serve(),
            Err(_) => refuse(503, ""),
        }
    });
    assert_eq!((drawn(&kme, 64).await, drawn(&kme, 64).await), (1, 2));
    for _ in 0..2 {
        assert!(
            !fails(
                kme.draw("bob", 64, 256, later()).await,
                OutOfKeys,
                "out of keys"
            )
            .may_have_spent_keys()
        );
    }
    assert_eq!(
        (kme.draw_limit(), mock.summary().as_str()),
        (128, "POST64 POST1 POST2 POST4 POST1 status POST1")
    );
}

#[tokio::test]
async fn an_empty_list_means_out_of_keys_or_not_found() {
    let (_mock, kme) = start(|_| reply(200, r#"{"keys": []}"#));
    fails(
        kme.draw("bob", 1, 256, later()).await,
        OutOfKeys,
        "empty list",
    );
    assert_eq!(missing(&kme, &["a", "b"]).await, ["a", "b"]);
}

#[tokio::test]
async fn a_kme_that_takes_only_get() {
    for (code, body) in [(405, ""), (501, ""), (404, "<html>"), (415, "")] {
        let (mock, kme) = start(move |request| {
            if request.is_post() {
                reply(code, body)
            } else {
                request.serve()
            }
        });
        assert_eq!((drawn(&kme, 3).await, drawn(&kme, 3).await), (3, 3));
        assert!(missing(&kme, &["a", "b"]).await.is_empty());
        assert!(missing(&kme, &["c", "d"]).await.is_empty());
        assert_eq!(
            mock.summary(),
            "POST3 GET3 GET3 POST2 POST1 GET1 GET1 GET1 GET1",
            "{code}"
        );
    }
}

#[tokio::test]
async fn a_kme_that_reads_the_size_only_from_a_query_costs_one_key() {
    let (mock, kme) = start(|request| {
        reply(
            200,
            &container(&["a"], if request.is_post() { 4 } else { 32 }),
        )
    });
    fails(
        kme.draw("bob", 1, 256, later()).await,
        BadReply,
        "wrong length",
    );
    assert_eq!(drawn(&kme, 1).await, 1);
    assert_eq!(mock.summary(), "POST1 GET1");
}

#[tokio::test]
async fn a_longer_key_is_cut_only_if_it_is_the_kmes_default_size() {
    let with_default = |bits: u32| {
        start(move |request| match request.is_status() {
            true => reply(200, &format!(r#"{{"key_size": {bits}}}"#)),
            false => reply(200, &container(&request.ids(), 64)),
        })
    };
    let (mock, kme) = with_default(512);
    assert_eq!(
        kme.draw("bob", 1, 256, later()).await.unwrap()[0]
            .bytes
            .expose(),
        key_of("id0", 32)
    );
    assert!(missing(&kme, &["id0"]).await.is_empty());
    assert_eq!(mock.summary(), "POST1 status POST1");

    let (_mock, kme) = with_default(256);
    fails(
        kme.draw("bob", 1, 256, later()).await,
        BadReply,
        "512 bits instead of 256",
    );
}

#[tokio::test]
async fn one_unknown_id_does_not_cost_the_rest_of_its_batch() {
    let (mock, kme) = start(|request| match request.ids().contains(&"gone".into()) {
        true => refuse(400, "one or more keys specified are not found on KME"),
        false => request.serve(),
    });
    assert_eq!(missing(&kme, &["a", "gone", "b"]).await, ["gone"]);
    assert_eq!(missing(&kme, &["gone"]).await, ["gone"]);
    assert_eq!(missing(&kme, &["c", "C", "d"]).await, ["C"]);
    assert_eq!(mock.summary(), "POST3 POST1 POST1 POST1 POST1 POST2");
}

#[tokio::test]
async fn a_batch_is_cut_to_what_the_kme_takes_and_is_not_searched_for_an_unknown_id() {
    let (mock, kme) = start(|request| match &request.ids()[..] {
        [] => reply(404, "<html>Not Found</html>"),
        [_, _, _, ..] => refuse(400, "bad request"),
        ids if ids.contains(&"gone".into()) => refuse(400, "key not found"),
        _ => request.serve(),
    });
    let batch = async |names| kme.collect_batch("bob", &ids(names), 256, later()).await;
    let keys = batch(&["a", "A", "b", "c", "d"]).await.unwrap();
    assert!(keys.iter().map(|key| key.id.as_str()).eq(["a", "b"]));
    assert_eq!(kme.collect_limit(), 2);
    fails(batch(&["c", "gone"]).await, KeyNotFound, "no such key");
    assert_eq!(mock.summary(), "POST4 status POST2 POST2");
}

#[tokio::test]
async fn a_batch_limit_worded_as_not_found() {
    let (mock, kme) = start(|request| match request.ids().len() {
        1 => request.serve(),
        _ => refuse(400, "key not found"),
    });
    assert!(missing(&kme, &["a", "b"]).await.is_empty());
    assert_eq!(mock.summary(), "POST2 POST1 POST1");
    assert!(missing(&kme, &["c", "d"]).await.is_empty());
    assert_eq!(mock.summary(), "POST1 POST1");
}

#[tokio::test]
async fn keys_may_come_reordered_in_part_and_in_upper_case() {
    let (mock, kme) = start(|request| {
        let some: Vec<_> = request
            .ids()
            .iter()
            .take(2)
            .rev()
            .map(|id| id.to_uppercase())
            .collect();
        reply(200, &container(&some, 32))
    });
    assert!(missing(&kme, &["a", "b", "c"]).await.is_empty());
    assert_eq!(mock.summary(), "POST3 POST1");
    assert_eq!(
        kme.draw("bob", 1, 256, later()).await.unwrap()[0]
            .id
            .as_str(),
        "ID0"
    );
}

#[tokio::test]
async fn the_status_settles_a_refusal_before_its_wording_does() {
    const STANDARD: &str = "key data access error";
    let full = (200, r#"{"stored_key_count": 90, "max_key_count": 100}"#);
    let empty = (200, r#"{"stored_key_count": 0, "max_key_count": 100}"#);
    let zeros = (200, r#"{"stored_key_count": 0, "max_key_count": 0}"#);
    let too_little = (200, r#"{"stored_key_count": 3, "key_size": 64}"#);
    let (missing, failing) = ((404, "<html>"), (503, "try later"));
    let (once, always) = ("POST1 status POST1", "POST1 status POST1 status");
    let twice_over = &format!("{always} {always}");
    // Each row is two draws.
    for (code, message, status, kind, requests) in [
        (503, STANDARD, full, Server, always),
        (503, STANDARD, empty, OutOfKeys, once),
        (503, STANDARD, too_little, OutOfKeys, once),
        (503, STANDARD, zeros, Server, once),
        (503, STANDARD, missing, Server, once),
        (503, "database busy", empty, OutOfKeys, once),
        (503, "code 17", full, Server, twice_over),
        (503, "failed to read key material", full, Server, twice_over),
        (503, "code 17", failing, Server, always),
        (503, "code 17", missing, OutOfKeys, once),
        (503, "not enough keys", full, OutOfKeys, "POST1 POST1"),
        (400, "no", empty, OutOfKeys, "POST1 GET1 status POST1 GET1"),
        (
            404,
            "item not found",
            empty,
            OutOfKeys,
            "POST1 GET1 status POST1 GET1",
        ),
        (
            404,
            "key not found for SAE",
            empty,
            OutOfKeys,
            "POST1 GET1 status POST1 GET1",
        ),
        (
            409,
            "conflict",
            empty,
            OutOfKeys,
            "POST1 GET1 status POST1 GET1",
        ),
        (
            404,
            "item not found",
            missing,
            Rejected,
            "POST1 GET1 status POST1 GET1",
        ),
        (400, "no", missing, Rejected, "POST1 GET1 status POST1 GET1"),
    ] {
        let (mock, kme) = start(move |request| match request.is_status() {
            true => reply(status.0, status.1),
            false => refuse(code, message),
        });
        for _ in 0..2 {
            let error = fails(kme.draw("bob", 1, 256, later()).await, kind, message);
            assert_eq!(error.status(), Some(code.into()));
            assert_eq!(error.to_string().contains("refill"), kind == OutOfKeys);
            assert!(!error.may_have_spent_keys());
        }
        assert_eq!(mock.summary(), requests, "{message} {status:?}");
    }
}

#[tokio::test]
async fn a_store_that_refills_before_its_status_is_read_is_not_taken_for_broken() {
    let draws = AtomicUsize::new(0);
    let (mock, kme) = start(move |request| match request.is_status() {
        true => reply(200, r#"{"stored_key_count": 1}"#),
        false if draws.fetch_add(1, SeqCst) == 0 => refuse(503, ""),
        false => request.serve(),
    });
    assert_eq!(drawn(&kme, 1).await, 1);
    assert_eq!(mock.summary(), "POST1 status POST1");
}

/// A KME that refuses keys of under `least` bits with `code`.
fn with_least_size(least: u64, code: u16) -> (Mock<Http>, Kme) {
    start(move |request| match request.body["size"].as_u64() {
        _ if request.is_status() => reply(
            200,
            &format!(r#"{{"key_size": 2048, "min_key_size": {least}, "stored_key_count": 9}}"#),
        ),
        Some(size) if size >= least => reply(200, &container(&request.ids(), size as usize / 8)),
        _ if request.line.contains("enc_keys") => refuse(code, "size is too small"),
        _ => reply(200, &container(&request.ids(), least.div_ceil(8) as usize)),
    })
}

#[tokio::test]
async fn a_kme_without_keys_so_short_gives_both_ends_the_start_of_a_longer_one() {
    for (least, code, number, requests) in [
        (512, 400, 1, "POST1 GET1 status POST1 POST1"),
        (300, 400, 4, "POST4 status POST4 POST4"),
        (512, 503, 1, "POST1 status POST1 POST1"),
        (32_768, 400, 128, "POST128 status POST128 POST128"),
    ] {
        let (mock, kme) = with_least_size(least, code);
        for _ in 0..2 {
            let keys = kme.draw("bob", number, 256, later()).await.unwrap();
            assert_eq!(keys.len(), number);
            assert_eq!(keys[0].bytes.expose(), key_of("id0", 32));
        }
        assert_eq!((mock.summary().as_str(), kme.draw_limit()), (requests, 128));

        let (_mock, far) = with_least_size(least, code);
        assert!(missing(&far, &["id0"]).await.is_empty());
    }
    let (_mock, kme) = with_least_size(32_769, 400);
    fails(
        kme.draw("bob", 1, 256, later()).await,
        Rejected,
        "too small",
    );
}

#[tokio::test]
async fn a_low_store_that_answers_404_is_drained_and_teaches_no_limit() {
    let stock = AtomicUsize::new(1);
    let (_mock, kme) = start(move |request| match request.is_status() {
        true => reply(200, r#"{"stored_key_count": 0, "max_key_count": 9}"#),
        false => match stock.fetch_update(SeqCst, SeqCst, |n| n.checked_sub(request.ids().len())) {
            Ok(_) => request.serve(),
            Err(_) => refuse(404, "item not found"),
        },
    });
    assert_eq!((drawn(&kme, 8).await, kme.draw_limit()), (1, 128));
    fails(kme.draw("bob", 8, 256, later()).await, OutOfKeys, "refill");
}

#[tokio::test]
async fn get_is_tried_after_any_400_to_a_post() {
    for body in [
        "Unexpected token",
        "invalid token",
        "<pre>Bad Request</pre>",
    ] {
        let (mock, kme) = start(move |request| match request.is_post() {
            true => reply(400, body),
            false => request.serve(),
        });
        assert!(drawn(&kme, 2).await > 0);
        assert!(missing(&kme, &["a", "b"]).await.is_empty());
        mock.take();
        assert_eq!(drawn(&kme, 8).await, 8);
        assert!(missing(&kme, &["c"]).await.is_empty());
        assert_eq!(mock.summary(), "GET8 GET1", "{body}");
    }
}
