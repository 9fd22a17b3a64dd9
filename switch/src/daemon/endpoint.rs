//! Static endpoints: stacks that only send and receive frames, and whose ports the settings fix.

use rustix::net::SocketAddrUnix;
use socket2::Socket;
use usnet_channel::control::{Code, Refusal, Rule};
use usnet_packet::protocol::{TCP, UDP};
use usnet_tapdev::Credentials;

use super::rules;
use super::services::{Line, Services};
use crate::config::Endpoint;
use crate::worker::{DatagramPort, Peer, Port};

/// Attaches `endpoint` on its bound `socket`, with the rights of the `operator` who configured it.
pub(super) fn attach(
    services: &mut Services,
    endpoint: &Endpoint,
    socket: Socket,
    operator: &Credentials,
) -> Result<(), Refusal> {
    let peer = match &endpoint.peer {
        Some(path) => Peer::At(
            SocketAddrUnix::new(path)
                .map_err(|error| Refusal::new(Code::Invalid, error))?
                .into(),
        ),
        None => Peer::LastSender,
    };
    let id = services.admit(operator.uid)?;
    services.insert(
        id,
        operator.clone(),
        endpoint.path.display().to_string(),
        Line::Endpoint,
    );
    services.attach(id, Port::Datagram(DatagramPort::new(socket.into(), peer)))?;
    if let Some(address) = endpoint.address {
        services.add_address(id, address)?;
    }
    let rules: Vec<_> = match &endpoint.ports[..] {
        [] => [TCP, UDP]
            .map(|protocol| Rule::protocol(protocol, endpoint.address))
            .into(),
        ports => ports
            .iter()
            .map(|port| rules::from_settings(port, endpoint.address))
            .collect(),
    };
    rules
        .iter()
        .try_for_each(|rule| services.claim(id, &[*rule], &[]))
}
