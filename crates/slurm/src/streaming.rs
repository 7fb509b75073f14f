//! Queries whose output is too large to hold in memory.

use std::io::{BufRead, BufReader};
use std::ops::Range;

use gpupower_base::process::{ChildProcess, CommandError};

use crate::commands::Slurm;
pub use crate::sacctmgr::MIN_UNIX_TIME;
use crate::sacctmgr::parse_transaction_info;

/// Selects `Modify Job` transactions from slurmdbd's log.
pub struct TransactionFilter<'a> {
    pub cluster: &'a str,
    /// SlurmdUser, whose writes count besides root's.
    pub slurmd_user: Option<&'a str>,
    /// Seconds since the epoch.
    pub time_range: Range<i64>,
}

impl Slurm {
    /// Calls `visit` with each text that the transactions in `filter` wrote,
    /// and returns how many lines slurmdbd sent.
    pub fn stream_transactions(
        &self,
        filter: &TransactionFilter,
        mut visit: impl FnMut(&str),
    ) -> Result<usize, CommandError> {
        let mut command = self.command("sacctmgr");
        command.args(["--noheader", "--parsable2", "list", "transactions"]);
        command.args([
            "format=Cluster,Info".to_owned(),
            "Action=Modify Job".to_owned(),
            format!("Actors=root,{}", filter.slurmd_user.unwrap_or("root")),
            format!("Start=uts{}", filter.time_range.start.max(MIN_UNIX_TIME)),
            format!("End=uts{}", filter.time_range.end.max(MIN_UNIX_TIME)),
        ]);
        let child = ChildProcess::spawn(&mut command, self.timeout)?;
        let mut output = BufReader::with_capacity(1 << 16, child);
        let (mut line, mut line_count) = (Vec::new(), 0);
        while output
            .read_until(b'\n', &mut line)
            .map_err(|error| output.get_ref().error(&error))?
            > 0
        {
            line_count += 1;
            let text = str::from_utf8(&line).unwrap_or_default().trim_end();
            if let Some((cluster, info)) = text.split_once('|')
                && cluster == filter.cluster
            {
                parse_transaction_info(info).for_each(|(_, text)| visit(text));
            }
            line.clear();
        }
        output.get_mut().finish().map(|_| line_count)
    }
}
