//! Jobs in order of energy. A long list is kept in a temporary file, with only its index in memory.

use std::cmp::Reverse;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};

use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;

use super::query::JobListSize;
use super::totals::Totals;

const MAX_BYTES_IN_MEMORY: usize = 8 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedJob {
    pub id: String,
    pub name: String,
    pub user: String,
    pub account: String,
    pub profile: String,
    pub totals: Totals,
}

/// Sorts by descending energy, and then in order of insertion.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct IndexEntry {
    /// One more than the joules, and 0 for unknown.
    rank: Reverse<u64>,
    offset: u64,
    length: u32,
}

pub struct JobList {
    file: BufWriter<SpooledTempFile>,
    file_length: u64,
    index: Vec<IndexEntry>,
    max_count: usize,
    /// The rank of the last listed job, once `max_count` jobs have been seen.
    cutoff_rank: Option<u64>,
}

impl JobList {
    pub(super) fn new(size: JobListSize) -> Self {
        Self {
            file: BufWriter::new(tempfile::spooled_tempfile(MAX_BYTES_IN_MEMORY)),
            file_length: 0,
            index: Vec::new(),
            max_count: match size {
                JobListSize::Top(count) => count.get(),
                JobListSize::All => usize::MAX,
            },
            cutoff_rank: None,
        }
    }

    /// Calls `build_job` only if a job of `energy_j` may end up in the list.
    pub(super) fn add(
        &mut self,
        energy_j: Option<u64>,
        build_job: impl FnOnce() -> ListedJob,
    ) -> io::Result<()> {
        let rank = energy_j.map_or(0, |joules| joules.saturating_add(1));
        if Some(rank) <= self.cutoff_rank {
            return Ok(());
        }
        let bytes = postcard::to_allocvec(&build_job()).map_err(io::Error::other)?;
        self.file.write_all(&bytes)?;
        self.index.push(IndexEntry {
            rank: Reverse(rank),
            offset: self.file_length,
            length: bytes.len() as u32,
        });
        self.file_length += bytes.len() as u64;
        if self.index.len() / 2 >= self.max_count {
            self.sort_and_truncate();
            self.cutoff_rank = self.index.last().map(|entry| entry.rank.0);
        }
        Ok(())
    }

    fn sort_and_truncate(&mut self) {
        self.index.sort_unstable();
        self.index.truncate(self.max_count);
    }

    pub fn read_jobs(&mut self) -> impl ExactSizeIterator<Item = io::Result<ListedJob>> {
        self.sort_and_truncate();
        let (file, mut bytes) = (&mut self.file, Vec::new());
        self.index.iter().map(move |entry| {
            bytes.resize(entry.length as usize, 0);
            file.seek(SeekFrom::Start(entry.offset))?;
            file.get_mut().read_exact(&mut bytes)?;
            postcard::from_bytes(&bytes).map_err(io::Error::other)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_ids(size: JobListSize, name_length: usize) -> Vec<u64> {
        let mut list = JobList::new(size);
        for id in (0..1000).map(|index| index * 7 % 1000) {
            let job = ListedJob {
                id: id.to_string(),
                name: "n".repeat(name_length),
                user: String::new(),
                account: String::new(),
                profile: String::new(),
                totals: Totals::default(),
            };
            list.add((id > 0).then_some(id), || job).unwrap();
        }
        list.read_jobs()
            .map(|job| job.unwrap().id.parse().unwrap())
            .collect()
    }

    #[test]
    fn jobs_are_listed_by_energy_in_memory_and_from_the_file() {
        let top_three = JobListSize::Top(3.try_into().unwrap());
        assert_eq!(list_ids(top_three, 1), [999, 998, 997]);
        let expected: Vec<_> = (0..1000).rev().collect();
        assert_eq!(
            list_ids(JobListSize::All, MAX_BYTES_IN_MEMORY / 500),
            expected
        );
    }
}
