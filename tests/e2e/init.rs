//! `qkdkem init`. Its policies are tested in `recipes.rs` and `downgrades.rs`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use qkdkem_supply::Settings;
use qkdkem_tests::*;

use crate::cards::introduce;

const SITE: &str = "--sae-id a --peer b --ca ca.pem --cert sae.pem";
const KME: &str = "--kme https://kme.invalid";

fn init(dir: &Path, flags: &str) -> Output {
    run(qkdkem()
        .current_dir(dir)
        .arg("init")
        .args(flags.split_whitespace()))
}

#[test]
fn two_sites_from_flags_alone_make_a_handshake() {
    for (api, with_agent) in [
        (Api::Etsi014, false),
        (Api::Etsi004, false),
        (Api::Etsi014, true),
    ] {
        let lab = Lab::default();
        let [alice, bob] = [("alice", "bob"), ("bob", "alice")].map(|(own, peer)| {
            let (mut service, site) = (Service::new(&lab, own, &OpenSsl::system()), lab.site(own));
            // Each of these means something to OpenSSL, TOML or a shell.
            let awkward = site.dir().join(r#"$a #b "c' \é"#);
            fs::rename(&service.dir, &awkward).unwrap();
            service.dir = awkward;
            let agent = if with_agent && own == "bob" {
                "--agent --agent-socket ../agent.sock"
            } else {
                ""
            };
            let url = site.url(api);
            let files = "--ca ca.pem --cert ../sae.pem --key ../sae.key";
            let output = init(
                &service.dir,
                &format!("--force --sae-id {own} --peer {peer} --kme {url} {files} {agent}"),
            );
            output.succeeded().says("Wrote");
            let path = service.dir.join("qkdkem.toml");
            fs::write(
                &path,
                service
                    .read("qkdkem.toml")
                    .replace("[kme]", "[kme]\ntimeout = \"30s\""),
            )
            .unwrap();
            service
        });
        for (from, to) in [(&alice, &bob), (&bob, &alice)] {
            introduce(&from.dir, &to.dir, "").succeeded();
        }
        let _agent = with_agent.then(|| {
            let agent = Process::spawn(
                qkdkem()
                    .args(["agent", "--config"])
                    .arg(bob.dir.join("qkdkem.toml")),
            );
            agent.wait_for("listening on");
            agent
        });
        let server = bob.serve("s_server.sh");
        let script = qkdkem()
            .current_dir(&alice.dir)
            .args("init --force --config qkdkem.toml --program curl".split(' '))
            .output();
        let script = String::from_utf8(script.unwrap().stdout).unwrap();
        run(alice
            .prepare("curl.sh", &script, server.port, 0)
            .env_remove("OPENSSL_CONF"))
        .succeeded();
        assert_eq!(lab.keys().1, 1);
    }
}

#[test]
fn it_writes_a_budget_unless_told_not_to() {
    for (flags, budget) in [
        ("", Some((4.0, 20))),
        ("--keys-per-second 0.5 --burst 2", Some((0.5, 2))),
        ("--no-budget", None),
    ] {
        let dir = tempfile::tempdir().unwrap();
        init(dir.path(), &format!("{SITE} {KME} --peer c {flags}"))
            .succeeded()
            .says("Note: kme.cert: cannot read");
        let settings = Settings::load(&dir.path().join("qkdkem.toml")).unwrap();
        assert_eq!(
            settings.key_budget.map(|it| (it.per_second, it.burst)),
            budget
        );
        assert_eq!(settings.peers.len(), 2);
    }
}

#[test]
fn it_writes_expansion_on_request_and_says_where_that_has_no_effect() {
    let dir = tempfile::tempdir().unwrap();
    let init = |flags| init(dir.path(), &format!("{SITE} {KME} --force {flags}"));
    let max_age = || {
        let settings = Settings::load(&dir.path().join("qkdkem.toml")).unwrap();
        settings.expansion.map(|it| it.max_age.as_secs())
    };
    init("").succeeded();
    assert_eq!(max_age(), None);
    assert!(
        !init("--expansion 2m")
            .succeeded()
            .text
            .contains("no effect")
    );
    assert_eq!(max_age(), Some(120));
    init("--expansion 2").failed().says("write it with a unit");
    init("--expansion 2m --flow client")
        .succeeded()
        .says("only in the server flow");
    init("--expansion 2m --group qkd_mlkem768")
        .succeeded()
        .says("only the triple hybrids");
}

#[test]
fn it_replaces_nothing_unless_told_to() {
    for (there, other) in [
        ("qkdkem.toml", "openssl.cnf"),
        ("openssl.cnf", "qkdkem.toml"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join(there);
        fs::write(&path, "mine").unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o640)).unwrap();
        init(dir.path(), &format!("{SITE} {KME}"))
            .failed()
            .says("add --force");
        init(dir.path(), &format!("{SITE} {KME} --force --burst 0")).failed();
        assert_eq!(fs::read_to_string(&path).unwrap(), "mine");
        assert!(!dir.path().join(other).exists());

        init(dir.path(), &format!("{SITE} {KME} --force")).succeeded();
        assert_ne!(fs::read_to_string(&path).unwrap(), "mine");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }
}

#[test]
fn a_mistake_is_named_and_nothing_is_written() {
    for (flags, message) in [
        (
            format!("{KME} --policy prefer --flow client"),
            "needs the server flow",
        ),
        (
            "--kme tls://kme.invalid:25575 --policy prefer".to_owned(),
            "needs the server flow",
        ),
        (
            "--kme tls://kme.invalid:25575 --flow server".to_owned(),
            "ETSI 004 cannot run the server flow",
        ),
        (
            "--kme http://kme.invalid".to_owned(),
            "the flags give `url = \"http://kme.invalid\"`",
        ),
        (format!("{KME} --peer a"), "this host's own SAE ID"),
        (format!("{KME} --group X25519"), "not a QKD group"),
        (format!("{KME} --keys-per-second nan"), "out of range"),
        (format!("{KME} --module missing.so"), "missing.so"),
        (format!("{KME} --openssl-version 1.1.1"), "from 3.0 on"),
        (format!("{KME} --only-peer c"), "not among the site's peers"),
        (
            format!("{KME} --peer c --program curl"),
            "name the one that it calls",
        ),
        (
            format!("{KME} --peer c --group {PAPER}"),
            "which one is meant",
        ),
        (
            format!("{KME} --peer default --only-peer default"),
            "a section of that name",
        ),
        (
            format!("{KME} --program postfix --allow-other-tls"),
            "unless they are locked",
        ),
        (format!("{KME} --program postfix --dir a$b"), "as its own"),
        (
            format!("{KME} --program postfix-client --dir a}}b"),
            "as its own",
        ),
        (format!("{KME} --origin a;b"), "write it like"),
        (format!("{KME} --local-address hub"), "IP addresses"),
        (
            format!("{KME} --remote-address hub"),
            "no place for --remote-address",
        ),
        (
            format!("{KME} --program s_client --remote-address 192.0.2.1"),
            "--remote-name",
        ),
        (
            format!("{KME} --program strongswan --local-address 192.0.2.1:500"),
            "leave the port out",
        ),
        (
            format!("{KME} --program openvpn-client --remote-address hub"),
            "cannot look up a name",
        ),
        (format!("{KME} --config other.toml"), "cannot be used with"),
        (String::new(), "--kme <URL>"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        init(dir.path(), &format!("{SITE} {flags}"))
            .failed()
            .says(message);
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn another_group_reaches_every_line() {
    let lab = Lab::default();
    let [alice, bob] = ["alice", "bob"].map(|site| Service::new(&lab, site, &OpenSsl::system()));
    let (conf, notes) = bob.init(&["--group", PAPER]);
    assert!(
        notes.contains(&format!("--group {PAPER} --strict")),
        "{notes}"
    );
    let nginx = bob.serve_text("nginx.conf", &conf);
    let (script, _) = alice.init(&["--group", PAPER, "--program", "python"]);
    run(&mut alice.prepare("client.py", &script, nginx.port, 0)).succeeded();
    until("the group is logged", || {
        bob.read("access.log").contains(&format!("group={PAPER} "))
    });
}

#[test]
fn the_same_command_prints_the_same_recipe_again() {
    let dir = tempfile::tempdir().unwrap();
    let again = || {
        let mut init = qkdkem();
        init.current_dir(&dir).arg("init");
        init.args(format!("{SITE} {KME}").split(' '))
            .output()
            .unwrap()
    };
    let first = again();
    assert!(first.status.success() && first.stdout.ends_with(recipe("nginx.conf").as_bytes()));
    let second = again();
    assert!(second.status.success() && second.stdout == first.stdout);

    // The shell has emptied the recipe's file before `init` finds that it must refuse.
    fs::write(dir.path().join("openssl.cnf"), "mine").unwrap();
    let refused = again();
    assert!(!refused.status.success() && refused.stdout == first.stdout);
}

#[test]
fn a_path_that_would_end_a_line_is_refused() {
    let lab = Lab::default();
    for name in ["a\nuser root;", "a\rb", "a\u{2028}b"] {
        let dir = tempfile::tempdir().unwrap();
        let mut init = qkdkem();
        init.args(["init", "--program", "node", "--dir"])
            .arg(dir.path().join(name));
        let output = init
            .arg("--config")
            .arg(lab.host("bob").settings())
            .output()
            .unwrap();
        assert!(
            !output.status.success() && output.stdout.is_empty(),
            "{name:?}"
        );
        assert!(String::from_utf8_lossy(&output.stderr).contains("control character"));
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn admission_key_prints_its_path_as_toml() {
    let dir = tempfile::tempdir().unwrap();
    // The accent is a character of its own, as macOS saves it.
    let path = dir.path().join("cle\u{301} \"a\" \\\n.pem");
    let output = run(qkdkem().arg("admission-key").arg(&path));
    let (_, section) = output.succeeded().text.split_once("settings:").unwrap();
    let (section, _) = section.split_once("Then at each").unwrap();
    let lab = Lab::default();
    let settings = Settings::load(&lab.host("bob").with(section).settings()).unwrap();
    assert_eq!(settings.admission_key, Some(path));
}

#[test]
fn a_reader_that_stops_early_gets_a_quiet_end() {
    let dir = tempfile::tempdir().unwrap();
    let init = format!("init {SITE} {KME}");
    for arguments in [
        "demo",
        "groups",
        "completions bash",
        "admission-key key.pem",
        &init,
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = qkdkem();
        command.current_dir(&dir).args(arguments.split(' '));
        let output = command.stdout(writer).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && !errors.contains("pipe"),
            "{arguments}: {errors}"
        );
    }
}

#[test]
fn recipes_take_their_addresses_from_flags() {
    let lab = Lab::default();
    let [alice, bob] = ["alice", "bob"].map(|site| Service::new(&lab, site, &OpenSsl::system()));
    let start = |service: &Service, program: &str, port: u16, flags: String| {
        let flags = format!("--program {program} --local-address 127.0.0.1:{port} {flags}");
        let (recipe, _) = service.init(&Vec::from_iter(flags.split(' ')));
        fs::write(service.dir.join("recipe"), recipe).unwrap();
        let mut command = service.command(program.trim_end_matches("-client"));
        command.args(program.starts_with("haproxy").then_some("-f"));
        listen(command.arg("recipe"), port)
    };
    let (tls, plain) = (free_port(), free_port());
    let _server = start(
        &bob,
        "stunnel",
        tls,
        format!("--origin localhost:{}", origin()),
    );
    let remote = format!("--remote-address 127.0.0.1:{tls} --remote-name qkd.localhost");
    let _client = start(&alice, "haproxy-client", plain, remote);
    let mut curl = alice.command("curl");
    curl.env("OPENSSL_CONF", "/dev/null");
    run(curl.arg(format!("http://127.0.0.1:{plain}/"))).says(ORIGIN_PAGE);
    assert_eq!(lab.keys(), (1, 1));

    for (flags, line) in [
        ("nginx --local-address ::", "listen [::]:8443 ssl"),
        (
            "nginx --local-address 127.0.0.1:8080 --origin app",
            "listen 127.0.0.1:8080 ssl",
        ),
        (
            "stunnel --local-address [2001:db8::1]:99",
            "accept = 2001:db8::1:99\n",
        ),
        (
            "nginx-client --remote-address hub.example",
            "proxy_ssl_name hub.example;",
        ),
        (
            "pg_hba --remote-address 2001:db8::2",
            "all  2001:db8::2/128  scram",
        ),
        (
            "openvpn-client --remote-address 192.0.2.1:99",
            "remote 192.0.2.1 99\n",
        ),
        (
            "strongswan --local-name a.test --remote-name b.test",
            "id = b.test\n",
        ),
    ] {
        let flags = format!("--program {flags}");
        let (recipe, _) = bob.init(&Vec::from_iter(flags.split(' ')));
        assert!(recipe.contains(line), "{recipe}");
    }
}

#[test]
fn the_packaged_agents_user_can_read_its_key_and_write_its_audit_log() {
    if !have(is_root() && can_unshare_mounts(), "mounts of its own") {
        return;
    }
    let script = format!(
        r#"for dir in /etc /var/log; do mount -t tmpfs none $dir; done
        "$0" init --dir /etc/qkdkem {SITE} {KME} --agent --agent-user {NOBODY} >/dev/null
        cat /etc/qkdkem/qkdkem.toml
        as() {{ setpriv --reuid $1 --regid {NOBODY} --clear-groups sh -c "$2"; }}
        as {NOBODY} 'test -r /etc/qkdkem/admission.pem && test -w /var/log/qkdkem/audit.jsonl'
        as 65533 'test ! -r /etc/qkdkem/admission.pem'"#
    );
    let mut unshare = std::process::Command::new("unshare");
    run(unshare
        .args(["--mount", "sh", "-ec", &script])
        .arg(built("qkdkem")))
    .succeeded()
    .says("audit = \"/var/log/qkdkem/audit.jsonl\"");
}
