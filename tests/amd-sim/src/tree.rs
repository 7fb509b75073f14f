//! The directories, links and constant files, as far as gpupower and ROCm's tools read them.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nvml_sim::{AmdFamily, Gpu, Sim};

use crate::attribute::{Attribute, get_family, get_unique_id};
use crate::filesystem::get_file_name;

/// Fills `class_directory`, which stands for /sys/class, with the GPUs of `sim`.
/// `attribute_directory` is where [`crate::mount_attributes`] serves them.
pub fn create_tree(sim: &Sim, class_directory: &Path, attribute_directory: &Path) {
    let mut gpus = Vec::new();
    sim.edit_all(|gpu| gpus.push(gpu.clone()));
    let create_all = || {
        // The BMC's display adapter. ROCm 5 expects the card numbers to start at 0.
        let adapter_ids = [("vendor", "0x1a03"), ("device", "0x2000")];
        write_files(&class_directory.join("drm/card0/device"), &adapter_ids)?;
        write_topology_node(class_directory, 0, 0, "cpu_cores_count 32\nsimd_count 0")?;
        for (slot, gpu) in gpus.iter().enumerate() {
            let device = create_device(sim, gpu, slot, attribute_directory)?;
            create_drm_nodes(sim, gpu, &device, class_directory)?;
            write_topology_node(
                class_directory,
                slot + 1,
                1000 + slot,
                &format_properties(gpu),
            )?;
        }
        io::Result::Ok(())
    };
    create_all().unwrap_or_else(|error| panic!("{}: {error}", class_directory.display()));
}

fn write_files(directory: &Path, files: &[(&str, &str)]) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    (files.iter()).try_for_each(|(name, text)| fs::write(directory.join(name), format!("{text}\n")))
}

fn create_link(target: &Path, link: &Path) -> io::Result<()> {
    fs::create_dir_all(link.parent().expect("a link's directory"))?;
    symlink(target, link)
}

fn create_device(
    sim: &Sim,
    gpu: &Gpu,
    slot: usize,
    attribute_directory: &Path,
) -> io::Result<PathBuf> {
    let (board, bus_id) = (gpu.board(), format!("0000:{:02x}:00.0", gpu.pci_bus));
    let device = sim.dir().join("devices/pci0000:00").join(&bus_id);
    let uevent = format!(
        "DRIVER=amdgpu\nPCI_ID=1002:{:04X}\nPCI_SLOT_NAME={bus_id}",
        board.pci_device
    );
    let device_id = format!("{:#06x}", board.pci_device);
    write_files(
        &device,
        &[
            ("vendor", "0x1002"),
            ("device", &device_id),
            ("revision", "0x00"),
            ("subsystem_vendor", "0x1002"),
            ("subsystem_device", &device_id),
            ("vbios_version", "113-SIMULATED"),
            ("product_name", &board.name),
            ("numa_node", "0"),
            ("local_cpulist", "0"),
            ("uevent", &uevent),
            ("pp_dpm_mclk", &format!("0: {}Mhz *", board.memory_mhz[0])),
        ],
    )?;
    let driver = sim.dir().join("drivers/amdgpu");
    fs::create_dir_all(&driver)?;
    symlink(driver, device.join("driver"))?;
    let hwmon = device.join(format!("hwmon/hwmon{slot}"));
    write_files(
        &hwmon,
        &[
            ("name", "amdgpu"),
            ("power1_label", "PPT"),
            ("power1_cap_min", "0"),
            ("temp2_label", "junction"),
            ("in0_label", "vddgfx"),
            ("in0_input", "800"),
        ],
    )?;
    let mut links = vec![
        (hwmon.join("power1_cap"), Attribute::Cap),
        (hwmon.join("power1_cap_default"), Attribute::DefaultCap),
        (hwmon.join("power1_cap_max"), Attribute::MaxCap),
        (hwmon.join("temp2_input"), Attribute::Temperature),
        (hwmon.join("freq1_input"), Attribute::Clock),
        (
            device.join("power_dpm_force_performance_level"),
            Attribute::Level,
        ),
        (device.join("pp_od_clk_voltage"), Attribute::Range),
        (device.join("pp_dpm_sclk"), Attribute::ClockLevels),
        (device.join("gpu_metrics"), Attribute::Metrics),
        (device.join("gpu_busy_percent"), Attribute::Utilization),
        (device.join("unique_id"), Attribute::UniqueId),
    ];
    if get_family(gpu) == AmdFamily::Mi300 {
        links.push((hwmon.join("power1_input"), Attribute::Power));
        links.push((
            device.join("current_compute_partition"),
            Attribute::Partition,
        ));
    } else {
        write_files(&hwmon, &[("temp1_label", "edge")])?;
        links.push((hwmon.join("temp1_input"), Attribute::Temperature));
        links.push((hwmon.join("power1_average"), Attribute::Power));
    }
    for (link, attribute) in links {
        symlink(
            attribute_directory.join(get_file_name(slot, attribute)),
            link,
        )?;
    }
    Ok(device)
}

/// The PCI device's two nodes, and on an MI300 those of a platform device for each further partition.
fn create_drm_nodes(
    sim: &Sim,
    gpu: &Gpu,
    pci_device: &Path,
    class_directory: &Path,
) -> io::Result<()> {
    let family = get_family(gpu);
    let (render, card) = (
        family.to_render_minor(gpu.minor),
        family.to_card_minor(gpu.minor),
    );
    for partition in 0..family.to_render_minor(1) - family.to_render_minor(0) {
        let device = match partition {
            0 => pci_device.to_owned(),
            _ => sim
                .dir()
                .join(format!("devices/platform/amdgpu_xcp_{}", card + partition)),
        };
        for name in [
            format!("renderD{}", render + partition),
            format!("card{}", card + partition),
        ] {
            let node = device.join("drm").join(&name);
            create_link(&device, &node.join("device"))?;
            create_link(&node, &class_directory.join("drm").join(name))?;
        }
    }
    Ok(())
}

fn format_properties(gpu: &Gpu) -> String {
    let board = gpu.board();
    let unique_id = u64::from_str_radix(get_unique_id(gpu), 16).expect("a unique ID");
    let properties = [
        ("cpu_cores_count", 0),
        ("simd_count", 1216),
        ("simd_per_cu", 4),
        ("array_count", 32),
        ("simd_arrays_per_engine", 1),
        ("cu_per_simd_array", 10),
        ("gfx_target_version", 90402),
        ("vendor_id", 0x1002),
        ("device_id", board.pci_device.into()),
        ("location_id", (gpu.pci_bus << 8).into()),
        ("domain", 0),
        (
            "drm_render_minor",
            get_family(gpu).to_render_minor(gpu.minor).into(),
        ),
        ("hive_id", 0),
        ("max_engine_clk_fcompute", board.max_mhz.into()),
        ("unique_id", unique_id),
    ];
    (properties.map(|(name, value)| format!("{name} {value}"))).join("\n")
}

fn write_topology_node(
    class_directory: &Path,
    number: usize,
    gpu_id: usize,
    properties: &str,
) -> io::Result<()> {
    let node = class_directory.join(format!("kfd/kfd/topology/nodes/{number}"));
    fs::create_dir_all(node.join("io_links"))?;
    // ROCm's library takes a GPU's NUMA node from its link to the CPU, and needs one.
    if number > 0 {
        let link = format!(
            "type 2\nnode_from {number}\nnode_to 0\nweight 20\nmin_bandwidth 0\nmax_bandwidth 0\nflags 1"
        );
        write_files(&node.join("io_links/0"), &[("properties", &link)])?;
    }
    let gpu_id = gpu_id.to_string();
    write_files(
        &node,
        &[
            ("gpu_id", &gpu_id),
            ("name", "ip discovery"),
            ("properties", properties),
        ],
    )
}
