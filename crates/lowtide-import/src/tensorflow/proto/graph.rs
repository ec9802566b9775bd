//! Parses `GraphDef` and its library of functions, and the references by which nodes name their inputs.

use std::collections::HashMap;

use lowtide_error::{Result, error};

use super::fields::{find, find_string, map_entry};
use super::node::NodeDef;
use crate::protobuf::Message;

#[derive(Default)]
pub(crate) struct GraphDef {
    pub nodes: Vec<NodeDef>,
    pub library: Library,
    /// The version of the graph format that its writer used.
    pub producer: i64,
}

impl GraphDef {
    pub fn read(mut message: Message) -> Result<Self> {
        let mut graph = Self::default();
        while let Some(field) = message.next_field()? {
            match field.number {
                1 => graph.nodes.push(NodeDef::read(field.message()?)?),
                2 => graph.library.extend(field.message()?)?,
                4 => graph.producer = find(field.message()?, 1)?.map_or(Ok(0), |producer| producer.int())?,
                _ => {}
            }
        }
        Ok(graph)
    }
}

/// Functions by name. They are parsed on demand, because most only save, restore or train the model.
#[derive(Default)]
pub(crate) struct Library(HashMap<String, Message>);

impl Library {
    fn extend(&mut self, mut message: Message) -> Result<()> {
        while let Some(field) = message.next_field()? {
            if field.number == 1
                && let Some(signature) = find(field.message()?, 1)?
            {
                self.0.insert(find_string(signature.message()?, 1)?, field.message()?);
            }
        }
        Ok(())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn function(&self, name: &str) -> Result<FunctionDef> {
        let (mut message, mut function) = (self.message(name)?, FunctionDef::default());
        let mut returned = HashMap::new();
        while let Some(field) = message.next_field()? {
            match field.number {
                3 => function.nodes.push(NodeDef::read(field.message()?)?),
                4 | 6 => {
                    let (key, value) = map_entry(&field)?;
                    let value = value.map_or(Ok(String::new()), |value| value.string())?;
                    if field.number == 4 {
                        returned.insert(key, value);
                    } else {
                        function.targets.push(value);
                    }
                }
                _ => {}
            }
        }
        function.arguments = self.signature_names(name, 2)?;
        for output in self.output_names(name)? {
            let result = returned.remove(&output);
            function.results.push(result.ok_or_else(|| error!(Model, "function {name} never sets `{output}`"))?);
        }
        Ok(function)
    }

    pub fn output_names(&self, function: &str) -> Result<Vec<String>> {
        self.signature_names(function, 3)
    }

    fn signature_names(&self, function: &str, number: u32) -> Result<Vec<String>> {
        let mut names = Vec::new();
        if let Some(signature) = find(self.message(function)?, 1)? {
            let mut signature = signature.message()?;
            while let Some(field) = signature.next_field()? {
                if field.number == number {
                    signature.budget().charge(256, 512)?;
                    names.push(find_string(field.message()?, 1)?);
                }
            }
        }
        Ok(names)
    }

    fn message(&self, name: &str) -> Result<Message> {
        self.0.get(name).cloned().ok_or_else(|| error!(Model, "the graph calls function {name}, which the file lacks"))
    }
}

#[derive(Default)]
pub(crate) struct FunctionDef {
    pub arguments: Vec<String>,
    pub nodes: Vec<NodeDef>,
    /// For each output, a [`Reference`] to its tensor.
    pub results: Vec<String>,
    /// The nodes that must run for their side effects.
    pub targets: Vec<String>,
}

/// A parsed input of a node. It is written `node` or `node:index` in a graph, and `argument` or `node:output:index` in
/// a function. In both, `^node` is a control dependency, which only has to run first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reference<'a> {
    pub node: &'a str,
    /// The name of the output that `index` is relative to.
    pub output: Option<&'a str>,
    pub index: usize,
    pub is_control: bool,
}

impl<'a> Reference<'a> {
    pub fn parse(text: &'a str) -> Self {
        let name = text.strip_prefix('^').unwrap_or(text);
        let numbered = name.rsplit_once(':').and_then(|(rest, index)| Some((rest, index.parse::<u32>().ok()?)));
        let (rest, index) = numbered.unwrap_or((name, 0));
        let (node, output) = rest.split_once(':').map_or((rest, None), |(node, output)| (node, Some(output)));
        Self { node, output, index: index as usize, is_control: name.len() < text.len() }
    }
}
