//! A short, seeded run of the `shield` fuzz target. `USNET_TEST_SHIELD_CASES` asks for a longer one.

#[path = "../../fuzz/targets/shield/host.rs"]
mod host;
#[path = "../../fuzz/targets/shield/oracle.rs"]
mod oracle;

#[test]
fn whatever_the_peer_or_the_shield_sends_the_kernel_gets_only_the_fixed_form() {
    let cases = std::env::var("USNET_TEST_SHIELD_CASES").map_or(300, |cases| {
        let cases = cases.trim().parse();
        cases.expect("USNET_TEST_SHIELD_CASES must be a number")
    });
    let with_data = (0..cases).filter(|&seed| {
        let mut input = [0; 1000];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        host::play(&input) > 0
    });
    let with_data = with_data.count() as u64;
    assert!(
        with_data > cases / 2,
        "only {with_data} cases got as far as data"
    );
}
