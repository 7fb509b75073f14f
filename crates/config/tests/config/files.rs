//! Reading the two files: overrides, permissions and absence.

use std::fs;
use std::os::unix::fs::{chown, symlink};

use gpupower_base::trust;
use gpupower_config::Config;
use gpupower_profiles::{Catalog, CatalogError};

use crate::{Site, chmod};

#[test]
fn a_site_replaces_restricts_or_disables_a_built_in_profile() {
    let catalog = Catalog::from_text(
        "[profiles]
        max_q_training.Power-Limit = '50%'
        max-q-hpc.allow_accounts = ['physics']
        MAX-P-HPC.disabled = true
        MAX-P-Training.power_limit = 60",
    )
    .unwrap();
    let get_values = |name| {
        catalog
            .get(name)
            .unwrap()
            .get_values("NVIDIA B200")
            .to_string()
    };
    assert_eq!(get_values("MAX-Q-Training"), "power_limit=50%");
    assert_eq!(get_values("MAX-Q-HPC"), "power_limit=85%,wpps=hpc");
    assert!(catalog.get("MAX-Q-HPC").unwrap().is_restricted());
    let error = catalog.get("MAX-P-HPC").unwrap_err();
    assert!(
        matches!(error, CatalogError::UnknownProfile { .. }),
        "{error}"
    );
    // The built-in profile must not replace the site's invalid one.
    let error = catalog.get("MAX-P-Training").unwrap_err();
    assert!(
        matches!(error, CatalogError::InvalidProfile { .. }),
        "{error}"
    );
}

#[test]
fn files_that_others_could_change_are_not_read() {
    let site = Site::new("", "");
    let (dir, config) = (&site.directory, &site.path);
    let get_message = || Config::load(config).unwrap_err().message;
    chmod(config.settings(), 0o664);
    assert!(get_message().contains("chmod go-w"));
    chmod(config.settings(), 0o644);
    chmod(dir.path(), 0o777);
    assert!(get_message().contains("chmod go-w"));
    chmod(dir.path(), 0o1777);
    assert!(Config::load(config).is_ok());
    assert!(
        trust::check_path(dir.path()).is_err(),
        "a sticky directory cannot hold state"
    );
    // Only root can give a file away.
    if chown(config.settings(), Some(54321), None).is_ok() {
        assert!(get_message().contains("belongs to user 54321"));
    }
}

#[test]
fn symlinks_are_checked_through_to_their_targets() {
    let sites = [Site::new("", ""), Site::new("", "")];
    let (here, there, target) = (&sites[0].directory, &sites[1].directory, &sites[1].path);
    let (link, cycle) = (here.path().join("link"), here.path().join("cycle"));
    symlink(target.settings(), &link).unwrap();
    symlink("cycle", &cycle).unwrap();
    assert!(trust::check_path(&link).is_ok());
    chmod(there.path(), 0o777);
    assert!(trust::check_path(&link).is_err());
    assert!(
        trust::check_path(&cycle)
            .unwrap_err()
            .to_string()
            .contains("loop")
    );
}

#[test]
fn a_library_or_a_command_that_others_could_change_is_refused() {
    let programs = Site::new("", "");
    let directory = programs.directory.path();
    for (key, value, file) in [
        ("nvml_library", directory.join("nvml.so"), "nvml.so"),
        ("slurm_bin_dir", directory.to_owned(), "sacctmgr"),
    ] {
        let site = Site::new(&format!("{key} = {value:?}"), "");
        programs.write(file, "");
        assert_eq!(site.load_and_save().errors(), []);
        chmod(&directory.join(file), 0o666);
        let config = site.load_and_save();
        let error = config.errors()[0].to_string();
        assert!(
            error.contains("gpupower.toml:1:") && error.contains("chmod go-w"),
            "{error}"
        );
        assert!(config.nvml_library.is_relative() && config.slurm_bin_dir.is_none());
    }
}

#[test]
fn profiles_may_be_missing_but_a_named_config_may_not() {
    let site = Site::new("", "");
    fs::remove_file(site.path.profiles()).unwrap();
    let config = Config::load(&site.path).unwrap();
    assert!(config.catalog().get("MAX-Q-HPC").unwrap().built_in);
    fs::remove_file(site.path.settings()).unwrap();
    let error = Config::load(&site.path).unwrap_err();
    assert!(error.message.contains("No such file"), "{error}");
}

#[test]
fn loading_one_profile_gives_the_same_result_as_loading_all() {
    for profiles in [
        "[profiles.a]\npower_limit = '50%'\n[profiles.b]\n[ profiles . 'A'.models.H100 ]",
        "[profiles.b]\r\n  [profiles.\"a\"]\r\npower_limit = '50%'\r\n[profiles.a.models.H100]\r\npower_limit = '40%'",
        "\u{feff}[profiles.a]\npower_limit = '50%'\n[profiles.c]\npower_limit = 60%",
        "[profiles]\na.power_limit = '50%'\n[profiles.b]\nrequired = true",
        "[profiles.b]\ndescription = '''\n[profiles.a]\npower_limit = '1%'\n[profiles.c]\n'''",
    ] {
        let site = Site::new("", profiles);
        let describe = |config: Config| {
            let profile = config.parse_option("A").map(|selection| selection.profile);
            profile.map(|profile| profile.get_values("H100").to_string())
        };
        let expected = describe(Config::load(&site.path).unwrap());
        assert_eq!(
            describe(Config::load_for_option(&site.path, "A")),
            expected,
            "{profiles}"
        );
    }
}
