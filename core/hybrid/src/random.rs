use crate::Error;

/// A source of secret random bytes. Only tests have reason to use another than [`OsRandom`].
pub trait Random {
    /// Fills all of `bytes`.
    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Error>;
}

/// The kernel's generator. It keeps no state in the process, so forked children never repeat it.
#[derive(Clone, Copy, Debug)]
pub struct OsRandom;

impl Random for OsRandom {
    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        getrandom::fill(bytes).map_err(|_| Error::Crypto("the random number generator"))
    }
}

/// Hands out these bytes in order, for known-answer tests.
impl Random for &[u8] {
    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        let next = self.split_off(..bytes.len());
        bytes.copy_from_slice(next.ok_or(Error::Crypto("reading fixed randomness"))?);
        Ok(())
    }
}
