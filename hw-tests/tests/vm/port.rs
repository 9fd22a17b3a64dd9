//! One software card: served to QEMU on one side, and cabled to a client host on the other.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use usnet_hw_tests::{CABLE, CLIENT_MAC, CLIENT_V4, CLIENT_V6, Host};
use usnet_ixgbe_model::{Access, Card, Kind, Spec};
use usnet_tapdev::{Tap, TapOptions};
use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_EVENTFD, VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_PCI_BAR0_REGION_INDEX as REGISTERS,
    VFIO_PCI_BAR4_REGION_INDEX as VECTOR_TABLE, VFIO_PCI_CONFIG_REGION_INDEX as CONFIG,
    VFIO_PCI_ERR_IRQ_INDEX as ERROR, VFIO_PCI_INTX_IRQ_INDEX as INTX,
    VFIO_PCI_MSIX_IRQ_INDEX as MSIX, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS,
    VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE, vfio_region_info,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, Server, ServerBackend, ServerRegion};

use crate::guest::{PATIENCE, patiently};

pub(crate) struct Port {
    pub(crate) card: Card,
    pub(crate) kind: Kind,
    /// What checks call it.
    pub(crate) name: String,
    pub(crate) mac: [u8; 6],
    /// The card's PCI address in the guest.
    pub(crate) address: String,
    pub(crate) socket: PathBuf,
    /// The host at the far end of the cable.
    pub(crate) client: Host,
    /// The card that gets what this one sends, in place of the client.
    peer: Arc<Mutex<Option<Card>>>,
    /// Closing this ends the cable's thread.
    _plug: PipeWriter,
}

impl Port {
    pub(crate) const BASE_T: &str = "BaseT";

    /// Makes a card with one port or two, for the guest's PCI bus number `bus`. Each waits for QEMU
    /// at its [`Self::socket`] in `folder`.
    pub(crate) fn of_card(
        mut spec: Spec,
        has_two: bool,
        bus: u8,
        folder: &Path,
    ) -> Result<Vec<Self>> {
        // The guest's kernel enforces its own limits, and maps page by page.
        spec.mapping_limit = usize::MAX;
        spec.mac[4] += bus;
        if let Some(host) = &mut spec.host {
            host.address = host.address.and(Some(spec.mac));
        }
        let cards = match has_two {
            true => Card::pair(spec.clone())?.into(),
            false => vec![Card::new(spec.clone())?],
        };
        let plug_in = |(function, card)| Self::new(card, &spec, bus, function, folder);
        (0..).zip(cards).map(plug_in).collect()
    }

    fn new(card: Card, spec: &Spec, bus: u8, function: u8, folder: &Path) -> Result<Self> {
        let address = format!("0000:{bus:02x}:00.{function}");
        let socket = folder.join(&address);
        let (kind, mut mac) = (spec.kind, spec.mac);
        mac[5] += function;
        let name = match spec.external_phy {
            true => Self::BASE_T.to_owned(),
            false if spec.host.is_some() => format!("{kind:?} VF"),
            false => format!("{kind:?}"),
        };

        let server = Server::new(&socket, true, interrupts(spec), regions(spec))?;
        let mut function = Function(card.clone());
        thread::spawn(move || server.run(&mut function));

        let client = Host::new("client");
        let tap = client.run(|| Tap::open(CABLE, TapOptions::default()))?;
        client
            .netlink()
            .set_mac(client.link(CABLE).index, CLIENT_MAC)?;
        client.configure(
            CABLE,
            &[&format!("{CLIENT_V4}/24"), &format!("{CLIENT_V6}/64")],
        );
        let (socket_end, plug) = io::pipe()?;
        let peer = Arc::default();
        let (cabled, their_peer) = (card.clone(), Arc::clone(&peer));
        thread::spawn(move || tend_cable(&cabled, &tap, &their_peer, &socket_end));

        Ok(Self {
            card,
            kind,
            name,
            mac,
            address,
            socket,
            client,
            peer,
            _plug: plug,
        })
    }

    /// Leads what the card sends to another port, or back to the client.
    pub(crate) fn cable_to(&self, port: Option<&Self>) {
        *self.peer.lock().unwrap() = port.map(|port| port.card.clone());
    }

    /// Connects the client to a server in the guest, as soon as that listens.
    pub(crate) fn connect(&self, server: IpAddr, port: u16) -> Result<TcpStream> {
        let (server, mut stream) = (SocketAddr::new(server, port), None);
        patiently(&format!("a connection to {server}"), || {
            stream = self
                .client
                .run(|| TcpStream::connect_timeout(&server, PATIENCE).ok());
            Ok(stream.is_some())
        })?;
        let stream = stream.context("no connection")?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    /// An IPv4 packet from the client arrives at the card, addressed to `to`.
    pub(crate) fn inject(&self, to: [u8; 6], packet: &[u8]) {
        self.card
            .receive(&[&to[..], &CLIENT_MAC, &[0x08, 0x00], packet].concat());
    }
}

fn tend_cable(
    card: &Card,
    tap: &Tap,
    peer: &Mutex<Option<Card>>,
    unplugged: &PipeReader,
) -> io::Result<()> {
    let mut frame = vec![0; 1 << 16];
    loop {
        let timeout = card.poll().and_then(|time| Timespec::try_from(time).ok());
        card.transmit(|frame| match &*peer.lock().unwrap() {
            Some(peer) => peer.receive(frame),
            None => drop(tap.send(frame)),
        });
        while card.has_room()
            && let Ok((len, _)) = tap.recv(&mut frame)
        {
            card.receive(&frame[..len]);
        }
        let sources = [unplugged.as_fd(), card.cable_event(), tap.as_fd()];
        let mut events = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        let watched = if card.has_room() { 3 } else { 2 };
        rustix::io::retry_on_intr(|| poll(&mut events[..watched], timeout.as_ref()))?;
        if !events[0].revents().is_empty() {
            return Ok(());
        }
    }
}

fn regions(spec: &Spec) -> Vec<ServerRegion> {
    let region = |index| {
        let size = match index {
            REGISTERS => spec.bar_len() as u64,
            VECTOR_TABLE => 16 << 10,
            CONFIG => 4 << 10,
            _ => 0,
        };
        let flags = if size > 0 {
            VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE
        } else {
            0
        };
        let region_info = vfio_region_info {
            argsz: 32,
            flags,
            index,
            size,
            ..Default::default()
        };
        ServerRegion {
            region_info,
            sparse_areas: Vec::new(),
            mmap_fd: None,
        }
    };
    (0..VFIO_PCI_NUM_REGIONS).map(region).collect()
}

fn interrupts(spec: &Spec) -> Vec<IrqInfo> {
    let count = |index| match index {
        INTX | ERROR => 1,
        MSIX => u32::try_from(spec.vectors).expect("there are few vectors"),
        _ => 0,
    };
    let info = |index| IrqInfo {
        index,
        flags: VFIO_IRQ_INFO_EVENTFD,
        count: count(index),
    };
    (0..VFIO_PCI_NUM_IRQS).map(info).collect()
}

/// The card as a PCI function. QEMU keeps the MSI-X table itself, and passes on each change to the
/// guest's IOMMU as a mapping.
struct Function(Card);

/// The offsets of the registers in an access at `offset`. Linux writes some in pairs.
fn registers_from(offset: u64) -> io::Result<impl Iterator<Item = u32>> {
    Ok((u32::try_from(offset).map_err(io::Error::other)?..).step_by(4))
}

impl ServerBackend for Function {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        match region {
            CONFIG => self
                .0
                .read_config(offset.try_into().map_err(io::Error::other)?, data),
            REGISTERS => {
                for (word, offset) in data.chunks_mut(4).zip(registers_from(offset)?) {
                    word.copy_from_slice(&self.0.read(offset).to_le_bytes()[..word.len()]);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        match region {
            CONFIG => self
                .0
                .write_config(offset.try_into().map_err(io::Error::other)?, data),
            REGISTERS => {
                for (word, offset) in data.chunks(4).zip(registers_from(offset)?) {
                    self.0.write(
                        offset,
                        u32::from_le_bytes(word.try_into().map_err(io::Error::other)?),
                    );
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        iova: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        let access = match (
            flags.contains(DmaMapFlags::READ),
            flags.contains(DmaMapFlags::WRITE),
        ) {
            (true, true) => Access::ReadWrite,
            (false, true) => Access::Write,
            (_, false) => Access::Read,
        };
        // Firmware comes without a file, and the card has no business there.
        file.map_or(Ok(()), |file| {
            Ok(self.0.map(file.as_fd(), offset, iova, size, access)?)
        })
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, iova: u64, size: u64) -> io::Result<()> {
        self.0.unmap(
            iova,
            if flags.contains(DmaUnmapFlags::UNMAP_ALL) {
                u64::MAX
            } else {
                size
            },
        );
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.0.reset_function();
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        if index == MSIX && flags & VFIO_IRQ_SET_ACTION_TRIGGER != 0 {
            // A count of zero turns all vectors off.
            let count = if count == 0 {
                Card::VECTORS
            } else {
                count as usize
            };
            let mut eventfds = files.into_iter().map(Into::into);
            for vector in (start as usize..).take(count) {
                self.0.set_vector(vector, eventfds.next());
            }
        }
        Ok(())
    }
}
