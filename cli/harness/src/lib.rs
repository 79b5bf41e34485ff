//! Runs other programs with the module loaded: finds the module, writes an `openssl.cnf`, guards
//! the process and reads its audit log.
//!
//! The command, the benchmarks and the tests share this crate.

pub mod audit;
pub mod cnf;
pub mod module;
pub mod nginx;
mod process;

pub use crate::cnf::Cnf;
pub use crate::process::{Process, free_port};
