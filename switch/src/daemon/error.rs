//! Why the daemon could not start, or had to stop.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use usnet_matcher::ClaimError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("a running usnetd answers at {}; stop it, or choose another --socket", .0.display())]
    AlreadyRunning(PathBuf),
    #[error("no permission for the socket {}; run as its owner, remove it if no usnetd runs, or choose another path", .0.display())]
    ForeignSocket(PathBuf),
    #[error("cannot create the socket {}: {cause}; run as root, or choose another path", path.display())]
    Socket { path: PathBuf, cause: io::Error },
    #[error("cannot create the shield's socket {}: {cause}; run as root, or choose another --state-dir", path.display())]
    ShieldSocket { path: PathBuf, cause: io::Error },
    #[error(
        "cannot serve metrics at {address}: {cause}; give --metrics an address of this host and a free port"
    )]
    Metrics {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error("cannot pin a worker to CPU {cpu}: {cause}; list only CPUs that usnetd may use")]
    Pin { cpu: usize, cause: io::Error },
    #[error(
        "cannot expose the kernel's ports: {0}; take it out of `kernel-port`, or stop the service that `usnetd status` shows on it"
    )]
    KernelPorts(#[from] ClaimError),
    #[error(transparent)]
    Bridge(#[from] crate::bridge::Error),
    #[error("{card} has failed: {cause}")]
    CardFailed { card: String, cause: String },
    #[error(
        "{0} is a virtual function, which carries no tags; on its host, run `ip link set DEVICE vf N vlan ID` instead"
    )]
    VlanOnVirtualFunction(usnet_vfio::PciAddress),
    #[error("the process that starts usnetd's children is not running ({0}); start usnetd again")]
    Launcher(io::Error),
    #[error("a forwarding thread has crashed; please report the message above")]
    WorkerCrashed,
    #[error(transparent)]
    Card(#[from] crate::nic::card::Error),
    #[error(transparent)]
    Kernel(#[from] crate::kernel::Error),
    #[error(transparent)]
    Sandbox(#[from] crate::sandbox::Error),
    #[error(transparent)]
    Network(#[from] usnet_tapdev::Error),
    #[error("the system refused a resource: {0}; see usnetd's limits on files, threads and memory")]
    Io(#[from] io::Error),
}
