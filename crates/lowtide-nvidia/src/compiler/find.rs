//! Lists the places where NVRTC may be installed. It only reads folders, and runs no program.
//!
//! The order is: the places that the user named, the dynamic loader's path, CUDA toolkits, and NVIDIA's Python wheels.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The library's file names, the newest version first.
const NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];

/// Where NVIDIA's wheels for CUDA 13 and 12 put the library, relative to a site-packages folder.
const WHEEL_FOLDERS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];

/// Lists the libraries to try, in order: files that exist, and bare names for the loader to search for. `variable`
/// reads the environment.
pub fn candidates(folders: &[PathBuf], variable: &dyn Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let chosen = variable("LOWTIDE_NVRTC").unwrap_or_default();
    let mut found: Vec<PathBuf> =
        folders.iter().cloned().chain(std::env::split_paths(&chosen)).flat_map(libraries_at).collect();
    found.extend(NAMES.map(PathBuf::from));

    let toolkits = [path("CUDA_HOME"), path("CUDA_PATH"), Some("/usr/local/cuda".into()), path("CONDA_PREFIX")];
    found.extend(
        toolkits.iter().flatten().flat_map(|root| [root.join("lib64"), root.join("lib")]).flat_map(libraries_at),
    );

    let search_path = variable("PATH").unwrap_or_default();
    let mut pythons = std::env::split_paths(&search_path).map(|folder| folder.join("python3"));
    let python = pythons.find(|python| python.is_absolute() && python.is_file());
    let resolved = python.as_ref().and_then(|python| python.canonicalize().ok());
    let prefix_of = |program: Option<PathBuf>| Some(program?.parent()?.parent()?.to_owned());
    let prefixes = [
        path("VIRTUAL_ENV"),
        path("CONDA_PREFIX"),
        prefix_of(std::env::current_exe().ok()),
        prefix_of(python),
        prefix_of(resolved),
        path("HOME").map(|home| home.join(".local")),
        Some("/usr/local".into()),
        Some("/usr".into()),
    ];
    found.extend(prefixes.iter().flatten().flat_map(|prefix| site_packages(prefix)).flat_map(libraries_at));

    let mut seen = std::collections::HashSet::new();
    found.retain(|library| seen.insert(library.clone()));
    found
}

/// Lists the libraries at `place`, which may be the library itself, its folder, or a site-packages folder.
fn libraries_at(place: PathBuf) -> Vec<PathBuf> {
    let Ok(place) = std::path::absolute(place) else { return Vec::new() };
    let folders = [place.clone()].into_iter().chain(WHEEL_FOLDERS.map(|folder| place.join(folder)));
    let inside = folders.flat_map(|folder| NAMES.map(|name| folder.join(name)));
    [place].into_iter().chain(inside).filter(|library| library.is_file()).collect()
}

fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| entries_starting(&prefix.join(lib), "python3"));
    pythons.flat_map(|python| [python.join("site-packages"), python.join("dist-packages")]).collect()
}

/// Lists the entries whose names begin with `start`, sorted so that the choice does not depend on the file system.
pub fn entries_starting(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(start))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_installation_is_found_in_order() {
        let root = tempfile::tempdir().unwrap();
        let libraries = [
            "given/libnvrtc.so.12",
            "named/custom.so",
            "toolkit/lib64/libnvrtc.so.13",
            "conda/lib/libnvrtc.so.12",
            "venv/lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "python/lib/python3/dist-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "home/.local/lib/python3.9/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        ]
        .map(|library| root.path().join(library));
        for file in libraries.iter().chain([&root.path().join("python/bin/python3")]) {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        let variables = [
            ("LOWTIDE_NVRTC", "named/custom.so"),
            ("CUDA_HOME", "toolkit"),
            ("CONDA_PREFIX", "conda"),
            ("VIRTUAL_ENV", "venv"),
            ("PATH", "python/bin"),
            ("HOME", "home"),
        ];
        let variable = |name: &str| Some(root.path().join(variables.iter().find(|pair| pair.0 == name)?.1).into());
        let mut found = candidates(&[root.path().join("given")], &variable);
        assert_eq!(found[2..4], NAMES.map(PathBuf::from));
        found.retain(|library| library.starts_with(root.path()));
        assert_eq!(found, libraries);
    }
}
