//! A connector that checks what `sslmode` asks for, as libpq does.

use std::sync::Arc;

use rustls::{
    DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use sendoff_outbox::{Error, tls};
use tokio_postgres::config::SslMode;
pub(crate) use tokio_postgres_rustls::MakeRustlsConnect as Connector;

use crate::url::{TlsOptions, Verify};

pub(crate) fn connector(_: SslMode, options: &TlsOptions) -> Result<Connector, Error> {
    let invalid =
        |error: rustls::Error| Error::Config(format!("cannot use `sslcert` and `sslkey`: {error}"));
    let verifier = Verifier {
        verify: options.verify,
        roots: match options.verify {
            Verify::Nothing => RootCertStore::empty(),
            _ => tls::roots(options.ca_file.as_deref())?,
        },
        algorithms: tls::provider()?.signature_verification_algorithms,
    };
    let config = tls::builder()?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match options.certificate.as_ref().zip(options.key.as_ref()) {
        Some((certificate, key)) => {
            let key =
                PrivateKeyDer::from_pem_slice(tls::read_pem(key)?.as_bytes()).map_err(|_| {
                    Error::Config("`sslkey` must name an unencrypted private key in PEM".to_owned())
                })?;
            config
                .with_client_auth_cert(tls::read_certificates(certificate)?, key)
                .map_err(invalid)?
        }
        None => config.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(Connector::new(config))
}

#[derive(Debug)]
struct Verifier {
    verify: Verify,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.verify != Verify::Nothing {
            let (parsed, all) = (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                all,
            )?;
            if self.verify == Verify::AuthorityAndHost {
                verify_server_name(&parsed, host)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
