//! Admission: a host signs its hellos, so that a stranger cannot spend its QKD keys.

mod card;
mod key;
mod state;

pub use self::card::Card;
pub use self::key::{PublicKey, SigningKey};
pub use self::state::{Rules, Signed};
