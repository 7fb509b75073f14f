use gpupower_bench::contract::observe_library;
use nvml_sim::{NodeSpec, Sim};

#[test]
fn the_simulator_matches_the_recording_of_a_real_h200() {
    let directory = tempfile::tempdir().unwrap();
    let sim = Sim::create(directory.path(), &NodeSpec::new("H200", 1).idle_draw(true));
    let actual = observe_library(&sim.library()).unwrap();
    let expected = include_str!("../../hardware/h200-contract.txt");
    assert!(actual == expected, "the simulator reads:\n{actual}");
}
