//! A .npy file that grows along its first axis.
//!
//! Results are written past the end first, and only then counted in the header, whose length never changes. Readers
//! ignore bytes that the header does not count, so the file is valid even if the process is killed between the two.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use lowtide::{DType, TensorType};

use crate::files::npy;
use crate::outputs::Elements;

pub struct GrowingArray {
    pub path: PathBuf,
    /// The open file, after [`GrowingArray::hold`]. Otherwise it is opened for each use, since a model may have more
    /// outputs than a process may have descriptors.
    held: Option<File>,
    /// The type of one call's result, as it is saved.
    ty: TensorType,
    /// The number of calls whose results the header counts.
    pub calls: usize,
}

impl GrowingArray {
    /// Creates an empty file. NumPy has no bf16, so that is saved as f32, which holds it exactly.
    pub fn create(path: PathBuf, ty: &TensorType) -> io::Result<Self> {
        let dtype = if ty.dtype == DType::BF16 { DType::F32 } else { ty.dtype };
        File::create_new(&path)?;
        Ok(Self { path, held: None, ty: TensorType { dtype, shape: ty.shape.clone() }, calls: 0 })
    }

    /// Keeps the file open, so that it can be renamed and still grow.
    pub fn hold(&mut self) -> io::Result<()> {
        self.held = Some(self.open()?);
        Ok(())
    }

    /// Writes one call's result past the end. It does not count until [`GrowingArray::commit`].
    pub fn write(&self, elements: &Elements) -> io::Result<()> {
        let mut file = self.open_at(self.calls)?;
        if elements.ty().dtype == self.ty.dtype {
            return file.write_all(elements.bytes());
        }
        elements.pieces().try_for_each(|piece| file.write_all(piece.cast(self.ty.dtype).bytes()))
    }

    /// Adds all the results of `other`, which has the same type.
    pub fn append(&mut self, other: &Self) -> io::Result<()> {
        io::copy(&mut other.data()?, &mut self.open_at(self.calls)?)?;
        self.commit(other.calls)
    }

    /// Rewrites the header to count the results of `calls` more calls.
    pub fn commit(&mut self, calls: usize) -> io::Result<()> {
        self.open()?.write_all_at(&self.header(self.calls + calls), 0)?;
        self.calls += calls;
        Ok(())
    }

    /// Truncates whatever was written and not committed.
    pub fn roll_back(&self) -> io::Result<()> {
        self.open()?.set_len(self.offset(self.calls))
    }

    /// Returns the header for this many calls' results, joined along the first axis as one batch would have given them.
    pub fn header(&self, calls: usize) -> Vec<u8> {
        let mut joined = self.ty.clone();
        match joined.shape.first_mut() {
            Some(rows) => *rows *= calls,
            None if calls == 1 => {}
            None => joined.shape.push(calls),
        }
        npy::header(&joined)
    }

    /// Reads the committed elements, without the header.
    pub fn data(&self) -> io::Result<io::Take<File>> {
        Ok(self.open_at(0)?.take((self.calls * self.ty.bytes()) as u64))
    }

    fn offset(&self, call: usize) -> u64 {
        (self.header(1).len() + call * self.ty.bytes()) as u64
    }

    fn open_at(&self, call: usize) -> io::Result<File> {
        let mut file = self.open()?;
        file.seek(SeekFrom::Start(self.offset(call))).map(|_| file)
    }

    fn open(&self) -> io::Result<File> {
        self.held.as_ref().map_or_else(|| File::options().read(true).write(true).open(&self.path), File::try_clone)
    }
}
