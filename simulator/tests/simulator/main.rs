//! The simulator itself, seen through clients that share no code with ours.

mod etsi004;
mod etsi014;
mod limits;
