//! Admission: a signed hello, so that a stranger cannot spend a peer's keys.
//!
//! The signature guards the key supply and nothing else, so a classical one will do.

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, UnparsedPublicKey};
use qkdkem_hybrid::trailer::{Admission, SIGNATURE_LEN, TrailerError};
use qkdkem_hybrid::{ShareDigest, Trailer};

use crate::Hello;
use crate::replay::ReplayFilter;

/// How far a hello's time may be from the server's clock, in seconds.
pub const MAX_SKEW: u64 = 30;
/// How much older a hello may be if its signer retransmits it. strongSwan tries for this long.
const RETRANSMISSION_TIME: u64 = 165;

/// Encodes a hello with the date, in seconds since 1970, and a signature.
pub(crate) fn sign(
    key: &Ed25519KeyPair,
    mut hello: Trailer<'_>,
    digest: &ShareDigest,
    date: u64,
) -> Result<Vec<u8>, TrailerError> {
    hello.admission = Some(Admission {
        time: date,
        signature: [0; SIGNATURE_LEN],
    });
    let mut bytes = hello.encode()?;
    bytes.truncate(bytes.len() - SIGNATURE_LEN);
    bytes.extend_from_slice(key.sign(&digest.admission_message(&bytes)).as_ref());
    Ok(bytes)
}

/// Checks a hello against a peer's `keys`, remembers it in `served`, and returns the key that signed
/// it. An error continues the sentence "a hello as this peer ...".
pub(crate) fn check(
    keys: &[[u8; 32]],
    hello: Hello<'_>,
    trailer: &Trailer<'_>,
    served: &ReplayFilter,
    date: u64,
) -> Result<[u8; 32], String> {
    let Admission { time, signature } = trailer.admission.ok_or(
        "is not signed; it needs a triple hybrid such as qkd_x25519mlkem768, and an [admission] key",
    )?;
    let skew = time.abs_diff(date);
    let limit = match trailer.is_retransmitted && time < date {
        true => MAX_SKEW + RETRANSMISSION_TIME,
        false => MAX_SKEW,
    };
    if skew > limit {
        return Err(format!(
            "is {skew} s from this host's clock, and the limit is {limit}; set both clocks"
        ));
    }
    let signed = &hello.suffix[..hello.suffix.len() - SIGNATURE_LEN];
    let message = hello.digest.admission_message(signed);
    let verify = |key| UnparsedPublicKey::new(&ED25519, key).verify(&message, &signature);
    let signer = keys.iter().find(|key| verify(*key).is_ok()).ok_or(
        "is not signed by a listed key; if it is the peer's, give its new card to `qkdkem peer add`",
    )?;
    match served.insert_timed(time, &hello.digest.0) {
        true => Ok(*signer),
        false => Err("was served before; someone is replaying it, which costs no key".into()),
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::signature::KeyPair;
    use qkdkem_hybrid::Group;

    use super::*;
    use crate::shared::private_words;

    #[test]
    fn admits_a_fresh_signed_hello_once() {
        let [old, new, stranger] =
            [1, 2, 3].map(|seed| Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap());
        let keys = [&old, &new].map(|key| key.public_key().as_ref().try_into().unwrap());
        let served = ReplayFilter::new(private_words(ReplayFilter::len(64)), [7; 16]);
        let sign_as = |key, share, date, is_retransmitted| {
            let hello = Trailer {
                sender: "bob",
                is_retransmitted,
                ..Trailer::default()
            };
            let digest = ShareDigest([share; 32]);
            sign(key, hello, &digest, date).unwrap()
        };
        let sign = |key, share, date| sign_as(key, share, date, false);
        let verdict = |suffix: &[u8], share| {
            let hello = Hello {
                group: Group::named("qkd_x25519mlkem768").unwrap(),
                digest: ShareDigest([share; 32]),
                suffix,
            };
            let trailer = Trailer::decode(suffix).unwrap();
            let refusal = check(&keys, hello, &trailer, &served, 1000).err();
            refusal.unwrap_or("admitted".into())
        };

        assert_eq!(verdict(&sign(&old, 1, 970), 1), "admitted");
        assert_eq!(verdict(&sign(&new, 2, 1030), 2), "admitted");
        assert!(verdict(&sign(&old, 1, 970), 1).contains("served before"));
        assert!(verdict(&sign(&old, 3, 969), 3).contains("31 s from"));
        assert!(verdict(&sign(&old, 3, 1031), 3).contains("31 s from"));
        assert!(verdict(&sign(&stranger, 3, 1000), 3).contains("not signed by"));
        assert!(verdict(&sign(&old, 4, 1000), 3).contains("not signed by"));
        let mut renamed = sign(&old, 3, 1000);
        renamed[4] = b'r';
        assert!(verdict(&renamed, 3).contains("not signed by"));
        assert!(verdict(b"\x01\x01\x00\x03bob", 3).contains("is not signed;"));

        assert_eq!(verdict(&sign_as(&old, 5, 805, true), 5), "admitted");
        assert!(verdict(&sign_as(&old, 5, 805, true), 5).contains("served before"));
        assert!(verdict(&sign_as(&old, 6, 804, true), 6).contains("196 s from"));
        assert!(verdict(&sign_as(&old, 6, 1031, true), 6).contains("31 s from"));
        // Only the signer can give a hello the longer life.
        let mut prolonged = sign(&old, 6, 900);
        prolonged.splice(7..7, [16, 0, 0]);
        assert!(verdict(&prolonged, 6).contains("not signed by"));
    }
}
