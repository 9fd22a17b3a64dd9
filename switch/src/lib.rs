//! A memory-safe L4 switch that shares one network card and address between services and the kernel.

#![allow(dead_code, unused_imports, reason = "until the daemon uses these")]

mod config;
mod kernel;
mod notify;
mod sandbox;
