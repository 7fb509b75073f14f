//! The binary `gpu_metrics` file, in layouts 1.3 to 1.9.

use gpupower_base::Millijoules;

use crate::telemetry::{ThrottleReasons, ThrottleResidency};

/// The energy counter counts in units of 2^-16 J.
const ENERGY_SHIFT: u32 = 16;

/// In layout 1.9, the IDs of the energy counter and of the ticks, which the residencies follow.
const ENERGY_ID: u64 = 7;
const TICKS_ID: u64 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MetricsError {
    #[error("gpu_metrics has layout {0}.{1}, and this release knows 1.3 to 1.9 only")]
    UnknownLayout(u8, u8),
    #[error("the {0} bytes of gpu_metrics do not match its header")]
    Malformed(usize),
}

/// A field that the layout or the board does not provide is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuMetrics {
    pub energy: Option<Millijoules>,
    pub residency: Option<ThrottleResidency>,
    pub throttle_reasons: Option<ThrottleReasons>,
}

/// A field in host byte order. All one-bits means that it is not provided.
fn decode_field(bytes: &[u8]) -> Option<u64> {
    let value = match bytes.len() {
        4 => u32::from_ne_bytes(bytes.try_into().ok()?).into(),
        _ => u64::from_ne_bytes(bytes.try_into().ok()?),
    };
    bytes.iter().any(|&byte| byte != 0xff).then_some(value)
}

impl GpuMetrics {
    pub fn parse(bytes: &[u8]) -> Result<Self, MetricsError> {
        let malformed = MetricsError::Malformed(bytes.len());
        let &[size_0, size_1, format, revision, ..] = bytes else {
            return Err(malformed);
        };
        let (expected_size, energy_offset, ticks_offset) = match (format, revision) {
            (1, 3) => (120, 24, None),
            (1, 4) => (288, 24, None),
            (1, 5) => (360, 88, None),
            (1, 6) => (1664, 16, Some(32)),
            (1, 7) => (2208, 24, Some(40)),
            (1, 8) => (3872, 24, Some(40)),
            (1, 9) => return Self::parse_attributes(&bytes[4..]).ok_or(malformed),
            _ => return Err(MetricsError::UnknownLayout(format, revision)),
        };
        // A table of another size has other offsets, whatever its revision says.
        if usize::from(u16::from_ne_bytes([size_0, size_1])) != expected_size
            || bytes.len() < expected_size
        {
            return Err(malformed);
        }
        let read_field = |offset: usize, size: usize| decode_field(&bytes[offset..offset + size]);
        let counters = std::array::from_fn(|index| read_field(ticks_offset? + 4 * index, 4));
        // Layouts 1.4 and 1.5 have a throttle status too, which the driver leaves at 0.
        let throttle_bits = read_field(112, 8).filter(|_| revision == 3);
        Ok(Self {
            throttle_reasons: throttle_bits.map(decode_throttle_bits),
            ..Self::from_fields(read_field(energy_offset, 8), counters)
        })
    }

    /// Layout 1.9: a count, then for each attribute a tag and its values, without padding.
    fn parse_attributes(bytes: &[u8]) -> Option<Self> {
        let (count, mut remainder) = bytes.split_first_chunk()?;
        let (mut energy, mut counters) = (None, [None; 6]);
        for _ in 0..u32::from_ne_bytes(*count) {
            let (tag, values) = remainder.split_first_chunk()?;
            let tag = u64::from_ne_bytes(*tag);
            let (value_count, id, value_type) = (tag & 0x3ff, tag >> 10 & 0x3ff, tag >> 20 & 0xf);
            // Types 0 to 7 are u8, i8, u16, i16, u32, i32, u64 and i64.
            let value_size = [1, 2, 4, 8].get(value_type as usize / 2)?;
            let (values, next) = values.split_at_checked(value_count as usize * value_size)?;
            let value = decode_field(values).filter(|_| value_count == 1);
            match id {
                // A narrower counter would wrap within a job.
                ENERGY_ID => energy = value.filter(|_| *value_size == 8),
                TICKS_ID..=14 => counters[(id - TICKS_ID) as usize] = value,
                _ => {}
            }
            remainder = next;
        }
        Some(Self::from_fields(energy, counters))
    }

    /// `counters` are the ticks and the five residencies, in the driver's order.
    fn from_fields(energy: Option<u64>, counters: [Option<u64>; 6]) -> Self {
        let [ticks, power_brake, power_cap, thermal @ ..] =
            counters.map(|counter| counter.map(|value| value as u32));
        let to_millijoules = |count| ((u128::from(count) * 1000) >> ENERGY_SHIFT) as u64;
        Self {
            energy: energy.map(to_millijoules).map(Millijoules),
            residency: ticks.map(|ticks| ThrottleResidency {
                ticks,
                power_cap,
                thermal,
                power_brake,
            }),
            throttle_reasons: None,
        }
    }
}

/// The driver's board-independent status has power limits in bits 0 to 15, and temperatures in
/// bits 32 to 47.
fn decode_throttle_bits(bits: u64) -> ThrottleReasons {
    let mut reasons = ThrottleReasons::empty();
    reasons.set(ThrottleReasons::POWER_CAP, bits & 0xffff != 0);
    reasons.set(ThrottleReasons::HW_THERMAL, bits >> 32 & 0xffff != 0);
    reasons
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREE_JOULES: u64 = 3 << 16;

    fn build_table(revision: u8, size: u16, fields: &[(usize, &[u8])]) -> Vec<u8> {
        let mut table = [&size.to_ne_bytes()[..], &[1, revision]].concat();
        table.resize(size.into(), 0xff);
        for (offset, bytes) in fields {
            table[*offset..][..bytes.len()].copy_from_slice(bytes);
        }
        table
    }

    /// Each attribute is an ID, a type, a number of values and their bytes.
    fn build_attributes(attributes: &[(u64, u64, u64, &[u8])]) -> Vec<u8> {
        let mut table = vec![0, 0, 1, 9];
        table.extend((attributes.len() as u32).to_ne_bytes());
        for (id, value_type, count, bytes) in attributes {
            table.extend((count | id << 10 | value_type << 20 | 5 << 24).to_ne_bytes());
            table.extend(*bytes);
        }
        table
    }

    #[test]
    fn field_of_all_one_bits_is_not_provided() {
        let metrics = GpuMetrics::parse(&build_table(7, 2208, &[]));
        assert_eq!(metrics, Ok(GpuMetrics::default()));
    }

    #[test]
    fn mi200_has_throttle_reasons_and_no_residency() {
        let (energy, bits) = (THREE_JOULES.to_ne_bytes(), (1_u64 << 32 | 1).to_ne_bytes());
        let table = build_table(3, 120, &[(24, &energy), (112, &bits)]);
        let expected = GpuMetrics {
            energy: Some(Millijoules(3000)),
            residency: None,
            throttle_reasons: Some(ThrottleReasons::POWER_CAP | ThrottleReasons::HW_THERMAL),
        };
        assert_eq!(GpuMetrics::parse(&table), Ok(expected));
    }

    #[test]
    fn attributes_are_found_among_unknown_ones_in_any_order() {
        let table = build_attributes(&[
            (40, 2, 3, &[0; 6]),
            (11, 4, 1, &250_u32.to_ne_bytes()),
            (900, 0, 1, &[7]),
            (7, 6, 1, &THREE_JOULES.to_ne_bytes()),
            (9, 6, 1, &(1_u64 << 32 | 1000).to_ne_bytes()),
        ]);
        let metrics = GpuMetrics::parse(&table).unwrap();
        let residency = metrics.residency.unwrap();
        assert_eq!(
            (metrics.energy, residency.ticks, residency.power_cap),
            (Some(Millijoules(3000)), 1000, Some(250))
        );
        for length in 0..table.len() {
            let result = GpuMetrics::parse(&table[..length]);
            assert_eq!(result, Err(MetricsError::Malformed(length)));
        }
    }

    #[test]
    fn unknown_layout_size_or_type_is_refused() {
        use MetricsError::{Malformed, UnknownLayout};
        for (table, expected) in [
            (build_table(10, 3872, &[]), UnknownLayout(1, 10)),
            (build_table(2, 112, &[]), UnknownLayout(1, 2)),
            (build_table(7, 2200, &[]), Malformed(2200)),
            (build_table(7, 2208, &[])[..100].to_vec(), Malformed(100)),
            (build_attributes(&[(7, 8, 1, &[0; 8])]), Malformed(24)),
        ] {
            assert_eq!(GpuMetrics::parse(&table), Err(expected));
        }
    }
}
