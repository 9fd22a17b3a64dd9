//! `usnetd self-test`.

use std::io::Write;

use usnet_vfio::PciAddress;

use super::Error;

/// Tests one bound port, or two with a cable between them.
pub(crate) fn self_test(addresses: &[PciAddress], out: &mut impl Write) -> Result<(), Error> {
    let ports = usnet_ixgbe::open_together(addresses).map_err(Error::Open)?;
    match usnet_ixgbe_self_test::run(&ports, out)? {
        0 => Ok(()),
        _ => Err(Error::SelfTest),
    }
}
