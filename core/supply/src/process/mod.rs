//! What it takes to keep keys safe in someone else's process, which may fork, run us on a small
//! stack, and exit without dropping anything. Every adapter gets this through its `Endpoint`.

#![allow(unsafe_code)]

pub(crate) mod exit;
pub(crate) mod fork;
pub(crate) mod memory;
pub(crate) mod stack;
