//! Folds a header over two lines, which hyper refuses to write.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A header's value that [`Folding`] sends as [`FOLDED`], which has the same length.
pub(super) const TO_FOLD: &str = "qkdkem   simulator";
const FOLDED: &str = "qkdkem\r\n simulator";
/// No reply has a longer head.
const MAX_HEAD: usize = 256;

pub(super) struct Folding<S>(pub(super) S);

impl<S: AsyncWrite + Unpin> AsyncWrite for Folding<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut head = bytes.windows(TO_FOLD.len()).take(MAX_HEAD);
        let stream = Pin::new(&mut self.0);
        match head.position(|it| it == TO_FOLD.as_bytes()) {
            Some(at) => stream.poll_write(context, &[&bytes[..at], FOLDED.as_bytes()].concat()),
            None => stream.poll_write(context, bytes),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Folding<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}
