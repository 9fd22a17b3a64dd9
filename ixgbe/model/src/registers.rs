//! The register map. An access to any other offset is a violation.

/// How a register answers when nothing more is modelled for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    /// Stores what is written, until a reset.
    Plain,
    /// Stores what is written, through resets.
    Sticky,
    /// Like `Sticky`, and holds rubbish at power-on.
    Table,
    /// Stores nothing.
    Fixed,
    /// Clears when read.
    Counter,
}

/// A register, or an array of `count` of them `stride` bytes apart.
pub(crate) struct Layout {
    pub(crate) reg: Reg,
    pub(crate) class: Class,
    pub(crate) offset: u32,
    pub(crate) count: usize,
    pub(crate) stride: u32,
    pub(crate) initial: u32,
}

macro_rules! registers {
    (@or $default:literal) => { $default };
    (@or $default:literal $value:literal) => { $value };
    ($($class:ident { $($name:ident $offset:literal $([$count:literal $(; $stride:literal)?])? $(= $initial:literal)?),* $(,)? })*) => {
        /// A register, by the datasheet's name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[expect(non_camel_case_types, clippy::upper_case_acronyms)]
        pub(crate) enum Reg { $($($name,)*)* }

        /// In the order of [`Reg`].
        pub(crate) const LAYOUTS: &[Layout] = &[$($(Layout {
            reg: Reg::$name,
            class: Class::$class,
            offset: $offset,
            count: registers!(@or 1 $($count)?),
            stride: registers!(@or 4 $($($stride)?)?),
            initial: registers!(@or 0 $($initial)?),
        },)*)*];
    };
}

// NAME offset [count; stride] = value after reset
registers! {
    Plain {
        // General
        CTRL 0x0, CTRL_EXT 0x18, I2CCTL 0x28 = 0xF, LEDCTL 0x200, EXVET 0x5078, GCR_EXT 0x11050,
        EEC 0x10010, EERD 0x10014, GRC 0x10200, WUC 0x5800, WUFC 0x5808, WUS 0x5810,
        HICR 0x15F00, FWSTS 0x15F0C, FLEX_MNG 0x15800 [448],
        // Interrupts
        EICR 0x800, EICS 0x808, EIAC 0x810, EIMS 0x880, EIMC 0x888, EIAM 0x890, EITRSEL 0x894,
        GPIE 0x898, IVAR 0x900 [64], IVAR_MISC 0xA00, EITR 0x122A0 [128],
        EICS_EX 0xA90 [2], EIMS_EX 0xAA0 [2], EIMC_EX 0xAB0 [2], EIAM_EX 0xAD0 [2],
        // MAC
        HLREG0 0x4240 = 0x0801_2FFB, MAXFRS 0x4268 = 0x05EE_0000, MSCA 0x425C, MSRWD 0x4260,
        MACC 0x4330, CORECTL 0x14F00, PCS1GLCTL 0x4208, PCS1GANA 0x4218,
        // Flow control
        MFLCN 0x4294, FCCFG 0x3D00, PFCTOP 0x3008, FCTTV 0x3200 [4], FCRTL 0x3220 [8],
        FCRTH 0x3260 [8], FCRTV 0x32A0,
        // Receive path
        RXCTRL 0x3000, RDRXCTL 0x2F00 = 0x0010_8800, RXPBSIZE 0x3C00 [8], RSCDBU 0x3028,
        FCTRL 0x5080, RXCSUM 0x5000, RFCTL 0x5008, VLNCTRL 0x5088 = 0x8100, MCSTCTRL 0x5090,
        MRQC 0xEC80, PSRTYPE 0xEA00 [64], SECRXCTRL 0x8D00 = 0x1, RQSMR 0x2300 [32],
        // Receive queues
        RDBAL 0x1000 [128; 0x40], RDBAH 0x1004 [128; 0x40], RDLEN 0x1008 [128; 0x40],
        DCA_RXCTRL 0x100C [128; 0x40] = 0xB200, RDH 0x1010 [128; 0x40],
        SRRCTL 0x1014 [128; 0x40] = 0x402, RDT 0x1018 [128; 0x40], RXDCTL 0x1028 [128; 0x40],
        RSCCTL 0x102C [128; 0x40],
        // Transmit path
        DMATXCTL 0x4A80 = 0x8100_0014, DTXMXSZRQ 0x8100 = 0x10, MTQC 0x8120, TXPBSIZE 0xCC00 [8],
        TXPBTHRESH 0x4950 [8], RTTDCS 0x4900, RTTDQSEL 0x4904, RTTBCNRM 0x4980, RTTBCNRC 0x4984,
        SECTXCTRL 0x8800 = 0x1, SECTXBUFFAF 0x8808, SECTXMINIFG 0x8810, TQSM 0x8600 [32],
        // Transmit queues
        TDBAL 0x6000 [128; 0x40], TDBAH 0x6004 [128; 0x40], TDLEN 0x6008 [128; 0x40],
        DCA_TXCTRL 0x600C [128; 0x40] = 0x2A00, TDH 0x6010 [128; 0x40], TDT 0x6018 [128; 0x40],
        TXDCTL 0x6028 [128; 0x40], TDWBAL 0x6038 [128; 0x40], TDWBAH 0x603C [128; 0x40],
        // Features that other drivers set up or switch off, with no effect here
        ETQF 0x5128 [8], ETQS 0xEC00 [8], SYNQF 0xEC30, FTQF 0xE600 [128],
        PFVTCTL 0x51B0, PFDTXGSWC 0x8220, PFVML2FLT 0xF000 [64], RTRUP2TC 0x3020,
        DCA_CTRL 0x11074, ETAG_ETYPE 0x5084,
        FDIRCTRL 0xEE00, FDIRHASH 0xEE28, FDIRCMD 0xEE2C, FDIRHKEY 0xEE68, FDIRSKEY 0xEE6C,
        TSYNCRXCTL 0x5188, TSYNCTXCTL 0x8C00, RXMTRL 0x5120, SYSTIML 0x8C0C, SYSTIMH 0x8C10,
        SYSTIMR 0x8C58, TIMINCA 0x8C14, TSAUXC 0x8C20, TSIM 0x8C68, TSSDP 0x3C,
    }
    Sticky {
        ESDP 0x20, AUTOC 0x42A0, AUTOC2 0x42A8, MANC 0x5820,
    }
    Table {
        RAL 0xA200 [128; 8], RAH 0xA204 [128; 8], MPSAR 0xA600 [256], MTA 0x5200 [128],
        VFTA 0xA000 [128], PFUTA 0xF400 [128], PFVLVF 0xF100 [64], PFVLVFB 0xF200 [128],
        RETA 0xEB00 [32], ERETA 0xEE80 [96], RSSRK 0xEB80 [10],
    }
    Fixed {
        STATUS 0x8, LINKS 0x42A4, ANLP1 0x42B0, LINKS2 0x4324, PCS1GLSTA 0x420C, PCS1GANLP 0x421C,
        SWSM 0x10140, SW_FW_SYNC 0x10160,
        MMNGC 0x42D0, FWSM 0x10148, FACTPS 0x10150, EEMNGCTL 0x10110 = 0x000C_0000,
        // IPsec is fused off.
        SECRXSTAT 0x8D04, SECTXSTAT 0x8804 = 0x3,
        RXSTMPH 0x51A4, TXSTMPH 0x8C08,
    }
    Counter {
        CRCERRS 0x4000, ILLERRC 0x4004, ERRBC 0x4008, MSPDC 0x4010, MLFC 0x4034, MRFC 0x4038,
        RLEC 0x4040, RUC 0x40A4, RFC 0x40A8, ROC 0x40AC, RJC 0x40B0, XEC 0x4120, MPC 0x3FA0 [8],
        GPRC 0x4074, BPRC 0x4078, MPRC 0x407C, GORCL 0x4088, GORCH 0x408C, PRC 0x405C [6],
        GPTC 0x4080, BPTC 0x40F4, MPTC 0x40F0, GOTCL 0x4090, GOTCH 0x4094, PTC 0x40D8 [6],
        TPR 0x40D0, TPT 0x40D4, TORL 0x40C0, TORH 0x40C4,
        QPRC 0x1030 [16; 0x40], QBRC_L 0x1034 [16; 0x40], QBRC_H 0x1038 [16; 0x40],
        QPRDC 0x1430 [16; 0x40], QPTC 0x8680 [16], QBTC_L 0x8700 [16; 8], QBTC_H 0x8704 [16; 8],
        // These stay at zero.
        LXONTXC 0x3F60, LXOFFTXC 0x3F68, LXONRXCNT 0x41A4, LXOFFRXCNT 0x41A8,
        PXONTXC 0x3F00 [8], PXOFFTXC 0x3F20 [8], PXONRXCNT 0x4140 [8], PXOFFRXCNT 0x4160 [8],
        PXON2OFFCNT 0x3240 [8], MNGPRC 0x40B4, MNGPDC 0x40B8, MNGPTC 0xCF90, SSVPC 0x8780,
        O2BGPTC 0x41C4, O2BSPC 0x87B0, B2OSPC 0x41C0, B2OGPRC 0x2F90,
        FDIRUSTAT 0xEE50, FDIRFSTAT 0xEE54, FDIRMATCH 0xEE58, FDIRMISS 0xEE5C,
        FCCRC 0x5118, FCOERPDC 0x241C, FCLAST 0x2424, FCOEPRC 0x2428, FCOEDWRC 0x242C,
        FCOEPTC 0x8784, FCOEDWTC 0x8788, TXDGPC 0x87A0, LSECTX 0x8A3C [5], LSECRX 0x8F40 [17],
    }
}

/// Second addresses, mostly inherited from the 82598: register, offset, count and stride.
pub(crate) const ALIASES: &[(Reg, u32, usize, u32)] = &[
    (Reg::SRRCTL, 0x2100, 16, 4),
    (Reg::DCA_RXCTRL, 0x2200, 16, 4),
    (Reg::RAL, 0x5400, 16, 8),
    (Reg::RAH, 0x5404, 16, 8),
    (Reg::PSRTYPE, 0x5480, 16, 4),
    (Reg::MRQC, 0x5818, 1, 4),
    (Reg::RETA, 0x5C00, 32, 4),
    (Reg::RSSRK, 0x5C80, 10, 4),
    (Reg::QPTC, 0x6030, 16, 0x40),
];

impl Layout {
    /// Where element `index` is. Two kinds of array are split in two.
    pub(crate) fn offset_of(&self, index: usize) -> u32 {
        let index = u32::try_from(index).expect("arrays are short");
        let offset = self.offset + index * self.stride;
        match (self.reg, self.offset) {
            (Reg::EITR, _) if index < 24 => 0x820 + 4 * index,
            (_, 0x1000..0x1030) if index >= 64 => offset + 0xB000,
            _ => offset,
        }
    }
}

impl Reg {
    pub(crate) fn layout(self) -> &'static Layout {
        &LAYOUTS[self as usize]
    }

    /// The halves of the 36-bit counter that this is one of. Reading the high half clears both.
    pub(crate) fn byte_counter(self) -> Option<[Self; 2]> {
        let pairs = [
            [Self::GORCL, Self::GORCH],
            [Self::GOTCL, Self::GOTCH],
            [Self::TORL, Self::TORH],
            [Self::QBRC_L, Self::QBRC_H],
            [Self::QBTC_L, Self::QBTC_H],
        ];
        pairs.into_iter().find(|pair| pair.contains(&self))
    }

    /// The bits that exist. The others read as zero.
    pub(crate) fn bits(self) -> u32 {
        match self {
            Self::RDBAL | Self::TDBAL => 0xFFFF_FF80,
            Self::RDLEN | Self::TDLEN => 0x000F_FF80,
            Self::RDH | Self::RDT | Self::TDH | Self::TDT => 0xFFFF,
            Self::RAH => !0x000C_0000,
            _ => u32::MAX,
        }
    }
}
