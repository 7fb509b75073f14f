//! Sums over the runs that ended in a period.
//!
//! A run counts whole in the period in which it ended, so consecutive periods never share a joule
//! or lose one.

mod accounts;
mod aggregate;
mod collect;
mod grouping;
mod job_list;
mod node_totals;
mod period;
mod query;
mod timeline;
mod totals;

pub use aggregate::{Opportunity, Report, ReportNote};
pub use collect::load_report;
pub use grouping::{Group, GroupKey};
pub use job_list::{JobList, ListedJob};
pub use node_totals::{CoveredEnergy, NodeTotals};
pub use period::{Month, MonthError, Period, PeriodError};
pub use query::{JobListSize, ReportError, ReportQuery};
pub use timeline::DailyEnergy;
pub use totals::Totals;
