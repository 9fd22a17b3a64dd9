//! The socket library against the real Linux stack.

mod own_device;
