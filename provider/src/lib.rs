//! An OpenSSL provider that puts QKD keys into TLS 1.3.
