//! The amdgpu driver's `gpu_metrics` and `pp_od_clk_voltage` files.
#![no_main]

use gpupower_device::{GpuMetrics, parse_clock_range};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(metrics) = GpuMetrics::parse(bytes) {
        assert!(bytes[2] == 1 && (3..=9).contains(&bytes[3]));
        let start = Default::default();
        let shares = metrics.residency.map(|end| end.compute_shares(&start));
        for share in shares.into_iter().flatten().flatten() {
            assert!((0.0..=1.0).contains(&share));
        }
    }
    if let Some(range) = parse_clock_range(&String::from_utf8_lossy(bytes)) {
        assert!(range.min <= range.max);
    }
});
