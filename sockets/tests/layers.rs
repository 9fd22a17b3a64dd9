//! The library's layers import downwards only.

use std::fs;
use std::path::{Path, PathBuf};

/// The modules of each layer below the public types, from the bottom up. `random` is a function.
const LAYERS: [&[&str]; 5] = [
    &["counters", "error", "family", "random", "settings"],
    &["device"],
    &["ip"],
    &["engine"],
    &["runtime"],
];

fn source_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => (entries.flat_map(|entry| source_files(&entry.unwrap().path()))).collect(),
        Err(_) => Vec::from_iter(Some(path.with_extension("rs")).filter(|file| file.exists())),
    }
}

/// What follows `crate::` in `code`, or a chain of `super::` that is `depth` long.
fn imports(code: &str, depth: usize) -> Vec<String> {
    let code: String = (code.lines())
        .map(|line| line.split("//").next().unwrap_or_default())
        .collect();
    let code = code.split("#[cfg(test)]").next().unwrap_or_default();
    let code = code.replace("(in crate::", "(");
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let first_word = |path: &str| {
        path.chars()
            .take_while(|c| c.is_alphanumeric() || *c == '_')
            .collect()
    };
    code.split("crate::").skip(1).map(first_word).collect()
}

#[test]
fn no_layer_imports_from_above() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for (level, layer) in LAYERS.iter().enumerate() {
        let allowed = LAYERS[..=level].concat();
        let files: Vec<_> = (layer.iter())
            .flat_map(|module| source_files(&root.join(module)))
            .collect();
        assert!(!files.is_empty(), "{layer:?} has moved");
        for file in files {
            let components = file.strip_prefix(&root).unwrap().components().count();
            let depth = components - usize::from(file.ends_with("mod.rs"));
            for import in imports(&fs::read_to_string(&file).unwrap(), depth) {
                let file = file.display();
                assert!(allowed.contains(&&*import), "{file} uses crate::{import}");
            }
        }
    }
}
