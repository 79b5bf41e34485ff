//! Credentials made by the `openssl` binary, and `openssl s_server` as a KME's status route.

use std::fs;
use std::process::Command;

use etsi_client::tls::{Credentials, Identity, Trust};
use etsi_client::v014::{Client, Status};
use etsi_client::{Error, LinkInfo};
use qkdkem_harness::Process;
use tempfile::TempDir;

use crate::later;

pub(crate) const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
pub(crate) const SERVER: &str = "subjectAltName=IP:127.0.0.1";
pub(crate) const CLIENT: &str = "extendedKeyUsage=clientAuth";

/// A directory that starts with `ca`, `kme` and `sae`, each as `.pem` and `.key`.
pub(crate) struct Pki(TempDir);

impl Pki {
    pub(crate) fn new() -> Self {
        let pki = Self(TempDir::new().unwrap());
        pki.self_signed("ca");
        pki.issue("kme", "ca", P256, SERVER);
        pki.issue("sae", "ca", P256, CLIENT);
        pki
    }

    pub(crate) fn openssl(&self, arguments: &str) -> String {
        let mut command = Command::new("openssl");
        let output = command
            .args(arguments.split_whitespace())
            .current_dir(&self.0)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    pub(crate) fn self_signed(&self, name: &str) {
        self.openssl(&format!("req -x509 -newkey {P256} -nodes -subj /CN={name} -days 9 -keyout {name}.key -out {name}.pem"));
    }

    /// With no `extensions`, the certificate is X.509 v1.
    pub(crate) fn issue(&self, name: &str, issuer: &str, key: &str, extensions: &str) {
        let request = format!("req -new -newkey {key} -nodes -subj /CN={name} -keyout {name}.key");
        self.openssl(&format!("{request} -out {name}.csr"));
        let signer = format!("-CA {issuer}.pem -CAkey {issuer}.key -days 2 -out {name}.pem");
        if extensions.is_empty() {
            // From 3.2 on, OpenSSL makes v1 only when told to.
            match self.openssl("version").contains("OpenSSL 3.0.") {
                true => self.openssl(&format!("x509 -req -in {name}.csr {signer}")),
                false => self.openssl(&format!(
                    "req -x509v1 -config /dev/null -in {name}.csr {signer}"
                )),
            };
            assert!(
                self.openssl(&format!("x509 -text -in {name}.pem"))
                    .contains("Version: 1")
            );
        } else {
            self.write("extensions", extensions);
            self.openssl(&format!(
                "x509 -req -in {name}.csr -extfile extensions {signer}"
            ));
        }
    }

    /// Writes a list by `issuer` that revokes `names`, with a higher number than the last.
    pub(crate) fn crl(&self, file: &str, issuer: &str, names: &[&str]) {
        if !self.0.path().join("number").exists() {
            self.write("number", "01");
        }
        self.write("revoked", "");
        let own = "database=revoked\ncrlnumber=number\ndefault_md=sha256\ndefault_crl_days=1";
        self.write("crl.cnf", format!("[ca]\ndefault_ca=own\n[own]\n{own}\n"));
        let ca = format!("ca -config crl.cnf -cert {issuer}.pem -keyfile {issuer}.key");
        for name in names {
            self.openssl(&format!("{ca} -revoke {name}.pem"));
        }
        self.openssl(&format!("{ca} -gencrl -out {file}"));
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    /// The named files, one after the other.
    pub(crate) fn read(&self, names: &str) -> Vec<u8> {
        names
            .split(' ')
            .flat_map(|name| fs::read(self.0.path().join(name)).unwrap())
            .collect()
    }

    pub(crate) fn identity(
        &self,
        cert: &str,
        key: Option<&str>,
        password: Option<&str>,
    ) -> Result<Identity, Error> {
        Identity::from_bytes(
            &self.read(cert),
            key.map(|key| self.read(key)).as_deref(),
            password,
        )
    }

    pub(crate) fn credentials(&self) -> Credentials {
        Credentials {
            identity: self.identity("sae.pem", Some("sae.key"), None).unwrap(),
            trust: Trust::new(Some(&self.read("ca.pem")), None, Vec::new()).unwrap(),
        }
    }

    /// Serves bob's status with the certificate `name`, to clients of `ca` alone.
    pub(crate) fn serve(&self, name: &str, options: &str) -> Server {
        fs::create_dir_all(self.0.path().join("api/v1/keys/bob")).unwrap();
        self.write("api/v1/keys/bob/status", r#"{"stored_key_count": 7}"#);
        let arguments = format!(
            "s_server -accept 127.0.0.1:0 -WWW -Verify 5 -verify_return_error -CAfile ca.pem \
             -cert {name}.pem -key {name}.key {options}"
        );
        let mut command = Command::new("openssl");
        command.args(arguments.split_whitespace());
        let process = Process::spawn(command.current_dir(&self.0)).unwrap();
        Server {
            address: process.wait_for("ACCEPT ").unwrap(),
            _process: process,
        }
    }
}

pub(crate) struct Server {
    _process: Process,
    pub(crate) address: String,
}

impl Server {
    pub(crate) async fn visit(&self, credentials: &Credentials) -> Result<LinkInfo, Error> {
        let client = Client::new(&self.address.parse()?, credentials, None)?;
        let info = client.connect(later()).await?;
        let expected = Status {
            stored_key_count: Some(7),
            ..Status::default()
        };
        assert_eq!(client.status("bob", later()).await?, expected);
        Ok(info)
    }
}
