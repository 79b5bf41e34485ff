//! Protocols that begin in plaintext and then ask for TLS, as a client and as a server.

mod next;
mod postgres;
mod smtp;

use anyhow::Context;

pub(super) use self::next::Next;
use super::socket::Socket;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum StartTls {
    Postgres,
    Smtp,
}

impl StartTls {
    /// As a client, talks until the server awaits a hello.
    pub(super) fn ask(self, socket: &mut Socket) -> anyhow::Result<()> {
        let asked = match self {
            Self::Postgres => postgres::ask(socket),
            Self::Smtp => smtp::ask(socket),
        };
        asked.context("the server did not agree to TLS (check --starttls and the port)")
    }

    /// As a client, goes on without TLS. Returns a finding if the server allows that.
    pub(super) fn go_on_in_plaintext(self, socket: &mut Socket) -> anyhow::Result<Option<String>> {
        let (accepted, finding) = match self {
            Self::Postgres => (
                postgres::accepts_plaintext(socket)?,
                "it lets a client log in without TLS; have only hostssl lines in pg_hba.conf",
            ),
            Self::Smtp => (
                smtp::accepts_plaintext(socket)?,
                "it takes mail without TLS; make TLS mandatory on this port",
            ),
        };
        Ok(accepted.then(|| finding.to_owned()))
    }

    /// As a server that offers TLS only if `has_tls`, talks until the client has shown what it does
    /// next.
    pub(super) fn serve(self, socket: &mut Socket, has_tls: bool) -> anyhow::Result<Next> {
        match self {
            Self::Postgres => postgres::serve(socket, has_tls),
            Self::Smtp => smtp::serve(socket, has_tls),
        }
    }
}
