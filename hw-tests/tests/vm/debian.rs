//! Downloads Debian packages with an apt state of our own. Nothing is installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The first suite whose QEMU has `vfio-user-pci`. The guest's programs come from its base.
const PROGRAM_SUITE: &str = "trixie-backports";
/// Its kernel and modules are packed in ways that need no further tools.
const KERNEL_SUITE: &str = "bookworm";
const SUITES: [&str; 3] = [KERNEL_SUITE, "trixie", PROGRAM_SUITE];

/// `dpdk-testpmd` is packaged with development files, which apt is told it has already.
const NOT_WANTED: [&str; 3] = ["libdpdk-dev", "python3", "sse4.2-support"];

/// Runs a program, and returns what it printed.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{program} failed ({}): {}",
        output.status,
        complaint.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The mirror from which this machine gets Debian, however its sources are written.
fn mirror() -> Result<String> {
    let sources = |flags: &[&str]| {
        let mut apt = Command::new("apt-get");
        run(apt
            .args(["indextargets", "--format", "$(REPO_URI)"])
            .args(flags))
        .context("the packages are fetched with apt, so this needs Debian")
    };
    let mut mirrors = sources(&["Origin: Debian", "Label: Debian"])?;
    if mirrors.is_empty() {
        // Before the first `apt-get update`, only what the sources themselves say is known.
        let release = fs::read_to_string("/etc/os-release")?;
        let codename = release
            .lines()
            .find_map(|line| line.strip_prefix("VERSION_CODENAME="));
        let suite = format!("Release: {}", codename.unwrap_or("stable"));
        mirrors = sources(&["--no-release-info", &suite, "Component: main"])?;
    }
    let first = mirrors.lines().next();
    Ok(first
        .context("apt knows no Debian mirror: add one, and run `apt-get update`")?
        .into())
}

pub(crate) struct Apt {
    state: PathBuf,
}

impl Apt {
    /// Fetches the package lists into the empty directory `state`.
    pub(crate) fn new(state: &Path) -> Result<Self> {
        for directory in ["lists/partial", "archives/partial", "empty"] {
            fs::create_dir_all(state.join(directory))?;
        }
        let mirror = mirror()?;
        let sources =
            SUITES.map(|suite| format!("deb [arch=amd64 target=Packages] {mirror} {suite} main\n"));
        fs::write(state.join("sources.list"), sources.concat())?;
        let installed = NOT_WANTED.map(|package| {
            format!("Package: {package}\nStatus: install ok installed\nArchitecture: amd64\nVersion: 999\n\n")
        });
        fs::write(state.join("status"), installed.concat())?;
        // Proxies and keys stay as the machine has them; its hooks, pins and lists do not apply.
        let here = state.display();
        let settings = format!(
            r#"#clear APT::Update;
            Dir::Etc {{ sourcelist "{here}/sources.list"; sourceparts "{here}/empty";
                        preferences "{here}/none"; preferencesparts "{here}/empty"; }};
            Dir::State {{ lists "{here}/lists"; status "{here}/status"; }};
            Dir::Cache "{here}" {{ archives "{here}/archives"; pkgcache "packages.bin"; }};
            APT {{ Default-Release "{PROGRAM_SUITE}"; Install-Recommends "false"; }};
            Acquire::Retries "3";
            "#
        );
        fs::write(state.join("apt.conf"), settings)?;
        let apt = Self {
            state: state.into(),
        };
        run(apt.command("apt-get").args(["update", "--error-on=any"]))?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .arg("-c")
            .arg(self.state.join("apt.conf"))
            .env("LC_ALL", "C");
        command
    }

    /// Downloads `packages` and all that they depend on, and returns the files.
    pub(crate) fn with_dependencies(&self, packages: &[&str]) -> Result<Vec<PathBuf>> {
        run(self
            .command("apt-get")
            .args(["install", "--yes", "--download-only"])
            .args(packages))?;
        packages_in(&self.state.join("archives"))
    }

    /// Downloads one package from the kernel's suite, and returns the file.
    pub(crate) fn beside_kernel(&self, package: &str) -> Result<PathBuf> {
        let directory = self.state.join(package);
        fs::create_dir(&directory)?;
        let mut apt = self.command("apt-get");
        run(apt
            .args(["download", &format!("{package}/{KERNEL_SUITE}")])
            .current_dir(&directory))?;
        packages_in(&directory)?
            .pop()
            .context("apt downloaded nothing")
    }

    /// Downloads the current kernel's package, and returns the file.
    pub(crate) fn kernel(&self) -> Result<PathBuf> {
        let newest = format!("linux-image-amd64/{KERNEL_SUITE}");
        let relations = run(self.command("apt-cache").args(["depends", &newest]))?;
        let package = relations
            .lines()
            .find_map(|line| line.trim().strip_prefix("Depends: "));
        self.beside_kernel(package.context("linux-image-amd64 names no kernel")?)
    }
}

fn packages_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(directory)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "deb"));
    Ok(paths)
}
