//! Saves results as they come, and holds none of them.
//!
//! Each array of each feed grows in a .npy file of its own, called a part, in a folder beside the destination. For a
//! .npy destination, the first feed's part takes the destination's place with its first result and goes on growing
//! there. All other parts are joined when the run ends. A process that is killed leaves them as valid files.

mod destination;
mod growing;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};

use lowtide::{Error, Result, TensorType};
use lowtide_error::{bail, ensure, error};
use tempfile::TempDir;

use self::destination::{Destination, short_name};
use self::growing::GrowingArray;
use crate::files::npz;
use crate::outputs::{Elements, Outputs, arrays};

/// The file that `-o` names.
pub struct OutputFile {
    /// The path as the user wrote it.
    path: PathBuf,
    destination: Destination,
    is_archive: bool,
    /// The arrays of the first result, which all later ones must match.
    types: Vec<(String, TensorType)>,
    /// For each feed that has given a result, one part for each array.
    parts: BTreeMap<usize, Vec<GrowingArray>>,
    folder: Option<TempDir>,
    /// Whether the first feed's part has been moved to the destination.
    is_in_place: bool,
}

impl OutputFile {
    /// Checks that the file can be written, and that it is none of the files that the run reads.
    pub fn new<'a>(path: &Path, mut inputs: impl Iterator<Item = &'a Path>) -> Result<Self> {
        let shown = path.display();
        let is_archive = match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "npy" || extension == "npz" => extension == "npz",
            _ => bail!(Input, "{shown} has no known ending. Use .npy for one result, or .npz for any number"),
        };
        let destination = Destination::check(path).map_err(|cause| unwritable(path, &cause))?;
        if let Some(input) = inputs.find(|input| destination.is_same_file(input)) {
            bail!(Input, "-o {shown} would overwrite the input {}. Choose another name", input.display());
        }
        let (path, types, parts) = (path.to_owned(), Vec::new(), BTreeMap::new());
        Ok(Self { path, destination, is_archive, types, parts, folder: None, is_in_place: false })
    }

    /// Saves all the arrays of one call, or none of them. A run without feeds gives 0 for `feed`.
    pub fn add(&mut self, feed: usize, outputs: &Outputs) -> Result<()> {
        self.check_types(arrays(outputs).map(|(name, elements)| (name.to_owned(), elements.ty().clone())).collect())?;
        let elements: Vec<_> = arrays(outputs).map(|(_, elements)| elements).collect();
        self.write(feed, &elements).map_err(|cause| unwritable(&self.path, &cause))
    }

    /// Completes the file, with each feed's results after the previous feed's. If there are no results, it leaves the
    /// destination as it was.
    pub fn finish(mut self) -> Result<()> {
        let mut feeds: Vec<_> = std::mem::take(&mut self.parts).into_values().collect();
        feeds.retain(|parts| parts.iter().all(|part| part.calls > 0));
        let joined = match &mut feeds[..] {
            [] => Ok(()),
            all if self.is_archive => self.write_archive(all),
            [first, others @ ..] => self.join_array(&mut first[0], others),
        };
        joined.map_err(|cause| match (unwritable(&self.path, &cause), self.folder.take()) {
            (error, Some(folder)) => error.with_remedy(format_args!("The results are in {}", folder.keep().display())),
            (error, None) => error,
        })
    }

    fn check_types(&mut self, types: Vec<(String, TensorType)>) -> Result<()> {
        let (path, count) = (self.path.display(), types.len());
        if self.types.is_empty() {
            ensure!(count > 0, Input, "the model gives no array, so there is nothing to save in {path}");
            let is_held = self.is_archive || count == 1;
            ensure!(is_held, Input, "the model gives {count} arrays, and {path} can hold one. Use .npz");
            self.types = types;
        } else if types != self.types {
            let list = |types: &[(String, TensorType)]| {
                types.iter().map(|(_, ty)| ty.to_string()).collect::<Vec<_>>().join(", ")
            };
            bail!(
                Input,
                "results of {} and of {} cannot be joined in one file, so {path} ends before the first that differs. \
                 Give the pictures one --size",
                list(&self.types),
                list(&types)
            );
        }
        Ok(())
    }

    fn write(&mut self, feed: usize, elements: &[&Elements]) -> io::Result<()> {
        let parts = match self.parts.entry(feed) {
            Entry::Occupied(parts) => parts.into_mut(),
            Entry::Vacant(place) => {
                let folder = self.folder.take().map_or_else(|| self.destination.new_folder(), Ok)?;
                let folder = self.folder.insert(folder).path();
                let create = |(index, (name, ty)): (usize, &(String, TensorType))| {
                    GrowingArray::create(folder.join(format!("feed{feed}-{index}-{}.npy", short_name(name))), ty)
                };
                place.insert(self.types.iter().enumerate().map(create).collect::<io::Result<_>>()?)
            }
        };
        let written = parts.iter().zip(elements).try_for_each(|(part, elements)| part.write(elements));
        written.inspect_err(|_| parts.iter().for_each(|part| _ = part.roll_back()))?;
        parts.iter_mut().try_for_each(|part| part.commit(1))?;

        if feed == 0 && !self.is_archive && !self.is_in_place && self.destination.is_replaceable {
            parts[0].hold()?;
            self.destination.receive(&parts[0].path)?;
            self.is_in_place = true;
            self.folder.take_if(|_| self.parts.len() == 1);
        }
        Ok(())
    }

    fn join_array(&self, first: &mut GrowingArray, others: &[Vec<GrowingArray>]) -> io::Result<()> {
        for part in others.iter().flatten() {
            first.append(part).inspect_err(|_| _ = first.roll_back())?;
            fs::remove_file(&part.path)?;
        }
        if self.is_in_place { Ok(()) } else { self.destination.receive(&first.path) }
    }

    fn write_archive(&self, feeds: &[Vec<GrowingArray>]) -> io::Result<()> {
        let contents = |index: usize| {
            let header = feeds[0][index].header(feeds.iter().map(|parts| parts[index].calls).sum());
            let start: Box<dyn Read> = Box::new(Cursor::new(header));
            feeds.iter().try_fold(start, |before, parts| Ok(Box::new(before.chain(parts[index].data()?)) as _))
        };
        let path = feeds[0][0].path.with_file_name("joined.npz");
        let entries = self.types.iter().enumerate().map(|(index, (name, _))| (name.as_str(), contents(index)));
        let written = npz::write(entries, File::create(&path)?).and_then(|()| self.destination.receive(&path));
        written.inspect_err(|_| _ = fs::remove_file(&path))
    }
}

fn unwritable(path: &Path, cause: &io::Error) -> Error {
    error!(Input, "cannot write {}: {cause}", path.display())
}
