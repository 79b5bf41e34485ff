//! The `qkdkem` command.

fn main() {}
