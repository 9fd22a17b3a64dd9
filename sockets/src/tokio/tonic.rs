//! Lets tonic's server take the streams.

use ::tonic::transport::server::{Connected, TcpConnectInfo};

use super::TcpStream;

/// The same type as for Tokio's streams, so `Request::remote_addr` works as ever.
impl Connected for TcpStream {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        TcpConnectInfo {
            local_addr: self.local_addr().ok(),
            remote_addr: self.peer_addr().ok(),
        }
    }
}
