//! The three steps of a key exchange, over a group's parts in turn.

use crate::kem::{Algorithm, Kem, PrivateKey};
use crate::{BaseSecret, Error, Group, Layout, Random, Side, Trailer};

/// A share of a valid length, in its two parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share<'a> {
    /// The KEMs' public keys or ciphertexts.
    pub base: &'a [u8],
    /// What names the QKD key.
    pub suffix: &'a [u8],
}

impl Group {
    /// Splits a share that `side` sent, checking its length and the form of its trailer.
    pub fn split<'a>(&self, side: Side, share: &'a [u8]) -> Result<Share<'a>, Error> {
        let wrong_length = || self.wrong_length(side, share.len());
        let (base, suffix) = share
            .split_at_checked(self.base_len(side))
            .ok_or_else(wrong_length)?;
        match self.layout {
            Layout::Trailer => drop(Trailer::decode(suffix)?),
            Layout::Paper if self.layout.suffix_len().contains(&suffix.len()) => {}
            Layout::Paper => return Err(wrong_length()),
        }
        Ok(Share { base, suffix })
    }

    /// Makes the client's key pair.
    pub fn generate(&'static self, random: &mut dyn Random) -> Result<KeyPair, Error> {
        let mut public = Vec::with_capacity(self.base_len(Side::Client));
        let private = self
            .parts
            .iter()
            .map(|kem| self.algorithm(kem)?.generate(random, &mut public))
            .collect::<Result<_, _>>()?;
        Ok(KeyPair {
            group: self,
            private,
            public,
        })
    }

    /// Fails if the KEMs would refuse the base that `side` sent, in a fraction of their time.
    pub fn check(&self, side: Side, base: &[u8]) -> Result<(), Error> {
        self.by_part(side, base)?
            .try_for_each(|(kem, part)| self.algorithm(kem)?.check(side, part))
    }

    /// Answers the base of a client's share with the base of the server's.
    pub fn encapsulate(
        &self,
        client_base: &[u8],
        random: &mut dyn Random,
    ) -> Result<(Vec<u8>, BaseSecret), Error> {
        let mut ciphertext = Vec::with_capacity(self.base_len(Side::Server));
        let mut secret = BaseSecret::new(self.secret_len());
        for (kem, public) in self.by_part(Side::Client, client_base)? {
            self.algorithm(kem)?
                .encapsulate(public, random, &mut ciphertext, &mut secret)?;
        }
        Ok((ciphertext, secret))
    }

    fn algorithm(&self, kem: &Kem) -> Result<&'static dyn Algorithm, Error> {
        kem.algorithm.ok_or(Error::NotBuiltIn(self.name))
    }

    /// Pairs each KEM with its piece of `base`.
    fn by_part<'a>(
        &self,
        side: Side,
        mut base: &'a [u8],
    ) -> Result<impl Iterator<Item = (&'static Kem, &'a [u8])>, Error> {
        if base.len() != self.base_len(side) {
            let (found, expected) = (base.len(), self.base_len(side));
            return Err(Error::ShareLength {
                group: self.name,
                side,
                found,
                expected,
            });
        }
        Ok(self
            .parts
            .iter()
            .map_while(move |kem| Some((kem, base.split_off(..kem.share_len(side))?))))
    }

    fn wrong_length(&self, side: Side, found: usize) -> Error {
        let group = self.name;
        let suffix = *self.layout.suffix_len().start();
        let mut revisions = self
            .parts
            .iter()
            .filter_map(|kem| kem.other_revision.as_ref());
        match revisions.find(|other| other.side == side && other.len + suffix == found) {
            Some(other) => Error::OtherRevision {
                group,
                theirs: other.theirs,
                ours: other.ours,
            },
            None => Error::ShareLength {
                group,
                side,
                found,
                expected: self.base_len(side) + suffix,
            },
        }
    }
}

/// The client's keys. The private ones are wiped on drop.
pub struct KeyPair {
    group: &'static Group,
    private: Vec<Box<dyn PrivateKey>>,
    public: Vec<u8>,
}

impl KeyPair {
    /// The base of the client's share.
    pub fn public(&self) -> &[u8] {
        &self.public
    }

    /// Recovers the secret from the base of the server's share.
    pub fn decapsulate(&self, server_base: &[u8]) -> Result<BaseSecret, Error> {
        let mut secret = BaseSecret::new(self.group.secret_len());
        let ciphertexts = self.group.by_part(Side::Server, server_base)?;
        for (key, (_, ciphertext)) in self.private.iter().zip(ciphertexts) {
            key.decapsulate(ciphertext, &mut secret)?;
        }
        Ok(secret)
    }
}
