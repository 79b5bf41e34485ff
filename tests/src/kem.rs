//! KEM calls through EVP, in a C program on any OpenSSL.

use std::path::Path;

use crate::{Host, Process};

/// A running `tests/c/kem.c`. It derefs to its [`Process`].
pub struct Kem {
    process: Process,
    calls: usize,
}

/// A call whose answer [`Kem::answer`] has yet to read.
pub struct Pending(String);

impl Kem {
    /// Starts `program`, which is `kem.c` after [`OpenSsl::compile`](crate::OpenSsl::compile), and
    /// has it load the host's `openssl.cnf` into a library context of its own.
    #[track_caller]
    pub fn start(program: &Path, host: &Host) -> Self {
        let process = Process::spawn(&mut crate::process::command(program));
        let mut kem = Self { process, calls: 0 };
        kem.load(host);
        kem
    }

    /// Loads a host's `openssl.cnf` into a new library context.
    #[track_caller]
    pub fn load(&mut self, host: &Host) {
        self.call(&format!("load {}", host.cnf().display()))
            .unwrap();
    }

    /// Makes a key pair, and returns its public key.
    #[track_caller]
    pub fn keygen(&mut self, kem: &str) -> Vec<u8> {
        self.call(&format!("keygen {kem}")).unwrap().0
    }

    /// Returns the ciphertext and the secret. An error is the reason on OpenSSL's error queue.
    #[track_caller]
    pub fn encapsulate(&mut self, kem: &str, public: &[u8]) -> Result<(Vec<u8>, Vec<u8>), String> {
        self.call(&format!("encapsulate {kem} {}", hex::encode(public)))
    }

    /// Decapsulates with the latest key pair. An error is the reason on OpenSSL's error queue.
    #[track_caller]
    pub fn decapsulate(&mut self, ciphertext: &[u8]) -> Result<Vec<u8>, String> {
        Ok(self
            .call(&format!("decapsulate {}", hex::encode(ciphertext)))?
            .0)
    }

    /// Makes one of the calls that `kem.c` lists, and waits for its answer.
    #[track_caller]
    pub fn call(&mut self, call: &str) -> Result<(Vec<u8>, Vec<u8>), String> {
        let pending = self.send(call);
        self.answer(pending)
    }

    /// Like [`call`](Self::call), but does not wait.
    pub fn send(&mut self, call: &str) -> Pending {
        self.calls += 1;
        let tag = format!("<{}> ", self.calls);
        self.process.send(&format!("{tag}{call}\n"));
        Pending(tag)
    }

    /// Waits for the answer to a call.
    #[track_caller]
    pub fn answer(&self, Pending(tag): Pending) -> Result<(Vec<u8>, Vec<u8>), String> {
        match self.process.wait_for(&tag).split_once(' ').unwrap() {
            ("error", reason) => Err(reason.to_owned()),
            (one, two) => Ok((hex::decode(one).unwrap(), hex::decode(two).unwrap())),
        }
    }

    /// Has it exit with the provider still loaded, and checks that it does so cleanly.
    #[track_caller]
    pub fn exit(mut self) {
        self.send("exit");
        self.process.wait().succeeded();
    }
}

impl std::ops::Deref for Kem {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
