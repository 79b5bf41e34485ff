//! Cards, `qkdkem peer`, and admission by default. `network.rs` has the whole of the manual's steps.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use qkdkem_supply::Settings;
use qkdkem_supply::admission::{Card, SigningKey};
use qkdkem_tests::*;
use tempfile::TempDir;

const KME: &str = "--kme https://kme.invalid --ca ca.pem --cert sae.pem";

/// Runs `qkdkem` in a site's directory, with the settings there.
#[track_caller]
pub(crate) fn at(dir: &Path, line: &str) -> Output {
    let mut command = qkdkem();
    command.current_dir(dir).env("QKDKEM_CONFIG", "qkdkem.toml");
    run(command.args(line.split_whitespace()))
}

/// Gives the card of the site in `from` to the site in `to`.
#[track_caller]
pub(crate) fn introduce(from: &Path, to: &Path, flags: &str) -> Output {
    fs::write(to.join("card"), &at(from, "peer card").succeeded().text).unwrap();
    at(to, &format!("peer add card {flags}"))
}

/// A site whose KME is never called.
fn site(name: &str, flags: &str) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    at(dir.path(), &format!("init --sae-id {name} {KME} {flags}")).succeeded();
    dir
}

fn file(dir: &TempDir) -> PathBuf {
    dir.path().join("qkdkem.toml")
}

fn settings(dir: &TempDir) -> Settings {
    Settings::load(&file(dir)).unwrap()
}

fn text(dir: &TempDir) -> String {
    fs::read_to_string(file(dir)).unwrap()
}

/// A host of the lab whose settings are those that `init` writes in its site's directory.
pub(crate) fn from_init(lab: &Lab, name: &str, flags: &str) -> Host {
    let (host, site) = (lab.host(name).groups(TRIPLE), lab.site(name));
    let kme = format!(
        "--kme {} --ca ca.pem --cert sae.pem --key sae.key",
        site.url(Api::Etsi014)
    );
    at(
        site.dir(),
        &format!("init --force --sae-id {name} {kme} {flags}"),
    )
    .succeeded();
    fs::remove_file(host.settings()).unwrap();
    symlink(site.settings_file(), host.settings()).unwrap();
    host.kme("timeout = \"30s\"").without_pool()
}

#[test]
fn a_new_site_refuses_its_peer_until_it_has_the_card_and_strangers_always() {
    let lab = Lab::default();
    let stranger = lab.host("alice").groups(TRIPLE);
    let (alice, bob) = (
        from_init(&lab, "alice", "--peer bob"),
        from_init(&lab, "bob", "--peer alice"),
    );
    let server = OpenSsl::system().server(&bob, &[]);
    run(&mut alice.curl(server.port)).failed();
    server.wait_for("qkdkem peer add");

    introduce(alice.site.dir(), bob.site.dir(), "")
        .succeeded()
        .says("Restart the programs");
    let server = OpenSsl::system().server(&bob, &[]);
    assert_eq!(crate::drain::flood(server.port, 40), 0);
    run(&mut stranger.curl(server.port)).failed();
    assert_eq!(lab.keys(), (0, 0));
    run(&mut alice.curl(server.port)).succeeded();
    assert_eq!(lab.keys(), (1, 1));
}

#[test]
fn init_closes_a_site_unless_told_not_to_and_never_replaces_its_key() {
    for (flags, is_closed) in [
        ("", true),
        ("--no-admission", false),
        ("--group qkd_mlkem768", false),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let init = || {
            at(
                dir.path(),
                &format!("init --force --sae-id a --peer b {KME} {flags}"),
            )
        };
        assert_eq!(
            init().succeeded().text.contains("qkdkem peer add"),
            is_closed
        );
        let key = || fs::read(dir.path().join("admission.pem")).ok();
        let first = key();
        init().succeeded();
        assert_eq!(
            (settings(&dir).requires_admission, first.is_some()),
            (is_closed, is_closed)
        );
        assert_eq!(key(), first);

        let paper = at(
            dir.path(),
            "init --config qkdkem.toml --dir paper --group qkd_mlkem768",
        );
        assert_eq!(
            paper.text.contains("cannot be signed"),
            is_closed,
            "{}",
            paper.text
        );
    }
}

#[test]
fn only_whoever_needs_the_admission_key_can_read_it() {
    if !have(is_root(), "root, to give files away") {
        return;
    }
    let access = |dir: &TempDir, name: &str| {
        let file = dir.path().join(name).metadata().unwrap();
        (file.uid(), file.gid(), file.mode() & 0o777)
    };
    let dir = site("a", "--agent --agent-user nobody");
    assert_eq!(access(&dir, "audit.jsonl"), (NOBODY, 0, 0o640));
    for step in [
        "peer card",
        "admission-key --next --config qkdkem.toml",
        "admission-key --switch",
    ] {
        at(dir.path(), step).succeeded();
        assert_eq!(access(&dir, "admission.pem"), (NOBODY, 0, 0o600));
    }

    // Without an agent, that is whoever reads the KME's key, unless everyone does.
    for (mode, expected) in [(0o640, (0, NOBODY, 0o640)), (0o644, (0, 0, 0o600))] {
        let dir = tempfile::tempdir().unwrap();
        let key = dir.path().join("sae.pem");
        fs::write(&key, "").unwrap();
        chown(&key, None, Some(NOBODY)).unwrap();
        fs::set_permissions(&key, Permissions::from_mode(mode)).unwrap();
        at(dir.path(), &format!("init --sae-id a {KME}")).succeeded();
        assert_eq!(access(&dir, "admission.pem"), expected);
    }
}

#[test]
fn a_client_does_not_take_the_keys_of_a_peer_that_is_added_later() {
    let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol"]));
    let alice = from_init(&lab, "alice", "--peer bob --program curl");
    let carol = from_init(&lab, "carol", "");
    introduce(carol.site.dir(), alice.site.dir(), "").succeeded();
    introduce(alice.site.dir(), carol.site.dir(), "").succeeded();
    let server = OpenSsl::system().server(&carol, &[]);
    let mut curl = alice.curl(server.port);
    run(curl.env("OPENSSL_CONF", alice.site.dir().join("openssl.cnf"))).failed();
    assert_eq!(lab.keys(), (0, 0));
    run(&mut alice.curl(server.port)).succeeded();

    at(
        alice.site.dir(),
        &format!("init --dir other --sae-id a {KME} --program curl"),
    )
    .failed()
    .says("--only-peer");
}

#[test]
fn both_ends_and_the_list_show_one_fingerprint() {
    let (hub, branch) = (site("hub", ""), site("é\"\\]#;>", ""));
    let card = at(branch.path(), "peer card").text;
    let fingerprint = card.parse::<Card>().unwrap().fingerprint();
    assert_eq!(card.matches(&fingerprint).count(), 2, "{card}");
    introduce(branch.path(), hub.path(), "")
        .succeeded()
        .says(&fingerprint);
    at(hub.path(), "peer list").succeeded().says(&fingerprint);
    assert_eq!(settings(&hub).peers[0].sae_id, settings(&branch).sae_id);
}

#[test]
fn adding_and_removing_keep_the_rest_of_the_file() {
    let (hub, branch) = (site("hub", ""), site("lyon", ""));
    let key = settings(&branch).admission_key.unwrap();
    let key = SigningKey::load(&key).unwrap().public_key().unwrap();
    let top = "# Ours.\nsae_id   = 'hub'\n\n[kme]\nurl = 'https://kme.invalid'\nca = 'ca'\ncert = 'sae'\n# timeout = '5s'\n";
    let nice = "\n# By the sea.\n[[peer]]\nsae_id = 'nice' # since May\n";
    let end = "\n[budget] # agreed\nkeys_per_second = 4\n# The end.\n";
    let lyon = format!("\n[[peer]]\nsae_id = \"lyon\"\nadmission = [\"{key}\"]\n");
    let real = hub.path().join("real.toml");
    fs::remove_file(file(&hub))
        .and_then(|()| symlink(&real, file(&hub)))
        .unwrap();
    for line_end in ["\n", "\r\n"] {
        let of = |parts: &[&str]| parts.concat().replace('\n', line_end);
        fs::write(&real, of(&[top, nice, end])).unwrap();
        fs::set_permissions(&real, Permissions::from_mode(0o640)).unwrap();
        for verb in ["Added", "Updated"] {
            introduce(branch.path(), hub.path(), "")
                .succeeded()
                .says(verb);
            assert_eq!(text(&hub), of(&[top, nice, &lyon, end]));
        }
        at(hub.path(), "peer remove nice").succeeded();
        assert_eq!(text(&hub), of(&[top, &lyon, end]));
        assert!(file(&hub).is_symlink() && real.metadata().unwrap().mode() & 0o777 == 0o640);
    }

    let kme = "url = 'https://kme.invalid', ca = 'ca', cert = 'sae'";
    for peers in [
        "peer = [{ sae_id = 'nice', kme = 'a' }]",
        "[peer]\nsae_id = 'nice'\nkme = 'a'",
    ] {
        fs::write(
            &real,
            format!("sae_id = 'hub'\nkmes = {{ a = {{ {kme} }} }}\n{peers}"),
        )
        .unwrap();
        introduce(branch.path(), hub.path(), KME).succeeded();
        let peers = settings(&hub).peers;
        assert_eq!(
            Vec::from_iter(peers.iter().map(|it| &*it.kme)),
            ["a", "lyon"]
        );
    }
}

#[test]
fn a_peer_goes_to_the_kme_that_the_flags_name_and_stays_there() {
    let (hub, branch) = (site("hub", "--kme-section north"), site("lyon", ""));
    let other = "--kme https://south.invalid --ca ca.pem --cert sae.pem";
    for (flags, kme, name, kmes) in [
        ("", "north", "lyon", 1),
        (KME, "north", "lyon", 1),
        (
            &format!("{other} --kme-section south --peer-kme-sae-id 2"),
            "south",
            "2",
            2,
        ),
        (&format!("{other} --kme-section south"), "south", "2", 2),
        ("", "south", "2", 2),
        ("--kme-section north", "north", "2", 2),
    ] {
        introduce(branch.path(), hub.path(), flags).succeeded();
        let settings = settings(&hub);
        let peer = &settings.peers[0];
        assert_eq!(
            (&*peer.kme, &*peer.kme_sae_id, settings.kmes.len()),
            (kme, name, kmes),
            "{flags}"
        );
    }
}

#[test]
fn a_mistake_is_named_and_leaves_the_file_as_it_was() {
    let (hub, branch) = (site("hub", "--kme-section north"), site("lyon", ""));
    introduce(branch.path(), hub.path(), "").succeeded();
    let before = text(&hub);
    let card = at(branch.path(), "peer card").text;
    let keyless = at(
        site("lyon", "--no-admission --peer hub").path(),
        "peer card",
    )
    .text;
    for (card, line, cause) in [
        (&card.replace("lyon", "nice"), "add card", "changed"),
        (&before, "add card", "holds no card"),
        (&keyless, "add card", "this card has none"),
        (
            &at(hub.path(), "peer card").text,
            "add card",
            "which is this site",
        ),
        (&card, "add /dev/zero", "limit of 1 MiB"),
        (&card, "add missing", "cannot read missing"),
        (&card, "add card --keys-per-second 0", "out of range"),
        (&card, "add card --burst 1", "needs `keys_per_second`"),
        (&card, "add card --kme-section west", "no KME called"),
        (&card, "add card --ca ca.pem", "with --kme"),
        (
            &card,
            "add card --kme http://kme.invalid",
            "the flags give `url",
        ),
        (
            &card,
            "add card --kme https://west.invalid --kme-section north",
            "there already",
        ),
        (&card, "remove nice", "not a peer"),
    ] {
        fs::write(hub.path().join("card"), card).unwrap();
        at(hub.path(), &format!("peer {line}")).failed().says(cause);
        assert_eq!(text(&hub), before);
    }
    at(hub.path(), "admission-key --switch")
        .failed()
        .says("no next key");
}

#[test]
fn cards_that_are_added_at_once_all_stay() {
    let hub = site("hub", "");
    thread::scope(|scope| {
        for n in 0..8 {
            let (dir, sae_id) = (hub.path(), format!("site-{n}"));
            let card = Card {
                sae_id,
                keys: Vec::new(),
            };
            fs::write(dir.join(&card.sae_id), card.to_string()).unwrap();
            scope.spawn(move || at(dir, &format!("peer add site-{n}")).succeeded().status);
        }
    });
    assert_eq!(settings(&hub).peers.len(), 8);
}

#[test]
fn a_peer_with_its_own_budget_is_held_to_it_alone() {
    let lab = Lab::new(Spec::default().sites(["bob", "alice", "carol"]));
    let bob = from_init(&lab, "bob", "--keys-per-second 0.001 --burst 3");
    let clients = [
        ("alice", "--keys-per-second 0.001 --burst 1"),
        ("carol", ""),
    ]
    .map(|(name, flags)| {
        let client = from_init(&lab, name, "--peer bob");
        introduce(client.site.dir(), bob.site.dir(), flags).succeeded();
        client
    });
    let server = OpenSsl::system().server(&bob, &[]);
    for client in clients.iter().cycle().take(8) {
        run(&mut client.curl(server.port));
    }
    let drawn = ["alice", "carol"].map(|name| lab.counts().link(name, "bob").drawn);
    assert_eq!(drawn, [1, 3]);
}

#[test]
fn the_simulators_sites_are_introduced_and_still_serve_the_papers_groups() {
    let dir = tempfile::tempdir().unwrap();
    let sim = Process::spawn(qkdkem().args(["sim", "--dir"]).arg(dir.path()));
    sim.wait_for("Ready");
    let [alice, bob] = ["alice", "bob"].map(|name| dir.path().join(name));
    let openssl = |site: &Path, line: &str| {
        let mut command = std::process::Command::new("openssl");
        command.current_dir(site).env("OPENSSL_CONF", "openssl.cnf");
        command.args(line.split(' '));
        command
    };
    let serve = "s_server -www -accept 127.0.0.1:0 -cert server.pem -key server.key";
    let server = Server::start(&mut openssl(&bob, serve));
    assert_eq!(crate::drain::flood(server.port, 5), 0);
    for group in [TRIPLE, PAPER] {
        let connect = format!(
            "s_client -groups {group} -connect 127.0.0.1:{}",
            server.port
        );
        run(&mut openssl(&alice, &connect)).succeeded();
    }
    let counts = at(dir.path(), "sim counts --json --dir .").text;
    let counts: serde_json::Value = serde_json::from_str(&counts).unwrap();
    assert_eq!(counts["kmes"]["bob"]["drawn"], 2);

    at(&alice, "doctor --peer-config ../bob/qkdkem.toml")
        .says("\"alice\" admits the key of \"bob\"")
        .says("danger_allow_paper_groups is on");
    at(
        &bob,
        "init --config qkdkem.toml --dir paper --group qkd_mlkem768",
    )
    .succeeded();
}

#[test]
fn the_doctor_finds_an_only_peer_without_a_card_and_a_rotation_that_is_half_done() {
    let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol"]));
    let alice = from_init(&lab, "alice", "--program curl --only-peer bob");
    let [bob, carol] = ["bob", "carol"].map(|it| from_init(&lab, it, ""));
    let here = alice.site.dir();
    let doctor = || at(here, "doctor --openssl-conf openssl.cnf");
    introduce(carol.site.dir(), here, "").succeeded();
    doctor()
        .failed()
        .says("its only-peer \"bob\" is not in the settings");
    introduce(bob.site.dir(), here, "").succeeded();

    at(here, "admission-key --next").succeeded();
    at(here, "admission-key --next")
        .failed()
        .says("already waits");
    doctor().succeeded().says("admission-key --switch");
    introduce(here, bob.site.dir(), "")
        .succeeded()
        .says("two keys");
}

#[test]
fn a_pin_in_a_flag_is_refused_and_not_shown() {
    let dir = tempfile::tempdir().unwrap();
    let key = "--key pkcs11:token=t;object=o?pin-value=987654 --pkcs11-module t.so";
    let output = at(dir.path(), &format!("init --sae-id a {KME} --agent {key}"));
    assert!(
        !output
            .failed()
            .says("password_file")
            .text
            .contains("987654")
    );
}

#[test]
fn an_edit_by_a_member_keeps_the_files_group() {
    if !have(is_root(), "root, to run programs as another user") {
        return;
    }
    let hub = site("hub", "--peer lyon --peer nice");
    for (path, mode) in [(hub.path().to_owned(), 0o770), (file(&hub), 0o660)] {
        chown(&path, None, Some(4242)).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    }
    let program = hub.path().join("qkdkem");
    run(Command::new("cp").arg(built("qkdkem")).arg(&program)).succeeded();
    let mut member = Command::new("setpriv");
    member.args(["--reuid=4243", "--regid=4243", "--groups=4242"]);
    member
        .arg(program)
        .args(["peer", "remove", "nice", "--config"]);
    run(member.arg(file(&hub))).succeeded();
    assert_eq!(file(&hub).metadata().unwrap().gid(), 4242);
}
