//! The Redfish resources of the GPU tray.

use std::collections::BTreeSet;
use std::time::Instant;

use serde_json::{Value, json};

use crate::fault::{Response, build_messages};
use crate::state::{BmcState, LoggedRequest, Slot};

const PROCESSORS: &str = "/redfish/v1/Systems/HGX_Baseboard_0/Processors";
const CLEAR: &str = "EnvironmentMetrics/Actions/Oem/NvidiaEnvironmentMetrics.ClearOOBSetPoint";
const WORKLOAD_POWER: &str = "Oem/Nvidia/WorkloadPowerProfile";

/// NVML's ID, the BMC's ID and the BMC's name. From NVML's ID 15 on, the offset is not 3.
const PROFILES: [(u32, u32, &str); 17] = [
    (0, 3, "MAX_P"),
    (1, 4, "MAX_Q"),
    (4, 7, "NETWORK"),
    (5, 8, "BALANCED"),
    (6, 9, "LLM_INFERENCE"),
    (7, 10, "LLM_TRAINING"),
    (13, 16, "HPC"),
    (15, 4, "MAX_Q_1"),
    (16, 7, "NETWORK_BOUND"),
    (17, 9, "HIGH_THROUGHPUT_INFERENCE"),
    (18, 10, "MEDIUM_THROUGHPUT_INFERENCE"),
    (19, 11, "LOW_LATENCY_INFERENCE"),
    (20, 12, "TRAINING"),
    (21, 13, "INFERENCE"),
    (22, 14, "MAX_Q_2"),
    (23, 15, "MAX_Q_3"),
    (24, 17, "LOW_PRIORITY_BACKGROUND"),
];

type ServiceResult = Result<Value, Response>;

fn reject_unknown_path() -> Response {
    Response::build_error(404, "ResourceNotFound", "")
}

fn build_collection(path: &str, ids: impl Iterator<Item = String>) -> Value {
    json!({"Members": Vec::from_iter(ids.map(|id| json!({"@odata.id": format!("{path}/{id}")})))})
}

fn build_success() -> Value {
    json!({"@Message.ExtendedInfo": build_messages("Success", "")})
}

fn format_mask(ids: impl Iterator<Item = u32>) -> String {
    format!("0x{:X}", ids.fold(0_u128, |mask, id| mask | 1 << id))
}

fn get_gpu_id(index: usize, slot: &Slot) -> String {
    match slot.is_blackwell() {
        true => format!("GPU_{index}"),
        false => format!("GPU_SXM_{}", index + 1),
    }
}

pub(crate) fn handle_request(state: &mut BmcState, request: &LoggedRequest) -> ServiceResult {
    let suffix = request
        .path
        .strip_prefix(PROCESSORS)
        .ok_or_else(reject_unknown_path)?;
    let mut gpu_ids = (state.slots.iter().enumerate()).map(|(index, slot)| get_gpu_id(index, slot));
    let mut segments = suffix.splitn(3, '/').skip(1);
    let id = match segments.next() {
        None => {
            return Ok(build_collection(
                PROCESSORS,
                gpu_ids.chain(["FPGA_0".into()]),
            ));
        }
        Some("FPGA_0") => return Ok(json!({"ProcessorType": "FPGA"})),
        Some(id) => id,
    };
    let index = gpu_ids
        .position(|other| other == id)
        .ok_or_else(reject_unknown_path)?;
    state.synchronize_slot(index);
    let (slot, gpu_path) = (&mut state.slots[index], format!("{PROCESSORS}/{id}"));
    let body: Value = serde_json::from_str(&request.body).unwrap_or_default();
    let (earlier_requests, now) = (slot.requests, Instant::now());
    slot.stale_requests.take_if(|stale| stale.1 <= now);
    let result = match (request.method.as_str(), segments.next().unwrap_or_default()) {
        ("GET", "") if slot.is_blank => Ok(json!({"ProcessorType": "GPU"})),
        ("GET", "EnvironmentMetrics") if slot.is_blank => Ok(json!({"Id": "Environment Metrics"})),
        ("GET", "") => Ok(json!({"ProcessorType": "GPU", "UUID": slot.uuid, "SerialNumber": "1"})),
        ("GET", "EnvironmentMetrics") => Ok(read_metrics(slot, &gpu_path)),
        ("PATCH", "EnvironmentMetrics") => write_limit(slot, &body),
        ("POST", CLEAR) => {
            slot.requests = (None, None);
            Ok(build_success())
        }
        (method, resource) => match resource.strip_prefix(WORKLOAD_POWER) {
            Some(suffix) if slot.is_blackwell() => {
                handle_workload(slot, &gpu_path, (method, suffix), &body)
            }
            _ => Err(reject_unknown_path()),
        },
    };
    if slot.requests != earlier_requests {
        (slot.stale_requests).get_or_insert((earlier_requests, now + state.poll_delay));
        state.synchronize_slot(index);
    }
    result
}

fn read_metrics(slot: &Slot, gpu_path: &str) -> Value {
    let target = json!({"target": format!("{gpu_path}/{CLEAR}")});
    let actions = json!({"#NvidiaEnvironmentMetrics.ClearOOBSetPoint": target});
    let mut metrics = json!({
        "Id": "Environment Metrics",
        "Actions": {"Oem": {"Nvidia": actions}},
        "PowerLimitWatts": {
            "AllowableMin": slot.board.min_w,
            "AllowableMax": slot.board.max_w,
            "DefaultSetPoint": slot.board.default_w,
            "SetPoint": slot.get_enforced_w(),
        },
    });
    if slot.is_blackwell() {
        let (one_shot, persistent) = slot.stale_requests.map_or(slot.requests, |stale| stale.0);
        metrics["Actions"]["Oem"] = actions;
        metrics["Oem"]["Nvidia"] = json!({
            "RequestedOneshotPowerLimitWatts": one_shot.map(f64::from),
            "RequestedPersistentPowerLimitWatts": persistent.map(f64::from),
        });
    }
    metrics
}

fn write_limit(slot: &mut Slot, body: &Value) -> ServiceResult {
    let watts = body["PowerLimitWatts"]["SetPoint"]
        .as_u64()
        .map(|watts| watts as u32);
    let watts = watts.filter(|watts| (slot.board.min_w..=slot.board.max_w).contains(watts));
    let watts =
        watts.ok_or_else(|| Response::build_error(400, "PropertyValueIncorrect", "SetPoint"))?;
    match body["Oem"]["Nvidia"]["PowerLimitPersistency"].as_bool() {
        Some(_) if !slot.is_blackwell() => {
            return Err(Response::build_error(400, "PropertyUnknown", "Oem"));
        }
        Some(true) => slot.requests.1 = Some(watts),
        _ => slot.requests.0 = Some(watts),
    }
    Ok(build_success())
}

fn handle_workload(
    slot: &mut Slot,
    gpu_path: &str,
    (method, suffix): (&str, &str),
    body: &Value,
) -> ServiceResult {
    let board = slot.board;
    let is_offered = |row: &&(u32, u32, &str)| board.wpps.iter().any(|profile| profile.id == row.0);
    let offered = || PROFILES.iter().filter(is_offered);
    match (method, suffix) {
        ("GET", "") => {
            let requested = offered().filter(|row| slot.requested_profiles.contains(&row.1));
            let enforced = board.resolve_conflicts(&Vec::from_iter(requested.map(|row| row.0)));
            let enforced = offered().filter(|row| enforced.contains(&row.0));
            Ok(json!({
                "SupportedProfileMask": format_mask(offered().map(|row| row.1)),
                "RequestedProfileMask": format_mask(slot.requested_profiles.iter().copied()),
                "EnforcedProfileMask": format_mask(enforced.map(|row| row.1)),
            }))
        }
        ("GET", "/Profiles") => {
            let path = format!("{gpu_path}/{WORKLOAD_POWER}/Profiles");
            Ok(build_collection(
                &path,
                offered().map(|row| row.1.to_string()),
            ))
        }
        ("GET", _) => {
            let row = offered().find(|row| suffix == format!("/Profiles/{}", row.1));
            let name = row.ok_or_else(reject_unknown_path)?.2;
            Ok(json!({"Name": format!("GPU_0  Workload Power Profile {name}")}))
        }
        _ => {
            let Some(mask) = body["ProfileMask"].as_str() else {
                return Ok(build_success());
            };
            let mask = (mask.strip_prefix("0x")).and_then(|hex| u128::from_str_radix(hex, 16).ok());
            let mask =
                mask.ok_or_else(|| Response::build_error(400, "ActionParameterValueError", ""))?;
            let ids = BTreeSet::from_iter((0..128).filter(|id| mask >> id & 1 == 1));
            if !ids.is_subset(&offered().map(|row| row.1).collect()) {
                return Err(Response::build_error(500, "InternalError", ""));
            }
            slot.requested_profiles = match suffix.strip_prefix("/Actions/NvidiaWorkloadPower.") {
                Some("EnableProfiles") => &slot.requested_profiles | &ids,
                Some("DisableProfiles") => &slot.requested_profiles - &ids,
                _ => return Err(reject_unknown_path()),
            };
            Ok(build_success())
        }
    }
}
