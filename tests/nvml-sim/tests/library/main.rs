//! The built library, seen through nvml-wrapper.

mod boards;
mod driver;
mod load;

use nvml_sim::{Action, Calls, Fault, NodeSpec, Sim, code};
use nvml_wrapper::{Nvml, error::NvmlError};
use nvml_wrapper_sys::bindings::{
    nvmlWorkloadPowerProfileCurrentProfiles_v1_t as Current,
    nvmlWorkloadPowerProfileRequestedProfiles_v1_t as Requested,
};
use std::process::Command;
use std::time::{Duration, Instant};
use tempfile::TempDir;

fn create_node(spec: NodeSpec) -> (TempDir, Sim) {
    let dir = TempDir::new().unwrap();
    let sim = Sim::create(dir.path(), &spec.permissive(true));
    (dir, sim)
}

fn init_nvml(sim: &Sim) -> Result<Nvml, NvmlError> {
    Nvml::builder().lib_path(sim.library().as_os_str()).init()
}

fn wait_until(condition: &str, mut is_met: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_met() {
        assert!(
            start.elapsed().as_secs() < 30,
            "timed out waiting for {condition}"
        );
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn build_load_command(sim: &Sim, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-load"));
    command
        .env_clear()
        .env("NVML_SIM_DIR", sim.dir())
        .args(args.split(' '));
    command
}

#[test]
fn a_setter_is_checked_applied_and_logged() {
    let (_dir, sim) = create_node(
        NodeSpec::new("B200", 4)
            .minors(&[0, 3, 1, 2])
            .bmc_limit_w(600),
    );
    let nvml = init_nvml(&sim).unwrap();
    let mut gpu = nvml.device_by_index(1).unwrap();
    assert_eq!(gpu.uuid().unwrap(), sim.gpu(3).uuid);
    assert!(matches!(
        gpu.set_power_management_limit(1),
        Err(NvmlError::InvalidArg)
    ));
    gpu.set_power_management_limit(800_000).unwrap();
    assert_eq!(gpu.enforced_power_limit().unwrap(), 600_000);
    let writes: Vec<_> = sim
        .writes()
        .iter()
        .map(|w| (w.minor, w.value[0], w.result))
        .collect();
    assert_eq!(
        writes,
        [(3, 1, code::INVALID_ARGUMENT), (3, 800_000, code::SUCCESS)]
    );
}

#[test]
fn without_persistence_settings_are_lost_with_the_last_client() {
    let (_dir, sim) = create_node(NodeSpec::new("H100", 1).persistence(false));
    let (nvml, other) = (init_nvml(&sim).unwrap(), sim.attach(0));
    nvml.device_by_index(0)
        .unwrap()
        .set_power_management_limit(300_000)
        .unwrap();
    drop(nvml);
    assert_eq!(sim.gpu(0).limit_w(), 300);
    drop(other);
    assert!(sim.gpu(0).is_stock());
}

#[test]
fn injected_faults_fire_as_configured() {
    let (_dir, sim) = create_node(NodeSpec::new("H100", 1));
    sim.inject_init_fault(Action::Fail(code::DRIVER_NOT_LOADED));
    assert!(matches!(init_nvml(&sim), Err(NvmlError::DriverNotLoaded)));
    sim.clear_faults();
    sim.inject_fault(
        0,
        Fault::fail(Calls::Setters, code::UNKNOWN).skip(1).times(1),
    );
    let nvml = init_nvml(&sim).unwrap();
    let mut gpu = nvml.device_by_index(0).unwrap();
    let limits = [300, 400, 500].map(|watts| {
        let succeeded = gpu.set_power_management_limit(watts * 1000).is_ok();
        (succeeded, sim.gpu(0).limit_w())
    });
    assert_eq!(limits, [(true, 300), (false, 300), (true, 500)]);
}

#[test]
#[allow(unsafe_code)]
fn a_b200_arbitrates_profiles_and_has_a_long_clock_list() {
    let (_dir, sim) = create_node(NodeSpec::new("B200", 1));
    let nvml = init_nvml(&sim).unwrap();
    let (lib, gpu) = (nvml.lib(), nvml.device_by_index(0).unwrap());
    // SAFETY: the handle is live, and each pointer is to a whole, zeroed value of the right type.
    unsafe {
        let request = |version, bits| {
            let mut request: Requested = std::mem::zeroed();
            (request.version, request.requestedProfilesMask.mask[0]) = (version, bits);
            lib.nvmlDeviceWorkloadPowerProfileSetRequestedProfiles(gpu.handle(), &mut request)
        };
        assert_eq!(request(0, 1 << 1), code::ARGUMENT_VERSION_MISMATCH);
        assert_eq!(request(0x0100_0024, 1 << 2), code::INVALID_ARGUMENT);
        assert_eq!(request(0x0100_0024, 1 << 1), code::SUCCESS);
        assert_eq!(request(0x0100_0024, 1 << 13), code::SUCCESS);
        let mut current: Current = std::mem::zeroed();
        current.version = 0x0100_0064;
        lib.nvmlDeviceWorkloadPowerProfileGetCurrentProfiles(gpu.handle(), &mut current);
        assert_eq!(current.requestedProfilesMask.mask[0], 1 << 1 | 1 << 13);
        assert_eq!(current.enforcedProfilesMask.mask[0], 1 << 13);

        let (mut count, mut clocks) = (128, [0; 128]);
        let result = lib.nvmlDeviceGetSupportedGraphicsClocks(
            gpu.handle(),
            3996,
            &mut count,
            clocks.as_mut_ptr(),
        );
        assert_eq!((result, count), (code::INSUFFICIENT_SIZE, 247));
    }
}
