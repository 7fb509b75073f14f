//! What arrives on a publisher's socket, on the helper's input, and from the transaction log.
#![no_main]

use gpupower_accounting::publish::PeerMessage;
use gpupower_slurm::parse_transaction_info;
use gpupower_slurm::transport::{decode_request, read_frame};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(payload) = read_frame(&mut &bytes[..]) {
        assert_eq!(payload, bytes[8..8 + payload.len()]);
    }
    if let Ok(message) = PeerMessage::decode(bytes) {
        let encoded = message.encode();
        assert_eq!(PeerMessage::decode(&encoded).unwrap().encode(), encoded);
    }
    let messages = decode_request(bytes).unwrap_or_default();
    assert!(messages.iter().map(|m| m.payload.len()).sum::<usize>() <= bytes.len());
    let info = String::from_utf8_lossy(bytes);
    assert!(parse_transaction_info(&info).all(|(_, text)| !text.contains('\'')));
});
