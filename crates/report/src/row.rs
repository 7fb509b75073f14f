//! One row of sacct's job table.

use gpupower_accounting::{Record, is_own_text, select_record};
use gpupower_base::process::CommandError;
use gpupower_slurm::parse_tres_count;
use jiff::{SignedDuration, Timestamp};

use crate::site::Site;

/// The states of a run after which Slurm may start a new row for the job.
pub(crate) const REQUEUE_STATES: [&str; 3] = ["REQUEUED", "PREEMPTED", "NODE_FAIL"];

const FIELDS: [&str; 18] = [
    "JobID",
    "JobIDRaw",
    "DBIndex",
    "Cluster",
    "Submit",
    "Start",
    "End",
    "ElapsedRaw",
    "State",
    "User",
    "Account",
    "Partition",
    "QOS",
    "NodeList",
    "JobName",
    "AllocTRES",
    "AdminComment",
    "SystemComment",
];

#[derive(Clone, Debug, Default)]
pub struct JobRow {
    /// `123`, `123_4` or `123+1`.
    pub id: String,
    pub raw_id: u32,
    pub db_index: u64,
    pub cluster: String,
    pub submit: Timestamp,
    /// `None` for a job that was never allocated resources.
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
    /// Without the time spent suspended.
    pub elapsed: SignedDuration,
    pub state: String,
    pub user: String,
    pub account: String,
    pub partition: String,
    pub qos: String,
    pub node_list: String,
    pub name: String,
    /// `Some(0)` for a share of a GPU, and `None` without GPUs or if the site does not track them.
    pub gpu_count: Option<u32>,
    pub node_count: u32,
    /// Slurm's ConsumedEnergy.
    pub(crate) consumed_energy_j: Option<u64>,
    /// The most complete record in a field that users cannot write.
    pub record: Option<Box<Record>>,
    pub(crate) comment_use: CommentUse,
    /// Those of AdminComment and SystemComment that gpupower wrote. With `CommentRetention::Minimal`
    /// they are dropped when the record is complete.
    pub(crate) own_comments: Vec<String>,
}

/// What AdminComment and SystemComment hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CommentUse {
    /// A total, or a field that a total could be written to.
    #[default]
    Writable,
    /// Another tool's text in every field that the site lets gpupower use.
    Occupied,
    /// A node record that was never replaced by the total.
    NodeRecord,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CommentRetention {
    Minimal,
    Always,
}

/// The rows of a query that could not be parsed.
#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("{count} of sacct's rows could not be parsed, the first for job {first_job_id}")]
pub struct InvalidRows {
    pub count: u64,
    pub first_job_id: String,
}

fn count_gpus(tres: &str) -> Option<u32> {
    let (mut typed_count, mut shared_count) = (None, None);
    for item in tres.split(',') {
        let gres = item.strip_prefix("gres/");
        let Some((name, count)) = gres.and_then(|gres| gres.split_once('=')) else {
            continue;
        };
        let count: u32 = count.parse().unwrap_or(0);
        match name.split_once(':').unwrap_or((name, "")) {
            ("gpu", "") => return Some(count),
            ("gpu", _) => typed_count = Some(count.saturating_add(typed_count.unwrap_or(0))),
            ("shard" | "mps", _) => shared_count = Some(0),
            _ => {}
        }
    }
    typed_count.or(shared_count)
}

/// The outer `None` is a parse error, and the inner one a time that Slurm does not have.
fn parse_time(text: &str) -> Option<Option<Timestamp>> {
    match text {
        "Unknown" | "None" | "" => Some(None),
        _ => Timestamp::from_second(text.parse().ok()?).ok().map(Some),
    }
}

fn classify_comments(comments: [&str; 2], uses_field: [bool; 2]) -> CommentUse {
    let is_writable =
        |(text, is_used): (&str, bool)| Record::is_in(text) || is_used && text.is_empty();
    if comments
        .into_iter()
        .any(|text| is_own_text(text) && !Record::is_in(text))
    {
        CommentUse::NodeRecord
    } else if comments.into_iter().zip(uses_field).any(is_writable) {
        CommentUse::Writable
    } else {
        CommentUse::Occupied
    }
}

impl JobRow {
    fn parse(fields: &[&str], uses_field: [bool; 2], retention: CommentRetention) -> Option<Self> {
        #[rustfmt::skip]
        let &[
            id, raw_id, db_index, cluster, submit, start, end, elapsed, state, user, account,
            partition, qos, node_list, name, tres, admin_comment, system_comment,
        ] = fields else {
            return None;
        };
        let comments = [admin_comment, system_comment];
        let record = select_record(comments);
        let retains_comments = retention == CommentRetention::Always
            || !record.as_ref().is_some_and(Record::is_complete);
        let own_comments = comments
            .into_iter()
            .filter(|text| retains_comments && is_own_text(text));
        Some(Self {
            id: id.to_owned(),
            raw_id: raw_id.parse().ok()?,
            db_index: db_index.parse().ok()?,
            cluster: cluster.to_owned(),
            submit: parse_time(submit)?.unwrap_or_default(),
            start: parse_time(start)?.filter(|_| !tres.is_empty()),
            end: parse_time(end)?,
            elapsed: SignedDuration::from_secs(elapsed.parse::<u32>().ok()?.into()),
            state: state.to_owned(),
            user: user.to_owned(),
            account: account.to_owned(),
            partition: partition.to_owned(),
            qos: qos.to_owned(),
            node_list: node_list.to_owned(),
            name: name.to_owned(),
            gpu_count: count_gpus(tres),
            node_count: parse_tres_count(tres, "node").map_or(1, |count| count as u32),
            // Slurm stores "no value" as a number just under 2^64.
            consumed_energy_j: parse_tres_count(tres, "energy").filter(|&joules| joules < 1 << 63),
            record: record.map(Box::new),
            comment_use: classify_comments(comments, uses_field),
            own_comments: own_comments.map(str::to_owned).collect(),
        })
    }

    /// The ConsumedEnergy of a job that was shrunk lacks the nodes that it released.
    pub(crate) fn add_consumed_energy(&mut self) {
        if let Some(record) = self
            .record
            .as_mut()
            .filter(|record| record.nodes == self.node_count)
        {
            record.add_consumed_energy(self.consumed_energy_j);
        }
    }

    /// A resize closes the job's row and opens another.
    pub(crate) fn is_resized(&self) -> bool {
        self.state == "RESIZING"
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(self.state.as_str(), "RUNNING" | "SUSPENDED")
    }

    pub(crate) fn may_requeue(&self) -> bool {
        REQUEUE_STATES.contains(&self.state.as_str())
    }
}

/// Calls `visit` with each row that sacct's `options` select, in order of submission.
pub(crate) fn stream_rows(
    site: &Site,
    options: &[String],
    retention: CommentRetention,
    mut visit: impl FnMut(JobRow),
) -> Result<Option<InvalidRows>, CommandError> {
    let mut invalid_rows = None;
    site.slurm.stream_job_fields(options, &FIELDS, |fields| {
        match JobRow::parse(fields, site.uses_trusted_field, retention) {
            Some(row) => visit(row),
            None => {
                let first_job_id = fields[0].to_owned();
                let first = InvalidRows {
                    count: 0,
                    first_job_id,
                };
                invalid_rows.get_or_insert(first).count += 1;
            }
        }
    })?;
    Ok(invalid_rows)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ROW: &str = "7|7|9|c|10|10|70|50|COMPLETED|u|a|p|q|n[1-2]|n|node=2,gres/gpu=4||";

    #[test]
    fn gpus_are_counted_however_the_site_tracks_them() {
        assert_eq!(count_gpus("cpu=1,gres/gpu:h100=2,gres/gpu=2"), Some(2));
        assert_eq!(count_gpus("gres/gpu:a100=1,gres/gpu:h100=2"), Some(3));
        assert_eq!(count_gpus("cpu=1,gres/shard=4"), Some(0));
        assert_eq!(count_gpus("cpu=1,gres/gpumem=4,node=1"), None);
    }

    #[test]
    fn comments_are_occupied_only_if_no_usable_field_is_free() {
        let node_record = "gpupower-part/1 job=1";
        for (comments, uses_field, expected) in [
            (["JS1:x", ""], [true, true], CommentUse::Writable),
            (["JS1:x", ""], [true, false], CommentUse::Occupied),
            (["JS1:x", "bb"], [true, true], CommentUse::Occupied),
            (["", node_record], [true, true], CommentUse::NodeRecord),
        ] {
            assert_eq!(classify_comments(comments, uses_field), expected);
        }
    }

    #[test]
    fn a_time_in_another_format_is_a_parse_error() {
        let mut fields: Vec<_> = ROW.split('|').collect();
        let row = JobRow::parse(&fields, [true; 2], CommentRetention::Minimal).unwrap();
        assert_eq!((row.node_count, row.elapsed.as_secs()), (2, 50));
        fields[6] = "2027-01-01T00:00:00";
        assert!(JobRow::parse(&fields, [true; 2], CommentRetention::Minimal).is_none());
    }

    proptest! {
        #[test]
        fn user_text_never_invalidates_a_row(text in "\\PC*", index in 13..FIELDS.len()) {
            let mut fields: Vec<_> = ROW.split('|').collect();
            fields[index] = &text;
            prop_assert_eq!(JobRow::parse(&fields, [true; 2], CommentRetention::Minimal).map(|row| row.raw_id), Some(7));
        }
    }
}
