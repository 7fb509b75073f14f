//! The tasks of a synchronous job, which all run at the speed of the slowest.

use nvml_sim::store;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

const JOIN_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The speed that each rank could reach alone; `None` until it has started.
type Speeds = Vec<Option<f64>>;

pub struct SyncGroup {
    path: PathBuf,
    rank: usize,
}

impl SyncGroup {
    /// Waits until all `rank_count` ranks have joined.
    pub fn join(path: &Path, rank: usize, rank_count: usize) -> io::Result<Self> {
        store::create_if_absent(path, &vec![None::<f64>; rank_count])?;
        let (group, start) = (
            Self {
                path: path.into(),
                rank,
            },
            Instant::now(),
        );
        while group.publish_speed(1.0)?.contains(&None) {
            if start.elapsed() > JOIN_TIMEOUT {
                let message =
                    format!("timed out after {JOIN_TIMEOUT:?} waiting for {rank_count} tasks");
                return Err(io::Error::other(message));
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(group)
    }

    /// Publishes this rank's `speed`, and returns the lowest of all ranks.
    pub fn reduce_speed(&self, speed: f64) -> io::Result<f64> {
        Ok(self
            .publish_speed(speed)?
            .into_iter()
            .flatten()
            .fold(speed, f64::min))
    }

    fn publish_speed(&self, speed: f64) -> io::Result<Speeds> {
        store::update(&self.path, |speeds: &mut Speeds| {
            speeds[self.rank] = Some(speed);
            Ok(speeds.clone())
        })
    }
}
