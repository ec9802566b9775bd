//! NumPy's .npz format: a ZIP archive of .npy files.

use std::io::{self, Read, Write};

use lowtide::{Array, Result};
use lowtide_ir::{bail, ensure};
use rawzip::path::EntryPath;
use rawzip::{CompressionMethod, ZipArchive, ZipArchiveWriter};

use super::{damaged, npy};

pub fn read(file: &[u8]) -> Result<Vec<(String, Array)>> {
    let broken = |cause: rawzip::Error| damaged(".npz", cause);
    let archive = ZipArchive::from_slice(file).map_err(broken)?;
    let (mut records, mut arrays) = (archive.entries(), Vec::new());
    while let Some(record) = records.next_entry().map_err(broken)? {
        let path = String::from_utf8_lossy(record.file_path().as_bytes()).into_owned();
        let Some(name) = path.strip_suffix(".npy") else {
            bail!(Input, "it is a ZIP archive, but {path:?} in it is no array. Save arrays with numpy.savez")
        };
        let entry = archive.get_entry(record.wayfinder()).map_err(broken)?;
        let reader: Box<dyn Read> = match record.compression_method() {
            CompressionMethod::STORE => Box::new(entry.data()),
            CompressionMethod::DEFLATE => Box::new(flate2::bufread::DeflateDecoder::new(entry.data())),
            other => bail!(Input, "{path:?} is compressed with {other}. Save it with numpy.savez_compressed"),
        };
        let mut bytes = Vec::new();
        entry.verifying_reader(reader).read_to_end(&mut bytes).map_err(|cause| damaged(".npz", cause))?;
        arrays.push((name.to_owned(), npy::read(&bytes).map_err(|error| error.at(name))?));
    }
    ensure!(!arrays.is_empty(), Input, "it holds no arrays. Save them with numpy.savez");
    Ok(arrays)
}

pub fn write(arrays: &[(String, Array)], file: &mut impl Write) -> io::Result<()> {
    let mut archive = ZipArchiveWriter::new(file);
    for (name, array) in arrays {
        let path = entry_path(name);
        // Only the second marks a name as UTF-8, but it would take TensorFlow's `name:0` for a drive and a path.
        let path = if path.is_ascii() { EntryPath::verbatim(path.as_bytes()) } else { EntryPath::conformant(&path) };
        let (mut entry, config) = archive.new_file(path).start().map_err(io::Error::other)?;
        let mut writer = config.wrap(&mut entry);
        npy::write(array, &mut writer)?;
        let (_, descriptor) = writer.finish().map_err(io::Error::other)?;
        entry.finish(descriptor).map_err(io::Error::other)?;
    }
    archive.finish().map(drop).map_err(io::Error::other)
}

/// Names come from the model, and must not lead outside the folder of somebody who unzips the file.
fn entry_path(name: &str) -> String {
    let plain = name.replace(|character: char| character == '\\' || character.is_control(), "_");
    let parts = plain.split('/').map(|part| if matches!(part, "" | "." | "..") { "_" } else { part });
    parts.collect::<Vec<_>>().join("/") + ".npy"
}
