//! The methods that `TcpSocket` and `UdpSocket` have alike, only because Tokio's do.

macro_rules! old_tos_names {
    () => {
        /// The former name of [`set_tos_v4`](Self::set_tos_v4).
        #[deprecated = "use `set_tos_v4`"]
        pub fn set_tos(&self, tos: u32) -> std::io::Result<()> {
            self.set_tos_v4(tos)
        }

        /// The former name of [`tos_v4`](Self::tos_v4).
        #[deprecated = "use `tos_v4`"]
        pub fn tos(&self) -> std::io::Result<u32> {
            self.tos_v4()
        }
    };
}

macro_rules! device_options {
    () => {
        /// Fails with `Unsupported` for any interface: the kernel's routes choose a packet's link.
        pub fn bind_device(&self, interface: Option<&[u8]>) -> std::io::Result<()> {
            match interface {
                None | Some([]) => Ok(()),
                Some(_) => Err(crate::error::Error::BindDevice.into()),
            }
        }

        /// The interface to which the socket is tied, which is none.
        pub fn device(&self) -> std::io::Result<Option<Vec<u8>>> {
            Ok(None)
        }
    };
}

pub(super) use {device_options, old_tos_names};
