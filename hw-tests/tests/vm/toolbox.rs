//! QEMU, the guest's kernel and its programs, kept in the build folder.

use std::env;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::agent;
use crate::debian::{Apt, run};

const PACKAGES: &[&str] = &[
    "qemu-system-x86",
    "xz-utils",
    "busybox-static",
    "libmnl0", // for ethtool
    "iproute2",
    "systemd",
    "procps",
    "dpdk-dev",
    "librte-mempool-ring25",
];

const MODULES: &str = "virtio virtio_ring virtio_pci virtio_pci_modern_dev virtio_pci_legacy_dev \
    netfs fscache 9p 9pnet 9pnet_virtio tun irqbypass vfio vfio_virqfd vfio_iommu_type1 \
    vfio-pci-core vfio-pci dca xfrm_algo libphy mdio mdio_devres ixgbe ixgbevf macvlan macvtap tap \
    inet_diag tcp_diag udp_diag bonding tls 8021q garp mrp stp llc";

/// Where the test network installs this program. The guest sees it at the same path.
pub(crate) const PROGRAMS: &str = "/run/bin";
/// What the guest's `/usr/bin/usnetd` leads to.
pub(crate) const INSTALLED: &str = "/var/lib/usnetd.installed";
pub(crate) const INITRAMFS: &str = "/run/initramfs";

pub(crate) struct Toolbox {
    directory: PathBuf,
    own_qemu: Option<PathBuf>,
}

impl Toolbox {
    /// Fetches everything, unless an earlier run has.
    pub(crate) fn prepare(own_qemu: Option<PathBuf>) -> Result<Self> {
        ensure!(
            env::consts::ARCH == "x86_64",
            "the guest runs this program too, so it needs x86-64"
        );
        let toolbox = Self {
            directory: Path::new(env!("CARGO_TARGET_TMPDIR")).join("vm"),
            own_qemu,
        };

        let (receipt, contents) = (
            toolbox.directory.join("contents"),
            format!("{PACKAGES:?} {MODULES}"),
        );
        if fs::read_to_string(&receipt).ok().as_ref() != Some(&contents) {
            println!(
                "Fetching QEMU, a kernel, systemd, ethtool and DPDK into {}",
                toolbox.directory.display()
            );
            toolbox.fetch().context("cannot fetch the guest and QEMU")?;
            fs::write(receipt, contents)?;
        }
        Ok(toolbox)
    }

    fn fetch(&self) -> Result<()> {
        if self.directory.exists() {
            fs::remove_dir_all(&self.directory)?;
        }
        fs::create_dir_all(self.modules())?;
        let scratch = tempfile::tempdir_in(&self.directory)?;
        let apt = Apt::new(scratch.path())?;
        let mut packages = apt.with_dependencies(PACKAGES)?;
        // A newer one cannot set the RSS table through this kernel.
        packages.push(apt.beside_kernel("ethtool")?);
        for package in packages {
            run(Command::new("dpkg-deb")
                .arg("--extract")
                .arg(package)
                .arg(self.directory.join("root")))?;
        }

        // That suite still keeps it outside `/usr`.
        fs::rename(
            self.directory.join("root/sbin/ethtool"),
            self.usr().join("bin/ethtool"),
        )?;

        // Where the packaged unit looks for it. The guest cannot write to its `/usr`.
        symlink(INSTALLED, self.usr().join("bin/usnetd"))?;

        // The whole package unpacks to 400 MB.
        let mut archive = Command::new("dpkg-deb")
            .arg("--fsys-tarfile")
            .arg(apt.kernel()?)
            .stdout(Stdio::piped())
            .spawn()?;
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--wildcards", "*/vmlinuz-*"])
            .current_dir(self.modules());
        tar.args(MODULES.split(' ').map(|module| format!("*/{module}.ko")));
        run(tar.stdin(archive.stdout.take().context("no pipe")?))?;
        archive.wait()?;
        self.decompress_kernel()?;
        Ok(fs::remove_dir_all(self.modules().join("boot"))?)
    }

    /// Under emulation, a kernel takes longer to decompress itself than to boot.
    fn decompress_kernel(&self) -> Result<()> {
        const XZ_MAGIC: &[u8] = b"\xFD7zXZ\0";
        let image = self
            .modules()
            .join(format!("boot/vmlinuz-{}", self.kernel_release()?));
        let start = fs::read(&image)?
            .windows(XZ_MAGIC.len())
            .position(|bytes| bytes == XZ_MAGIC);
        let mut stream = File::open(image)?;
        stream.seek(SeekFrom::Start(
            start.context("the kernel is not packed with xz")? as u64,
        ))?;
        let mut xz = self.fetched("xz");
        run(xz
            .args(["--decompress", "--single-stream"])
            .stdin(stream)
            .stdout(File::create(self.kernel())?))?;
        Ok(())
    }

    /// The guest's `/usr`, which holds QEMU as well.
    pub(crate) fn usr(&self) -> PathBuf {
        self.directory.join("root/usr")
    }

    pub(crate) fn kernel(&self) -> PathBuf {
        self.directory.join("vmlinux")
    }

    /// A tree that holds only `lib/modules`.
    fn modules(&self) -> PathBuf {
        self.directory.join("modules")
    }

    fn kernel_release(&self) -> Result<String> {
        let entry = fs::read_dir(self.modules().join("lib/modules"))?.next();
        Ok(entry
            .context("the kernel has no modules")??
            .file_name()
            .display()
            .to_string())
    }

    /// A fetched program, run with the C library that was fetched with it.
    fn fetched(&self, program: &str) -> Command {
        let libraries = self.usr().join("lib/x86_64-linux-gnu");
        let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
        command
            .arg("--library-path")
            .arg(&libraries)
            .arg(self.usr().join("bin").join(program));
        command.env("QEMU_MODULE_DIR", libraries.join("qemu"));
        command
    }

    pub(crate) fn qemu(&self) -> Command {
        if let Some(program) = &self.own_qemu {
            return Command::new(program);
        }
        let mut qemu = self.fetched("qemu-system-x86_64");
        for firmware in ["share/qemu", "share/seabios"] {
            qemu.arg("-L").arg(self.usr().join(firmware));
        }
        qemu
    }

    /// One line that names QEMU and the kernel. Fails if this QEMU is of no use.
    pub(crate) fn versions(&self) -> Result<String> {
        let banner = run(self.qemu().arg("--version"))?;
        let qemu = banner.lines().next().unwrap_or_default();
        let options = run(self.qemu().args(["-device", "vfio-user-pci,help"])).unwrap_or_default();
        ensure!(
            options.contains("socket="),
            "{qemu} has no vfio-user-pci: use 10.1 or later"
        );
        Ok(format!("{qemu}, Linux {}", self.kernel_release()?))
    }

    /// Makes the initramfs and the guest's programs, in the private `/run`.
    pub(crate) fn furnish_guests(&self) -> Result<()> {
        symlink(agent::program_name(), Path::new(PROGRAMS).join(agent::NAME))?;
        let root = tempfile::tempdir_in("/run")?;
        let (init, busybox) = (root.path().join("init"), self.usr().join("bin/busybox"));
        fs::write(&init, include_str!("init.sh"))?;
        for path in [root.path(), &init] {
            fs::set_permissions(path, PermissionsExt::from_mode(0o755))?;
        }
        let script = r#"mkdir bin && cp "$0" bin && cp -r "$1/lib" . && "$0" depmod -b . "$2" &&
            find . | "$0" cpio -o -H newc -R 0:0 > "$3""#;
        let mut shell = Command::new(&busybox);
        shell
            .args(["sh", "-c", script])
            .arg(&busybox)
            .arg(self.modules());
        run(shell
            .args([&self.kernel_release()?, INITRAMFS])
            .current_dir(&root))?;
        Ok(())
    }
}
