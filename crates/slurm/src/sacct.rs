//! Reading job rows from the accounting database.

use std::io::{BufRead, BufReader};
use std::ops::Range;

use gpupower_base::process::{ChildProcess, CommandError};

use crate::commands::{Release, Slurm};
use crate::comment_field::CommentField;

/// One row of the job table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    /// `123`, `123_4` or `123+1`.
    pub id: String,
    pub raw_id: u32,
    pub index: u64,
    pub cluster: String,
    /// Seconds since the epoch.
    pub submit: i64,
    pub start: Option<i64>,
    pub end: Option<i64>,
    pub state: String,
    pub uid: u32,
    pub node_list: String,
    pub tres: String,
    pub comments: [String; 3],
    /// From 23.02.
    pub extra: Option<String>,
    /// From 26.05. Unlike a job ID it selects exactly this row.
    pub sluid: Option<String>,
}

/// One run of a job. Each requeue starts a run; each resize adds a row to the run.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a>(&'a [Row]);

/// Each field, with the first release that gpupower reads it from.
const ROW_FIELDS: [(&str, Release); 16] = [
    ("JobID", Release::OLDEST),
    ("JobIDRaw", Release::OLDEST),
    ("DBIndex", Release::OLDEST),
    ("Cluster", Release::OLDEST),
    ("Submit", Release::OLDEST),
    ("Start", Release::OLDEST),
    ("End", Release::OLDEST),
    ("State", Release::OLDEST),
    ("UID", Release::OLDEST),
    ("NodeList", Release::OLDEST),
    ("AllocTRES", Release::OLDEST),
    ("AdminComment", Release::OLDEST),
    ("SystemComment", Release::OLDEST),
    ("Comment", Release::OLDEST),
    ("Extra", Release(23, 2)),
    ("SLUID", Release::WITH_SLUID),
];

/// One count from a list like `cpu=4,gres/gpu=8`.
pub fn parse_tres_count(list: &str, name: &str) -> Option<u64> {
    list.split(',')
        .find_map(|item| item.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
}

impl Row {
    /// `None` without a raw job ID and a database index.
    fn parse(fields: &[&str]) -> Option<Self> {
        let get_text = |index: usize| fields[index].to_owned();
        let sluid = fields.get(15).filter(|sluid| sluid.starts_with('s'));
        Some(Self {
            id: get_text(0),
            raw_id: fields[1].parse().ok()?,
            index: fields[2].parse().ok()?,
            cluster: get_text(3),
            submit: fields[4].parse().unwrap_or(0),
            start: fields[5].parse().ok(),
            end: fields[6].parse().ok(),
            state: get_text(7),
            uid: fields[8].parse().unwrap_or(0),
            node_list: get_text(9),
            tres: get_text(10),
            comments: [get_text(11), get_text(12), get_text(13)],
            extra: fields.get(14).map(|&text| text.to_owned()),
            sluid: sluid.map(|&text| text.to_owned()),
        })
    }

    pub fn comment(&self, field: CommentField) -> &str {
        &self.comments[field as usize]
    }

    pub fn is_resized(&self) -> bool {
        self.state == "RESIZING"
    }
}

/// Groups `rows`, which are sorted as [`Slurm::list_rows`] sorts them.
pub fn split_runs(rows: &[Row]) -> impl DoubleEndedIterator<Item = Run<'_>> {
    rows.chunk_by(|a, b| a.raw_id == b.raw_id && a.is_resized())
        .map(Run)
}

impl<'a> Run<'a> {
    pub fn rows(self) -> &'a [Row] {
        self.0
    }

    /// The row with the run's start and all of its nodes.
    pub fn first(self) -> &'a Row {
        &self.0[0]
    }

    /// The row with the run's end.
    pub fn last(self) -> &'a Row {
        &self.0[self.0.len() - 1]
    }

    pub fn end(self) -> Option<i64> {
        self.last().end.filter(|_| !self.last().is_resized())
    }

    /// Whether Slurm may be about to start a new row for this job.
    pub fn may_requeue(self) -> bool {
        matches!(
            self.last().state.as_str(),
            "REQUEUED" | "PREEMPTED" | "NODE_FAIL"
        )
    }

    pub fn gpus(self) -> Option<u32> {
        parse_tres_count(&self.first().tres, "gres/gpu").map(|count| count as u32)
    }
}

impl Slurm {
    /// Calls `on_row` with the `fields` of every allocation row that `filter` selects, earlier
    /// runs included, as sacct prints them.
    pub fn stream_job_fields(
        &self,
        filter: &[String],
        fields: &[&str],
        mut on_row: impl FnMut(&[&str]),
    ) -> Result<(), CommandError> {
        // Names and comments can hold anything, line breaks too, but not a random delimiter.
        const TERMINATOR: u8 = 0x1f;
        let tag: String = std::iter::repeat_with(fastrand::alphanumeric)
            .take(6)
            .collect();
        let delimiter = format!("{tag}{}", TERMINATOR as char);
        let mut command = self.command("sacct");
        // Without --local, `fed_display` adds the rows of a federation's other clusters.
        command.args("--allocations --duplicates --local --noheader --noconvert".split(' '));
        command
            .args(["--parsable", &format!("--delimiter={delimiter}")])
            .arg(format!("--format={}", fields.join(",")));
        let child = ChildProcess::spawn(command.args(filter), self.timeout)?;
        let mut output = BufReader::with_capacity(1 << 16, child);
        let (mut row, mut spans, mut start) = (Vec::new(), Vec::<Range<usize>>::new(), 0);
        while output
            .read_until(TERMINATOR, &mut row)
            .map_err(|error| output.get_ref().error(&error))?
            > 0
        {
            if !row.ends_with(delimiter.as_bytes()) {
                continue;
            }
            spans.push(start..row.len() - delimiter.len());
            start = row.len();
            if spans.len() == fields.len() {
                spans[0].start += usize::from(row[0] == b'\n');
                let texts: Vec<_> = spans
                    .drain(..)
                    .map(|span| String::from_utf8_lossy(&row[span]))
                    .collect();
                on_row(&texts.iter().map(AsRef::as_ref).collect::<Vec<_>>());
                row.clear();
                start = 0;
            }
        }
        output.get_mut().finish().map(drop)
    }

    /// The rows that `filter` selects, by raw ID and then oldest first, with the fields that
    /// `release` has. A row that cannot be parsed is skipped.
    pub fn list_rows(&self, filter: &[String], release: Release) -> Result<Vec<Row>, CommandError> {
        let available = ROW_FIELDS.iter().filter(|field| field.1 <= release);
        let names: Vec<&str> = available.map(|field| field.0).collect();
        let mut rows = Vec::new();
        self.stream_job_fields(filter, &names, |fields| match Row::parse(fields) {
            Some(row) => rows.push(row),
            None => log::warn!("skipping an unparsable sacct row: {:?}", &fields[..3]),
        })?;
        rows.sort_by_key(|row| (row.raw_id, row.submit, !row.is_resized(), row.index));
        Ok(rows)
    }
}
