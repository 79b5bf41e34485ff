//! What a client does after its protocol's opening.

pub(crate) enum Next {
    Tls,
    Plaintext,
    Leaves,
}
