//! The simulator itself, seen through clients that share no code with ours.

mod command;
mod etsi004;
mod etsi014;
mod limits;
mod systems;
