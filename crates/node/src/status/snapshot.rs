//! Reading every GPU beside its journal entry.

use std::time::Duration;

use gpupower_base::{GpuSettings, Milliwatts, SettingKind, SettingValue};
use gpupower_control::{Observation, compute_plan, detect_drift, read_observation};
use gpupower_device::{Device, DeviceError, TelemetryFields};

use super::limits::{find_lower_window_limit, rank_limits};
use super::model::{GpuState, RequestedSettings, Snapshot, ThrottleSeconds, WorkloadProfileState};
use super::plugin::is_plugin_loaded;
use super::state::{GpuRecord, NodeState};
use crate::inventory::InventoryCache;
use crate::node::Node;
use crate::site::Site;
use crate::wake::is_agent_running;

/// A snapshot takes no lock, so a hook at work looks like drift for up to this long.
const DRIFT_RECHECK_DELAY: Duration = Duration::from_millis(200);

impl Snapshot {
    pub fn read(node: &Node) -> Self {
        let site = Site::load(&node.config, &node.store);
        let (state, state_error) = match NodeState::fetch(node) {
            Ok(state) => (state, None),
            Err(error) => (
                NodeState::default(),
                Some(format!(
                    "only root can read the journal, and the agent does not answer: {error}"
                )),
            ),
        };
        let results = node.run_on_all_gpus(|device| {
            let uuid = &device.get_ref().uuid;
            let gpu = read_gpu_state(node, &site, device, &state.get_record(uuid))?;
            if gpu.drift.is_empty() {
                return Ok(gpu);
            }
            std::thread::sleep(DRIFT_RECHECK_DELAY);
            let record = NodeState::fetch(node).unwrap_or_default().get_record(uuid);
            Ok(read_gpu_state(
                node,
                &Site::load(&node.config, &node.store),
                device,
                &record,
            )?)
        });
        let mut snapshot = Self {
            node: node.find_name(),
            mode: node.config.mode.to_string(),
            driver: node.get_session().and_then(|session| session.read_driver_version()).ok(),
            error: results.as_ref().err().map(ToString::to_string),
            config_error: node.config_error.as_ref().map(ToString::to_string),
            site_limit: None,
            site_limits: Vec::new(),
            window_limit: None,
            site_limit_error: site.error.as_ref().map(|error| format!("the site limit is unreadable, so the last one holds; set or clear it again: {error}")),
            windows: node.config.open_windows(site.now).map(|window| window.describe()).collect(),
            budget_coordinator: site.find_budget_coordinator(),
            spool_parts: state.spool_length,
            state_error,
            plugin_loaded: is_plugin_loaded(&node.store),
            agent_running: is_agent_running(&node.store),
            node_energy: state.node_energy.clone(),
            hidden_gpus: Vec::new(),
            gpus: Vec::new(),
        };
        for (index, result) in (0..).zip(results.unwrap_or_default()) {
            snapshot.gpus.push(result.unwrap_or_else(|error| GpuState {
                index,
                error: Some(error.to_string()),
                ..GpuState::default()
            }));
        }
        snapshot.apply_node_numbering(node);
        snapshot.describe_limits(&site);
        snapshot.window_limit.take_if(|_| !node.is_enforcing());
        snapshot
    }

    /// Fills in the fields that describe `site`'s limits.
    pub(crate) fn describe_limits(&mut self, site: &Site) {
        let to_board = |gpu: &GpuState| {
            let default = Milliwatts((gpu.default_limit_w? * 1000.0) as u64);
            Some((gpu.uuid.clone()?, default))
        };
        let boards: Vec<_> = self.gpus.iter().filter_map(to_board).collect();
        self.site_limits = rank_limits(site, &boards);
        self.site_limit = self.site_limits.iter().find(|limit| limit.active).cloned();
        self.window_limit = find_lower_window_limit(site, &boards).map(|limit| limit.to_string());
    }

    /// Inside a job the driver lists that job's GPUs only, numbered from 0.
    fn apply_node_numbering(&mut self, node: &Node) {
        let is_confined =
            gpupower_base::cgroup::is_in_job_cgroup() || std::env::var_os("SLURM_JOB_ID").is_some();
        let Some(mut cache) = InventoryCache::load(node)
            .filter(|cache| is_confined && cache.gpus.len() > self.gpus.len())
        else {
            return;
        };
        for gpu in &mut self.gpus {
            if let Some(position) = cache
                .gpus
                .iter()
                .position(|cached| Some(&cached.uuid) == gpu.uuid.as_ref())
            {
                gpu.index = cache.gpus.remove(position).index;
            }
        }
        self.hidden_gpus = cache.gpus;
    }
}

fn to_watts(limit: Option<Milliwatts>) -> Option<f64> {
    limit.map(Milliwatts::as_watts_f64)
}

fn read_gpu_state(
    node: &Node,
    site: &Site,
    device: &dyn Device,
    record: &GpuRecord,
) -> Result<GpuState, DeviceError> {
    let entry = &record.entry;
    let mut observation = read_observation(device, entry, true);
    observation.read_settings(device, SettingKind::REQUESTABLE);
    if let Some(error) = observation.errors.remove(&SettingKind::PowerLimit) {
        return Err(error);
    }
    let current = observation.get_settings();
    let capabilities = device.read_capabilities(&SettingKind::REQUESTABLE).ok();
    let range = capabilities
        .as_ref()
        .and_then(|capabilities| capabilities.power_range);
    let telemetry = device.read_telemetry(TelemetryFields::all());
    if let Some(error) = telemetry.error {
        return Err(error);
    }
    let info = match device.read_info() {
        Err(error) if error.is_timeout() => return Err(error),
        result => result.ok(),
    };
    let plan = compute_plan(entry, current, &site.read_policy(device).0, site.now);
    let ceiling = plan.site_ceiling.filter(|_| node.is_enforcing());
    let (baseline, known) = (
        (!entry.is_baseline_lost).then(|| entry.get_baseline_settings(current)),
        entry.get_known_settings(),
    );
    let has_workload_profiles = observation
        .values
        .contains_key(&SettingKind::WorkloadProfiles);
    let effective: GpuSettings = SettingKind::REQUESTABLE
        .into_iter()
        .filter_map(|kind| device.read_effective_setting(kind).ok()?)
        .collect();
    let [power_cap, thermal, power_brake] = telemetry
        .throttled_ns
        .map(|nanoseconds| Some(nanoseconds? as f64 / 1e9));
    let requested = entry
        .find_active_claim()
        .map(|claim| claim.target)
        .filter(|target| !target.is_empty());
    Ok(GpuState {
        index: device.get_ref().index,
        error: None,
        uuid: Some(device.get_ref().uuid.clone()),
        minor: info.as_ref().map(|info| info.minor),
        mig_instances: info.as_ref().map(|info| info.partition_count),
        name: info.map(|info| info.name),
        bus_id: telemetry.bus_id,
        persistence: device
            .read_setting(SettingKind::Persistence)
            .ok()
            .map(|mode| mode != Some(SettingValue::Persistence(false))),
        owner: record.owner.clone(),
        tuning: record.tuning,
        baseline_limit_w: to_watts(baseline.and_then(|baseline| baseline.limit)),
        baseline_wpps: baseline
            .filter(|_| has_workload_profiles)
            .map(|baseline| baseline.wpps),
        requested: requested.map(|target| RequestedSettings {
            limit_w: to_watts(target.settings.limit),
            gpu_clock_mhz: target.settings.gpu_clock,
            memory_clock_mhz: target.settings.memory_clock.map(|clock| clock.0),
            wpps: target.settings.wpps,
        }),
        site_limit_w: to_watts(ceiling),
        limit_w: to_watts(current.limit),
        enforced_limit_w: to_watts(effective.limit),
        min_limit_w: to_watts(range.map(|range| range.min)),
        default_limit_w: to_watts(range.map(|range| range.default)),
        max_limit_w: to_watts(range.map(|range| range.max)),
        gpu_clock_lock_mhz: known.gpu_clock,
        memory_clock_lock_mhz: known.memory_clock.map(|clock| clock.0),
        wpps: has_workload_profiles.then(|| WorkloadProfileState {
            supported: capabilities
                .iter()
                .flat_map(|capabilities| &capabilities.workload_profiles)
                .map(|profile| profile.id)
                .collect(),
            requested: current.wpps,
            enforced: effective.wpps,
        }),
        clock_mhz: telemetry.clock.map(|clock| clock.0),
        max_clock_mhz: capabilities
            .as_ref()
            .and_then(|capabilities| Some(capabilities.max_gpu_clock?.0)),
        memory_clocks_mhz: capabilities.map(|capabilities| {
            capabilities
                .memory_clocks
                .iter()
                .rev()
                .map(|clock| clock.0)
                .collect()
        }),
        power_w: to_watts(telemetry.power),
        energy_mj: telemetry.energy.map(|energy| energy.0),
        temperature_c: telemetry.celsius,
        throttle_reasons: telemetry
            .throttle_reasons
            .map(|reasons| reasons.list_names()),
        throttled_s: ThrottleSeconds {
            power_cap,
            thermal,
            power_brake,
        },
        drift: describe_drift(record, &observation, ceiling),
    })
}

/// What the drift detector finds, and what a repair would otherwise have to write.
fn describe_drift(
    record: &GpuRecord,
    observation: &Observation,
    ceiling: Option<Milliwatts>,
) -> Vec<String> {
    let entry = &record.entry;
    if entry.is_baseline_lost {
        return vec!["its journal is unreadable, so its baseline is unknown".to_owned()];
    }
    let mut findings: Vec<String> = detect_drift(entry, observation)
        .iter()
        .map(ToString::to_string)
        .collect();
    if let Some((limit, ceiling)) = observation
        .get_settings()
        .limit
        .zip(ceiling)
        .filter(|(limit, ceiling)| limit > ceiling)
    {
        findings.push(format!("{limit} is above the site limit of {ceiling}"));
    }
    if entry
        .settings
        .values()
        .any(|state| state.possible_values.is_empty())
    {
        findings.push("a change of its clock lock did not finish".to_owned());
    }
    if entry.is_changed() && !record.is_claimed && (ceiling.is_none() || entry.has_lock()) {
        findings.push("it has settings left over from a job or limit that has ended".to_owned());
    }
    findings
}
