//! Bindings for the installed `spank.h`, whose version number ties the plugin to one Slurm release.

use std::env;
use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-env-changed=SLURM_INCLUDE");
    // Slurm unloads plugins, which would leave Rust's thread-local destructors dangling.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // Loading libgcc_s, only for its unwinder, would add 0.1 ms to every sbatch.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    let include = env::var("SLURM_INCLUDE")
        .ok()
        .filter(|directory| !directory.is_empty());
    let bindings = bindgen::Builder::default()
        .header_contents("wrapper.h", "#include <slurm/spank.h>\n")
        .clang_args(include.map(|directory| format!("-I{directory}")))
        .allowlist_function("spank_(context|option_register|get_item|(get|set|unset)env)")
        .allowlist_function("spank_job_control_setenv|slurm_(error|spank_log)")
        .allowlist_var("SLURM_VERSION_NUMBER")
        .prepend_enum_name(false)
        .parse_callbacks(Box::new(
            bindgen::CargoCallbacks::new().rerun_on_header_files(false),
        ))
        .generate()
        .unwrap_or_else(|error| {
            panic!(
                "cannot read slurm/spank.h: {error}\nInstall Slurm's development files, or set \
                 SLURM_INCLUDE to the directory that holds slurm/."
            )
        });
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindings
        .write_to_file(out.join("spank.rs"))
        .expect("OUT_DIR is writable");
}
