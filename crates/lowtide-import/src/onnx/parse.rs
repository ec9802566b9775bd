//! Parses an ONNX file's protobuf messages into a [`Model`]. The field numbers are those of `onnx.proto`.

use std::collections::HashMap;

use lowtide_error::{Result, error};

use super::model::{Attribute, Declared, Function, Graph, Model, Node, OperatorId};
use super::ops;
use super::schedule::{lease_tables, schedule};
use super::tensor::{TensorReader, element_type};
use crate::program::Dimension;
use crate::protobuf::Message;

/// The estimated memory of a node, including its entries in the tracer's tables, but not its names and attributes.
const NODE_BYTES: usize = 160;
const NAME_BYTES: usize = 24;

pub struct Parser<'a> {
    tensors: TensorReader<'a>,
    operators: HashMap<&'static str, OperatorId>,
    keep_intermediates: bool,
}

impl<'a> Parser<'a> {
    pub fn new(tensors: TensorReader<'a>, keep_intermediates: bool) -> Self {
        Self { tensors, operators: ops::all().map(|(id, operator)| (operator.name, id)).collect(), keep_intermediates }
    }

    /// Parses a `ModelProto`. The main graph is left unscheduled, because the user may still choose its inputs and
    /// outputs.
    pub fn model(mut self, mut message: Message) -> Result<Model> {
        let (mut graph, mut opset, mut functions) = (None, None, HashMap::new());
        while let Some(field) = message.next_field()? {
            match field.number {
                7 => graph = Some(self.graph(field.message()?)?),
                8 => opset = standard_opset(field.message()?)?.or(opset),
                25 => functions.extend([self.function(field.message()?)?]),
                _ => {}
            }
        }
        let graph = graph
            .ok_or_else(|| error!(Model, "the ONNX file has no graph. It may be cut short: copy or export it again"))?;
        Ok(Model { graph, opset, functions, stored_bytes: self.tensors.finish()? })
    }

    fn graph(&mut self, mut message: Message) -> Result<Graph> {
        message.budget().charge(128, 2 * size_of::<Graph>())?;
        let mut graph = Graph::default();
        while let Some(field) = message.next_field()? {
            match field.number {
                1 => graph.nodes.push(self.node(field.message()?)?),
                5 => graph.initializers.extend([self.tensors.read(field.message()?)?]),
                11 => graph.inputs.push(declared(field.message()?)?),
                12 => graph.outputs.push(declared(field.message()?)?),
                13 if self.keep_intermediates => graph.intermediates.push(declared(field.message()?)?),
                15 => graph.initializers.extend([self.tensors.refuse_sparse(field.message()?)?]),
                _ => {}
            }
        }
        // Old files list every weight among the inputs.
        graph.intermediates.extend(graph.inputs.extract_if(.., |input| graph.initializers.contains_key(&input.name)));
        Ok(graph)
    }

    fn function(&mut self, mut message: Message) -> Result<(String, Function)> {
        let [mut name, mut domain, mut overload] = [const { String::new() }; 3];
        message.budget().charge(128, 4 * size_of::<Function>())?;
        let mut function = Function { body: Graph::default(), opset: None, defaults: Vec::new() };
        while let Some(field) = message.next_field()? {
            match field.number {
                1 => name = field.string()?,
                4 => function.body.inputs.push(Declared { name: field.string()?, ..Declared::default() }),
                5 => function.body.outputs.push(Declared { name: field.string()?, ..Declared::default() }),
                7 => function.body.nodes.push(self.node(field.message()?)?),
                9 => function.opset = standard_opset(field.message()?)?.or(function.opset),
                10 => domain = field.string()?,
                11 => function.defaults.push(self.attribute(field.message()?)?),
                13 => overload = field.string()?,
                _ => {}
            }
        }
        let _tables = lease_tables(&function.body, message.budget())?;
        schedule(&mut function.body)?;
        Ok((qualified(&domain, name, &overload), function))
    }

    fn node(&mut self, mut message: Message) -> Result<Node> {
        let [mut name, mut kind, mut domain, mut overload] = [const { String::new() }; 4];
        let (mut inputs, mut outputs, mut attributes) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(field) = message.next_field()? {
            match field.number {
                1 => inputs.push(field.string()?),
                2 => outputs.push(field.string()?),
                3 => name = field.string()?,
                4 => kind = field.string()?,
                5 => attributes.push(self.attribute(field.message()?)?),
                7 => domain = field.string()?,
                8 => overload = field.string()?,
                _ => {}
            }
        }
        let names = inputs.len() + outputs.len();
        message.budget().charge(128 + 48 * names, NODE_BYTES + NAME_BYTES * names)?;
        [&mut inputs, &mut outputs].into_iter().for_each(Vec::shrink_to_fit);
        attributes.shrink_to_fit();
        let kind = qualified(&domain, kind, &overload);
        let name = [&name].into_iter().chain(&outputs).find(|name| !name.is_empty()).unwrap_or(&kind).as_str().into();
        Ok(Node { operator: self.operators.get(kind.as_str()).copied(), kind, name, inputs, outputs, attributes })
    }

    fn attribute(&mut self, mut message: Message) -> Result<(String, Attribute)> {
        let (mut name, mut kind, mut single) = (String::new(), 0, None);
        let (mut floats, mut ints, mut texts) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(field) = message.next_field()? {
            match field.number {
                1 => name = field.string()?,
                2 => single = Some(Attribute::Float(field.float()?)),
                3 => single = Some(Attribute::Int(field.int()?)),
                4 => single = Some(field.short_string()?.map_or(Attribute::Other, Attribute::Text)),
                5 => single = Some(Attribute::Tensor(self.tensors.read(field.message()?)?.1)),
                6 => {
                    let mut graph = self.graph(field.message()?)?;
                    let _tables = lease_tables(&graph, message.budget())?;
                    schedule(&mut graph)?;
                    single = Some(Attribute::Graph(Box::new(graph)));
                }
                7 => field.push_floats(&mut floats)?,
                8 => field.push_ints(&mut ints)?,
                9 => texts.push(field.string()?),
                20 => kind = field.int()?,
                21 => single = Some(field.string()?).filter(|to| !to.is_empty()).map(Attribute::Reference).or(single),
                _ => {}
            }
        }
        // Some writers leave out a value that is zero or empty.
        let attribute = match (kind, single) {
            (_, Some(single)) => single,
            (1, _) => Attribute::Float(0.0),
            (2, _) => Attribute::Int(0),
            (3, _) => Attribute::Text(String::new()),
            (6, _) => Attribute::Floats(floats),
            (7, _) => Attribute::Ints(ints),
            (8, _) => Attribute::Texts(texts),
            _ => Attribute::Other,
        };
        Ok((name, attribute))
    }
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn qualified(domain: &str, name: String, overload: &str) -> String {
    let name = if is_standard(domain) { name } else { format!("{domain}.{name}") };
    if overload.is_empty() { name } else { format!("{name}:{overload}") }
}

fn standard_opset(mut message: Message) -> Result<Option<i64>> {
    let (mut domain, mut version) = (String::new(), None);
    while let Some(field) = message.next_field()? {
        match field.number {
            1 => domain = field.string()?,
            2 => version = Some(field.int()?),
            _ => {}
        }
    }
    Ok(version.filter(|_| is_standard(&domain)))
}

fn declared(mut message: Message) -> Result<Declared> {
    message.budget().charge(128, 4 * size_of::<Declared>())?;
    let mut declared = Declared::default();
    while let Some(field) = message.next_field()? {
        match field.number {
            1 => declared.name = field.string()?,
            2 => read_type(field.message()?, &mut declared)?,
            _ => {}
        }
    }
    Ok(declared)
}

fn read_type(mut message: Message, declared: &mut Declared) -> Result<()> {
    while let Some(kind) = message.next_field()? {
        match kind.number {
            1 => {}
            4 if !declared.sequence => declared.sequence = true,
            9 => declared.optional = true,
            6 => continue,
            _ => {
                declared.dtype = Some(Err(error!(Unsupported, "lowtide has no maps, sparse tensors or nested lists")));
                continue;
            }
        }
        let mut content = kind.message()?;
        while let Some(field) = content.next_field()? {
            match (kind.number, field.number) {
                (1, 1) => declared.dtype = Some(field.int()?).filter(|&code| code != 0).map(element_type),
                (1, 2) => declared.shape = Some(shape(field.message()?)?),
                (_, 1) => read_type(field.message()?, declared)?,
                _ => {}
            }
        }
    }
    Ok(())
}

fn shape(mut message: Message) -> Result<Vec<Dimension>> {
    let mut shape = Vec::new();
    while let Some(entry) = message.next_field()? {
        let (mut entry, mut dimension) = (entry.message()?, Dimension::Free(String::new()));
        while let Some(field) = entry.next_field()? {
            match field.number {
                1 => dimension = usize::try_from(field.int()?).map_or(dimension, Dimension::Fixed),
                2 => dimension = Dimension::Free(field.string()?),
                _ => {}
            }
        }
        shape.push(dimension);
    }
    Ok(shape)
}
