//! The strongSwan plugin in real daemons, with ESP in user space. `make test-strongswan` runs this.

mod admission;
mod failures;
mod gateway;
mod guard;
mod loading;
mod rekeys;
mod release;
mod supply;
mod tunnels;
