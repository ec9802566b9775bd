//! Parses a `SavedModel` message: picks one of its meta graphs, and reads that graph's signatures.

use std::collections::BTreeMap;

use lowtide_error::{Result, bail};

use super::data_type::DataType;
use super::fields::{find, find_string, map_entry};
use super::graph::GraphDef;
use super::tensor::{PartialShape, read_shape};
use crate::protobuf::Message;

#[derive(Default)]
pub(crate) struct MetaGraph {
    pub graph: GraphDef,
    pub signatures: BTreeMap<String, Signature>,
    /// The node that loads the variables from the checkpoint.
    pub restore_op: Option<String>,
    /// Nodes that TensorFlow runs once, after the variables are loaded.
    pub init_ops: Vec<String>,
    /// The release of TensorFlow that wrote it.
    pub release: String,
}

#[derive(Default)]
pub(crate) struct Signature {
    pub inputs: BTreeMap<String, TensorInfo>,
    pub outputs: BTreeMap<String, TensorInfo>,
}

#[derive(Clone, Default)]
pub(crate) struct TensorInfo {
    /// The tensor's name in the graph. It is empty for a sparse or ragged tensor.
    pub tensor: String,
    pub data_type: Option<DataType>,
    pub shape: PartialShape,
}

impl MetaGraph {
    /// Reads the meta graph that is meant for serving.
    pub(super) fn choose(mut saved_model: Message) -> Result<Self> {
        let mut candidates = Vec::new();
        while let Some(field) = saved_model.next_field()? {
            if field.number == 2 {
                candidates.push((read_tags(field.message()?)?, field.message()?));
            }
        }
        // Further tags, such as `tpu`, mark variants for other hardware.
        let serving = candidates.iter().filter(|(tags, _)| tags.iter().any(|tag| tag == "serve"));
        match (serving.min_by_key(|(tags, _)| tags.len()), &candidates[..]) {
            (Some((_, message)), _) | (None, [(_, message)]) => Self::read(message.clone()),
            (None, []) => bail!(Model, "the file holds no graph. It is cut short or not a model: export it again"),
            (None, _) => bail!(Model, "none of the SavedModel's graphs has the tag `serve`. Export it for serving"),
        }
    }

    fn read(mut message: Message) -> Result<Self> {
        let mut meta = Self::default();
        while let Some(field) = message.next_field()? {
            match field.number {
                1 => meta.release = find_string(field.message()?, 5)?,
                2 => meta.graph = GraphDef::read(field.message()?)?,
                3 => meta.restore_op = Some(find_string(field.message()?, 3)?).filter(|name| !name.is_empty()),
                4 => {
                    if let (name, Some(collection)) = map_entry(&field)?
                        && matches!(&name[..], "legacy_init_op" | "saved_model_main_op")
                        && let Some(nodes) = find(collection.message()?, 1)?
                    {
                        meta.init_ops.push(find_string(nodes.message()?, 1)?);
                    }
                }
                5 => {
                    let (name, Some(signature)) = map_entry(&field)? else { continue };
                    let signature = Signature::read(signature.message()?)?;
                    if name == "__saved_model_init_op" {
                        meta.init_ops.extend(signature.outputs.into_values().map(|info| info.tensor));
                    } else if name != "__saved_model_train_op" {
                        meta.signatures.insert(name, signature);
                    }
                }
                _ => {}
            }
        }
        Ok(meta)
    }
}

fn read_tags(meta_graph: Message) -> Result<Vec<String>> {
    let mut tags = Vec::new();
    if let Some(info) = find(meta_graph, 1)? {
        let mut info = info.message()?;
        while let Some(field) = info.next_field()? {
            if field.number == 4 {
                tags.push(field.string()?);
            }
        }
    }
    Ok(tags)
}

impl Signature {
    fn read(mut message: Message) -> Result<Self> {
        message.budget().charge(64, 256)?;
        let mut signature = Self::default();
        while let Some(field) = message.next_field()? {
            let side = match field.number {
                1 => &mut signature.inputs,
                2 => &mut signature.outputs,
                _ => continue,
            };
            if let (name, Some(info)) = map_entry(&field)? {
                side.insert(name, TensorInfo::read(info.message()?)?);
            }
        }
        Ok(signature)
    }
}

impl TensorInfo {
    fn read(mut message: Message) -> Result<Self> {
        message.budget().charge(256, 768)?;
        let mut info = Self::default();
        while let Some(field) = message.next_field()? {
            match field.number {
                1 => info.tensor = field.string()?,
                2 => info.data_type = Some(DataType::new(field.int()?)),
                3 => info.shape = read_shape(field.message()?)?,
                _ => {}
            }
        }
        Ok(info)
    }
}
