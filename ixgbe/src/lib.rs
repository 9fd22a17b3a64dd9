//! A userspace driver for Intel 82599, X540 and X550 network cards.
