//! The recorded energy of real jobs, against the integral of power samples.

use std::sync::mpsc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, thread};

use gpupower_accounting::Record;
use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_POWER_INSTANT;

fn now_s() -> f64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .expect("a clock")
        .as_secs_f64()
}

fn integrate_trapezoid(samples: &[(f64, f64)]) -> f64 {
    samples
        .windows(2)
        .map(|pair| (pair[1].0 - pair[0].0) * (pair[0].1 + pair[1].1) / 2.0)
        .sum()
}

/// Each load is `KIND:SECONDS`. The site's Prolog= and Epilog= record when the hooks ran.
pub fn compare_energy(loads: &[String], run_shell: fn(&str) -> String) {
    let (sender, samples) = mpsc::channel();
    thread::spawn(move || {
        let nvml = Nvml::init().expect("NVML");
        let gpu = nvml.device_by_index(0).expect("a GPU");
        loop {
            let sample = gpu
                .field_values_for(&[FieldId(NVML_FI_DEV_POWER_INSTANT)])
                .and_then(|mut values| values.remove(0)?.value);
            let Ok(SampleValue::U32(milliwatts)) = sample else {
                panic!("no power reading")
            };
            if sender
                .send((now_s(), f64::from(milliwatts) / 1000.0))
                .is_err()
            {
                return;
            }
            thread::sleep(Duration::from_millis(2));
        }
    });
    println!("load, record J, integral J, error, error of a 30 s sampler, record");
    for load in loads {
        let job = run_shell(&format!(
            "sbatch --parsable --gres=gpu:1 -o job-%j.out --wrap './load {}'",
            load.replace(':', " ")
        ));
        let record: Record = gpupower_sandbox::wait_for("the record", 200, || {
            thread::sleep(Duration::from_millis(300));
            run_shell(&format!("sacct -X -n -P -j {job} -o admincomment"))
                .parse()
                .ok()
        });
        let read_timestamp = |script| {
            fs::read_to_string(format!("{script}-{job}"))
                .expect("the timestamp file")
                .trim()
                .parse::<f64>()
                .expect("a time")
        };
        let (start, end) = (
            read_timestamp("prolog_slurmd"),
            read_timestamp("epilog_slurmd"),
        );
        let trace: Vec<(f64, f64)> = samples
            .try_iter()
            .filter(|sample| (start..end).contains(&sample.0))
            .collect();
        let mut sparse: Vec<_> = trace
            .chunk_by(|a, b| ((a.0 - start) / 30.0) as u32 == ((b.0 - start) / 30.0) as u32)
            .map(|run| run[0])
            .collect();
        sparse.extend(trace.last());
        let (joules, integral_j) = (
            record.energy_j.expect("an energy value") as f64,
            integrate_trapezoid(&trace),
        );
        let error_percent = |estimate_j: f64| 100.0 * (estimate_j / integral_j - 1.0);
        println!(
            "{load}, {joules}, {integral_j:.0}, {:+.2}%, {:+.1}%, {record} ({:.0} Hz)",
            error_percent(joules),
            error_percent(integrate_trapezoid(&sparse)),
            trace.len() as f64 / (end - start)
        );
    }
}
