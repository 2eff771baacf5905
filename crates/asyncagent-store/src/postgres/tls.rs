//! `sslmode` and `sslrootcert`, with the meanings that libpq gives them.

use std::{path::PathBuf, sync::Arc};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{
        WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature,
        verify_tls13_signature_with_raw_key,
    },
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;
use x509_cert::{
    Certificate,
    der::{Decode, Encode},
};

use crate::damage::Result;

pub fn connector(
    mode: Option<&str>,
    root_file: Option<&str>,
) -> Result<(SslMode, MakeRustlsConnect)> {
    let system = root_file == Some("system");
    let mode = mode.unwrap_or(if system { "verify-full" } else { "prefer" });
    let ssl_mode = match mode {
        _ if system && mode != "verify-full" => {
            return Err("`sslrootcert=system` needs `sslmode=verify-full`".into());
        }
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => {
            return Err(
                "`sslmode` must be disable, allow, prefer, require, verify-ca or verify-full"
                    .into(),
            );
        }
    };
    let usual =
        || Some(std::env::home_dir()?.join(".postgresql/root.crt")).filter(|path| path.exists());
    let certificates =
        match root_file.map(PathBuf::from).or_else(usual).filter(|_| mode != "disable") {
            _ if system => Some(rustls_native_certs::load_native_certs().certs),
            Some(path) => {
                let read = CertificateDer::pem_file_iter(&path).and_then(Iterator::collect);
                Some(read.map_err(|error| {
                    format!("the root certificate {} can't be read: {error}", path.display())
                })?)
            }
            None if mode.starts_with("verify") => {
                return Err(
                    format!("`sslmode={mode}` needs `sslrootcert`: a file, or `system`").into()
                );
            }
            None => None,
        };
    let roots = certificates.map(|certificates| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        (roots, certificates)
    });

    let provider = aws_lc_rs::default_provider();
    let verifier = Verifier {
        roots,
        checks_name: mode == "verify-full",
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?;
    let config = builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    Ok((ssl_mode, MakeRustlsConnect::new(config)))
}

/// Checks the chain whenever there are roots, and the name only for `verify-full`.
#[derive(Debug)]
struct Verifier {
    roots: Option<(RootCertStore, Vec<CertificateDer<'static>>)>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some((roots, trusted)) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            // A self-signed certificate may be given as its own root.
            if !trusted.contains(certificate) {
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    roots,
                    intermediates,
                    now,
                    self.algorithms.all,
                )?;
            }
            if self.checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        // PostgreSQL's manual makes a version 1 certificate, from which rustls won't take the key.
        let parsed = Certificate::from_der(certificate);
        let key = parsed.and_then(|parsed| parsed.tbs_certificate.subject_public_key_info.to_der());
        let key = key.map_err(|_| Error::InvalidCertificate(CertificateError::BadEncoding))?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
