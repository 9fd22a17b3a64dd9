//! A strict software model of the Intel 82599, X540 and X550.
