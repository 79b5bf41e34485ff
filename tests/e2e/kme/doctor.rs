//! `qkdkem doctor`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use super::*;
use crate::cards::{at, from_init, introduce};

const BUDGET: &str = "[budget]\nkeys_per_second = 4\nburst = 20";

pub(super) struct Findings(Value);

impl Findings {
    /// Checks too that the exit status agrees, and that every problem has a fix.
    #[track_caller]
    pub(super) fn of(command: &mut Command) -> Self {
        let output = run(command.arg("--json"));
        let findings = Self(serde_json::from_str(&output.text).expect(&output.text));
        let failed = findings.all().any(|it| it["verdict"] == "failed");
        assert_eq!(
            (output.status.code(), &findings.0["ok"]),
            (Some(failed.into()), &Value::from(!failed))
        );
        for it in findings.all() {
            assert_eq!(
                it["fix"].is_string(),
                it["verdict"] == "failed" || it["verdict"] == "warning"
            );
        }
        findings
    }

    fn all(&self) -> impl Iterator<Item = &Value> {
        self.0["checks"].as_array().unwrap().iter()
    }

    /// Checks that there is such a finding, and returns its fix.
    #[track_caller]
    pub(super) fn has(&self, verdict: &str, check: &str, words: &str) -> &str {
        let found = self.all().find(|it| {
            let text = [&it["message"], &it["fix"]]
                .map(|part| part.as_str().unwrap_or_default())
                .join("; ");
            it["verdict"] == verdict && it["check"] == check && text.contains(words)
        });
        let found =
            found.unwrap_or_else(|| panic!("no {verdict} {check} with {words:?} in {:#}", self.0));
        found["fix"].as_str().unwrap_or_default()
    }

    #[track_caller]
    pub(super) fn passed(self) -> Self {
        assert_eq!(self.0["ok"], true, "{:#}", self.0);
        self
    }
}

fn command(host: &Host) -> Command {
    let mut command = qkdkem();
    command.args(["doctor", "--config"]).arg(host.settings());
    command
}

#[track_caller]
fn doctor(host: &Host) -> Findings {
    Findings::of(&mut command(host))
}

#[track_caller]
fn compare(here: &Host, there: &Host) -> Findings {
    Findings::of(
        command(here)
            .args(["--spend-keys", "--peer-config"])
            .arg(there.settings()),
    )
}

#[test]
fn a_server_that_accepts_key_ids_from_anyone_is_told_of_accept_flows() {
    let lab = Lab::default();
    run(&mut command(&lab.host("bob")))
        .succeeded()
        .says("accept_flows");
}

#[test]
fn a_healthy_site_passes_and_spends_nothing_unasked() {
    let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol"]));
    let alice = lab.host("alice").with(BUDGET);
    let findings = doctor(&alice).passed();
    findings.has("ok", "tls", "X25519MLKEM768");
    findings.has("ok", "tls", alice.site.pin());
    findings.has("ok", "stock", "\"carol\": 1000000 of 1000000 keys");
    findings.has(
        "ok",
        "module",
        module().canonicalize().unwrap().to_str().unwrap(),
    );
    // A busy machine can look far away.
    assert!(
        findings
            .all()
            .all(|it| it["verdict"] != "warning" || it["check"] == "distance"),
        "{:#}",
        findings.0
    );

    run(command(&alice)
        .arg("--peer-config")
        .arg(lab.host("bob").settings()))
    .succeeded()
    .says("0 keys spent");
    assert_eq!(lab.keys(), (0, 0));
    run(command(&alice).arg("--spend-keys"))
        .succeeded()
        .says("1 key spent");
    assert_eq!(lab.keys(), (1, 0));
}

#[test]
fn two_sites_are_compared_with_two_keys_under_each_model_and_api() {
    for profile in MODELS {
        for api in [Api::Etsi014, Api::Etsi004] {
            let lab = Lab::new(Spec::default().profile(profile).api(api).without_delays());
            let findings = compare(&lab.host("alice"), &lab.host("bob")).passed();
            findings.has(
                "ok",
                "keys",
                "\"bob\" to \"alice\": both ends have the same",
            );
            findings.has("ok", "single-use", "refused");
            findings.has("ok", "freshness", "differ");
            assert_eq!(
                (&findings.0["keys_spent"], lab.keys()),
                (&Value::from(2), (2, 2))
            );
            await_closed_streams(&lab);
        }
    }
}

#[test]
fn each_fault_of_a_kme_is_named_at_its_link_in_the_chain() {
    for (fault, verdict, check, words) in [
        (Fault::Down, "failed", "reach", "that the KME is running"),
        (
            Fault::RefusesClients,
            "failed",
            "credentials",
            "refused our client certificate",
        ),
        (Fault::Rubbish, "failed", "reach", "not JSON"),
        (Fault::Redirect, "failed", "status", "redirect"),
        (Fault::Unavailable, "failed", "status", "link is down"),
        (Fault::Empty, "warning", "stock", "out of keys"),
        (Fault::NoStatus, "warning", "status", "no status"),
        (Fault::ZeroLimits, "skipped", "stock", "does not report"),
        (Fault::Tls12Only, "ok", "tls", "TLS 1.2"),
    ] {
        let lab = lab_with(Spec::default(), &[fault]);
        doctor(&lab.host("alice")).has(verdict, check, words);
        assert_eq!(lab.keys(), (0, 0));
    }
}

#[test]
fn faults_that_only_keys_show_are_found_with_few() {
    for (api, fault, verdict, check, words, keys) in [
        (
            Api::Etsi014,
            Fault::DifferentKeys,
            "failed",
            "keys",
            "different bytes",
            1,
        ),
        (
            Api::Etsi004,
            Fault::DifferentKeys,
            "failed",
            "keys",
            "different bytes",
            1,
        ),
        (
            Api::Etsi014,
            Fault::KeepsKeys,
            "warning",
            "single-use",
            "twice",
            2,
        ),
        (
            Api::Etsi014,
            Fault::LostReply,
            "failed",
            "keys",
            "closed the connection",
            1,
        ),
        (
            Api::Etsi014,
            Fault::LateKeys,
            "failed",
            "keys",
            "no such key",
            1,
        ),
        (
            Api::Etsi004,
            Fault::Empty,
            "failed",
            "keys",
            "out of keys",
            0,
        ),
    ] {
        let lab = Lab::new(Spec {
            lateness: Some(Duration::from_secs(3600)),
            ..Spec::default().api(api)
        });
        lab.site("bob").inject(fault.clone());
        if fault == Fault::Empty {
            lab.site("alice").inject(fault.clone());
        }
        let findings = compare(&lab.host("alice"), &lab.host("bob"));
        findings.has(verdict, check, words);
        assert_eq!(
            (&findings.0["keys_spent"], lab.keys().0),
            (&Value::from(keys), keys),
            "{fault}"
        );
        await_closed_streams(&lab);
    }
}

#[test]
fn repeated_keys_fail_unless_both_sites_allow_them() {
    let lab = lab_with(Spec::default().api(Api::Etsi004), &[Fault::RepeatedKeys]);
    let lenient = |site| lab.host(site).kme("danger_allow_repeated_keys = true");
    compare(&lenient("alice"), &lab.host("bob")).has("failed", "freshness", "QUBIP");
    let findings = compare(&lenient("alice"), &lenient("bob")).passed();
    findings.has("warning", "freshness", "same bytes");
    findings.has("warning", "danger", "danger_allow_repeated_keys");
}

#[test]
fn the_setting_that_it_prints_mends_an_unverifiable_certificate() {
    let lab = Lab::new(
        Spec::default()
            .profile(Profile::CerberisXgr)
            .without_delays(),
    );
    let mend = |host: Host, setting: &str| {
        let findings = doctor(&host);
        let fix = findings.has("failed", "tls", setting);
        let line = &fix[fix.find(setting).unwrap()..];
        doctor(&without(host, if setting == "pin = " { "ca" } else { "name" }).kme(line)).passed();
    };
    mend(without(lab.host("alice"), "name"), "name = ");
    mend(lab.host("alice").kme("ca = \"sae.pem\""), "pin = ");
}

#[test]
fn mistakes_in_settings_and_credentials_are_named() {
    let lab = Lab::default();
    let alice = || lab.host("alice");
    let url = lab.site("alice").url(Api::Etsi014);
    for (host, verdict, check, words) in [
        (alice().kme("cret = \"x\""), "failed", "settings", "cret"),
        (
            alice().kme("key = \"gone.key\""),
            "failed",
            "credentials",
            "gone.key",
        ),
        (
            alice().kme("key = \"server.key\""),
            "failed",
            "credentials",
            "does not belong",
        ),
        (
            alice().kme(&format!("url = \"{url}/wrong\"")),
            "failed",
            "status",
            "path in its address",
        ),
        (
            alice().edit(|text| text.replace("\"bob\"", "\"rob\"")),
            "failed",
            "status",
            "does not know the peer",
        ),
        (
            alice().edit(|text| text.replace("\"alice\"", "\"alicia\"")),
            "warning",
            "status",
            "sae_id = \"alice\"",
        ),
        (alice(), "warning", "budget", "[budget]"),
    ] {
        doctor(&host).has(verdict, check, words);
    }
    compare(&alice(), &alice()).has("failed", "pair", "both settings");

    fs::set_permissions(lab.site("alice").key(), Permissions::from_mode(0o644)).unwrap();
    doctor(&alice())
        .passed()
        .has("warning", "permissions", "chmod");
    assert_eq!(lab.keys(), (0, 0));
}

#[test]
fn a_certificate_that_expires_soon_warns_and_an_expired_one_fails() {
    let lab = Lab::default();
    let alice = lab.host("alice").kme("cert = \"new.pem\"");
    openssl_at(&alice, "req -new -key sae.key -subj /CN=alice -out sae.csr");
    let renew = "x509 -req -in sae.csr -CA ../ca.pem -CAkey ../ca.key -out new.pem -days";
    openssl_at(&alice, &format!("{renew} 3"));
    doctor(&alice)
        .passed()
        .has("warning", "expiry", "in 2 days");
    openssl_at(&alice, &format!("{renew} 0"));
    doctor(&alice).has("failed", "expiry", "our certificate expired");
}

#[test]
fn a_far_slow_or_unprotected_kme_is_pointed_out() {
    let lab = Lab::new(Spec::default().profile(Profile::Qukaydee));
    let findings = doctor(&lab.host("alice").kme("timeout = \"500ms\""));
    findings.has("warning", "distance", "classical network");
    findings.has("failed", "latency", "set timeout");

    let lab = Lab::new(Spec::default().api(Api::Etsi004Tcp));
    Findings::of(command(&lab.host("alice")).arg("--spend-keys"))
        .passed()
        .has("warning", "tls", "in clear");
    await_closed_streams(&lab);
}

#[test]
fn one_dead_address_of_two_is_a_warning() {
    let lab = lab_with(
        Spec {
            addresses: 2,
            ..Spec::default()
        },
        &[Fault::FirstAddressDown],
    );
    doctor(&lab.host("alice")).passed().has(
        "warning",
        "reach",
        &lab.site("alice").url(Api::Etsi014),
    );
}

#[test]
fn it_asks_the_agent() {
    let lab = Lab::default();
    let alice = lab.host("alice").with_agent("");
    doctor(&alice).has("failed", "agent", "qkdkem agent");

    let _agent = Agent::start(&alice);
    doctor(&alice).passed().has("ok", "stock", "bob");
    let thin = lab
        .host("alice")
        .edit(|_| format!("[agent]\nsocket = {:?}", alice.file("sock")));
    let findings = doctor(&thin).passed();
    findings.has("ok", "agent", "\"alice\"");
    findings.has("skipped", "credentials", "agent");
}

#[test]
fn it_finds_an_installed_module_and_names_one_that_does_not_load() {
    let lab = Lab::default();
    let (alice, modules) = (lab.host("alice"), lab.dir().join("modules"));
    fs::create_dir(&modules).unwrap();
    fs::write(modules.join("qkdkem.so"), [b'x'; 4096]).unwrap();
    Findings::of(command(&alice).env("OPENSSL_MODULES", &modules)).has(
        "failed",
        "module",
        "invalid ELF header",
    );
    Findings::of(command(&alice).args(["--module", "/missing.so"])).has(
        "failed",
        "module",
        "/missing.so",
    );
}

#[test]
fn logs_that_cannot_be_written_are_named() {
    let dir = tempfile::tempdir().unwrap();
    let settings = dir.path().join("qkdkem.toml");
    let text = "sae_id = 'alice'\npeer.sae_id = 'bob'\n\
                log = { audit = 'missing/audit.jsonl', file = '.' }\n\
                kme = { url = 'https://127.0.0.1', ca = 'none.pem', cert = 'none.pem' }";
    fs::write(&settings, text).unwrap();
    let findings = Findings::of(qkdkem().args(["doctor", "--config"]).arg(settings));
    findings.has("failed", "settings", "its directory does not exist");
    findings.has("warning", "settings", "it is a directory");
}

#[test]
fn it_holds_the_budget_against_the_store_and_mentions_expansion_for_a_poor_link() {
    let lab = Lab::new(Spec::default().store(100, 4.0));
    let alice = || lab.host("alice").with(BUDGET);
    let findings = doctor(&alice()).passed();
    findings.has("ok", "budget", "set burst = 75");
    findings.has("ok", "expansion", "add [expansion]");
    let lavish = alice().edit(|text| text.replace("burst = 20", "burst = 500"));
    doctor(&lavish).has("warning", "budget", "set burst = 75");

    let findings = doctor(&alice().expanding("1s"));
    findings.has("ok", "expansion", "for up to 10m");
    let text = findings.0.to_string();
    assert!(
        !text.contains("set burst") && !text.contains("add [expansion]"),
        "{text}"
    );
    doctor(&alice().expanding("1s").flow("client")).has("warning", "expansion", "no effect");
}

#[test]
fn a_pair_whose_admission_keys_do_not_match_fails() {
    let lab = Lab::default();
    let [alice, bob] = [("alice", "--peer bob"), ("bob", "--peer alice")]
        .map(|(name, flags)| from_init(&lab, name, flags));
    let pair = || Findings::of(command(&alice).arg("--peer-config").arg(bob.settings()));
    let (here, there) = (alice.site.dir(), bob.site.dir());
    pair().has(
        "failed",
        "admission",
        "\"alice\" refuses the hellos of \"bob\"",
    );
    doctor(&alice)
        .passed()
        .has("warning", "admission", "will be refused");

    introduce(here, there, "").succeeded();
    introduce(there, here, "").succeeded();
    pair()
        .passed()
        .has("ok", "admission", "\"bob\" admits the key");
    for step in ["--next", "--switch"] {
        at(here, &format!("admission-key {step}")).succeeded();
    }
    pair().has(
        "failed",
        "admission",
        "\"bob\" refuses the hellos of \"alice\"",
    );
    compare(&lab.host("alice"), &bob).has("failed", "admission", "\"alice\" has no admission key");
}

#[test]
fn an_agent_that_runs_with_other_admission_fails_and_an_open_peer_warns() {
    let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol"]));
    let bob = lab.host("bob");
    let key = bob.file("pem");
    let make_key = || run(qkdkem().arg("admission-key").arg(&key)).text[..52].to_owned();
    let public = make_key();
    let bob = bob
        .with(&format!("[admission]\nkey = {key:?}"))
        .with_agent("");
    let agent = Agent::start(&bob);
    let differs = |words: &str| {
        doctor(&bob).has("failed", "admission", words);
        agent.reload();
        doctor(&bob).passed()
    };
    let edit = |old: &str, line: &str| {
        bob.clone()
            .edit(|it| it.replace(old, &format!("{old}\n{line}")))
    };

    edit("sae_id = \"alice\"", &format!("admission = {public:?}"));
    differs("the peer \"alice\"").has("warning", "admission", "\"carol\" has no admission key");
    edit("[admission]", "required = true");
    differs("under [admission]");
    fs::remove_file(&key).unwrap();
    make_key();
    differs(&format!("it signs with {public}"));
}

#[test]
fn a_thousand_peers_are_asked_about_ten_at_once_or_fewer_if_the_kme_objects() {
    for (limit, peers, delay) in [(None, 1000, 100), (Some(1), 250, 5)] {
        let lab = Lab::default();
        let site = lab.site("bob");
        site.inject(Fault::AnyPeer);
        site.set_request_delay(Duration::from_millis(delay));
        site.set_limit(Limit::Calls, limit);
        let others = (1..peers).map(|n| format!("[[peer]]\nsae_id = \"{n}\"\n"));
        let output = run(&mut command(
            &lab.host("bob").with(&String::from_iter(others)),
        ));
        output
            .succeeded()
            .says(&format!("asked about 100 of {peers} peers"))
            .says(&format!("knows {peers} of {peers} peers"));
        assert!(output.text.lines().count() < 50, "{}", output.text);
        // Each call takes 100 ms, so ten at once take 10 s.
        assert!(limit.is_some() || site.counts().peak_calls == 10);
    }
}
