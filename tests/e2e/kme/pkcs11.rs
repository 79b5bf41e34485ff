//! The KME's client key in a PKCS#11 token: SoftHSM, and a simulated TPM.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::doctor::Findings;
use super::*;

const SOFTHSM: &str = "/usr/lib/softhsm/libsofthsm2.so";
const URI: &str = "pkcs11:token=site;object=sae";
const PIN: &str = "1234";
const RSA: &str = "rsa:2048";
const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
const P384: &str = "ec -pkeyopt ec_paramgen_curve:P-384";

/// Bob, whose agent has its key in a token and nowhere else.
struct Bob {
    host: Host,
    // Dropped in this order.
    daemons: Vec<Process>,
    lab: Lab,
}

impl Bob {
    fn new(api: Api, kind: &str, module: &Path) -> Self {
        let lab = Lab::new(Spec::default().api(api));
        let host = lab.host("bob").without_pool().with_agent("");
        let host = host
            .kme(&format!("key = {URI:?}"))
            .kme(&format!("pkcs11_module = {module:?}"))
            .kme("password_file = \"pin\"");
        let ca = lab.dir().display();
        openssl_at(
            &host,
            &format!(
                "req -x509 -config /dev/null -nodes -newkey {kind} -subj /CN=bob -days 99 \
             -addext basicConstraints=CA:FALSE -CA {ca}/ca.pem -CAkey {ca}/ca.key -keyout sae.key -out sae.pem"
            ),
        );
        let bob = Self {
            host,
            daemons: Vec::new(),
            lab,
        };
        fs::create_dir(bob.file("store")).unwrap();
        bob.set_pin(PIN);
        bob
    }

    fn with_softhsm(api: Api, kind: &str) -> Option<Self> {
        have(Path::new(SOFTHSM).exists(), "softhsm2").then_some(())?;
        let bob = Self::new(api, kind, SOFTHSM.as_ref());
        let store = bob.file("store");
        fs::write(
            bob.file("softhsm.conf"),
            format!("directories.tokendir = {}\n", store.display()),
        )
        .unwrap();
        bob.run(&format!(
            "softhsm2-util --init-token --free --label site --pin {PIN} --so-pin 9999"
        ));
        bob.run(&format!(
            "softhsm2-util --import sae.key --token site --label sae --id 01 --pin {PIN}"
        ));
        fs::remove_file(bob.host.site.key()).unwrap();
        Some(bob)
    }

    /// The TPM has too few slots without a resource manager, which a real one has in the kernel.
    fn with_tpm(kind: &str) -> Option<Self> {
        let arch = std::env::consts::ARCH;
        let module = PathBuf::from(format!(
            "/usr/lib/{arch}-linux-gnu/pkcs11/libtpm2_pkcs11.so"
        ));
        let programs = [
            "bin/swtpm",
            "bin/tpm2_ptool",
            "bin/dbus-daemon",
            "sbin/tpm2-abrmd",
        ];
        let is_installed = module.exists()
            && programs
                .iter()
                .all(|it| Path::new("/usr").join(it).exists());
        have(is_installed, "swtpm, tpm2-abrmd and libtpm2-pkcs11").then_some(())?;
        let mut bob = Self::new(Api::Etsi014, kind, &module);
        let [tpm, bus] = ["tpm", "bus"].map(|it| bob.file(it).display().to_string());
        bob.start(&format!(
            "swtpm socket --tpm2 --tpmstate dir=store --server type=unixio,path={tpm} \
             --ctrl type=unixio,path={tpm}.ctrl --flags not-need-init,startup-clear --log file=tpm.log"
        ));
        bob.start(&format!("dbus-daemon --session --address=unix:path={bus}"));
        until("the TPM and the bus listen", || {
            ["tpm", "tpm.ctrl", "bus"]
                .iter()
                .all(|it| bob.file(it).exists())
        });
        bob.start(&format!(
            "/usr/sbin/tpm2-abrmd --session --allow-root --tcti=swtpm:path={tpm}"
        ));
        until("the TPM answers", || {
            run(&mut bob.command("tpm2_getrandom --hex 1"))
                .status
                .success()
        });
        bob.run("tpm2_ptool init");
        bob.run(&format!(
            "tpm2_ptool addtoken --pid 1 --label site --sopin 9999 --userpin {PIN}"
        ));
        let algorithm = if kind == RSA { "rsa" } else { "ecc" };
        bob.run(&format!(
            "tpm2_ptool import --label site --userpin {PIN} --key-label sae --privkey sae.key --algorithm {algorithm}"
        ));
        fs::remove_file(bob.host.site.key()).unwrap();
        Some(bob)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.host.site.dir().join(name)
    }

    fn set_pin(&self, pin: &str) {
        fs::write(self.file("pin.new"), format!("{pin}\n")).unwrap();
        fs::set_permissions(self.file("pin.new"), Permissions::from_mode(0o600)).unwrap();
        fs::rename(self.file("pin.new"), self.file("pin")).unwrap();
    }

    /// Lets a program find this site's tokens, and no others.
    fn here(&self, mut command: Command) -> Command {
        command
            .current_dir(self.host.site.dir())
            .env("SOFTHSM2_CONF", self.file("softhsm.conf"))
            .env("TPM2_PKCS11_STORE", self.file("store"))
            .env(
                "DBUS_SESSION_BUS_ADDRESS",
                format!("unix:path={}", self.file("bus").display()),
            )
            .envs(["TPM2TOOLS_TCTI", "TPM2_PKCS11_TCTI"].map(|it| (it, "tabrmd:bus_type=session")));
        command
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = self.host.command(words.next().unwrap());
        command.args(words).env("OPENSSL_CONF", "/dev/null");
        self.here(command)
    }

    #[track_caller]
    fn run(&self, line: &str) -> String {
        run(&mut self.command(line)).succeeded().text.clone()
    }

    fn start(&mut self, line: &str) {
        self.daemons
            .insert(0, Process::spawn(&mut self.command(line)));
    }

    fn agent(&self) -> Agent {
        Agent::start_with(&mut self.here(qkdkem()), &self.host)
    }

    #[track_caller]
    fn doctor(&self) -> Findings {
        // A token's library has its own words for standard error.
        let mut doctor = self.command("sh -c");
        doctor
            .arg("exec \"$0\" \"$@\" 2>/dev/null")
            .arg(qkdkem().get_program());
        Findings::of(
            doctor
                .args(["doctor", "--config"])
                .arg(self.host.settings()),
        )
    }

    /// Tries a handshake for which the token must sign.
    fn serves(&self, server: &Server) -> bool {
        self.host.site.close_connections();
        // The simulator has one thread, so by the time it has served this, it has closed them.
        run(qkdkem()
            .args(["sim", "counts", "--dir"])
            .arg(self.lab.dir()))
        .succeeded();
        fetch(&self.lab.host("alice"), server).status.success()
    }

    fn serves_in_both_tls_versions(&self) {
        let (_agent, server) = (self.agent(), serve(&self.host));
        assert!(self.serves(&server), "{}", server.text());
        self.host.site.inject(Fault::Tls12Only);
        assert!(self.serves(&server), "{}", server.text());
        assert_eq!(self.lab.keys(), (2, 2));
        self.doctor()
            .passed()
            .has("ok", "tls", "accepts our certificate");
    }

    /// The wrong PINs that the TPM has counted.
    fn wrong_pins(&self) -> u8 {
        let facts = self.run("tpm2_getcap properties-variable");
        facts.split_once("LOCKOUT_COUNTER: 0x").unwrap().1[..1]
            .parse()
            .unwrap()
    }
}

#[track_caller]
fn await_cause(agent: &Agent, cause: &str) {
    until(cause, || {
        let (code, text) = agent.get("/health");
        code == 503 && text.contains(cause)
    });
}

#[test]
fn rsa_and_ecdsa_keys_in_softhsm_serve() {
    for (api, kind) in [
        (Api::Etsi014, RSA),
        (Api::Etsi014, P384),
        (Api::Etsi004, P256),
    ] {
        Bob::with_softhsm(api, kind).inspect(Bob::serves_in_both_tls_versions);
    }
}

#[test]
fn rsa_and_ecdsa_keys_in_a_tpm_serve() {
    for kind in [RSA, P256] {
        Bob::with_tpm(kind).inspect(Bob::serves_in_both_tls_versions);
    }
}

#[test]
fn service_resumes_when_a_token_is_put_back() {
    let Some(bob) = Bob::with_softhsm(Api::Etsi014, P256) else {
        return;
    };
    let token = fs::read_dir(bob.file("store"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let take_out = || fs::rename(&token, bob.file("pocket")).unwrap();
    let put_back = || fs::rename(bob.file("pocket"), &token).unwrap();

    take_out();
    bob.doctor()
        .has("failed", "credentials", "token is missing");
    let (agent, server) = (bob.agent(), serve(&bob.host));
    for _ in 0..2 {
        until("the cause is named", || {
            !bob.serves(&server) && agent.get("/health").1.contains("token is missing")
        });
        await_cause(&agent, "token is missing");
        put_back();
        until("service resumes", || bob.serves(&server));
        until("the agent is healthy", || agent.get("/health").0 == 200);
        take_out();
    }
    agent.wait_for("token is missing");
    assert_eq!(bob.lab.keys().0, bob.lab.keys().1);

    let cert = bob.host.site.cert();
    fs::write(&cert, fs::read_to_string(&cert).unwrap() + "\n").unwrap();
    agent.wait_for("the renewed credentials are refused");
    put_back();
    agent.wait_for("took up the renewed credentials");
}

#[test]
fn a_wrong_pin_is_tried_once_by_all_agents_and_doctors_together() {
    let Some(bob) = Bob::with_tpm(P256) else {
        return;
    };
    let server = serve(&bob.host);
    for _ in 0..3 {
        bob.set_pin("4321");
        let agent = bob.agent();
        await_cause(&agent, "refused the PIN");
        assert!(!bob.serves(&server));
        bob.doctor().has("failed", "credentials", "refused the PIN");
        assert!(!agent.stop().text.contains("4321"));
    }
    assert_eq!(bob.wrong_pins(), 1);

    let _agent = bob.agent();
    bob.set_pin(PIN);
    until("the corrected PIN is taken", || bob.serves(&server));

    // A wrong PIN does not replace one that works.
    bob.set_pin("1111");
    let reload = run(qkdkem()
        .args(["reload", "--config"])
        .arg(bob.host.settings()));
    reload.failed().says("refused the PIN");
    assert!(bob.serves(&server), "{}", server.text());
    assert_eq!(bob.wrong_pins(), 2);
}

#[test]
fn service_resumes_when_a_token_is_unlocked() {
    let Some(bob) = Bob::with_tpm(P256) else {
        return;
    };
    for pin in ["1", "2", "3"] {
        bob.set_pin(pin);
        bob.doctor().has("failed", "credentials", "refused the PIN");
    }
    bob.set_pin(PIN);
    let (agent, server) = (bob.agent(), serve(&bob.host));
    await_cause(&agent, "token is locked");
    bob.doctor().has("failed", "credentials", "token is locked");
    bob.run("tpm2_dictionarylockout --clear-lockout");
    // A load balancer sends no handshake to an agent that is not healthy.
    until("it is healthy again", || agent.get("/health").0 == 200);
    assert!(bob.serves(&server), "{}", server.text());
}

#[test]
fn each_mistake_in_the_settings_is_named() {
    let Some(bob) = Bob::with_softhsm(Api::Etsi014, P256) else {
        return;
    };
    let right = fs::read_to_string(bob.host.settings()).unwrap();
    let alices = bob.lab.site("alice").cert();
    for (line, check, words) in [
        (
            "key = \"pkcs11:token=other\"",
            "credentials",
            "token is missing",
        ),
        (
            "key = \"pkcs11:token=site;id=%02\"",
            "credentials",
            "no such private key",
        ),
        (
            &format!("cert = {alices:?}"),
            "credentials",
            "does not match the client certificate",
        ),
        ("pkcs11_module = \"sae.pem\"", "credentials", "cannot load"),
        (
            "key = \"pkcs11:token=site?pin-value=1234\"",
            "settings",
            "set `password_file`",
        ),
        (
            "key = \"pkcs11:tokn=site\"",
            "settings",
            "cannot have \"tokn\"",
        ),
        ("key = \"pkcs11:id=%1\"", "settings", "two hex digits"),
        ("key = \"pkcs11:id=1;id=2\"", "settings", "twice"),
        (
            &format!("key = \"pkcs11:id={}\"", "1".repeat(2048)),
            "settings",
            "at most 2048",
        ),
        ("key = \"sae.key\"", "settings", "needs a key in a token"),
    ] {
        bob.host.clone().edit(|_| right.clone()).kme(line);
        bob.doctor().has("failed", check, words);
    }
    without(bob.host.clone().edit(|_| right.clone()), "password_file");
    bob.doctor().has("failed", "credentials", "needs a PIN");

    let alone = bob
        .host
        .clone()
        .edit(|_| right.split("[agent]").next().unwrap().into());
    let server = serve(&bob.lab.host("alice"));
    fetch(&alone, &server).failed().says("token needs an agent");
}

#[test]
fn init_writes_the_uri_and_tries_the_key() {
    let Some(bob) = Bob::with_softhsm(Api::Etsi014, P256) else {
        return;
    };
    let init = |dir: &str, uri: &str| {
        let flags = format!(
            "init --dir {dir} --sae-id bob --peer alice --kme {} --ca ca.pem --cert sae.pem --key {uri} \
             --pkcs11-module {SOFTHSM} --password-file pin --agent --agent-socket agent.sock",
            bob.host.site.url(Api::Etsi014)
        );
        run(bob.here(qkdkem()).args(flags.split_whitespace()))
    };
    init("wrong", "pkcs11:token=other")
        .succeeded()
        .says("token is missing");
    let text = init("right", URI).succeeded().text.clone();
    assert!(
        !text.contains("PKCS#11") && !text.contains("chmod"),
        "{text}"
    );
    Findings::of(
        bob.here(qkdkem())
            .args(["doctor", "--config", "right/qkdkem.toml"]),
    )
    .has("ok", "tls", "accepts our certificate");
}
