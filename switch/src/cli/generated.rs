//! Keeps the manual pages and shell completions in `dist/generated` in step with the command line.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use clap::CommandFactory;
use clap_complete::{Generator, Shell};

use super::Command;

fn generate() -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        let text = files.entry(shell.file_name("usnetd")).or_default();
        clap_complete::generate(shell, &mut Command::command(), "usnetd", text);
    }
    let mut root = Command::command();
    root.build();
    for command in root.get_subcommands().chain([&root]) {
        let page = clap_mangen::Man::new(command.clone())
            .section("8")
            .source("usnet");
        page.render(files.entry(page.get_filename()).or_default())
            .unwrap();
    }
    files
}

#[test]
fn manual_pages_and_completions_are_current() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("dist/generated");
    for (name, text) in generate() {
        if env::var_os("USNET_REGENERATE").is_some() {
            fs::write(folder.join(&name), &text).unwrap();
        }
        assert!(
            fs::read(folder.join(&name)).is_ok_and(|kept| kept == text),
            "{name} is out of date; run `USNET_REGENERATE=1 cargo test -p usnetd --lib manual_pages`"
        );
    }
}
