//! The matcher and the shield's proxy between a hostile peer and a kernel, which must get nothing
//! but the fixed form, also from a shield that the peer has taken over.
#![no_main]

mod host;
mod oracle;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    host::play(input);
});
