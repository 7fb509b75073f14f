//! What the plugin adds to a submission, and to a job without GPUs.

use std::env;
use std::ffi::{CString, c_int, c_void};
use std::process::Command;
use std::time::Instant;

use gpupower_bench::{benchmark_interleaved, time_command};
use gpupower_sandbox::{Cluster, PLUGIN, write_file};
use nix::sys::resource::{UsageWho, getrusage};

pub fn benchmark_submission(cluster: &Cluster) {
    let profile = |n| {
        format!(
            "[profiles.site-{n}]\ndescription = \"Profile {n} of this site\"\npower_limit = \"{}%\"\n\
             max_gpu_clock = \"1410MHz\"\nwpps = [\"max-q\", \"llm-training\"]\n\n",
            50 + n % 50
        )
    };
    write_file(
        "/tmp/many/profiles.toml",
        &(0..200).map(profile).collect::<String>(),
        0o644,
    );
    write_file("/tmp/many/gpupower.toml", "", 0o644);
    let line = format!("required {PLUGIN}");
    for (directory, plugstack) in [
        ("off", ""),
        ("on", &line),
        ("many", &format!("{line} config=/tmp/many/gpupower.toml")),
    ] {
        write_file(format!("/tmp/{directory}/plugstack.conf"), plugstack, 0o644);
        cluster
            .run_as_root(&format!("cp /etc/slurm/slurm.conf /tmp/{directory}"))
            .assert_success();
    }
    let sbatch = |directory: &str, option: &[&str]| {
        let mut command = Command::new("sbatch");
        command.env("SLURM_CONF", format!("/tmp/{directory}/slurm.conf"));
        time_command(
            command
                .args(option)
                .args(["--hold", "--gpus=1", "--wrap=true"]),
        )
    };
    let [off, on, many] = benchmark_interleaved(
        500,
        [
            &mut || sbatch("off", &[]),
            &mut || sbatch("on", &["--power-profile=MAX-Q-Training"]),
            &mut || sbatch("many", &["--power-profile=site-150"]),
        ],
    );
    println!(
        "sbatch: {off:.2} ms without the plugin; +{:.2} ms with the option; +{:.2} ms with 200 site profiles",
        on - off,
        many - off
    );
    cluster.run_as_root("scancel -u root").assert_success();
}

pub fn benchmark_job_without_gpus() {
    let call = |symbol: &str| {
        let mut child = Command::new(env::current_exe().expect("a path"));
        let output = child
            .arg(symbol)
            .env("SLURM_JOB_ID", "7")
            .output()
            .expect("this program");
        String::from_utf8_lossy(&output.stdout)
            .trim()
            .parse::<f64>()
            .expect("milliseconds")
    };
    let [prolog, epilog] = benchmark_interleaved(
        101,
        [&mut || call("slurm_spank_job_prolog"), &mut || {
            call("slurm_spank_job_epilog")
        }],
    );
    println!(
        "a job without GPUs, loading the plugin included: prolog {prolog:.2} ms, epilog {epilog:.2} ms, no process started"
    );
}

/// Milliseconds to load the plugin and make one call, as slurmstepd does.
#[allow(unsafe_code)]
pub fn time_plugin_call(symbol: &str) -> f64 {
    let to_c_string = |text: &str| CString::new(text).expect("no NUL");
    let slurm = format!(
        "/usr/lib/{}-linux-gnu/slurm-wlm/libslurmfull.so",
        env::consts::ARCH
    );
    // SAFETY: the strings end in NUL, each result is checked, the symbol has this type, and the
    // job-script callbacks use neither the handle nor any argument.
    let elapsed = unsafe {
        assert!(
            !libc::dlopen(
                to_c_string(&slurm).as_ptr(),
                libc::RTLD_LAZY | libc::RTLD_GLOBAL
            )
            .is_null()
        );
        let start = Instant::now();
        let plugin = libc::dlopen(to_c_string(PLUGIN).as_ptr(), libc::RTLD_LAZY);
        assert!(!plugin.is_null());
        let call: Option<unsafe extern "C" fn(*mut c_void, c_int, *mut c_void) -> c_int> =
            std::mem::transmute(libc::dlsym(plugin, to_c_string(symbol).as_ptr()));
        assert_eq!(
            call.expect("the symbol")(std::ptr::null_mut(), 0, std::ptr::null_mut()),
            0
        );
        start.elapsed()
    };
    assert_eq!(
        getrusage(UsageWho::RUSAGE_CHILDREN)
            .expect("usage")
            .max_rss(),
        0,
        "a process was started"
    );
    elapsed.as_secs_f64() * 1000.0
}
