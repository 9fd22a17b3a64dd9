//! The registers in use, under Intel's names, each followed by its bits.

/// A byte offset in BAR 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reg(pub(crate) u32);

/// Registers of one kind, evenly spaced.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Table {
    first: u32,
    stride: u32,
    len: u32,
}

impl Table {
    const fn words(first: u32, len: u32) -> Self {
        Self::spaced(first, 4, len)
    }

    const fn per_queue(first: u32, queues: u32) -> Self {
        Self::spaced(first, 0x40, queues)
    }

    const fn spaced(first: u32, stride: u32, len: u32) -> Self {
        Self { first, stride, len }
    }

    pub(crate) fn at(self, index: u32) -> Reg {
        debug_assert!(index < self.len);
        Reg(self.first + self.stride * index)
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Reg> {
        (0..self.len).map(move |index| self.at(index))
    }
}

/// Whether a register can hold an Ethernet address, a key, or any word of the NVM.
pub(crate) fn is_private(register: Reg) -> bool {
    let spans =
        |table: Table| (table.first..table.first + table.stride * table.len).contains(&register.0);
    let address_in_message = vf::MESSAGE.at(1).0..=vf::MESSAGE.at(15).0;
    let tables = [RAL_LOW, RAL, MTA, RSSRK, vf::RSSRK, FLEX_MNG];
    register.0 == EERD.0
        || address_in_message.contains(&register.0)
        || tables.into_iter().any(spans)
}

// General control

pub(crate) const CTRL: Reg = Reg(0x0_0000);
pub(crate) const CTRL_MASTER_DISABLE: u32 = 1 << 2;
pub(crate) const CTRL_LINK_RESET: u32 = 1 << 3;
pub(crate) const CTRL_RESET: u32 = 1 << 26;
pub(crate) const STATUS: Reg = Reg(0x0_0008);
pub(crate) const STATUS_SECOND_PORT: u32 = 1 << 2;
pub(crate) const STATUS_MASTER_ENABLED: u32 = 1 << 19;
pub(crate) const CTRL_EXT: Reg = Reg(0x0_0018);
pub(crate) const CTRL_EXT_NO_SNOOP_DISABLE: u32 = 1 << 16;
pub(crate) const CTRL_EXT_DRIVER_LOADED: u32 = 1 << 28;
pub(crate) const GCR_EXT: Reg = Reg(0x1_1050);
pub(crate) const GCR_EXT_CLEAR_BUFFERS: u32 = 1 << 30;

// NVM, firmware and the semaphores shared with it

pub(crate) const EEC: Reg = Reg(0x1_0010);
pub(crate) const EEC_AUTO_READ_DONE: u32 = 1 << 9;
pub(crate) const EERD: Reg = Reg(0x1_0014);
pub(crate) const EERD_START: u32 = 1 << 0;
pub(crate) const EERD_DONE: u32 = 1 << 1;
pub(crate) const SWSM: Reg = Reg(0x1_0140);
pub(crate) const SWSM_SMBI: u32 = 1 << 0;
pub(crate) const SWSM_SWESMBI: u32 = 1 << 1;
pub(crate) const SW_FW_SYNC: Reg = Reg(0x1_0160);
pub(crate) const SW_FW_SYNC_REGSMP: u32 = 1 << 31;
pub(crate) const FWSM: Reg = Reg(0x1_0148);
pub(crate) const FWSM_HAS_SENSOR: u32 = 1 << 0;
pub(crate) const FWSM_MODE: u32 = 0b111 << 1;
pub(crate) const FWSM_MODE_PASS_THROUGH: u32 = 2 << 1;
pub(crate) const FWSM_RECOVERY: u32 = 1 << 5;
pub(crate) const FWSM_ERROR: u32 = 0x3F << 19;
pub(crate) const FLEX_MNG: Table = Table::words(0x1_5800, 448);
pub(crate) const HICR: Reg = Reg(0x1_5F00);
pub(crate) const HICR_ENABLED: u32 = 1 << 0;
pub(crate) const HICR_COMMAND: u32 = 1 << 1;
pub(crate) const HICR_ANSWERED: u32 = 1 << 2;
pub(crate) const FWSTS: Reg = Reg(0x1_5F0C);
pub(crate) const FWSTS_WAS_RESET: u32 = 1 << 9;
pub(crate) const FACTPS: Reg = Reg(0x1_0150);
pub(crate) const FACTPS_MANAGEMENT_GATED: u32 = 1 << 29;
pub(crate) const MANC: Reg = Reg(0x0_5820);
pub(crate) const MANC_RECEIVE: u32 = 1 << 17;
pub(crate) const MMNGC: Reg = Reg(0x0_42D0);
pub(crate) const MMNGC_VETO: u32 = 1 << 0;

// Link

pub(crate) const ESDP: Reg = Reg(0x0_0020);
pub(crate) const ESDP_MODULE_PRESENT: u32 = 1 << 2;
pub(crate) const ESDP_LASER_OFF: u32 = 1 << 3;
pub(crate) const ESDP_RATE_10G: u32 = 1 << 5;
pub(crate) const ESDP_RATE_IS_OUTPUT: u32 = 1 << 13;
pub(crate) const I2CCTL: Reg = Reg(0x0_0028);
pub(crate) const I2CCTL_CLOCK_IN: u32 = 1 << 0;
pub(crate) const I2CCTL_CLOCK_OUT: u32 = 1 << 1;
pub(crate) const I2CCTL_DATA_IN: u32 = 1 << 2;
pub(crate) const I2CCTL_DATA_OUT: u32 = 1 << 3;
pub(crate) const CORECTL: Reg = Reg(0x1_4F00);
pub(crate) const AUTOC: Reg = Reg(0x0_42A0);
pub(crate) const AUTOC_FORCE_LINK_UP: u32 = 1 << 0;
pub(crate) const AUTOC_RESTART: u32 = 1 << 12;
pub(crate) const AUTOC_MODE: u32 = 0b111 << 13;
pub(crate) const AUTOC_MODE_TOP_BIT: u32 = 1 << 15;
pub(crate) const AUTOC2: Reg = Reg(0x0_42A8);
pub(crate) const AUTOC2_LINK_DISABLED: u32 = 0b111 << 28;
pub(crate) const ANLP1: Reg = Reg(0x0_42B0);
pub(crate) const ANLP1_STATE: u32 = 0xF << 16;
pub(crate) const LINKS: Reg = Reg(0x0_42A4);
pub(crate) const LINKS_NON_STANDARD_SPEED: u32 = 1 << 27;
pub(crate) const LINKS_UP: u32 = 1 << 30;
pub(crate) const MACC: Reg = Reg(0x0_4330);
pub(crate) const MACC_FORCE_LINK_UP: u32 = 1 << 0;
pub(crate) const MSCA: Reg = Reg(0x0_425C);
pub(crate) const MSCA_BUSY: u32 = 1 << 30;
pub(crate) const MSRWD: Reg = Reg(0x0_4260);

// MAC and flow control

pub(crate) const HLREG0: Reg = Reg(0x0_4240);
pub(crate) const HLREG0_ADD_CRC: u32 = 1 << 0;
pub(crate) const HLREG0_STRIP_CRC: u32 = 1 << 1;
pub(crate) const HLREG0_JUMBO: u32 = 1 << 2;
pub(crate) const HLREG0_PAD: u32 = 1 << 10;
pub(crate) const HLREG0_LOOPBACK: u32 = 1 << 15;
pub(crate) const MAXFRS: Reg = Reg(0x0_4268);
pub(crate) const MFLCN: Reg = Reg(0x0_4294);
pub(crate) const MFLCN_DISCARD_PAUSE: u32 = 1 << 1;
pub(crate) const MFLCN_OBEY_PAUSE: u32 = 0x3FF << 2;
pub(crate) const FCCFG: Reg = Reg(0x0_3D00);
pub(crate) const FCCFG_SEND_PAUSE: u32 = 0b11 << 3;
pub(crate) const FCRTL: Table = Table::words(0x0_3220, 8);
pub(crate) const FCRTH: Table = Table::words(0x0_3260, 8);

// Receive

pub(crate) const RXCTRL: Reg = Reg(0x0_3000);
pub(crate) const RXCTRL_ENABLE: u32 = 1 << 0;
pub(crate) const SECRXCTRL: Reg = Reg(0x0_8D00);
pub(crate) const SECRXCTRL_HALT: u32 = 1 << 1;
pub(crate) const SECRXSTAT: Reg = Reg(0x0_8D04);
pub(crate) const SECRXSTAT_DRAINED: u32 = 1 << 0;
pub(crate) const RDRXCTL: Reg = Reg(0x0_2F00);
pub(crate) const RDRXCTL_STRIP_CRC: u32 = 1 << 1;
pub(crate) const RDRXCTL_DMA_READY: u32 = 1 << 3;
pub(crate) const RDRXCTL_MUST_CLEAR: u32 = 0x1F << 17;
pub(crate) const RDRXCTL_MUST_SET: u32 = 0b11 << 25;
pub(crate) const RXPBSIZE: Table = Table::words(0x0_3C00, 8);
pub(crate) const RXCSUM: Reg = Reg(0x0_5000);
pub(crate) const RXCSUM_REPORT_HASH: u32 = 1 << 13;
pub(crate) const RFCTL: Reg = Reg(0x0_5008);
pub(crate) const RFCTL_NO_COALESCING_OR_NFS: u32 = 0b111 << 5;
pub(crate) const MRQC: Reg = Reg(0x0_5818);
pub(crate) const MRQC_RSS: u32 = 1;
pub(crate) const MRQC_HASH_IP_AND_TCP: u32 = 1 << 16 | 1 << 17 | 1 << 20 | 1 << 21;
pub(crate) const RETA: Table = Table::words(0x0_5C00, 32);
pub(crate) const ERETA: Table = Table::words(0x0_EE80, 96);
pub(crate) const RSSRK: Table = Table::words(0x0_5C80, 10);

// Receive filters

pub(crate) const FCTRL: Reg = Reg(0x0_5080);
pub(crate) const FCTRL_KEEP_BAD: u32 = 1 << 1;
pub(crate) const FCTRL_ALL_MULTICAST: u32 = 1 << 8;
pub(crate) const FCTRL_ALL_UNICAST: u32 = 1 << 9;
pub(crate) const FCTRL_BROADCAST: u32 = 1 << 10;
pub(crate) const VLNCTRL: Reg = Reg(0x0_5088);
pub(crate) const VLNCTRL_FILTER: u32 = 1 << 30;
pub(crate) const MCSTCTRL: Reg = Reg(0x0_5090);
pub(crate) const MCSTCTRL_ENABLE: u32 = 1 << 2;
pub(crate) const MTA: Table = Table::words(0x0_5200, 128);
/// The first 16 address slots, where Linux and DPDK have them.
pub(crate) const RAL_LOW: Table = Table::spaced(0x0_5400, 8, 16);
pub(crate) const RAL: Table = Table::spaced(0x0_A200, 8, 128);
pub(crate) const RAH_VALID: u32 = 1 << 31;
pub(crate) const MPSAR: Table = Table::words(0x0_A600, 256);
pub(crate) const VFTA: Table = Table::words(0x0_A000, 128);
pub(crate) const PFUTA: Table = Table::words(0x0_F400, 128);
pub(crate) const PFVLVF: Table = Table::words(0x0_F100, 64);
pub(crate) const PFVLVFB: Table = Table::words(0x0_F200, 128);

// Transmit

pub(crate) const DMATXCTL: Reg = Reg(0x0_4A80);
pub(crate) const DMATXCTL_ENABLE: u32 = 1 << 0;
pub(crate) const RTTDCS: Reg = Reg(0x0_4900);
pub(crate) const RTTDCS_ARBITER_OFF: u32 = 1 << 6;
pub(crate) const RTTDQSEL: Reg = Reg(0x0_4904);
pub(crate) const RTTBCNRC: Reg = Reg(0x0_4984);
pub(crate) const MTQC: Reg = Reg(0x0_8120);
pub(crate) const DTXMXSZRQ: Reg = Reg(0x0_8100);
pub(crate) const TXPBSIZE: Table = Table::words(0x0_CC00, 8);
pub(crate) const TXPBTHRESH: Table = Table::words(0x0_4950, 8);

// Queues

/// The registers that receive and transmit rings have in common.
pub(crate) struct RingTables {
    pub(crate) base_low: Table,
    pub(crate) base_high: Table,
    pub(crate) len: Table,
    pub(crate) head: Table,
    pub(crate) tail: Table,
    pub(crate) control: Table,
}

impl RingTables {
    const fn from(first: u32, queues: u32) -> Self {
        Self {
            base_low: Table::per_queue(first, queues),
            base_high: Table::per_queue(first + 0x04, queues),
            len: Table::per_queue(first + 0x08, queues),
            head: Table::per_queue(first + 0x10, queues),
            tail: Table::per_queue(first + 0x18, queues),
            control: Table::per_queue(first + 0x28, queues),
        }
    }
}

/// Where a physical or a virtual function has the registers of its queues.
pub(crate) struct QueueTables {
    /// RDBAL, RDBAH, RDLEN, RDH, RDT and RXDCTL.
    pub(crate) rx: RingTables,
    /// TDBAL, TDBAH, TDLEN, TDH, TDT and TXDCTL.
    pub(crate) tx: RingTables,
    pub(crate) srrctl: Table,
    pub(crate) dca_rxctrl: Table,
    pub(crate) dca_txctrl: Table,
    pub(crate) eims: Reg,
}

pub(crate) const QUEUES: QueueTables = QueueTables {
    rx: RingTables::from(0x0_1000, 64),
    tx: RingTables::from(0x0_6000, 64),
    srrctl: Table::spaced(0x0_2100, 4, 16),
    dca_rxctrl: Table::spaced(0x0_2200, 4, 16),
    dca_txctrl: Table::per_queue(0x0_600C, 64),
    eims: EIMS,
};
pub(crate) const RING_ENABLE: u32 = 1 << 25;
pub(crate) const RING_FLUSH: u32 = 1 << 26;
pub(crate) const RXDCTL_STRIP_VLAN: u32 = 1 << 30;
pub(crate) const TXDCTL_THRESHOLDS: u32 = 0x007F_7F7F;
pub(crate) const SRRCTL_ONE_BUFFER: u32 = 1 << 25;
pub(crate) const SRRCTL_DROP_WHEN_EMPTY: u32 = 1 << 28;
pub(crate) const DCA_RXCTRL_RELAXED: u32 = 1 << 12 | 1 << 13 | 1 << 15;
pub(crate) const DCA_TXCTRL_RELAXED: u32 = 1 << 11;

// Interrupts

pub(crate) const EICR: Reg = Reg(0x0_0800);
pub(crate) const EICS: Reg = Reg(0x0_0808);
pub(crate) const EIAC: Reg = Reg(0x0_0810);
pub(crate) const EIMS: Reg = Reg(0x0_0880);
pub(crate) const EIMC: Reg = Reg(0x0_0888);
pub(crate) const CAUSE_QUEUES: u32 = 0xFFFF;
pub(crate) const CAUSE_LINK: u32 = 1 << 20;
pub(crate) const CAUSE_TEMPERATURE: u32 = 1 << 23;
/// Pin 0, to which the 82599's 10GBASE-T PHY signals.
pub(crate) const CAUSE_PHY_ALARM: u32 = 1 << 24;
/// Pin 2. Pin 1, the bit below, follows the partner's light, and says nothing of the module.
pub(crate) const CAUSE_MODULE: u32 = 1 << 26;
pub(crate) const CAUSE_ECC: u32 = 1 << 28;
pub(crate) const CAUSE_OTHER: u32 = 1 << 31;
pub(crate) const EIMC_EX: Table = Table::words(0x0_0AB0, 2);
pub(crate) const EIAM_EX: Table = Table::words(0x0_0AD0, 2);
pub(crate) const EITR: Table = Table::words(0x0_0820, 24);
pub(crate) const EITR_KEEP_COUNTER: u32 = 1 << 31;
pub(crate) const GPIE: Reg = Reg(0x0_0898);
pub(crate) const GPIE_PHY_ALARM: u32 = 1 << 0;
pub(crate) const GPIE_MODULE_EVENTS: u32 = 1 << 2;
pub(crate) const GPIE_MSIX_AUTO_MASK: u32 = 1 << 4 | 1 << 5 | 1 << 30 | 1 << 31;
pub(crate) const IVAR: Table = Table::words(0x0_0900, 64);
pub(crate) const IVAR_MISC: Reg = Reg(0x0_0A00);
pub(crate) const IVAR_VALID: u32 = 0x80;

// Statistics, all cleared by reading

pub(crate) const GPRC: Reg = Reg(0x0_4074);
pub(crate) const GPTC: Reg = Reg(0x0_4080);
pub(crate) const GORC: Table = Table::words(0x0_4088, 2);
pub(crate) const GOTC: Table = Table::words(0x0_4090, 2);
pub(crate) const MPC: Table = Table::words(0x0_3FA0, 8);
pub(crate) const QPRDC: Table = Table::spaced(0x0_1430, 0x40, 16);
pub(crate) const CRCERRS: Reg = Reg(0x0_4000);
pub(crate) const RLEC: Reg = Reg(0x0_4040);
pub(crate) const RUC: Reg = Reg(0x0_40A4);
pub(crate) const RFC: Reg = Reg(0x0_40A8);
pub(crate) const ROC: Reg = Reg(0x0_40AC);
pub(crate) const RJC: Reg = Reg(0x0_40B0);
pub(crate) const MLFC: Reg = Reg(0x0_4034);
pub(crate) const MRFC: Reg = Reg(0x0_4038);

/// A virtual function's registers. CTRL, STATUS and EITR are where the physical function has them.
pub(crate) mod vf {
    use super::{QueueTables, Reg, RingTables, Table};

    pub(crate) const LINKS: Reg = Reg(0x0010);
    pub(crate) const EICR: Reg = Reg(0x0100);
    pub(crate) const EIMS: Reg = Reg(0x0108);
    pub(crate) const EIMC: Reg = Reg(0x010C);
    pub(crate) const EIAC: Reg = Reg(0x0110);
    pub(crate) const EIAM: Reg = Reg(0x0114);
    /// In each of those five, a bit for each vector.
    pub(crate) const VECTORS: u32 = 0b111;
    pub(crate) const IVAR: Table = Table::words(0x0120, 4);
    pub(crate) const IVAR_MISC: Reg = Reg(0x0140);

    pub(crate) const MESSAGE: Table = Table::words(0x0200, 16);
    pub(crate) const MAILBOX: Reg = Reg(0x02FC);
    pub(crate) const MAILBOX_REQUEST: u32 = 1 << 0;
    pub(crate) const MAILBOX_ACKNOWLEDGE: u32 = 1 << 1;
    pub(crate) const MAILBOX_OURS: u32 = 1 << 2;
    pub(crate) const MAILBOX_HOST_WROTE: u32 = 1 << 4;
    pub(crate) const MAILBOX_RESETTING: u32 = 1 << 6;
    pub(crate) const MAILBOX_WAS_RESET: u32 = 1 << 7;

    pub(crate) const PSRTYPE: Reg = Reg(0x0300);
    pub(crate) const PSRTYPE_TWO_QUEUES: u32 = 1 << 29;
    pub(crate) const MRQC: Reg = Reg(0x3000);
    pub(crate) const RSSRK: Table = Table::words(0x3100, 10);
    pub(crate) const RETA: Table = Table::words(0x3200, 16);

    pub(crate) const QUEUES: QueueTables = QueueTables {
        rx: RingTables::from(0x1000, 8),
        tx: RingTables::from(0x2000, 8),
        srrctl: Table::per_queue(0x1014, 8),
        dca_rxctrl: Table::per_queue(0x100C, 8),
        dca_txctrl: Table::per_queue(0x200C, 8),
        eims: EIMS,
    };
    pub(crate) const TDWBAL: Table = Table::per_queue(0x2038, 8);
    pub(crate) const TDWBAH: Table = Table::per_queue(0x203C, 8);

    pub(crate) const GPRC: Table = Table::words(0x101C, 1);
    pub(crate) const GORC: Table = Table::words(0x1020, 2);
    pub(crate) const GPTC: Table = Table::words(0x201C, 1);
    pub(crate) const GOTC: Table = Table::words(0x2020, 2);
}
