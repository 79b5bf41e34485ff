//! The network's certificate authority.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, PublicKeyData,
};

const DAY: Duration = Duration::from_secs(24 * 3600);
const LOOPBACK_NAMES: [&str; 2] = ["localhost", "127.0.0.1"];

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate with its ECDSA P-256 key.
pub(crate) struct Identity {
    pub(crate) certificate: Certificate,
    pub(crate) key: KeyPair,
}

impl Authority {
    pub(crate) fn new() -> Result<Self> {
        let mut params = params("qkdkem simulator CA", &[])?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let ca = CertifiedIssuer::self_signed(params, new_key()?);
        ca.map(Self).context("cannot make a certificate")
    }

    pub(crate) fn certificate(&self) -> &Certificate {
        self.0.as_ref()
    }

    pub(crate) fn key(&self) -> &KeyPair {
        self.0.key()
    }

    pub(crate) fn client(&self, sae_id: &str) -> Result<Identity> {
        self.issue(params(sae_id, &[])?, ExtendedKeyUsagePurpose::ClientAuth)
    }

    /// A server certificate for the loopback address.
    pub(crate) fn server(&self, name: &str) -> Result<Identity> {
        self.issue(
            params(name, &LOOPBACK_NAMES)?,
            ExtendedKeyUsagePurpose::ServerAuth,
        )
    }

    pub(crate) fn server_without_alt_names(&self, name: &str) -> Result<Identity> {
        self.issue(params(name, &[])?, ExtendedKeyUsagePurpose::ServerAuth)
    }

    fn issue(
        &self,
        mut params: CertificateParams,
        purpose: ExtendedKeyUsagePurpose,
    ) -> Result<Identity> {
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![purpose];
        params.use_authority_key_identifier_extension = true;
        let key = new_key()?;
        let certificate = params.signed_by(&key, &self.0);
        let certificate = certificate.context("cannot make a certificate")?;
        Ok(Identity { certificate, key })
    }
}

impl Identity {
    /// The public key's pin, as curl and qkdkem spell it.
    pub(crate) fn pin(&self) -> String {
        let hash = digest(&SHA256, &self.key.subject_public_key_info());
        format!("sha256//{}", STANDARD.encode(hash))
    }
}

fn new_key() -> Result<KeyPair> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).context("cannot make a key")
}

fn params(common_name: &str, alt_names: &[&str]) -> Result<CertificateParams> {
    let alt_names: Vec<_> = alt_names.iter().map(|&name| name.to_owned()).collect();
    let mut params = CertificateParams::new(alt_names)?;
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    let since_epoch = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    let now = rcgen::date_time_ymd(1970, 1, 1) + since_epoch;
    params.not_before = now - DAY;
    params.not_after = now + 365 * DAY;
    Ok(params)
}
