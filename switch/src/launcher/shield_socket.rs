//! The socket at which a shield waits for daemons.
//!
//! It lies in a folder that only the daemon's user may enter, since the daemon makes it anew for
//! each shield, long after it has given up its privileges.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::config::{Account, Nic};

const SOCKET: &str = "socket";

pub(crate) struct ShieldSocket {
    folder: PathBuf,
}

/// A shield that is running.
pub(crate) struct Found {
    /// A connection to it, which does not block.
    pub(crate) tether: Socket,
    pub(crate) pid: Pid,
    pub(crate) uid: u32,
}

impl Found {
    pub(crate) fn kill(&self) -> io::Result<()> {
        Ok(kill_process(self.pid, Signal::KILL)?)
    }
}

impl ShieldSocket {
    /// That of the daemon whose first link has this `interface`.
    pub(crate) fn of_interface(state_dir: &Path, interface: &str) -> Self {
        let folder = state_dir.join(format!("shield-{interface}"));
        Self { folder }
    }

    /// That of the daemon that last ran a shield on `card`.
    pub(crate) fn of_card(state_dir: &Path, card: &Nic) -> Self {
        let folder = state_dir.join(format!("{card}.shield"));
        Self { folder }
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.folder.join(SOCKET)
    }

    /// Makes the folder `user`'s, and lets it be found by each of `cards`, and by no other.
    pub(crate) fn prepare(&self, user: Option<Account>, cards: &[&Nic]) -> io::Result<()> {
        SockAddr::unix(self.path())?;
        let state_dir = self.folder.parent().unwrap_or(Path::new("/"));
        fs::create_dir_all(state_dir)?;
        let mut folder = DirBuilder::new();
        folder.recursive(true).mode(0o700).create(&self.folder)?;
        let uid = user.map_or(rustix::process::geteuid().as_raw(), |user| user.uid);
        lchown(&self.folder, Some(uid), None)?;
        // A socket from before may be another user's.
        let _ = lchown(self.path(), Some(uid), None);
        self.aliases()?.into_iter().try_for_each(fs::remove_file)?;
        cards.iter().try_for_each(|card| {
            let alias = Self::of_card(state_dir, card).folder;
            let _ = fs::remove_file(&alias);
            symlink(self.folder.file_name().unwrap_or_default(), alias)
        })
    }

    /// The links to the folder, one for each card.
    fn aliases(&self) -> io::Result<Vec<PathBuf>> {
        let folder = fs::canonicalize(&self.folder)?;
        let entries = fs::read_dir(folder.parent().unwrap_or(&folder))?;
        let is_alias = |path: &PathBuf| {
            path.is_symlink() && fs::canonicalize(path).is_ok_and(|target| target == folder)
        };
        let paths = entries.flatten().map(|entry| entry.path());
        Ok(paths.filter(is_alias).collect())
    }

    /// The shield that listens here, if it is a process of the folder's owner.
    pub(crate) fn find(&self) -> Option<Found> {
        let tether = self.connect().ok()?;
        let who = usnet_tapdev::peer_credentials(&tether).ok()?;
        let pid = Pid::from_raw(who.pid?.try_into().ok()?)?;
        let uid = fs::metadata(&self.folder).ok()?.uid();
        (who.uid == uid).then_some(Found { tether, pid, uid })
    }

    /// A listener for a new shield, and a connection that waits on it.
    pub(crate) fn listen(&self) -> io::Result<(Socket, Socket)> {
        let listener = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
        self.remove();
        listener.bind(&SockAddr::unix(self.path())?)?;
        listener.listen(1)?;
        Ok((listener, self.connect()?))
    }

    pub(crate) fn remove(&self) {
        let _ = fs::remove_file(self.path());
    }

    /// Kills the shield that a daemon has left on `card`, and removes its traces, unless it serves
    /// other cards too. Returns whether it has killed one.
    pub(crate) fn clear(state_dir: &Path, card: &Nic) -> io::Result<bool> {
        let socket = Self::of_card(state_dir, card);
        if socket.aliases().is_ok_and(|aliases| aliases.len() > 1) {
            return fs::remove_file(&socket.folder).map(|()| false);
        }
        let killed = socket.find().map(|shield| shield.kill()).transpose()?;
        socket.remove();
        let _ = fs::canonicalize(&socket.folder).and_then(fs::remove_dir);
        let _ = fs::remove_file(&socket.folder);
        Ok(killed.is_some())
    }

    fn connect(&self) -> io::Result<Socket> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(self.path())?)?;
        Ok(socket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_of_its_present_cards_takes_the_folder_along() {
        let state_dir = tempfile::tempdir().unwrap();
        let [a, b, gone] = ["tap:a", "tap:b", "tap:c"].map(|card| card.parse().unwrap());
        let socket = ShieldSocket::of_interface(state_dir.path(), "usnet0");
        socket.prepare(None, &[&a, &gone]).unwrap();
        socket.prepare(None, &[&a, &b]).unwrap();
        for card in [&a, &b] {
            assert!(socket.folder.exists());
            ShieldSocket::clear(state_dir.path(), card).unwrap();
        }
        assert_eq!(fs::read_dir(&state_dir).unwrap().count(), 0);
    }
}
