//! Timeouts and the search for a GPU, on the in-process fake.

use std::time::{Duration, Instant};

use gpupower_base::{Milliwatts, SettingKind, SettingValue};
use gpupower_device::fake::{FakeBackend, FakeDevice, Fault};
use gpupower_device::{Device, DeviceErrorKind, TelemetryFields, Timeouts};
use insta::assert_snapshot;

const TIMEOUT: Duration = Duration::from_secs(2);
const LIMIT: SettingValue = SettingValue::PowerLimit(Milliwatts(400_000));

#[test]
fn hanging_setting_blocks_neither_other_settings_nor_telemetry() {
    let fakes = [FakeDevice::new(0)];
    fakes[0].set_fault(SettingKind::WorkloadProfiles, Some(Fault::Hang));
    let device = FakeBackend::open_session(&fakes, TIMEOUT)
        .open_device(0)
        .unwrap();
    let error = device
        .read_effective_setting(SettingKind::WorkloadProfiles)
        .unwrap_err();
    assert_snapshot!(error, @"cannot read the effective workload profile set: the driver did not answer within the deadline (2.0s for this call)");
    device.write_setting(LIMIT).unwrap();
    assert_eq!(
        device.read_effective_setting(SettingKind::PowerLimit),
        Ok(Some(LIMIT))
    );
    assert!(device.read_capabilities(&[]).is_ok());
    assert!(
        device
            .read_telemetry(TelemetryFields::ENERGY)
            .energy
            .is_some()
    );
}

#[test]
fn setting_with_an_abandoned_write_is_not_accessed_again() {
    let fakes = [FakeDevice::new(0)];
    fakes[0].set_fault(SettingKind::PowerLimit, Some(Fault::Hang));
    let device = FakeBackend::open_session(&fakes, TIMEOUT)
        .open_device(0)
        .unwrap();
    let error = device.write_setting(LIMIT).unwrap_err();
    assert!(error.is_timeout() && !error.is_rejection(), "{error}");
    fakes[0].set_fault(SettingKind::PowerLimit, None);
    assert_eq!(
        device.read_setting(SettingKind::PowerLimit),
        Err(error.clone())
    );
    assert_eq!(device.write_setting(LIMIT), Err(error));
    assert_snapshot!(fakes[0].take_writes(), @"");
}

#[test]
fn no_call_starts_after_the_deadline() {
    let session = FakeBackend::open_session(&[FakeDevice::new(0)], TIMEOUT);
    let timeouts = Timeouts {
        initialization: TIMEOUT,
        call: TIMEOUT,
        deadline: Some(Instant::now()),
    };
    let error = session.with_timeouts(timeouts).count_devices().unwrap_err();
    assert_eq!(error.kind, DeviceErrorKind::Timeout(Duration::ZERO));
    assert_eq!(session.count_devices(), Ok(1));
}

#[test]
fn search_distinguishes_renumbered_hidden_and_lost_gpus() {
    let fakes = [0, 1, 2].map(FakeDevice::new);
    let session = FakeBackend::open_session(&fakes, TIMEOUT);
    let find_gpu = |index: usize| match session.find_device(fakes[index].get_ref()) {
        Ok(device) => Ok(device.get_ref().uuid.clone()),
        Err(error) => Err(error.kind),
    };
    fakes[0].lock_state().is_hidden = true;
    assert_eq!(find_gpu(0), Err(DeviceErrorKind::Hidden));
    assert_eq!(find_gpu(2), Ok("GPU-fake-2".into()));
    fakes[1].lock_state().is_lost = true;
    assert_eq!(find_gpu(1), Err(DeviceErrorKind::Lost));
    assert_eq!(find_gpu(2), Ok("GPU-fake-2".into()));
}
