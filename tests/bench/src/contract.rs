//! What gpupower assumes of NVML's getters, as lines on which a real library and the simulator
//! must agree. It calls no setter.

use std::fmt::{Debug, Write};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::gpm::gpm_metrics_get;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{nvmlFieldValue_t, nvmlWorkloadPowerProfileCurrentProfiles_v1_t};

#[derive(Default)]
struct Observations(String);

impl Observations {
    fn add(&mut self, name: &str, value: impl Debug) {
        writeln!(self.0, "{name}: {value:?}").expect("writing to a string");
    }
}

/// Observes the first GPU, which must be idle.
pub fn observe_library(library: &Path) -> Result<String, NvmlError> {
    let nvml = Nvml::builder().lib_path(library.as_os_str()).init()?;
    let (gpu, mut lines) = (nvml.device_by_index(0)?, Observations::default());
    observe_identity(&gpu, &mut lines)?;
    observe_settings(&gpu, &mut lines)?;
    observe_readings(&gpu, &mut lines)?;
    observe_gpm(&gpu, &mut lines)?;
    observe_raw_calls(&gpu, &mut lines);
    observe_energy_counter(&gpu, &mut lines)?;
    Ok(lines.0)
}

fn observe_identity(gpu: &Device, lines: &mut Observations) -> Result<(), NvmlError> {
    const UNKNOWN_UUID: &str = "GPU-00000000-0000-0000-0000-000000000000";
    let nvml = gpu.nvml();
    let mask_digits = |text: String| text.replace(|c: char| c.is_ascii_hexdigit(), "x");
    lines.add("name", gpu.name()?);
    lines.add("UUID", mask_digits(gpu.uuid()?));
    lines.add("bus ID", mask_digits(gpu.pci_info()?.bus_id));
    lines.add("index out of range", nvml.device_by_index(4096).map(drop));
    lines.add("unknown UUID", nvml.device_by_uuid(UNKNOWN_UUID).map(drop));
    lines.add("index by UUID", nvml.device_by_uuid(gpu.uuid()?)?.index());
    lines.add("MIG mode", gpu.mig_mode()?.current);
    lines.add("MIG slots", gpu.mig_device_count());
    lines.add(
        "MIG handle without MIG",
        gpu.mig_device_by_index(0).map(drop),
    );
    Ok(())
}

fn observe_settings(gpu: &Device, lines: &mut Observations) -> Result<(), NvmlError> {
    let range = gpu.power_management_limit_constraints()?;
    lines.add("limit range", range.min_limit..=range.max_limit);
    lines.add("default limit", gpu.power_management_limit_default());
    lines.add("limit", gpu.power_management_limit());
    lines.add("enforced limit", gpu.enforced_power_limit());
    lines.add("persistence", gpu.is_in_persistent_mode());
    let memory_clocks = gpu.supported_memory_clocks()?;
    let clocks = gpu.supported_graphics_clocks(memory_clocks[0])?;
    lines.add("memory clocks", memory_clocks);
    lines.add("GPU clocks", (clocks.len(), clocks.first(), clocks.last()));
    lines.add(
        "GPU clocks for an unknown memory clock",
        gpu.supported_graphics_clocks(1234),
    );
    lines.add(
        "maximum clocks",
        [Clock::Graphics, Clock::Memory].map(|clock| gpu.max_clock_info(clock)),
    );
    Ok(())
}

fn observe_readings(gpu: &Device, lines: &mut Observations) -> Result<(), NvmlError> {
    lines.add(
        "temperature",
        gpu.temperature(TemperatureSensor::Gpu).map(drop),
    );
    lines.add("clock", gpu.clock_info(Clock::Graphics).map(drop));
    lines.add("event reasons", gpu.current_throttle_reasons().map(drop));
    lines.add("utilisation", gpu.utilization_rates().map(drop));
    // nvml-wrapper translates 253, the power brake, to the ID of the loaded driver.
    for id in [74, 75, 83, 186, 190, 191, 253, 9999] {
        let sample = gpu
            .field_values_for(&[FieldId(id)])
            .and_then(|mut samples| samples.remove(0)?.value);
        let value_type = sample.map(|value| format!("{value:?}")[..3].to_owned());
        lines.add(&format!("field {id}"), value_type);
    }
    Ok(())
}

fn observe_gpm(gpu: &Device, lines: &mut Observations) -> Result<(), NvmlError> {
    lines.add("GPM", gpu.gpm_support());
    let first = gpu.gpm_sample()?;
    thread::sleep(Duration::from_millis(200));
    let second = gpu.gpm_sample()?;
    let mut metrics = gpm_metrics_get(gpu.nvml(), &first, &second, &[GpmMetricId::DramBwUtil])?;
    let is_nan = metrics.remove(0).map(|metric| metric.value.is_nan());
    lines.add("DRAM bandwidth over 200 ms is NaN", is_nan);
    Ok(())
}

/// The return codes of calls that nvml-wrapper lacks.
#[allow(unsafe_code)]
fn observe_raw_calls(gpu: &Device, lines: &mut Observations) {
    let library = gpu.nvml().lib();
    // SAFETY: the handle is live, and both structs hold only integers.
    unsafe {
        let mut profiles: nvmlWorkloadPowerProfileCurrentProfiles_v1_t = std::mem::zeroed();
        profiles.version = 0x0100_0064;
        let code =
            library.nvmlDeviceWorkloadPowerProfileGetCurrentProfiles(gpu.handle(), &mut profiles);
        lines.add("return code for workload profiles", code);
        let mut field: nvmlFieldValue_t = std::mem::zeroed();
        (field.fieldId, field.scopeId) = (186, 1);
        library.nvmlDeviceGetFieldValues(gpu.handle(), 1, &mut field);
        lines.add("return code for module power", field.nvmlReturn);
    }
}

fn observe_energy_counter(gpu: &Device, lines: &mut Observations) -> Result<(), NvmlError> {
    let (start, mut readings) = (Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_secs(2) {
        readings.push(gpu.total_energy_consumption()?);
        thread::sleep(Duration::from_millis(10));
    }
    readings.dedup();
    lines.add("the counter is monotonic", readings.is_sorted());
    lines.add(
        "it updates at about 10 Hz",
        (10..=30).contains(&readings.len()),
    );
    let counted_mw = (readings[readings.len() - 1] - readings[0]) as f64 / 2.0;
    let ratio = counted_mw / f64::from(gpu.power_usage()?);
    lines.add("it counts millijoules", (0.5..2.0).contains(&ratio));
    Ok(())
}
