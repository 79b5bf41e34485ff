//! `qkdkem wireguard` with wireguard-go, in network namespaces. `make test-wireguard` runs this.

mod closed;
mod gateway;
mod hand_over;
mod init;
mod recovery;
mod renewal;
mod strangers;
