//! A key that is kept elsewhere, behind a signer that may be slow, absent or wrong.

use std::sync::{Mutex, mpsc};

use etsi_client::ErrorKind::Config;
use etsi_client::tls::{Credentials, Hash, Identity, Scheme, Signer, SignerError};
use etsi_client::v014::Kme;
use rustls::crypto::aws_lc_rs::sign::any_ecdsa_type;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use crate::mock::{Http, Mock};
use crate::pki::Pki;
use crate::{fails, later, within};

/// Signs once for each permit, and fails once there can be no more.
struct Gated {
    key: PrivateKeyDer<'static>,
    permits: Mutex<mpsc::Receiver<()>>,
}

impl Signer for Gated {
    fn sign(&self, scheme: Scheme, hash: Hash, message: &[u8]) -> Result<Vec<u8>, SignerError> {
        assert_eq!((scheme, hash), (Scheme::Ecdsa, Hash::Sha256));
        self.permits
            .lock()
            .unwrap()
            .recv()
            .map_err(|_| SignerError {
                problem: "it is unplugged".into(),
                fix: "plug it in".into(),
            })?;
        let key = any_ecdsa_type(&self.key).unwrap();
        let signer = key.choose_scheme(&[rustls::SignatureScheme::ECDSA_NISTP256_SHA256]);
        Ok(signer.unwrap().sign(message).unwrap())
    }
}

fn gated(pki: &Pki, key: &str) -> (mpsc::Sender<()>, Credentials) {
    let (permit, permits) = mpsc::channel();
    let signer = Gated {
        key: PrivateKeyDer::from_pem_slice(&pki.read(key)).unwrap(),
        permits: permits.into(),
    };
    let identity = Identity::with_signer(&pki.read("sae.pem"), Box::new(signer)).unwrap();
    (
        permit,
        Credentials {
            identity,
            ..pki.credentials()
        },
    )
}

#[tokio::test]
async fn a_signer_that_hangs_is_named_and_stalls_no_other_call() {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), Http::serve);
    let (permit, credentials) = gated(&pki, "sae.key");
    let kme = Kme::new(&[mock.address()], &credentials, None).unwrap();

    // This runtime has one thread, so it would never get further if it waited for the signer.
    let stuck = kme.draw("bob", 1, 256, within(3000)).await;
    assert!(!fails(stuck, Config, "did not sign in time").may_have_spent_keys());
    mock.kme(&pki).draw("bob", 1, 256, later()).await.unwrap();

    (0..2).for_each(|_| permit.send(()).unwrap());
    kme.draw("bob", 1, 256, later()).await.unwrap();
    assert_eq!(mock.summary(), "POST1 POST1");
}

#[tokio::test]
async fn a_signer_that_fails_or_has_another_key_is_named() {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), Http::serve);
    let (permit, credentials) = gated(&pki, "kme.key");
    let kme = Kme::new(&[mock.address()], &credentials, None).unwrap();
    (0..2).for_each(|_| permit.send(()).unwrap());
    drop(permit);
    for words in [
        "does not match the client certificate",
        "it is unplugged; plug it in",
    ] {
        fails(credentials.check(), Config, words);
        let drawn = kme.draw("bob", 1, 256, later()).await;
        assert!(!fails(drawn, Config, words).may_have_spent_keys());
    }
}
