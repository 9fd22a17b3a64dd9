//! A Unix socket's name, which goes when the socket does.
//!
//! A listener's name appears only when it is ready. A datagram socket's is there from the start,
//! because its receivers see the path that it was bound to, whatever that is renamed to.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};

use super::Error;

/// Who may use a socket, besides root.
#[derive(Clone, Copy)]
pub(super) struct Access {
    /// In place of this process's.
    pub(super) user: Option<u32>,
    pub(super) group: Option<u32>,
}

pub(super) struct SocketFile {
    path: PathBuf,
    /// Where the name is now: beside `path`, until it is published.
    current: PathBuf,
}

impl SocketFile {
    /// Binds a non-blocking socket. A datagram socket passes its senders' credentials.
    pub(super) fn bind(path: &Path, kind: Type, access: Access) -> Result<(Self, Socket), Error> {
        let failed = |cause| Error::Socket {
            path: path.into(),
            cause,
        };
        let new_socket = || Socket::new(Domain::UNIX, kind.nonblocking(), None).map_err(failed);
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.file_type().is_socket() {
                return Err(failed(io::ErrorKind::AlreadyExists.into()));
            }
            let answer = new_socket()?.connect(&SockAddr::unix(path).map_err(failed)?);
            match answer.map_err(|error| error.raw_os_error()) {
                Err(Some(libc::ECONNREFUSED)) => {}
                Err(Some(libc::EACCES)) => return Err(Error::ForeignSocket(path.into())),
                _ => return Err(Error::AlreadyRunning(path.into())),
            }
        }
        let is_datagram = kind == Type::DGRAM;
        let socket = new_socket()?;
        socket.set_passcred(is_datagram).map_err(failed)?;
        let file = Self {
            path: path.into(),
            current: if is_datagram {
                path.into()
            } else {
                hidden(path)
            },
        };
        file.prepare(&socket, access).map_err(failed)?;
        Ok((file, socket))
    }

    fn prepare(&self, socket: &Socket, Access { user, group }: Access) -> io::Result<()> {
        fs::create_dir_all(self.current.parent().unwrap_or(Path::new("/")))?;
        let _ = fs::remove_file(&self.current);
        // The name takes this mode, less the umask, so it is never more open than it should be.
        rustix::fs::fchmod(socket, 0o600.into())?;
        socket.bind(&SockAddr::unix(&self.current)?)?;
        std::os::unix::fs::chown(&self.current, user, group)?;
        if group.is_some() {
            fs::set_permissions(&self.current, Permissions::from_mode(0o660))?;
        }
        Ok(())
    }

    pub(super) fn publish(&mut self) -> Result<(), Error> {
        fs::rename(&self.current, &self.path).map_err(|cause| Error::Socket {
            path: self.path.clone(),
            cause,
        })?;
        self.current.clone_from(&self.path);
        Ok(())
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // Under --user this may no longer be allowed. The next start replaces the name then.
        let _ = fs::remove_file(&self.current);
    }
}

fn hidden(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.with_file_name(format!(".{name}"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

    use super::*;

    #[test]
    fn a_socket_out_of_reach_is_not_taken_for_a_running_daemon() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("control");
        drop(UnixDatagram::bind(&path).unwrap());
        fs::set_permissions(&path, Permissions::from_mode(0o000)).unwrap();
        // Capabilities are a thread's own, and with them root would get through.
        let attempt = std::thread::spawn(move || {
            let mut sets = capabilities(None).unwrap();
            sets.effective = CapabilitySet::empty();
            set_capabilities(None, sets).unwrap();
            let access = Access {
                user: None,
                group: None,
            };
            let bound = SocketFile::bind(&path, Type::DGRAM, access);
            matches!(bound, Err(Error::ForeignSocket(_)))
        });
        assert!(attempt.join().unwrap());
    }
}
