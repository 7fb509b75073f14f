//! The options of `gpupower report`.

use std::num::NonZeroUsize;

use clap::error::ErrorKind;
use gpupower_report::Site;
use gpupower_report::report::{GroupKey, JobListSize, Month, Period, PeriodError, ReportQuery};

use crate::output::Format;

const DEFAULT_TOP_COUNT: NonZeroUsize = NonZeroUsize::new(10).unwrap();

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum KeyArgument {
    User,
    Account,
    Partition,
    Qos,
    Profile,
    Day,
    Month,
    Job,
}

/// Sum GPU energy, cost, CO2 and savings over the jobs that ended in a period
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What to group by, with commas between several keys; job lists single jobs
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        value_delimiter = ',',
        default_value = "user",
        value_name = "KEYS"
    )]
    by: Vec<KeyArgument>,
    /// One calendar month as the period: 2026-12, or last
    #[arg(long, value_name = "MONTH", conflicts_with_all = ["starttime", "endtime"])]
    month: Option<Month>,
    /// The period's start, in any spelling of sacct's [default: the first of the month]
    #[arg(short = 'S', long, visible_alias = "start", value_name = "TIME")]
    starttime: Option<String>,
    /// The period's end, itself not included [default: now]
    #[arg(short = 'E', long, visible_alias = "end", value_name = "TIME")]
    endtime: Option<String>,
    /// Only these users' jobs
    #[arg(short, long, aliases = ["users", "uid"], value_name = "LIST", value_delimiter = ',', value_parser = parse_name)]
    user: Vec<String>,
    /// Only these accounts' jobs
    #[arg(short = 'A', long, alias = "account", value_name = "LIST", value_delimiter = ',', value_parser = parse_name)]
    accounts: Vec<String>,
    /// Only these partitions' jobs
    #[arg(short = 'r', long, alias = "partitions", value_name = "LIST", value_delimiter = ',', value_parser = parse_name)]
    partition: Vec<String>,
    /// Every user whose jobs sacct lets you see, which is the default
    #[arg(short, long, conflicts_with = "user")]
    allusers: bool,
    /// Count sub-accounts under the accounts of -A, or else under their top-level account
    #[arg(long, alias = "roll-up")]
    rollup: bool,
    /// Add the total of the previous period, which takes a second query; html always has it
    #[arg(long)]
    pub(super) previous: bool,
    /// How many jobs --by job and the page list [default: 10; all in csv and json]
    #[arg(long, value_name = "N")]
    top: Option<NonZeroUsize>,
}

const EXAMPLES: &str = "Examples:
  gpupower report
  gpupower report --by day -u $USER -S now-7days
  gpupower report --month 2026-12 --by account,qos --rollup --format csv
  gpupower report --month last --format html >energy.html

A job counts whole in the period in which it ended.

Exit status: 0 success, even with no jobs; 1 failure; 2 wrong usage.";

/// sacct takes an empty list for no filter at all, which would bill one account for everyone.
fn parse_name(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        name if name.is_empty() || name.contains(['\'', '"', '\\']) => {
            Err("expected names with commas between them")
        }
        name => Ok(name.to_owned()),
    }
}

impl KeyArgument {
    fn to_group_key(self) -> Option<GroupKey> {
        Some(match self {
            Self::User => GroupKey::User,
            Self::Account => GroupKey::Account,
            Self::Partition => GroupKey::Partition,
            Self::Qos => GroupKey::Qos,
            Self::Profile => GroupKey::Profile,
            Self::Day => GroupKey::Day,
            Self::Month => GroupKey::Month,
            Self::Job => return None,
        })
    }
}

impl Args {
    pub(super) fn lists_jobs(&self) -> bool {
        self.by.contains(&KeyArgument::Job)
    }

    pub(super) fn validate(&self, format: Format) -> Result<(), clap::Error> {
        let message = if self.lists_jobs() && self.by.len() > 1 {
            "--by job lists single jobs, so it takes no other key\n"
        } else if (1..self.by.len()).any(|index| self.by[..index].contains(&self.by[index])) {
            "--by names a key twice\n"
        } else if self.previous && format == Format::Csv {
            "csv has no total to compare with --previous; use --by month over both periods\n"
        } else {
            return Ok(());
        };
        Err(clap::Error::raw(ErrorKind::ArgumentConflict, message))
    }

    pub(super) fn build_query(
        &self,
        site: &Site,
        format: Format,
    ) -> Result<ReportQuery, PeriodError> {
        let (start, end) = (self.starttime.as_deref(), self.endtime.as_deref());
        let is_export = matches!(format, Format::Csv | Format::Json);
        Ok(ReportQuery {
            period: match self.month {
                Some(month) => Period::from_month(month)?,
                None => Period::resolve(&site.slurm, start, end)?,
            },
            users: self.user.clone(),
            accounts: self.accounts.clone(),
            partitions: self.partition.clone(),
            group_keys: self
                .by
                .iter()
                .filter_map(|key| key.to_group_key())
                .collect(),
            rolls_up_accounts: self.rollup,
            job_list_size: match self.top {
                None if is_export && self.lists_jobs() => JobListSize::All,
                count => JobListSize::Top(count.unwrap_or(DEFAULT_TOP_COUNT)),
            },
        })
    }
}
