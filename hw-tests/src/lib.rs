//! The test network, the demo, end-to-end tests and comparisons.
