//! Certificates, which are generated for each test process, and the BMC's account.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use rcgen::{BasicConstraints, Certificate, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;

pub const USER: &str = "power";
pub const PASSWORD: &str = "simulated:PassWord";

static DEFAULT_IDENTITY: LazyLock<Identity> = LazyLock::new(|| Identity::issue("127.0.0.1"));

#[derive(Clone)]
pub struct Identity {
    /// The CA's certificate, or a self-signed one.
    pub trusted_pem: String,
    pub(crate) server_config: Arc<ServerConfig>,
}

fn build_ca_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    (parameters.distinguished_name).push(DnType::CommonName, "bmc-sim");
    parameters
}

impl Identity {
    /// For 127.0.0.1, and the same for every BMC of this process.
    pub fn get_default() -> Self {
        DEFAULT_IDENTITY.clone()
    }

    /// A certificate for `host` from a new CA.
    pub fn issue(host: &str) -> Self {
        let [ca_key, key] = [(); 2].map(|()| KeyPair::generate().unwrap());
        let ca_certificate = build_ca_parameters().self_signed(&ca_key).unwrap();
        let issuer = Issuer::new(build_ca_parameters(), ca_key);
        let parameters = CertificateParams::new([host.to_owned()]).unwrap();
        let certificate = parameters.signed_by(&key, &issuer).unwrap();
        Self::new(&ca_certificate, &certificate, &key)
    }

    /// As from the factory: it names no host, is marked as a CA and has expired.
    pub fn self_sign() -> Self {
        let (mut parameters, key) = (build_ca_parameters(), KeyPair::generate().unwrap());
        parameters.not_after = rcgen::date_time_ymd(2001, 1, 1);
        let certificate = parameters.self_signed(&key).unwrap();
        Self::new(&certificate, &certificate, &key)
    }

    fn new(trusted: &Certificate, certificate: &Certificate, key: &KeyPair) -> Self {
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        #[allow(deprecated, reason = "the client uses ring too")]
        let provider = rustls::crypto::ring::default_provider().into();
        let builder = ServerConfig::builder_with_provider(provider);
        let builder = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        let config = builder.with_single_cert(vec![certificate.der().clone()], key);
        Self {
            trusted_pem: trusted.pem(),
            server_config: Arc::new(config.unwrap()),
        }
    }
}

/// Writes `bmc.credentials` and `bmc.pem` to `directory`, and returns a `[bmc]` table for them. Its
/// address is 127.0.0.1 and `port`, in which `{node}` must appear.
pub fn write_client_files(directory: &Path, port: &str) -> String {
    let write = |name: &str, text: &str| {
        let path = directory.join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        path
    };
    let credentials = write("bmc.credentials", &format!("{USER}:{PASSWORD}\n"));
    let ca_file = write("bmc.pem", &DEFAULT_IDENTITY.trusted_pem);
    format!(
        "[bmc]\naddress = \"127.0.0.1:{port}\"\ncredentials_file = {credentials:?}\n\
         ca_file = {ca_file:?}\n"
    )
}
