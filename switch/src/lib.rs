//! A memory-safe L4 switch that shares one network card and address between services and the kernel.
