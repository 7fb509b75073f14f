//! Resolution of profiles for boards.

use gpupower_base::{BasisPoints, Capabilities, Megahertz, Milliwatts, WorkloadProfileInfo};
use gpupower_profiles::{Catalog, KnownBoard, Request, Resolution, resolve_profile};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn resolve_option(board: &Capabilities, toml: &str, option: &str) -> Resolution {
    let request: Request = option.parse().unwrap();
    let profile = Catalog::from_text(toml)
        .unwrap()
        .get(&request.name)
        .unwrap();
    resolve_profile(&profile, &request.values, board)
}

fn get_board(name: &str) -> Capabilities {
    KnownBoard::find(name).unwrap().get_capabilities()
}

/// `keys` is the body of profile p.
#[track_caller]
fn assert_resolves(board: &str, keys: &str, values: &str, target: &str, note: &str) {
    let resolution = resolve_option(
        &get_board(board),
        &format!("[profiles.p]\n{keys}"),
        &format!("p,{values}"),
    );
    assert_eq!(resolution.target.to_string(), target);
    let notes = resolution.notes.join("; ");
    assert!(
        notes.contains(note) && notes.is_empty() == note.is_empty(),
        "{notes}"
    );
}

/// The cap in watts, `<` and the clock ceiling, then `w` and the WPPS IDs.
fn abbreviate(resolution: &Resolution) -> String {
    let target = resolution.target;
    let limit = target
        .settings
        .limit
        .map(|limit| (limit.0 / 1000).to_string());
    let clock = target
        .settings
        .gpu_clock
        .map(|range| format!("<{}", range.max.0));
    let wpps = target.settings.wpps.ids().map(|id| format!("w{id}"));
    limit.into_iter().chain(clock).chain(wpps).collect()
}

#[test]
fn every_shipped_profile_on_every_known_board() {
    let max_q = [
        ("V100-SXM2-16GB", "255 <1215 255 255 240"),
        ("T4", "60 <1260 60 60 60"),
        ("A100-SXM4-80GB", "<1290 280 <1290 <1290 <1290"),
        ("A100-SXM4-40GB", "<1290 280 <1290 <1290 <1290"),
        ("A100 80GB PCIe", "<1290 210 <1290 <1290 <1290"),
        ("L40S", "298 <2010 298 298 280"),
        ("H100 80GB HBM3", "595 <1590 595 595 490"),
        ("H100 PCIe", "298 <1590 298 298 245"),
        ("H100 NVL", "264 <1590 264 264 217"),
        ("H200", "595 <1590 595 595 560"),
        ("GH200", "765 <1590 765 765 720"),
        ("B200", "w1w7 w1w6 850w13 850w13 800w13"),
        ("GB200", "w1w7 w1w6 1020w13 1020w13 960w13"),
        ("B300 SXM6 AC", "w1w7 w1w6 935w13 935w13 880w13"),
        ("GB300", "w1w7 w1w6 1190w13 1190w13 1120w13"),
        ("MI210", "270 <1530 270 270 270"),
        ("MI250X", "504 <1530 504 504 504"),
        ("MI300A", "<1890 <1890 <1890 <1890 <1890"),
        ("MI300X", "675 <1890 675 675 675"),
        ("MI325X", "900 <1890 900 900 900"),
        ("MI355X", "1260 <2160 1260 1260 1260"),
    ];
    assert_eq!(
        KnownBoard::ALL.map(|board| board.name),
        max_q.map(|row| row.0)
    );
    assert_eq!(Catalog::from_text("").unwrap().profiles().count(), 11);
    for (board, (name, expected)) in KnownBoard::ALL
        .map(|board| board.get_capabilities())
        .iter()
        .zip(max_q)
    {
        let row = |goal| {
            ["Training", "Inference", "HPC", "HPC-Compute", "HPC-Memory"].map(|work| {
                let resolution = resolve_option(board, "", &format!("{goal}-{work}"));
                assert!(
                    !resolution.is_unsupported && !resolution.target.may_raise,
                    "{name} {work}"
                );
                // An idle GPU must still be able to clock down.
                let lowest = board.gpu_clocks[0];
                assert!(
                    resolution
                        .target
                        .settings
                        .gpu_clock
                        .is_none_or(|range| range.min == lowest)
                );
                abbreviate(&resolution)
            })
        };
        assert_eq!(row("MAX-Q").join(" "), expected, "{name}");
        let max_p = if expected.contains('w') {
            "w0w7 w0w6 w13 w13 w13"
        } else {
            ""
        };
        assert_eq!(row("MAX-P").join(" ").trim(), max_p, "{name}");
    }
}

#[test]
fn models_are_found_by_product_name_or_abbreviation() {
    assert_eq!(get_board("h100").name, "NVIDIA H100 80GB HBM3");
    assert_eq!(get_board("NVIDIA A100 pcie").name, "NVIDIA A100 80GB PCIe");
    assert_eq!(get_board("H100 SXM").name, "NVIDIA H100 80GB HBM3");
    assert_eq!(get_board("NVIDIA GH200 480GB").name, "NVIDIA GH200");
    assert_eq!(
        get_board("amd_instinct_mi300x_oam").name,
        "AMD Instinct MI300X"
    );
    assert_eq!(get_board("Tesla T4").name, "NVIDIA T4");
    assert!(
        KnownBoard::find("A10")
            .unwrap_err()
            .to_string()
            .contains("choices")
    );
}

#[test]
fn limits_are_clamped_and_percentages_are_of_the_default() {
    assert_resolves("H100 NVL", "power_limit = '100%'", "", "limit 310 W", "");
    assert_resolves(
        "H100",
        "power_limit = '10%'",
        "",
        "limit 200 W",
        "70 W is below the board's minimum",
    );
    assert_resolves(
        "H100",
        "power_limit = '1kW'",
        "",
        "limit 700 W",
        "above the board's maximum",
    );
}

#[test]
fn a_ceiling_snaps_down_and_a_floor_up() {
    assert_resolves(
        "H100",
        "max_gpu_clock = 1424",
        "",
        "clock 345-1410 MHz",
        "not a step",
    );
    assert_resolves(
        "H100",
        "min_gpu_clock = 1396",
        "",
        "clock 1410-1980 MHz",
        "not a step",
    );
    assert_resolves(
        "H100",
        "max_gpu_clock = '20MHz'",
        "",
        "clock 345-345 MHz",
        "not a step",
    );
    assert_resolves(
        "H100",
        "min_gpu_clock = 1400\nmax_gpu_clock = 1400",
        "",
        "clock 1395-1395 MHz",
        "lowered to the ceiling",
    );
    assert_resolves(
        "H100",
        "memory_clock = '2GHz'",
        "",
        "memory clock 1593 MHz",
        "not a step",
    );
    assert_resolves(
        "GB200",
        "memory_clock = '2GHz'",
        "",
        "no change",
        "no choice of memory clocks",
    );
}

#[test]
fn conflicting_workload_profiles_go_by_priority() {
    assert_resolves(
        "B200",
        "wpps = ['MAX_Q', 'hpc']",
        "",
        "WPPS hpc",
        "max-q is dropped: it conflicts with hpc",
    );
    assert_resolves(
        "B200",
        "wpps = [1]\nwpps_oob_ids = [10]",
        "",
        "WPPS max-q+llm-training",
        "",
    );
    assert_resolves(
        "B200",
        "wpps = ['max-q', 'compute']",
        "",
        "WPPS max-q",
        "does not offer WPPS compute",
    );
    let displaced = resolve_option(&get_board("B200"), "", "MAX-Q-Training")
        .target
        .displaces;
    assert_eq!(displaced.ids().collect::<Vec<_>>(), [0, 4, 5, 6, 13]);
}

#[test]
fn tables_layer_from_general_to_particular() {
    let keys = "wpps = ['max-q']
        power_limit = '90%'
        without_wpps.power_limit = '80%'
        models.h100 = { max_gpu_clock = '1410MHz' }
        models.'H100 PCIe' = { max_gpu_clock = 'none', without_wpps.power_limit = '210W' }
        models.A100.power_limit = '50%'
        models.GB200.wpps = []";
    assert_resolves("B200", keys, "", "limit 900 W, WPPS max-q", "");
    assert_resolves("GB200", keys, "", "limit 1080 W", "");
    assert_resolves("H200", keys, "", "limit 560 W", "");
    assert_resolves("H100", keys, "", "limit 560 W, clock 345-1410 MHz", "");
    assert_resolves("H100 PCIe", keys, "", "limit 210 W", "");
    assert_resolves("A100", keys, "", "limit 200 W", "");
}

#[test]
fn a_users_value_only_lowers() {
    let cap = "power_limit = '500W'";
    assert_resolves("H100", cap, "power_limit=50%", "limit 350 W", "");
    assert_resolves(
        "H100",
        cap,
        "power_limit=600W",
        "limit 500 W",
        "cannot raise the profile's 500 W",
    );
    assert_resolves(
        "H100",
        cap,
        "min_gpu_clock=1980",
        "limit 500 W",
        "no floor to lower",
    );
    assert_resolves(
        "H100",
        "min_gpu_clock = 1500",
        "max_gpu_clock=1200",
        "clock 1200-1200 MHz",
        "lowered to the ceiling",
    );
    let raising = "[profiles.p]\nmay_raise = true\nmax_gpu_clock = '100%'";
    assert!(
        resolve_option(&get_board("H100"), raising, "p")
            .target
            .may_raise
    );
    assert!(
        !resolve_option(&get_board("H100"), raising, "p,power_limit=700W")
            .target
            .may_raise
    );
}

#[test]
fn a_profile_is_impossible_when_nothing_of_it_can_be_set() {
    for (name, note) in [
        ("MAX-Q-Training", "limit cannot be set"),
        ("MAX-Q-Inference", "cannot be locked"),
    ] {
        let resolution = resolve_option(&Capabilities::default(), "", name);
        assert!(
            resolution.is_unsupported && resolution.notes.concat().contains(note),
            "{resolution:?}"
        );
    }
    assert!(!resolve_option(&Capabilities::default(), "", "MAX-P-Training").is_unsupported);
    assert!(resolve_option(&get_board("H100"), "profiles.p.wpps = [1]", "p").is_unsupported);
}

#[test]
fn model_tables_match_whole_words() {
    let toml = "[profiles.p]\npower_limit = '90%'\nmodels.L4.power_limit = '50%'";
    let get_limit = |name: &str, toml, option| {
        let name = name.to_owned();
        let board = Capabilities {
            name,
            ..get_board("L40S")
        };
        abbreviate(&resolve_option(&board, toml, option))
    };
    assert_eq!(get_limit("NVIDIA L40S", toml, "p"), "315");
    assert_eq!(get_limit("NVIDIA L4", toml, "p"), "175");
    assert_eq!(get_limit("NVIDIA RTX A1000", "", "MAX-Q-Training"), "298");
    assert_eq!(
        get_limit("NVIDIA A100-PCIE-40GB", "", "MAX-Q-Training"),
        "<1290"
    );
}

#[test]
fn a_board_without_a_clock_table_is_locked_at_the_requested_clock() {
    let mut board = Capabilities::default();
    let resolve_clock = |board: &Capabilities, option| {
        let resolution = resolve_option(board, "", option);
        assert_eq!(resolution.notes, [""; 0]);
        resolution.target.to_string()
    };
    assert_eq!(
        resolve_clock(&board, "none,max_gpu_clock=2000MHz"),
        "clock 0-2000 MHz"
    );
    board.max_gpu_clock = Some(Megahertz(3000));
    assert_eq!(resolve_clock(&board, "MAX-Q-Inference"), "clock 0-2400 MHz");
}

#[test]
fn newer_workload_profile_ids_replace_those_that_the_board_lacks() {
    let mut board = get_board("B200");
    let create_info = |id| WorkloadProfileInfo {
        id,
        priority: 0,
        conflicts: Default::default(),
    };
    board.workload_profiles = (15..=24).map(create_info).collect();
    let get_ids = |board: &Capabilities, name| abbreviate(&resolve_option(board, "", name));
    assert_eq!(get_ids(&board, "MAX-Q-Training"), "w15w20");
    assert_eq!(get_ids(&board, "MAX-Q-Inference"), "w15w21");
    board.workload_profiles.extend([1, 7].map(create_info));
    assert_eq!(get_ids(&board, "MAX-Q-Training"), "w1w7");
}

#[test]
fn shipped_profiles_resolve_without_notes_on_common_boards() {
    for board in ["A100", "L40S", "H100", "H200", "B200"].map(get_board) {
        for profile in Catalog::from_text("").unwrap().profiles() {
            let notes = resolve_profile(profile, &Default::default(), &board).notes;
            assert_eq!(notes, [""; 0], "{} on {}", profile.name, board.name);
        }
    }
}

#[test]
fn max_slowdown_reaches_the_target() {
    let get_bound = |toml, option| {
        resolve_option(&get_board("H100"), toml, option)
            .target
            .max_slowdown
    };
    assert_eq!(get_bound("", "auto"), Some(BasisPoints(300)));
    assert_eq!(
        get_bound("", "auto,max_slowdown=5%"),
        Some(BasisPoints(500))
    );
    assert_eq!(
        get_bound("", "MAX-Q-HPC,max_slowdown=2.5%"),
        Some(BasisPoints(250))
    );
    assert_eq!(get_bound("", "MAX-Q-HPC"), None);
    let per_model = "[profiles.p]\nmax_slowdown = '4%'\nmodels.H100.max_slowdown = 'none'";
    assert_eq!(get_bound(per_model, "p"), None);
    let restricted = "profiles.auto.allow_partitions = ['gpu']";
    assert_eq!(get_bound(restricted, "auto"), Some(BasisPoints(300)));
    for own in [
        "profiles.auto.power_limit = '80%'",
        "profiles.auto.description = 'x'",
        "[profiles.auto]",
    ] {
        assert_eq!(get_bound(own, "auto"), None, "{own}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn results_fit_the_board_and_users_never_raise_them(
        board in prop::sample::select(&KnownBoard::ALL[..]),
        site in (1..=150, 1..=50, 50..=100, 1..=100),
        user in (10..2000, 10..3000, 10..3000, 10..9999),
    ) {
        let toml = format!(
            "[profiles.p]\npower_limit='{}%'\nmin_gpu_clock='{}%'\nmax_gpu_clock='{}%'\nmemory_clock='{}%'",
            site.0, site.1, site.2, site.3
        );
        let option = format!(
            "p,power_limit={}W,min_gpu_clock={}MHz,max_gpu_clock={}MHz,memory_clock={}MHz",
            user.0, user.1, user.2, user.3
        );
        let board = board.get_capabilities();
        let (plain, resolution) = (resolve_option(&board, &toml, "p").target.settings, resolve_option(&board, &toml, &option).target.settings);
        let (limits, steps) = (board.power_range.unwrap(), board.gpu_clocks);
        let limit: Milliwatts = resolution.limit.unwrap();
        prop_assert!(limits.min <= limit && resolution.limit <= plain.limit && plain.limit <= Some(limits.max));
        let (range, site_range) = (resolution.gpu_clock.unwrap(), plain.gpu_clock.unwrap());
        prop_assert!(range.min <= range.max && range.max <= site_range.max && range.min <= site_range.min);
        prop_assert!(steps.contains(&range.min) && steps.contains(&range.max));
        prop_assert!(resolution.memory_clock <= plain.memory_clock);
    }
}
