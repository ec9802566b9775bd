//! NumPy's .npz format: a ZIP archive of .npy files.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};

use lowtide::{Result, Tensor};
use lowtide_error::{bail, ensure};
use rawzip::path::EntryPath;
use rawzip::{CompressionMethod, RECOMMENDED_BUFFER_SIZE, ZipArchive, ZipArchiveWriter};

use super::{damaged, npy};

/// Reads every array with its name, in the archive's order.
pub fn read(file: File) -> Result<Vec<(String, Tensor<'static>)>> {
    let broken = |cause: rawzip::Error| damaged(".npz", cause);
    let mut buffer = vec![0; RECOMMENDED_BUFFER_SIZE];
    let archive = ZipArchive::from_file(file, &mut buffer).map_err(broken)?;
    let (mut records, mut arrays) = (archive.entries(&mut buffer), Vec::new());
    while let Some(record) = records.next_entry().map_err(broken)? {
        let path = String::from_utf8_lossy(record.file_path().as_bytes()).into_owned();
        let Some(name) = path.strip_suffix(".npy") else {
            bail!(Input, "it is a ZIP archive, but {path:?} in it is no array. Save arrays with numpy.savez")
        };
        let entry = archive.get_entry(record.wayfinder()).map_err(broken)?;
        let reader: Box<dyn Read> = match record.compression_method() {
            CompressionMethod::STORE => Box::new(entry.reader()),
            CompressionMethod::DEFLATE => Box::new(flate2::read::DeflateDecoder::new(entry.reader())),
            other => bail!(Input, "{path:?} is compressed with {other}. Save it with numpy.savez_compressed"),
        };
        let mut reader = entry.verifying_reader(reader);
        let array = npy::read(&mut reader, Some(record.uncompressed_size_hint())).map_err(|error| error.at(name))?;
        // Read to the end of the entry, because that is where its checksum is verified.
        io::copy(&mut reader, &mut io::sink()).map_err(|cause| damaged(".npz", cause))?;
        arrays.push((name.to_owned(), array));
    }
    ensure!(!arrays.is_empty(), Input, "it holds no arrays. Save them with numpy.savez");
    Ok(arrays)
}

/// Writes an uncompressed archive. Each entry is an array's name and the contents of its .npy file.
pub fn write<'a>(entries: impl Iterator<Item = (&'a str, io::Result<impl Read>)>, file: File) -> io::Result<()> {
    let (mut archive, mut taken) = (ZipArchiveWriter::new(BufWriter::new(file)), HashSet::new());
    for (name, contents) in entries {
        let mut path = entry_path(name);
        while !taken.insert(path.clone()) {
            path.insert(path.len() - ".npy".len(), '_');
        }
        // Only `conformant` marks a name as UTF-8, but it would take TensorFlow's `name:0` for a drive and a path.
        let path = if path.is_ascii() { EntryPath::verbatim(path.as_bytes()) } else { EntryPath::conformant(&path) };
        let (mut entry, config) = archive.new_file(path).start().map_err(io::Error::other)?;
        let mut writer = config.wrap(&mut entry);
        io::copy(&mut contents?, &mut writer)?;
        let (_, descriptor) = writer.finish().map_err(io::Error::other)?;
        entry.finish(descriptor).map_err(io::Error::other)?;
    }
    archive.finish().map_err(io::Error::other)?.flush()
}

/// Makes a safe path for an array. Names come from the model, and must not lead outside the folder when someone unzips
/// the file.
fn entry_path(name: &str) -> String {
    let plain = name.replace(|character: char| character == '\\' || character.is_control(), "_");
    let parts = plain.split('/').map(|part| if matches!(part, "" | "." | "..") { "_" } else { part });
    parts.collect::<Vec<_>>().join("/") + ".npy"
}
