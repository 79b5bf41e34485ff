//! ETSI 014 to the letter: what goes on the wire, and what comes back.

use etsi_client::ErrorKind::{BadReply, Config, Refused};
use etsi_client::v014::{Client, Extension, KeyIds, KeyRequest, Method, Status};
use serde_json::{Value, json};

use crate::mock::{Http, Mock, key_of, refuse, reply};
use crate::pki::Pki;
use crate::{fails, ids, later};

fn client(pki: &Pki, mock: &Mock<Http>) -> Client {
    Client::new(&mock.address(), &pki.credentials(), None).unwrap()
}

fn object(value: Value) -> Extension {
    serde_json::from_value(value).unwrap()
}

#[tokio::test]
async fn status_has_every_field() {
    let pki = Pki::new();
    let body = json!({
        "source_KME_ID": "a", "target_KME_ID": "b", "master_SAE_ID": "c", "slave_SAE_ID": "d",
        "key_size": 1, "stored_key_count": 2, "max_key_count": 3, "max_key_per_request": 4,
        "max_key_size": 5, "min_key_size": 6, "max_SAE_ID_count": 7,
        "status_extension": {"bits": 1_u64 << 40},
    });
    let mock = Mock::start(Some(&pki), move |_| reply(200, &body.to_string()));
    let expected = Status {
        source_kme_id: Some("a".into()),
        target_kme_id: Some("b".into()),
        master_sae_id: Some("c".into()),
        slave_sae_id: Some("d".into()),
        key_size: Some(1),
        stored_key_count: Some(2),
        max_key_count: Some(3),
        max_key_per_request: Some(4),
        max_key_size: Some(5),
        min_key_size: Some(6),
        max_sae_id_count: Some(7),
        extension: Some(json!({"bits": 1_u64 << 40})),
    };
    assert_eq!(
        client(&pki, &mock).status("d", later()).await.unwrap(),
        expected
    );
    assert_eq!(mock.take()[0].line, "GET /api/v1/keys/d/status");
}

#[tokio::test]
async fn requests_carry_additional_saes_and_extensions_and_never_null() {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), Http::serve);
    let client = client(&pki, &mock);
    let request = KeyRequest {
        number: Some(3),
        size: Some(256),
        additional_slave_sae_ids: vec!["carol".into()],
        extension_mandatory: vec![object(json!({"x_route": "direct"}))],
        extension_optional: vec![object(json!({"x_age": 5}))],
    };
    let drawn = client
        .enc_keys("bob", &request, Method::Post, later())
        .await
        .unwrap();
    assert_eq!(drawn.keys[2].key.bytes.expose(), key_of("id2", 32));
    client
        .enc_keys("bob", &KeyRequest::default(), Method::Post, later())
        .await
        .unwrap();
    let mut wanted: KeyIds = ids(&["a", "b"]).into_iter().collect();
    wanted.keys[0].extension = Some(object(json!({"x": 1})));
    wanted.extension = Some(object(json!({"y": 2})));
    client
        .dec_keys("bob", &wanted, Method::Post, later())
        .await
        .unwrap();
    fails(
        client.enc_keys("bob", &request, Method::Get, later()).await,
        Config,
        "use POST",
    );
    fails(
        client.dec_keys("bob", &wanted, Method::Get, later()).await,
        Config,
        "use POST",
    );

    let requests = mock.take();
    assert!(
        requests[0]
            .headers
            .contains(&"Content-Type: application/json".into())
    );
    let bodies: Value = requests.into_iter().map(|request| request.body).collect();
    let expected = json!([
        {"number": 3, "size": 256, "additional_slave_SAE_IDs": ["carol"],
         "extension_mandatory": [{"x_route": "direct"}], "extension_optional": [{"x_age": 5}]},
        {},
        {"key_IDs": [{"key_ID": "a", "key_ID_extension": {"x": 1}}, {"key_ID": "b"}],
         "key_IDs_extension": {"y": 2}},
    ]);
    assert_eq!(bodies, expected);
    assert_eq!(mock.accepted(), 1);
}

#[tokio::test]
async fn replies_keep_their_extensions_and_sizes_need_not_be_whole_bytes() {
    let pki = Pki::new();
    let body = r#"{"keys": [{"key_ID": "a", "key": "AQI=", "key_ID_extension": {"i": 1},
                   "key_extension": {"k": 2}}], "key_container_extension": {"c": 3}}"#;
    let mock = Mock::start(Some(&pki), move |_| reply(200, body));
    let client = client(&pki, &mock);
    let bits = |size| KeyRequest {
        size: Some(size),
        ..KeyRequest::default()
    };
    let container = client
        .enc_keys("bob", &bits(12), Method::Get, later())
        .await
        .unwrap();
    assert_eq!(container.extension, Some(json!({"c": 3})));
    assert_eq!(container.keys[0].id_extension, Some(json!({"i": 1})));
    assert_eq!(container.keys[0].key_extension, Some(json!({"k": 2})));
    fails(
        client.enc_keys("bob", &bits(8), Method::Get, later()).await,
        BadReply,
        "16 bits instead of 8",
    );
}

#[tokio::test]
async fn ids_stay_text_under_a_prefix() {
    let pki = Pki::new();
    let mock = Mock::<Http>::start(Some(&pki), |_| refuse(401, ""));
    let address = format!("{}/site/a/api/v1/keys/", mock.socket)
        .parse()
        .unwrap();
    let client = Client::new(&address, &pki.credentials(), None).unwrap();
    let wanted = ids(&["a&b =\r\n"]).into_iter().collect();
    client
        .dec_keys("../é?", &wanted, Method::Get, later())
        .await
        .unwrap_err();
    for peer in ["", "..", &"x".repeat(256)] {
        fails(client.status(peer, later()).await, Config, "SAE ID");
    }
    let lines: Vec<_> = mock
        .take()
        .into_iter()
        .map(|request| request.line)
        .collect();
    assert_eq!(
        lines,
        ["GET /site/a/api/v1/keys/..%2F%C3%A9%3F/dec_keys?key_ID=a%26b%20%3D%0D%0A"]
    );
}

#[tokio::test]
async fn a_bearer_token_is_sent_and_never_shown() {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), |request: &Http| {
        match request
            .headers
            .contains(&"Authorization: Bearer s3cret".into())
        {
            true => request.serve(),
            false => refuse(401, ""),
        }
    });
    let with = |token| Client::new(&mock.address(), &pki.credentials(), token);
    for token in ["s3cret", "\u{feff}s3cret\r\n", "Bearer s3cret"] {
        let client = with(Some(token)).unwrap();
        client.status("bob", later()).await.unwrap();
        assert!(!format!("{client:?}").contains("s3cret"));
    }
    fails(
        with(None).unwrap().status("bob", later()).await,
        Refused,
        "token",
    );
    let error = fails(with(Some("s3cret\nX: y")), Config, "one line");
    assert!(!error.to_string().contains("s3cret"));
}
