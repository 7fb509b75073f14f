//! The schema of the `[bmc]` table.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use gpupower_profiles::DurationValue;
use gpupower_profiles::deserialize::{parse_option, parse_value};
use serde::Deserialize;

const NODE_PLACEHOLDER: &str = "{node}";

/// Each node in progress takes a socket, a lock and a file, of the usual 1024 file descriptors.
const DEFAULT_FANOUT: NonZeroUsize = NonZeroUsize::new(256).expect("not zero");

/// A BMC may hold one write for 60 seconds.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [bmc] table")]
pub struct BmcSettings {
    #[serde(deserialize_with = "parse_value")]
    pub address: AddressTemplate,
    #[serde(deserialize_with = "parse_value")]
    pub credentials_file: PathTemplate,
    #[serde(default, deserialize_with = "parse_option")]
    ca_file: Option<PathTemplate>,
    #[serde(default, deserialize_with = "parse_option")]
    pinned_certificate: Option<PathTemplate>,
    #[serde(default, deserialize_with = "parse_option")]
    timeout: Option<DurationValue>,
    fanout: Option<NonZeroUsize>,
    fallback: Option<bool>,
    /// No other client sets power limits through these BMCs.
    #[serde(default)]
    pub exclusive: bool,
}

/// The PEM file against which a BMC's certificate is verified.
#[derive(Clone, Copy, Debug)]
pub enum TrustSource<'a> {
    CaFile(&'a PathTemplate),
    PinnedCertificate(&'a PathTemplate),
}

/// `HOST[:PORT]`, with `{node}` in it.
#[derive(Clone, Debug)]
pub struct AddressTemplate(String);

/// An absolute path, which may have `{node}` in it.
#[derive(Clone, Debug)]
pub struct PathTemplate(String);

/// No message quotes the value, which may contain a password.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum BmcSettingsError {
    #[error("the address must contain {{node}}, as in \"{{node}}-bmc\"")]
    MissingPlaceholder,
    #[error("the address must be HOST or HOST:PORT, without a user, a path or a scheme but https")]
    InvalidAddress,
    #[error("the path must start with /")]
    RelativePath,
    #[error("[bmc] needs either ca_file or pinned_certificate, to verify each BMC's certificate")]
    AmbiguousTrust,
}

impl BmcSettings {
    pub fn get_trust_source(&self) -> Result<TrustSource<'_>, BmcSettingsError> {
        match (&self.ca_file, &self.pinned_certificate) {
            (Some(path), None) => Ok(TrustSource::CaFile(path)),
            (None, Some(path)) => Ok(TrustSource::PinnedCertificate(path)),
            _ => Err(BmcSettingsError::AmbiguousTrust),
        }
    }

    /// For all requests to one BMC together.
    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0)
    }

    pub fn fanout(&self) -> NonZeroUsize {
        self.fanout.unwrap_or(DEFAULT_FANOUT)
    }

    /// Whether a node that does not confirm an in-band limit is limited through its BMC.
    pub fn has_fallback(&self) -> bool {
        self.fallback.unwrap_or(true)
    }
}

impl AddressTemplate {
    pub fn expand(&self, node: &str) -> String {
        self.0.replace(NODE_PLACEHOLDER, node)
    }
}

impl FromStr for AddressTemplate {
    type Err = BmcSettingsError;

    fn from_str(text: &str) -> Result<Self, BmcSettingsError> {
        let text = text.trim().to_ascii_lowercase();
        let text = text.strip_prefix("https://").unwrap_or(&text);
        let template = Self(text.trim_end_matches('/').to_owned());
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-:[]".contains(c);
        if !text.contains(NODE_PLACEHOLDER) {
            Err(BmcSettingsError::MissingPlaceholder)
        } else if !template.expand("").chars().all(is_allowed) {
            Err(BmcSettingsError::InvalidAddress)
        } else {
            Ok(template)
        }
    }
}

impl PathTemplate {
    pub fn expand(&self, node: &str) -> PathBuf {
        self.0.replace(NODE_PLACEHOLDER, node).into()
    }
}

impl FromStr for PathTemplate {
    type Err = BmcSettingsError;

    fn from_str(text: &str) -> Result<Self, BmcSettingsError> {
        let path = Some(text.trim()).filter(|path| path.starts_with('/'));
        path.map(|path| Self(path.to_owned()))
            .ok_or(BmcSettingsError::RelativePath)
    }
}
