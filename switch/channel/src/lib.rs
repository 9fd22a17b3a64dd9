//! Shared-memory rings and control messages between usnetd and its services.
