//! The library against simulated BMCs on loopback.

mod faults;
mod limits;
mod security;
mod workload;

use std::fs;
use std::path::PathBuf;

use bmc_sim::{Bmc, BmcState, write_client_files};
use gpupower_base::store::Store;
use gpupower_config::Config;
use gpupower_redfish::{Action, BmcFleet, Limit, NodeReport, Origin, Selector, StateStore};
use serde_json::Value;
use tempfile::TempDir;

/// The host that runs the command.
struct Host {
    directory: TempDir,
    settings: String,
    /// Opened before its directory exists, so it has no mirror and leaves nothing in /run.
    store: Store,
}

impl Host {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let settings = write_client_files(directory.path(), "{node}");
        Self {
            store: Store::open_read_only(&directory.path().join("state")),
            directory,
            settings,
        }
    }

    fn with_keys(keys: &str) -> Self {
        let mut host = Self::new();
        host.settings += keys;
        host
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn open_fleet(&self) -> BmcFleet {
        let config = Config::from_text(&self.settings).unwrap();
        BmcFleet::with_store(&config, || Ok(self.store.clone())).unwrap()
    }

    fn perform(&self, bmc: &Bmc, action: Action) -> NodeReport {
        self.open_fleet()
            .perform_on_node(&action, &bmc.get_node_name())
    }

    fn set(&self, bmc: &Bmc, value: &str) -> NodeReport {
        self.perform(bmc, Action::Set(build_limit("site", value)))
    }

    fn clear(&self, bmc: &Bmc) -> NodeReport {
        self.perform(bmc, build_clear_action(None))
    }

    fn get_state_path(&self, bmc: &Bmc) -> PathBuf {
        self.get_path(&format!("state/bmc/{}.json", bmc.get_node_name()))
    }

    /// Does what the scheduler would once every saved time has passed.
    fn resume_later(&self, bmc: &Bmc) -> NodeReport {
        let path = self.get_state_path(bmc);
        let mut state: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        assert!(
            state["next_check"].is_string(),
            "nothing is scheduled: {state}"
        );
        for key in ["next_check", "late_write_until"] {
            state[key] = "2001-01-01T00:00:00Z".into();
        }
        fs::write(&path, state.to_string()).unwrap();
        self.perform(bmc, Action::Resume)
    }

    fn has_state(&self) -> bool {
        !StateStore::new(self.store.clone())
            .list_all_nodes()
            .is_empty()
    }
}

fn start_bmc(board: &str, gpu_count: usize) -> Bmc {
    Bmc::start(BmcState::new(board, gpu_count))
}

fn build_limit(name: &str, value: &str) -> Limit {
    Limit {
        name: name.to_owned(),
        value: Some(value.parse().unwrap()),
        ..Limit::default()
    }
}

fn build_clear_action(name: Option<&str>) -> Action {
    Action::Clear(Selector {
        name: name.map(str::to_owned),
        origins: &[Origin::Command],
    })
}

#[track_caller]
fn assert_confirmed(report: NodeReport) -> NodeReport {
    assert!(report.confirmed && !report.retrying, "{report:?}");
    report
}

#[track_caller]
fn assert_failure(report: NodeReport, expected: &str) -> NodeReport {
    let failures = report.failures.join("\n");
    assert!(
        !report.confirmed && failures.contains(expected),
        "{expected:?} expected in {report:?}"
    );
    report
}
