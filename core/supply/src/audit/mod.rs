//! The audit log's format, which `docs/audit.md` specifies.

mod chain;
mod read;
mod write;

pub(crate) use self::chain::Chain;
pub use self::chain::{Hash, Process};
pub use self::read::{Event, Flaw, KeyLine, Line, Link};
pub(crate) use self::write::{Audit, Mark, unused, used};
