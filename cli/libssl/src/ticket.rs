//! Resuming a session in another context.

use openssl::error::ErrorStack;
use openssl::ssl::{Ssl, SslContextRef, SslRef, SslSession};

/// A client's session, encoded, so that it belongs to no context.
pub struct Ticket {
    der: Vec<u8>,
    /// Whether the server would take 0-RTT data with it.
    pub allows_early_data: bool,
}

impl Ticket {
    /// The connection's latest session.
    pub fn of(ssl: &SslRef) -> Option<Self> {
        let session = ssl.session()?;
        Some(Self {
            der: session.to_der().ok()?,
            allows_early_data: session.max_early_data() > 0,
        })
    }

    /// A connection that offers this ticket.
    pub fn resume(&self, context: &SslContextRef) -> Result<Ssl, ErrorStack> {
        let (mut ssl, session) = (Ssl::new(context)?, SslSession::from_der(&self.der)?);
        // SAFETY: a session must not be in another context's cache, and this one is newly decoded.
        unsafe { ssl.set_session(&session) }?;
        Ok(ssl)
    }
}
