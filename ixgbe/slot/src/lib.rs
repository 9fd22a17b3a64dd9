//! Plugs the software card into the ixgbe driver's device trait.
