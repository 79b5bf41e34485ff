//! Short values that tie a QKD key or a signature to one share.

use aws_lc_rs::{digest, hmac};

use crate::Group;
use crate::expansion::{Agreement, CLAIM_MAC_LEN, Claim, Grant};
use crate::trailer::{LOSS_PROOF_LEN, OFFER_MAC_LEN, TAG_LEN};

/// SHA-256 over a group's code point and the base of a client's share. It names one hello.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShareDigest(pub [u8; 32]);

impl ShareDigest {
    /// Digests the base of a client's share.
    pub fn new(group: &Group, client_base: &[u8]) -> Self {
        let mut context = digest::Context::new(&digest::SHA256);
        context.update(&group.code_point.to_be_bytes());
        context.update(client_base);
        Self(truncate(context.finish().as_ref()))
    }

    /// The server's tag, from which a client can tell that the two KMEs gave different keys.
    pub fn key_tag(&self, qkd_key: &[u8]) -> [u8; TAG_LEN] {
        self.mac(qkd_key, b"qkdkem v1 key tag")
    }

    /// The client's proof that it holds the key which it offers.
    pub fn offer_mac(&self, qkd_key: &[u8]) -> [u8; OFFER_MAC_LEN] {
        self.mac(qkd_key, b"qkdkem v1 offer")
    }

    /// The client's proof, in a later hello, that it is the one that got this handshake's key.
    pub fn loss_proof(&self, qkd_key: &[u8]) -> [u8; LOSS_PROOF_LEN] {
        self.mac(qkd_key, b"qkdkem v1 loss proof")
    }

    /// The client's proof of a claim, in a hello with this agreement. The claim's own MAC is ignored.
    pub fn claim_mac(
        &self,
        secret: &[u8],
        claim: &Claim,
        hello: &Agreement,
    ) -> [u8; CLAIM_MAC_LEN] {
        self.mac(secret, &claim.label(hello))
    }

    /// The ID of the ETSI 004 stream that this hello offers to a server, as a UUID of version 4.
    pub fn spare_stream(&self, server: &str) -> [u8; 16] {
        let message = [b"qkdkem v1 stream", &self.0[..], server.as_bytes()].concat();
        let mut id: [u8; 16] = truncate(digest::digest(&digest::SHA256, &message).as_ref());
        (id[6], id[8]) = (id[6] & 0x0f | 0x40, id[8] & 0x3f | 0x80);
        id
    }

    /// What an admission key signs: this digest, and the trailer up to its signature.
    pub fn admission_message(&self, signed_trailer: &[u8]) -> Vec<u8> {
        [b"qkdkem v1 admission", &self.0[..], signed_trailer].concat()
    }

    fn mac<const N: usize>(&self, qkd_key: &[u8], label: &[u8]) -> [u8; N] {
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, qkd_key), label);
        let key = hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref());
        truncate(hmac::sign(&key, &self.0).as_ref())
    }
}

impl Grant {
    /// The info by which this handshake's QKD input is derived. Each ID has at most 255 bytes, as in
    /// a trailer.
    pub fn input_info(
        &self,
        client: &str,
        server: &str,
        key_id: &str,
        digest: &ShareDigest,
    ) -> Vec<u8> {
        let mut info = b"input".to_vec();
        for id in [client, server, key_id] {
            info.push(id.len() as u8);
            info.extend_from_slice(id.as_bytes());
        }
        [&info[..], &digest.0, &self.encode()].concat()
    }
}

fn truncate<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|i| bytes[i])
}
