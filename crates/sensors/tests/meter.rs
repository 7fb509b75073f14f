//! The meter on simulated sysfs trees in a temporary directory, with a simulated clock.

use std::fs;

use gpupower_base::Millijoules;
use gpupower_config::EnergySource;
use gpupower_sensors::{MeterReading, NodeMeter};

/// An AMD package's counter, which wraps after 164 s at 400 W.
const RANGE_UJ: u64 = 65_532_610_987;

struct Sysfs(tempfile::TempDir);

impl Sysfs {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write_file(&self, path: &str, value: impl ToString) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, value.to_string() + "\n").unwrap();
    }

    fn write_cray(&self, startup: u64, joules: u64) {
        self.write_file("cray/pm_counters/startup", startup);
        let energy = format!("{joules} J 1734094386309238 us");
        self.write_file("cray/pm_counters/energy", energy);
    }

    fn write_power_meter(&self, directory: &str, label: &str, watts: u64) {
        let write =
            |name, value| self.write_file(&format!("class/hwmon/{directory}/{name}"), value);
        write("name", "power_meter".to_owned());
        write("power1_oem_info", label.to_owned());
        write("power1_average", (watts * 1_000_000).to_string());
    }

    fn write_rapl_zone(&self, zone: &str, name: &str, joules: u64) {
        let write = |file, value| self.write_file(&format!("class/powercap/{zone}/{file}"), value);
        write("name", name.to_owned());
        write("max_energy_range_uj", RANGE_UJ.to_string());
        write("energy_uj", (joules * 1_000_000 % RANGE_UJ).to_string());
    }

    fn start_meter(&self) -> NodeMeter {
        NodeMeter::start(self.0.path(), &EnergySource::list_all(), 0)
    }
}

fn read_joules(meter: &NodeMeter, seconds: u64) -> [Option<u64>; 3] {
    let MeterReading { node, cpu, memory } = meter.read_energy(seconds * 1000);
    [node, cpu, memory].map(|energy| energy.map(Millijoules::joules))
}

#[test]
fn best_allowed_source_is_used() {
    use EnergySource::{Acpi, Cray, Grace, Rapl};
    let sysfs = Sysfs::new();
    sysfs.write_rapl_zone("intel-rapl:0", "package-0", 0);
    assert_eq!(sysfs.start_meter().get_source(), None);
    sysfs.write_power_meter("hwmon0", "", 900);
    assert_eq!(sysfs.start_meter().get_source(), Some(Acpi));
    sysfs.write_power_meter("hwmon1/device", "Module Power Socket 0", 500);
    assert_eq!(sysfs.start_meter().get_source(), Some(Grace));
    sysfs.write_cray(1, 0);
    assert_eq!(sysfs.start_meter().get_source(), Some(Cray));
    for (sources, expected) in [
        (&[Acpi, Cray][..], (Some(Cray), false)),
        (&[Rapl, Acpi], (Some(Acpi), true)),
        (&[], (None, false)),
    ] {
        let meter = NodeMeter::start(sysfs.0.path(), sources, 0);
        assert_eq!((meter.get_source(), meter.has_rapl()), expected);
    }
}

#[test]
fn cray_counter_that_restarts_or_stalls_gives_no_energy() {
    for (startup, joules, expected) in [
        (1, 5700, Some(700)),
        (2, 5700, None),
        (1, 5000, None),
        (1, 10, None),
    ] {
        let sysfs = Sysfs::new();
        sysfs.write_cray(1, 5000);
        let meter = sysfs.start_meter();
        sysfs.write_cray(startup, joules);
        assert_eq!(read_joules(&meter, 1), [expected, None, None]);
    }
}

#[test]
fn grace_modules_are_summed_without_their_rails() {
    let sysfs = Sysfs::new();
    for (index, rail) in ["Module", "Grace", "CPU", "SysIO"].iter().enumerate() {
        for socket in 0..2 {
            let label = format!("{rail} Power Socket {socket}");
            sysfs.write_power_meter(&format!("hwmon{socket}{index}/device"), &label, 600);
        }
    }
    let mut meter = sysfs.start_meter();
    meter.take_sample(|| 1000);
    assert_eq!(read_joules(&meter, 2)[0], Some(2400));
    let without_grace = NodeMeter::start(sysfs.0.path(), &[EnergySource::Acpi], 0);
    assert_eq!(without_grace.get_source(), None);
}

#[test]
fn several_unlabelled_meters_are_not_a_source() {
    let sysfs = Sysfs::new();
    sysfs.write_power_meter("hwmon0", "", 900);
    sysfs.write_power_meter("hwmon1", "", 900);
    assert_eq!(sysfs.start_meter().get_source(), None);
}

#[test]
fn power_samples_are_integrated_and_invalid_ones_are_skipped() {
    let sysfs = Sysfs::new();
    sysfs.write_power_meter("hwmon0", "", 1000);
    let mut meter = sysfs.start_meter();
    assert_eq!(read_joules(&meter, 1)[0], None);
    for (second, watts) in [(1, 1000), (2, 0), (3, 4_294_967), (5, 3000)] {
        sysfs.write_power_meter("hwmon0", "", watts);
        meter.take_sample(|| second * 1000);
    }
    assert_eq!(read_joules(&meter, 6)[0], Some(1000 + 4 * 2000 + 3000));
}

#[test]
fn more_than_one_percent_without_samples_gives_no_energy() {
    let sysfs = Sysfs::new();
    sysfs.write_power_meter("hwmon0", "", 1000);
    let mut meter = sysfs.start_meter();
    for second in (0..=1980).step_by(10) {
        meter.take_sample(|| second * 1000);
    }
    assert_eq!(read_joules(&meter, 2000)[0], Some(2_000_000));
    assert_eq!(read_joules(&meter, 2001)[0], None);
}

#[test]
fn rapl_counts_each_package_and_its_memory_once_across_wraps() {
    let sysfs = Sysfs::new();
    let write_counters = |seconds: u64| {
        for (zone, name, watts) in [
            ("intel-rapl:0", "package-0", 400),
            ("intel-rapl:0:0", "core", 300),
            ("intel-rapl:0:1", "dram", 30),
            ("intel-rapl:1", "package-1", 350),
            ("intel-rapl:1:0", "dram", 20),
            ("intel-rapl:2", "psys", 900),
            ("intel-rapl-mmio:0", "package-0", 400),
        ] {
            sysfs.write_rapl_zone(zone, name, 60_000 + watts * seconds);
        }
    };
    write_counters(0);
    let mut meter = sysfs.start_meter();
    for second in (60..=3600).step_by(60) {
        write_counters(second);
        meter.take_sample(|| second * 1000);
    }
    write_counters(3610);
    let expected = [None, Some(750 * 3610), Some(50 * 3610)];
    assert_eq!(read_joules(&meter, 3610), expected);

    // After 70 s without a sample a wrap may be missing, whatever follows.
    for second in [3670, 3680] {
        write_counters(second);
        meter.take_sample(|| second * 1000);
    }
    assert_eq!(read_joules(&meter, 3680), [None; 3]);
}

#[test]
fn one_unreadable_package_makes_the_cpu_energy_unknown() {
    let sysfs = Sysfs::new();
    let write_counters = |joules| {
        sysfs.write_rapl_zone("intel-rapl:0", "package-0", joules);
        sysfs.write_rapl_zone("intel-rapl:1", "package-1", joules);
    };
    write_counters(0);
    let meter = sysfs.start_meter();
    write_counters(100);
    assert_eq!(read_joules(&meter, 1), [None, Some(200), None]);
    sysfs.write_file("class/powercap/intel-rapl:1/energy_uj", "");
    assert_eq!(read_joules(&meter, 1), [None; 3]);
}
