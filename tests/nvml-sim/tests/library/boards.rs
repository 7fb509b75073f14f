//! What is particular to some boards.

use crate::{create_node, init_nvml, wait_until};
use nvml_sim::model::Workload;
use nvml_sim::{NodeSpec, code};
use nvml_wrapper::Device;
use nvml_wrapper::enums::device::GpuLockedClocksSetting::Numeric;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::nvmlFieldValue_t;

/// nvml-wrapper always sends scope 0.
#[allow(unsafe_code)]
fn read_scoped_field(gpu: &Device, id: u32, scope: u32) -> Result<u32, u32> {
    // SAFETY: the handle is live, and the struct holds only integers.
    unsafe {
        let mut field: nvmlFieldValue_t = std::mem::zeroed();
        (field.fieldId, field.scopeId) = (id, scope);
        gpu.nvml()
            .lib()
            .nvmlDeviceGetFieldValues(gpu.handle(), 1, &mut field);
        match field.nvmlReturn {
            code::SUCCESS => Ok(field.value.uiVal),
            error => Err(error),
        }
    }
}

#[test]
fn a_gb10_has_no_limit_and_no_clock_table_but_accepts_a_lock() {
    let (_dir, sim) = create_node(NodeSpec::new("GB10", 1));
    let nvml = init_nvml(&sim).unwrap();
    let mut gpu = nvml.device_by_index(0).unwrap();
    assert!(matches!(
        gpu.power_management_limit(),
        Err(NvmlError::NotSupported)
    ));
    assert!(matches!(
        gpu.supported_memory_clocks(),
        Err(NvmlError::NotSupported)
    ));
    gpu.set_gpu_locked_clocks(Numeric {
        min_clock_mhz: 0,
        max_clock_mhz: 2000,
    })
    .unwrap();
    assert_eq!(sim.gpu(0).gpu_lock, Some((0, 2000)));
}

#[test]
fn disabling_persistence_invalidates_a_gh200_handle() {
    let (_dir, sim) = create_node(NodeSpec::new("GH200", 1));
    let nvml = init_nvml(&sim).unwrap();
    let mut gpu = nvml.device_by_index(0).unwrap();
    gpu.set_persistent(false).unwrap();
    assert!(matches!(
        gpu.total_energy_consumption(),
        Err(NvmlError::InvalidArg)
    ));
    assert!(
        nvml.device_by_index(0)
            .unwrap()
            .total_energy_consumption()
            .is_ok()
    );
}

#[test]
fn a_gh200_counter_includes_the_cpu() {
    let (_dir, sim) = create_node(NodeSpec::new("GH200", 1));
    let (nvml, initial_mj) = (init_nvml(&sim).unwrap(), sim.gpu(0).energy_mj);
    let gpu = nvml.device_by_index(0).unwrap();
    wait_until("CPU energy", || {
        gpu.total_energy_consumption().unwrap() > initial_mj
    });
    assert_eq!(sim.gpu(0).energy_mj, initial_mj);
}

#[test]
fn module_power_covers_the_cpu_and_both_gpus() {
    let (_dir, sim) = create_node(NodeSpec::mixed(&[
        "GB200", "GB200", "GB200", "GB200", "H100",
    ]));
    sim.edit_all(|gpu| gpu.idle_draw = true);
    sim.edit(1, |gpu| gpu.background_load = Some(Workload::MATMUL));
    let nvml = init_nvml(&sim).unwrap();
    let read =
        |index, id, scope| read_scoped_field(&nvml.device_by_index(index).unwrap(), id, scope);
    assert_eq!(read(0, 186, 0), Ok(170_000));
    assert_eq!(read(0, 186, 1), Ok(170_000 + 1_200_000 + 120_000));
    assert_eq!(read(2, 186, 1), Ok(2 * 170_000 + 120_000));
    assert_eq!(
        [read(0, 192, 0), read(0, 192, 1)],
        [Ok(1_200_000), Ok(2_500_000)]
    );
    assert_eq!(read(4, 186, 1), Err(code::NOT_SUPPORTED));
}
