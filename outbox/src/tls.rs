//! What the adapters' TLS has in common.

use std::{path::Path, sync::Arc};

use rustls::{
    ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::{Error, settings::ensure};

/// The process's provider. Some clients look it up themselves, and panic if there is none.
pub fn provider() -> Result<Arc<CryptoProvider>, Error> {
    #[cfg(feature = "ring")]
    if CryptoProvider::get_default().is_none() {
        #[allow(
            deprecated,
            reason = "it lacks post-quantum algorithms; the feature `tls` takes any provider"
        )]
        // It fails only if another thread has just installed one.
        let _ = rustls::crypto::ring::default_provider().install_default();
    }
    CryptoProvider::get_default().cloned().ok_or_else(|| {
        let remedy = "turn on sendoff's `tls-ring` feature, or call rustls's \
                      `CryptoProvider::install_default` first";
        Error::Config(format!("TLS needs a crypto provider; {remedy}"))
    })
}

/// Starts a client's configuration, with the process's provider.
pub fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, Error> {
    ClientConfig::builder_with_provider(provider()?)
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::Config(format!("the crypto provider does not suit TLS: {error}")))
}

/// A PEM file's text.
pub fn read_pem(file: &Path) -> Result<String, Error> {
    let text = std::fs::read_to_string(file).map_err(|error| {
        Error::Config(format!("cannot read {} as a PEM file: {error}", file.display()))
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The certificates in a PEM file, of which there must be some.
pub fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let certificates: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_pem(file)?.as_bytes()).collect();
    certificates.ok().filter(|all| !all.is_empty()).ok_or_else(|| {
        Error::Config(format!("{} must hold certificates in PEM format", file.display()))
    })
}

/// The authorities in `ca_file`, or else the system's.
pub fn roots(ca_file: Option<&Path>) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    let (_, invalid) = roots.add_parsable_certificates(match ca_file {
        Some(file) => read_certificates(file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    ensure(ca_file.is_none() || invalid == 0, "the CA file holds an invalid certificate")?;
    Ok(roots)
}

/// A CA file's text, checked, for a client that builds its own configuration.
pub fn checked_ca(ca_file: Option<&Path>) -> Result<Option<String>, Error> {
    provider()?;
    ca_file.map(|file| roots(Some(file)).and_then(|_| read_pem(file))).transpose()
}
