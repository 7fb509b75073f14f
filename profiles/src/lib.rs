//! The profile schema and catalog, the option's value, and what a profile means on a given board.
#![forbid(unsafe_code)]

mod arbitrate;
mod board;
mod catalog;
mod config_path;
pub mod deserialize;
mod error;
mod policy;
mod profile;
mod quantity;
mod request;
mod sections;
pub mod source;
mod values;
mod wpps;

pub use arbitrate::{Resolution, find_missing_workload_profiles, resolve_profile};
pub use board::{KnownBoard, UnknownModel, matches_model};
pub use catalog::{Catalog, CatalogError};
pub use config_path::ConfigPath;
pub use error::{ConfigError, ValueError};
pub use policy::{Attribute, FilterMatch, JobAttributes, JobFilter, LookupError, ProfileSelection};
pub use profile::{Profile, ValidationError};
pub use quantity::{Clock, DurationValue, Power, Slowdown};
pub use request::{Request, RequestError};
pub use sections::SectionError;
pub use values::Values;
pub use wpps::substitute_equivalents;
