//! Decides which of a model's parameters each word of the command line is for.
//!
//! A word is a literal value or the path of a file, and may start with `NAME=`. Arrays are read at once. Pictures and
//! videos are only identified here, and are decoded when their turn comes.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;

use lowtide::{Array, DType, Dimension, Parameter, Result, Tensor, TensorType, Tree, Value};
use lowtide_error::{bail, ensure, error};

use crate::files::{self, Contents, Picture};
use crate::literal;
use crate::shape::ShapeFlag;

/// What the command line gives for one parameter.
#[derive(Clone)]
pub enum Input {
    Value(Arc<Value<'static>>),
    /// A tensor of which only the type is known, from `--shape` or from the model's declaration.
    Type(TensorType),
    /// One picture for each call, or a single picture that all calls share.
    Pictures(Vec<Picture>),
    /// Video files and cameras, which play at the same time.
    Videos(Vec<OsString>),
}

impl Input {
    fn value(value: Value<'static>) -> Self {
        Self::Value(Arc::new(value))
    }

    pub fn pictures(&self) -> &[Picture] {
        if let Self::Pictures(pictures) = self { pictures } else { &[] }
    }
}

struct Binder<'a> {
    parameters: &'a [Parameter],
    inputs: Vec<Option<Input>>,
}

/// Returns the input for each parameter.
///
/// Named words are bound first, and the others fill the remaining parameters in order. If `shapes` is given, any
/// required parameter that is still left takes the shape that it declares.
pub fn bind(parameters: &[Parameter], words: &[OsString], shapes: Option<&[ShapeFlag]>) -> Result<Vec<Option<Input>>> {
    fill(Binder { parameters, inputs: vec![None; parameters.len()] }, words, shapes)
}

/// Returns the same inputs with other shapes. Values that have been read already are shared, not read again.
pub fn rebind(parameters: &[Parameter], bound: &[Option<Input>], shapes: &[ShapeFlag]) -> Result<Vec<Option<Input>>> {
    let inputs = bound.iter().map(|input| input.clone().filter(|input| !matches!(input, Input::Type(_)))).collect();
    fill(Binder { parameters, inputs }, &[], Some(shapes))
}

fn fill(mut binder: Binder, words: &[OsString], shapes: Option<&[ShapeFlag]>) -> Result<Vec<Option<Input>>> {
    let parameters = binder.parameters;
    let words: Vec<_> = words.iter().map(|word| (word, split_name(word))).collect();
    for named in [true, false] {
        for &(word, (name, value)) in words.iter().filter(|(_, (name, _))| name.is_some() == named) {
            // The word may be a mistyped name, or a mistyped path such as `runs/lr=0.2.npy`, so the error mentions
            // both.
            if named && let Err(unknown) = binder.find(name) {
                bail!(Input, "{}: there is no such file, and {unknown}", word.display());
            }
            binder.add_word(name, value)?;
        }
        for flag in shapes.into_iter().flatten().filter(|flag| flag.name.is_some() == named) {
            let index = binder.find(flag.name.as_deref())?;
            let dtype = flag.dtype.or(parameters[index].dtype).unwrap_or(DType::F32);
            binder.set(index, Input::Type(TensorType::new(dtype, flag.shape.clone())?))?;
        }
    }
    for (parameter, input) in parameters.iter().zip(&mut binder.inputs) {
        if input.is_none() && !parameter.optional {
            let name = &parameter.name;
            ensure!(
                shapes.is_some(),
                Input,
                "the model's input {name:?} is missing. Give it as {name}=FILE or {name}=VALUE"
            );
            *input = Some(Input::Type(declared_type(parameter)?));
        }
    }
    Ok(binder.inputs)
}

/// Splits `NAME=` from the front of a word. The path of an existing file and a camera's address are never split, since
/// they may contain `=` too.
pub fn split_name(word: &OsStr) -> (Option<&str>, &OsStr) {
    let is_address = |name: &str| {
        name.contains(":/")
            || word.to_str().is_some_and(|text| text.contains('@') && name.contains(':') && !name.ends_with(":0"))
    };
    match word.to_str().and_then(|text| text.split_once('=')) {
        Some((name, value)) if !Path::new(word).exists() && !is_address(name) => (Some(name), value.as_ref()),
        _ => (None, word),
    }
}

fn to_tensor(array: &Array) -> Result<Tensor<'static>> {
    Tensor::copy_from_bytes(array.bytes(), array.dtype(), array.shape())
}

/// Returns the type that a parameter declares, with a batch of 1 if its first axis is free.
fn declared_type(parameter: &Parameter) -> Result<TensorType> {
    let name = &parameter.name;
    ensure!(
        !parameter.decides_shape && parameter.annotation.is_none(),
        Input,
        "the model needs the value of its input {name:?}. Give it as {name}=FILE or {name}=VALUE"
    );
    let size = |(axis, dimension): (usize, &Dimension)| match dimension {
        Dimension::Fixed(size) => Some(*size),
        Dimension::Free(_) => (axis == 0).then_some(1),
    };
    match parameter.shape.as_ref().and_then(|shape| shape.iter().enumerate().map(size).collect::<Option<Vec<_>>>()) {
        Some(shape) => TensorType::new(parameter.dtype.unwrap_or(DType::F32), shape),
        None => bail!(
            Input,
            "the file does not fix the shape of the input {name:?}. Give one, as in --shape {name}=1x3x224x224"
        ),
    }
}

impl Binder<'_> {
    fn add_word(&mut self, name: Option<&str>, word: &OsStr) -> Result<()> {
        let path = Path::new(word);
        let parameter = self.find(name).map(|index| (index, &self.parameters[index]));
        // A word that is both a file's name and a literal means the file, if the parameter can take one.
        if let (Ok((index, parameter)), Some(text)) = (&parameter, word.to_str()) {
            let takes_files = parameter.annotation.as_ref().is_none_or(|declared| declared.contains("Tensor"));
            if !(takes_files && path.exists()) {
                let at_input = |error: lowtide::Error| error.at(format_args!("input {:?}", parameter.name));
                if let Some(value) = literal::parse(text, parameter).map_err(at_input)? {
                    return self.set(*index, Input::value(value.try_map(&mut to_tensor)?));
                }
                let declared = parameter.annotation.as_deref().unwrap_or_default();
                ensure!(
                    takes_files,
                    Input,
                    "the input {:?} takes a value of type {declared}, not {text:?}",
                    parameter.name
                );
            }
        }
        match files::read(path)? {
            Contents::Array(array) => self.set(parameter?.0, Input::value(Tree::Tensor(*array))),
            Contents::Archive(arrays) => self.add_archive(name, arrays).map_err(|error| error.at(path.display())),
            Contents::Picture(picture) => self.add_picture(name, picture),
            Contents::Video => self.add_video(name, word),
        }
    }

    /// Binds a .npz file. It is one list, tuple or dict if the parameter declares that, and otherwise holds several
    /// inputs.
    fn add_archive(&mut self, name: Option<&str>, arrays: Vec<(String, Tensor<'static>)>) -> Result<()> {
        let next = self.find(name);
        let declared = next.as_ref().ok().and_then(|&index| self.parameters[index].annotation.as_deref());
        let container =
            ["Dict", "Tuple", "List"].into_iter().find(|kind| declared.is_some_and(|text| text.contains(kind)));
        let count = arrays.len();
        let entries = arrays.into_iter().map(|(key, array)| (key, Tree::Tensor(array)));
        let whole = match container {
            Some("Dict") => Tree::Dict(entries.map(|(key, value)| (Tree::Str(key), value)).collect()),
            Some("Tuple") => Tree::Tuple(entries.map(|(_, value)| value).collect()),
            Some(_) => Tree::List(entries.map(|(_, value)| value).collect()),
            None => {
                ensure!(
                    name.is_none() || count == 1,
                    Input,
                    "it holds {count} arrays for one input. Leave out the name"
                );
                for (key, value) in entries {
                    let by_key = self.find(Some(&key));
                    let in_order = name.is_some() || (by_key.is_err() && (count == 1 || key.starts_with("arr_")));
                    self.set(if in_order { self.find(name)? } else { by_key? }, Input::value(value))?;
                }
                return Ok(());
            }
        };
        self.set(next?, Input::value(whole))
    }

    /// Binds a picture. Once every required input is filled, further pictures become further calls, and go to the last
    /// input that took a picture.
    fn add_picture(&mut self, name: Option<&str>, picture: Picture) -> Result<()> {
        let next = self.find(name);
        let is_needed = name.is_some() || next.as_ref().is_ok_and(|&index| !self.parameters[index].optional);
        let earlier = self.inputs.iter_mut().rev().find_map(|input| match input {
            Some(Input::Pictures(pictures)) if !is_needed => Some(pictures),
            _ => None,
        });
        match earlier {
            Some(pictures) => pictures.push(picture),
            None => self.set(next?, Input::Pictures(vec![picture]))?,
        }
        Ok(())
    }

    /// Binds a video or camera. All of them go to the same input.
    fn add_video(&mut self, name: Option<&str>, source: &OsStr) -> Result<()> {
        let next = self.find(name);
        match self.inputs.iter_mut().enumerate().find(|(_, input)| matches!(input, Some(Input::Videos(_)))) {
            Some((index, Some(Input::Videos(sources)))) => {
                ensure!(name.is_none() || next? == index, Input, "videos and cameras can go to one input only");
                sources.push(source.to_owned());
                Ok(())
            }
            _ => self.set(next?, Input::Videos(vec![source.to_owned()])),
        }
    }

    /// Finds the parameter that has this name. Without a name, it finds the first that has no input yet.
    fn find(&self, name: Option<&str>) -> Result<usize> {
        let takes = || match self.parameters {
            [] => "none".to_owned(),
            all => all.iter().map(|parameter| format!("{:?}", parameter.name)).collect::<Vec<_>>().join(", "),
        };
        let Some(name) = name else {
            let free = self.inputs.iter().position(Option::is_none);
            return free.ok_or_else(|| error!(Input, "too many inputs were given: the model takes {}", takes()));
        };
        let names = || self.parameters.iter().map(|parameter| parameter.name.as_str());
        let loosely = |known: &str| known.trim_end_matches(":0") == name.trim_end_matches(":0");
        let found = names().position(|known| known == name).or_else(|| names().position(loosely));
        found.ok_or_else(|| error!(Input, "the model has no input named {name:?}: it takes {}", takes()))
    }

    fn set(&mut self, index: usize, input: Input) -> Result<()> {
        let name = &self.parameters[index].name;
        ensure!(self.inputs[index].replace(input).is_none(), Input, "the input {name:?} is given twice");
        Ok(())
    }
}
