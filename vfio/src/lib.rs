//! Safe access to a PCI device through Linux's VFIO.
