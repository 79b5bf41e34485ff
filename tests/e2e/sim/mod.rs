//! `qkdkem sim` and `qkdkem demo`. The simulator has tests of its own.

mod command;
mod systems;
