//! ETSI 014, through curl and a client from PyPI.

use std::process::Command;
use std::time::{Duration, Instant};

use qkdkem_simulator::Site;
use qkdkem_tests::*;
use serde_json::{Value, json};

const NOT_FOUND: &str = "one or more keys specified are not found on KME";

/// curl, about to call the KME of `site` with the certificate of `caller`.
pub(super) fn curl(lab: &Lab, site: &Site, caller: Option<&Site>, path: &str) -> Command {
    let mut curl = lab.host_without_module(site.sae_id()).command("curl");
    curl.env("OPENSSL_CONF", "/dev/null");
    curl.args(["-q", "-sS", "-w", "\n%{http_code}", "--cacert"])
        .arg(site.ca());
    if let Some(caller) = caller {
        curl.arg("--cert")
            .arg(caller.cert())
            .arg("--key")
            .arg(caller.key());
    }
    // curl matches a host name, but not an address, to a certificate's common name.
    let name = lab.spec().profile.certificate_name().unwrap_or("localhost");
    curl.args(["--connect-to", &format!("::{}", site.address(Api::Etsi014))]);
    curl.arg(format!("https://{name}/api/v1/keys/{path}"));
    curl
}

#[track_caller]
pub(super) fn reply(curl: &mut Command) -> (u16, Value) {
    let output = run(curl);
    let (body, status) = output.succeeded().text.rsplit_once('\n').unwrap();
    (
        status.parse().unwrap(),
        serde_json::from_str(body).unwrap_or_else(|_| body.into()),
    )
}

#[track_caller]
pub(super) fn get(lab: &Lab, sae_id: &str, path: &str) -> (u16, Value) {
    let site = lab.site(sae_id);
    reply(&mut curl(lab, site, Some(site), path))
}

#[track_caller]
fn post(lab: &Lab, sae_id: &str, path: &str, body: Value) -> (u16, Value) {
    let site = lab.site(sae_id);
    let headers = ["-H", "Content-Type: application/json", "-d"];
    reply(
        curl(lab, site, Some(site), path)
            .args(headers)
            .arg(body.to_string()),
    )
}

/// Alice draws a key for Bob.
#[track_caller]
pub(super) fn draw(lab: &Lab) -> Value {
    let (status, body) = get(lab, "alice", "bob/enc_keys");
    assert_eq!(status, 200, "{body}");
    body["keys"][0].clone()
}

#[track_caller]
pub(super) fn collect(lab: &Lab, sae_id: &str, keys: &[&Value]) -> (u16, Value) {
    let ids: Vec<_> = keys
        .iter()
        .map(|key| json!({ "key_ID": key["key_ID"] }))
        .collect();
    post(lab, sae_id, "alice/dec_keys", json!({ "key_IDs": ids }))
}

#[test]
fn an_independent_client_draws_and_collects() {
    let python = cache().join("venv/bin/python");
    if !have(python.exists(), "the Python client (scripts/setup.sh test)") {
        return;
    }
    let lab = Lab::default();
    let mut command = lab.host_without_module("alice").command(python);
    command.env("OPENSSL_CONF", "/dev/null");
    command
        .arg(root().join("tests/python/independent_client.py"))
        .arg(lab.dir());
    let output = run(&mut command);
    for id in lab.key_ids() {
        output
            .succeeded()
            .says(&format!("{id} {}", hex::encode(lab.key(&id).unwrap())));
    }
    assert_eq!(lab.keys(), (4, 4));
}

#[test]
fn a_key_goes_once_to_each_entitled_sae() {
    let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol", "dave"]));
    let request = json!({ "size": 512, "additional_slave_SAE_IDs": ["carol"] });
    let (_, drawn) = post(&lab, "alice", "bob/enc_keys", request);
    let key = &drawn["keys"][0];
    assert_eq!(lab.key(key["key_ID"].as_str().unwrap()).unwrap().len(), 64);

    assert_eq!(collect(&lab, "dave", &[key]).0, 401);
    for sae_id in ["bob", "carol"] {
        assert_eq!(collect(&lab, sae_id, &[key]), (200, drawn.clone()));
        let (status, error) = collect(&lab, sae_id, &[key]);
        assert_eq!((status, &error["message"]), (400, &NOT_FOUND.into()));
    }
    let counts = lab.counts();
    let collected = ["bob", "carol", "dave"].map(|peer| counts.link("alice", peer).collected);
    assert_eq!((collected, counts.keys().waiting), ([1, 1, 0], 0));
}

#[test]
fn a_batch_with_one_bad_id_spends_nothing() {
    let lab = Lab::default();
    let key = draw(&lab);
    assert_eq!(
        collect(&lab, "bob", &[&key, &json!({ "key_ID": "other" })]).0,
        400
    );
    assert_eq!(collect(&lab, "bob", &[&key, &key]).0, 400);
    let path = format!("alice/dec_keys?key_ID={}", key["key_ID"].as_str().unwrap());
    assert_eq!(get(&lab, "bob", &path).1["keys"][0], key);
    assert_eq!(lab.site("bob").counts().failed_lookups, 2);
}

#[test]
fn an_sae_is_known_by_its_certificate() {
    let (lab, elsewhere) = (Lab::default(), Lab::default());
    let call = |caller| curl(&lab, lab.site("alice"), caller, "bob/enc_keys");
    run(&mut call(None)).failed().says("alert");
    run(&mut call(Some(elsewhere.site("alice"))))
        .failed()
        .says("alert");
    assert_eq!(reply(&mut call(Some(lab.site("bob")))).0, 401);
    assert_eq!(lab.keys(), (0, 0));
}

#[test]
fn bad_requests_get_the_standards_messages() {
    let lab = Lab::default();
    let unmet = json!([{ "qkdkem_max_hops": -1 }]);
    for (request, message) in [
        (json!({ "size": 257 }), "size shall be a multiple of 8"),
        (json!({ "number": 129 }), "Invalid parameter value"),
        (json!({ "number": 0 }), "Invalid parameter value"),
        (json!({ "size": null }), "Invalid parameter value"),
        (
            json!({ "additional_slave_SAE_IDs": ["eve"] }),
            "unknown SAE",
        ),
        (
            json!({ "extension_mandatory": [{ "other_thing": 1 }] }),
            "not all extension_mandatory parameters are supported",
        ),
        (
            json!({ "extension_mandatory": unmet }),
            "not all extension_mandatory request options could be met",
        ),
        (
            json!({ "extension_optional": unmet }),
            "not all extension_optional request options handled",
        ),
    ] {
        let (status, error) = post(&lab, "alice", "bob/enc_keys", request);
        assert_eq!((status, &error["message"]), (400, &message.into()));
    }
    assert_eq!(
        post(
            &lab,
            "bob",
            "alice/dec_keys",
            json!({ "key_IDs": ["bare"] })
        )
        .0,
        400
    );
    assert_eq!(lab.keys(), (0, 0));
}

#[test]
fn the_store_is_finite_and_refills() {
    let lab = Lab::new(Spec::default().store(3, 0.0));
    assert_eq!(get(&lab, "alice", "bob/enc_keys?number=2").0, 200);
    assert_eq!(get(&lab, "bob", "alice/status").1["stored_key_count"], 1);
    assert_eq!(get(&lab, "bob", "alice/enc_keys?number=2").0, 503);

    let (started, lab) = (Instant::now(), Lab::new(Spec::default().store(10, 20.0)));
    assert_eq!(get(&lab, "alice", "bob/enc_keys?number=10").0, 200);
    until("the store is full", || lab.counts().links[0].stock == 10);
    assert!(started.elapsed() >= Duration::from_millis(500));
}

#[test]
fn keys_expire_and_a_restart_forgets_them() {
    let lab = Lab::new(Spec {
        key_lifetime: Some(Duration::from_millis(1)),
        ..Spec::default()
    });
    let key = draw(&lab);
    until("the key expires", || lab.counts().keys().expired == 1);
    assert_eq!(collect(&lab, "bob", &[&key]).1["message"], NOT_FOUND);

    let lab = Lab::default();
    let key = draw(&lab);
    lab.site("bob").restart();
    assert_eq!(collect(&lab, "bob", &[&key]).0, 400);
    assert_eq!(lab.counts().keys().forgotten, 1);
}

#[test]
fn delays_apply_per_connection_and_per_request() {
    let delay = Duration::from_millis(150);
    let lab = Lab::new(Spec::default().delays(delay, delay));
    let started = Instant::now();
    draw(&lab);
    assert!(started.elapsed() >= 2 * delay);
}

#[test]
fn the_cerberis_model_serves_one_key_a_request() {
    let lab = Lab::new(
        Spec::default()
            .profile(Profile::CerberisXgr)
            .without_delays(),
    );
    assert_eq!(get(&lab, "alice", "bob/status").1["max_key_count"], 100);
    assert_eq!(get(&lab, "alice", "bob/enc_keys?number=2").0, 400);
    let keys = [draw(&lab), draw(&lab)];
    assert_eq!(collect(&lab, "bob", &[&keys[0], &keys[1]]).0, 400);
    assert_eq!(collect(&lab, "bob", &[&keys[0]]).0, 200);
}

#[test]
fn the_qukaydee_model_has_its_own_status_codes() {
    let spec = Spec::default().profile(Profile::Qukaydee).without_delays();
    let lab = Lab::new(spec.clone().store(1, 0.0));
    let key = draw(&lab);
    assert_eq!(lab.key(&lab.key_ids()[0]).unwrap().len(), 64);
    assert_eq!(get(&lab, "alice", "bob/enc_keys").0, 400);
    assert_eq!(get(&lab, "alice", "eve/status").0, 404);
    assert_eq!(
        [(); 2].map(|()| collect(&lab, "bob", &[&key]).0),
        [200, 404]
    );

    let brief = Lab::new(Spec {
        key_lifetime: Some(Duration::ZERO),
        ..spec
    });
    assert_eq!(collect(&brief, "bob", &[&draw(&brief)]).0, 403);
    let stranger = Some(brief.site("alice"));
    assert_eq!(
        reply(&mut curl(&lab, lab.site("alice"), stranger, "bob/status")).0,
        400
    );
}

#[test]
fn a_kme_goes_down_and_comes_back_on_the_same_port() {
    let lab = Lab::default();
    let alice = lab.site("alice");
    for _ in 0..2 {
        alice.inject(Fault::Down);
        let refused = run(&mut curl(&lab, alice, Some(alice), "bob/status"));
        assert_eq!(refused.status.code(), Some(7), "{}", refused.text);
        alice.clear(Fault::Down);
        draw(&lab);
    }
}

#[test]
fn a_hanging_kme_answers_once_it_is_cleared() {
    let lab = Lab::default();
    let alice = lab.site("alice");
    alice.inject(Fault::Hang);
    let waiting = Process::spawn(&mut curl(&lab, alice, Some(alice), "bob/enc_keys"));
    until("the request arrives", || lab.counts().requests() == 1);
    assert_eq!(lab.keys(), (0, 0));
    alice.clear_all();
    waiting.wait().succeeded().says("key_ID");
}

#[test]
fn a_limited_fault_strikes_so_often_and_no_more() {
    let lab = Lab::default();
    let alice = lab.site("alice");
    alice.inject_times(Fault::LostReply, 1);
    run(&mut curl(&lab, alice, Some(alice), "bob/enc_keys")).failed();
    draw(&lab);
    assert_eq!((lab.keys(), alice.counts().faults), ((2, 0), vec![]));
}

#[test]
fn faults_change_the_replies_as_described() {
    let lab = Lab::default();
    let with = |fault: Fault, path: &str| {
        lab.site("alice").inject(fault.clone());
        let reply = get(&lab, "alice", path);
        lab.site("alice").clear(fault);
        reply
    };
    for (fault, path, status) in [
        (Fault::Empty, "bob/enc_keys", 503),
        (Fault::Unavailable, "bob/status", 503),
        (Fault::NoStatus, "bob/status", 404),
        (Fault::PostOnly, "bob/enc_keys", 405),
        (Fault::WrongLimits, "bob/enc_keys?number=2", 400),
        (Fault::NotFoundIs401, "bob/dec_keys?key_ID=x", 401),
        (Fault::RefusesClients, "bob/status", 400),
        (Fault::Redirect, "bob/status", 307),
    ] {
        assert_eq!(with(fault.clone(), path).0, status, "{fault}");
    }
    assert_eq!(
        with(Fault::ZeroLimits, "bob/status").1["max_key_per_request"],
        0
    );
    assert_eq!(
        with(Fault::SparseStatus, "bob/status")
            .1
            .get("slave_SAE_ID"),
        None
    );

    let pair = |fault, field: &str| {
        let keys = with(fault, "bob/enc_keys?number=2").1["keys"].clone();
        [0, 1].map(|i| keys[i][field].as_str().unwrap().to_owned())
    };
    for (fault, field) in [(Fault::RepeatedKeys, "key"), (Fault::RepeatedIds, "key_ID")] {
        let [first, second] = pair(fault.clone(), field);
        assert_eq!(first, second, "{fault}");
    }
    assert_eq!(pair(Fault::ZeroKeys, "key")[0], "A".repeat(43) + "=");
    assert_eq!(pair(Fault::ShortKeys, "key")[0].len(), 24);
    assert!(!pair(Fault::UpperCaseIds, "key_ID")[0].contains(char::is_lowercase));
    assert_eq!(&pair(Fault::NonV4Ids, "key_ID")[0][14..15], "f");
    assert!(pair(Fault::NonUuidIds, "key_ID")[0].contains('/'));
}

#[test]
fn a_kme_that_closes_connections_still_answers_each_request() {
    for (fault, connections) in [
        (None, 1),
        (Some(Fault::ClosesConnections), 2),
        (Some(Fault::DropsKeptConnections), 2),
    ] {
        let lab = Lab::default();
        let alice = lab.site("alice");
        fault.iter().for_each(|fault| alice.inject(fault.clone()));
        let output = run(&mut curl(
            &lab,
            alice,
            Some(alice),
            "bob/enc_keys?number=[1-2]",
        ));
        assert_eq!(output.succeeded().text.matches("key_ID").count(), 3);
        assert_eq!((lab.keys().0, lab.counts().connections()), (3, connections));
    }
}

#[test]
fn a_version_1_certificate_is_accepted_from_our_ca_alone() {
    let (lab, elsewhere) = (Lab::default(), Lab::default());
    let alice = lab.site("alice");
    let openssl = |args: &str| {
        let mut command = Command::new("openssl");
        command
            .env("OPENSSL_CONF", "/dev/null")
            .current_dir(alice.dir());
        run(command.args(args.split(' '))).succeeded().text.clone()
    };
    openssl("req -new -key sae.key -subj /CN=alice -out sae.csr");
    for (issuer, accepted) in [(&lab, true), (&elsewhere, false)] {
        let ca = issuer.dir().display();
        openssl(&format!(
            "x509 -req -in sae.csr -CA {ca}/ca.pem -CAkey {ca}/ca.key -out sae.pem"
        ));
        let is_v1 = openssl("x509 -in sae.pem -noout -text").contains("Version: 1 ");
        if !have(is_v1, "an OpenSSL that issues X.509 v1, such as 3.0") {
            return;
        }
        for tls12_connections in [0, 1] {
            alice.inject_times(Fault::Tls12Only, tls12_connections);
            let output = run(curl(&lab, alice, Some(alice), "bob/status").arg("-v"));
            output.says(
                [
                    "(IN), TLS handshake, Encrypted Ext",
                    "(IN), TLS handshake, Server key",
                ][tls12_connections as usize],
            );
            assert_eq!(
                output.text.contains("source_KME_ID"),
                accepted,
                "{}",
                output.text
            );
        }
    }
}
