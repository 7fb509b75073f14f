//! A BMC's responses.
#![no_main]

use gpupower_redfish::resources::{
    Collection, ErrorBody, PowerReading, WorkloadProfile, format_mask, parse_mask,
};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some(mask) = parse_mask(text) {
        assert_eq!(parse_mask(&format_mask(mask)), Some(mask));
    }
    let Ok(json) = serde_json::from_str(text) else {
        return;
    };
    if let Some(PowerReading { range, .. }) = PowerReading::from_metrics(&json) {
        assert!(0 < range.min.0 && range.min <= range.default && range.default <= range.max);
    }
    let links = serde_json::from_str::<Collection>(text).map_or(Vec::new(), |all| all.members);
    for path in links.iter().map(|link| link.path.to_string()) {
        assert!(path.starts_with("/redfish/") && !path.contains(['@', '?', '#', ' ', '\n']));
    }
    // These reach the admin's terminal.
    let error: ErrorBody = serde_json::from_str(text).unwrap();
    assert!(!error.get_message_id().contains(char::is_control));
    if let Ok(profile) = serde_json::from_str::<WorkloadProfile>(text) {
        assert!(!profile.get_short_name().contains(char::is_control));
    }
});
