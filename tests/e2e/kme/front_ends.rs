//! Common servers, set up for mutual TLS in their various ways. Where curl reaches one, we do too,
//! or the doctor names the obstacle.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::doctor::Findings;
use super::*;

const STATUS: &str = r#"{"stored_key_count": 7}"#;
const RSA: &str = "rsa:2048";
const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
const P521: &str = "ec -pkeyopt ec_paramgen_curve:P-521";

/// A finding of the doctor's: its verdict, its check and some of its words.
type Expected<'a> = (&'a str, &'a str, &'a str);
const WORKS: Expected<'_> = ("ok", "stock", "7 keys");

const fn obstacle(words: &str) -> Expected<'_> {
    ("failed", "tls", words)
}

/// A directory with a CA, and the certificates `kme` and `sae`.
struct Site(TempDir);

impl Site {
    fn new(kme_key: &str) -> Self {
        let site = Self(TempDir::new().unwrap());
        let new = "req -x509 -config /dev/null -nodes -newkey";
        site.openssl(&format!(
            "{new} {P256} -subj /CN=ca -days 99 -addext basicConstraints=CA:TRUE \
             -keyout ca.key -out ca.pem"
        ));
        for (name, key, days) in [("kme", kme_key, 5), ("sae", P256, 99)] {
            site.openssl(&format!(
                "{new} {key} -subj /CN={name} -days {days} -CA ca.pem -CAkey ca.key \
                 -addext subjectAltName=IP:127.0.0.1,DNS:localhost \
                 -keyout {name}.key -out {name}.pem"
            ));
        }
        site
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments.split_whitespace())
            .env("OPENSSL_CONF", "/dev/null")
            .current_dir(&self.0);
        command
    }

    fn openssl(&self, arguments: &str) {
        run(&mut self.command("openssl", arguments)).succeeded();
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn s_server(&self, options: &str) -> Server {
        self.write("api/v1/keys/bob/status", STATUS);
        let port = free_port();
        let arguments = format!(
            "s_server -accept 127.0.0.1:{port} -WWW -CAfile ca.pem -cert kme.pem -key kme.key \
             -verify_return_error {options}"
        );
        listen(&mut self.command("openssl", &arguments), port)
    }

    fn doctor(&self, host: &str, server: &Server, settings: &str) -> Findings {
        self.write(
            "qkdkem.toml",
            &format!(
                "sae_id = 'alice'\npeer.sae_id = 'bob'\n[kme]\nurl = '{host}:{}'\n\
                 ca = 'ca.pem'\ncert = 'sae.pem'\nkey = 'sae.key'\ntimeout = '30s'\n{settings}",
                server.port
            ),
        );
        let settings = self.0.path().join("qkdkem.toml");
        Findings::of(qkdkem().args(["doctor", "--config"]).arg(settings))
    }

    /// Checks that curl, with `options`, reaches the server, and what the doctor finds.
    #[track_caller]
    fn check(&self, server: &Server, options: &str, (verdict, check, words): Expected<'_>) {
        let curl = format!(
            "-sS --noproxy * -4 --cacert ca.pem --cert sae.pem --key sae.key {options} \
             https://localhost:{}/api/v1/keys/bob/status",
            server.port
        );
        run(&mut self.command("curl", &curl)).says(STATUS);
        self.doctor("127.0.0.1", server, "")
            .has(verdict, check, words);
    }
}

#[test]
fn openssl_s_server() {
    let brainpool = "ec -pkeyopt ec_paramgen_curve:brainpoolP256r1";
    let weak = "--ciphers ALL:@SECLEVEL=0";
    let ccm = "TLS_AES_128_CCM_SHA256";
    for (key, options, curl, expected) in [
        (P521, "-tls1_2", "", WORKS),
        (RSA, "-tls1_3 -groups P-521", "", WORKS),
        (RSA, "-tls1_2 -sigalgs RSA+SHA256:ECDSA+SHA256", "", WORKS),
        (RSA, "-alpn h2", "--no-alpn", WORKS),
        (
            RSA,
            "-tls1_2 -cipher ECDHE-RSA-AES128-SHA256",
            "",
            obstacle("AES_128_CBC_SHA256"),
        ),
        (
            RSA,
            "-tls1_2 -cipher AES256-GCM-SHA384",
            "",
            obstacle("TLS_RSA_WITH_AES_256_GCM"),
        ),
        (
            RSA,
            &format!("-tls1_3 -ciphersuites {ccm}"),
            &format!("--tls13-ciphers {ccm}"),
            obstacle(ccm),
        ),
        (
            RSA,
            "-tls1_3 -groups X448",
            "",
            obstacle("exchange with X448"),
        ),
        (
            RSA,
            "-tls1_3 -groups ffdhe2048",
            "",
            obstacle("finite-field"),
        ),
        (
            RSA,
            "-tls1_1 -cipher ALL:@SECLEVEL=0",
            weak,
            obstacle("TLSv1.1"),
        ),
        (
            "rsa:1024",
            "-cipher ALL:@SECLEVEL=0",
            weak,
            obstacle("RSA of 1024 bits"),
        ),
        ("rsa-pss", "", "", obstacle("key is RSASSA-PSS")),
        ("ed448", "", "", obstacle("key is ED448")),
        (
            brainpool,
            "-tls1_2 -groups P-256:brainpoolP256r1",
            "--curves P-256:brainpoolP256r1",
            obstacle("brainpoolP256r1"),
        ),
    ] {
        let site = Site::new(key);
        site.check(
            &site.s_server(&format!("-Verify 2 {options}")),
            curl,
            expected,
        );
    }
    let site = Site::new(P256);
    site.check(
        &site.s_server(""),
        "",
        ("warning", "tls", "without having seen our certificate"),
    );
}

#[test]
fn nginx() {
    let on = "ssl_verify_client on;";
    let optional = "ssl_verify_client optional; if ($ssl_client_verify != SUCCESS) { return 403; }";
    let old = format!("{on} ssl_protocols TLSv1.2;");
    for (key, lines, default_server, expected) in [
        (P521, old.as_str(), "", WORKS),
        (
            P256,
            "ssl_verify_client on; ssl_protocols TLSv1.3; keepalive_timeout 0;",
            "",
            WORKS,
        ),
        (RSA, optional, "", WORKS),
        (
            RSA,
            &format!("{old} ssl_ecdh_curve secp521r1:prime256v1;"),
            "",
            WORKS,
        ),
        (
            RSA,
            &format!("{old} ssl_ciphers AES256-SHA;"),
            "",
            obstacle("TLS_RSA_WITH_AES_256_CBC"),
        ),
        (
            P256,
            on,
            "ssl_reject_handshake on;",
            ("failed", "reach", "host name"),
        ),
    ] {
        let (site, port) = (Site::new(key), free_port());
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary.map(|it| format!("{it}_temp_path .;")).concat();
        let listening = format!("listen 127.0.0.1:{port} ssl;");
        let default_server = match default_server {
            "" => String::new(),
            line => format!("server {{ {listening} {line} }}"),
        };
        site.write(
            "nginx.conf",
            &format!(
                "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; \
                 {temporary} {default_server} server {{ {listening} server_name localhost; \
                 ssl_certificate kme.pem; ssl_certificate_key kme.key; \
                 ssl_client_certificate ca.pem; {lines} return 200 '{STATUS}'; }} }}"
            ),
        );
        let server = listen(
            &mut site.command("nginx", "-p . -e stderr -c nginx.conf"),
            port,
        );
        site.check(&server, "", expected);
        if !default_server.is_empty() {
            site.doctor("localhost", &server, "").passed();
        }
    }
}

#[test]
fn haproxy() {
    for (key, options, curl, expected) in [
        (P521, "ssl-max-ver TLSv1.2", "", WORKS),
        (P256, "alpn h2,http/1.1", "", WORKS),
        (P256, "alpn h2", "", WORKS),
        (P256, "alpn h2 proto h2", "--http2", obstacle("only HTTP/2")),
        (P256, "strict-sni", "", ("failed", "reach", "host name")),
        (P256, "curves X448", "", obstacle("X448")),
        (
            RSA,
            "ssl-max-ver TLSv1.2 ciphers ECDHE-RSA-AES256-SHA384",
            "",
            obstacle("CBC"),
        ),
    ] {
        let (site, port) = (Site::new(key), free_port());
        fs::rename(
            site.0.path().join("kme.key"),
            site.0.path().join("kme.pem.key"),
        )
        .unwrap();
        site.write(
            "haproxy.cfg",
            &format!(
                "frontend kme\n mode http\n timeout client 60s\n \
                 bind 127.0.0.1:{port} ssl crt kme.pem ca-file ca.pem verify required {options}\n \
                 http-request return content-type application/json string '{STATUS}'\n"
            ),
        );
        let server = listen(&mut site.command("haproxy", "-db -f haproxy.cfg"), port);
        site.check(&server, curl, expected);
    }
}

#[test]
fn python() {
    for (key, way, expected) in [
        (RSA, "default", WORKS),
        (P521, "ECDHE+AESGCM", WORKS),
        (RSA, "AES128-GCM-SHA256", obstacle("TLS_RSA_WITH")),
        (
            P256,
            "post-handshake",
            ("failed", "reach", "post-handshake authentication"),
        ),
    ] {
        let (site, port) = (Site::new(key), free_port());
        let mut python = site.command("python3", "");
        python.arg(root().join("tests/python/kme_status.py"));
        site.check(
            &listen(python.args([&port.to_string(), way]), port),
            "",
            expected,
        );
    }
}

#[test]
fn the_doctor_reports_a_kmes_expiry_and_revocation_and_a_stale_crl() {
    let site = Site::new(P256);
    let server = site.s_server("-Verify 2");
    site.write("index", "");
    site.write("number", "01");
    site.write(
        "ca.cnf",
        "[ca]\ndefault_ca=own\n[own]\ndatabase=index\ncrlnumber=number\n",
    );
    let ca = "ca -config ca.cnf -md sha256 -cert ca.pem -keyfile ca.key";
    let dates = "-crl_lastupdate 20200101000000Z -crl_nextupdate 20200201000000Z";
    let doctor = || {
        site.openssl(&format!("{ca} -gencrl {dates} -out ca.crl"));
        site.doctor("127.0.0.1", &server, "crl = 'ca.crl'")
    };
    let findings = doctor().passed();
    findings.has("warning", "expiry", "the KME's certificate expires");
    findings.has("warning", "expiry", "replaced on 2020-02-01");
    site.openssl(&format!("{ca} -revoke kme.pem"));
    doctor().has("failed", "tls", "is revoked");
}
