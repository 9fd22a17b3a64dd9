//! The fixed form as `docs/security.md` states it, in code that shares nothing with the switch's.

/// Panics unless the kernel may get `frame`. Returns the length of its TCP payload.
pub(super) fn check(frame: &[u8]) -> usize {
    let (protocol, rest) = match frame[12..] {
        [8, 0, 0x45, 0, high, low, 0, 0, 0x40, 0, 64, protocol, ..] => {
            assert_eq!(
                usize::from(u16::from_be_bytes([high, low])),
                frame.len() - 14
            );
            (protocol, &frame[34..])
        }
        [0x86, 0xdd, 0x60, 0, 0, 0, high, low, protocol, 64, ..] => {
            assert_eq!(
                usize::from(u16::from_be_bytes([high, low])),
                frame.len() - 54
            );
            (protocol, &frame[54..])
        }
        _ => panic!("the IP header is not fixed: {frame:02x?}"),
    };
    let is_error = match (protocol, rest) {
        (6, segment) => return check_segment(segment),
        (
            1,
            [
                3 | 11,
                code,
                _,
                _,
                0,
                0,
                0,
                0,
                0x45,
                0,
                _,
                _,
                0,
                0,
                0x40,
                0,
                64,
                6,
                ..,
            ],
        ) => *code != 4 && rest.len() == 8 + 20 + 8,
        (58, [1 | 3, _, _, _, 0, 0, 0, 0, 0x60, 0, 0, 0, _, _, 6, 64, ..]) => {
            rest.len() == 8 + 40 + 8
        }
        _ => false,
    };
    assert!(is_error, "neither TCP nor an error about it: {frame:02x?}");
    0
}

fn check_segment(segment: &[u8]) -> usize {
    let (header, payload) = segment.split_at(usize::from(segment[12] >> 4) * 4);
    let (fixed, options) = header.split_at(20);
    let (is_syn, is_bare) = (fixed[13] & 0x02 != 0, payload.is_empty());
    let are_flags_fixed = match fixed[13] {
        0x02 | 0x12 | 0x04 | 0x14 => is_bare,
        0x10 | 0x18 | 0x11 | 0x19 => true,
        _ => false,
    };
    let before_timestamps = match options {
        [rest @ .., 1, 1, 8, 10, _, _, _, _, _, _, _, _] => rest,
        _ => options,
    };
    let are_options_fixed = match *before_timestamps {
        [] => !is_syn,
        [2, 4, high, low] | [2, 4, high, low, 1, 3, 3, 0..=14] => {
            is_syn && u16::from_be_bytes([high, low]) >= 536
        }
        _ => false,
    };
    let is_rest_clear = fixed[12] & 0x0f == 0 && fixed[18..] == [0, 0];
    assert!(
        are_flags_fixed && are_options_fixed && is_rest_clear,
        "the TCP header is not fixed: {header:02x?}"
    );
    payload.len()
}
