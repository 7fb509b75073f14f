//! What the site imposes on every GPU: limits, the budget, windows, ramps and its declared baseline.

mod allocation;
mod limits;
mod name;
mod policy;

pub use allocation::Allocation;
pub use limits::{LimitValue, SiteLimit, lock_site_limits};
pub use name::{InvalidLimitName, LimitName};
pub use policy::{Site, resolve_on_device};
