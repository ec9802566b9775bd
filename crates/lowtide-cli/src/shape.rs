//! Parses shapes and element types, in the many spellings that people type or paste.

use std::str::FromStr;

use lowtide::DType;

/// The value of `--shape`, written as `[NAME=]1x3x112x112[:i64]`.
#[derive(Clone, Debug, PartialEq)]
pub struct ShapeFlag {
    pub name: Option<String>,
    pub shape: Vec<usize>,
    pub dtype: Option<DType>,
}

impl FromStr for ShapeFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // TensorFlow's names contain colons, so split off the name before looking for the type.
        let (name, rest) = text.rsplit_once('=').map_or((None, text), |(name, rest)| (Some(name.trim().into()), rest));
        let (sizes, dtype) = rest.split_once(':').map_or((rest, None), |(sizes, dtype)| (sizes, Some(dtype)));
        Ok(Self { name, shape: parse_sizes(sizes)?, dtype: dtype.map(parse_dtype).transpose()? })
    }
}

/// Parses whole numbers that are separated by `x`, `×`, `*`, commas or spaces, and may be in brackets.
pub fn parse_sizes(text: &str) -> Result<Vec<usize>, String> {
    let text = text.trim();
    let inside = |(open, close)| text.strip_prefix(open)?.strip_suffix(close);
    let bare = [("(", ")"), ("[", "]"), ("torch.Size([", "])")].into_iter().find_map(inside);
    if bare.is_some_and(|bare| bare.trim().is_empty()) || text == "scalar" {
        return Ok(Vec::new());
    }
    let bare = bare.unwrap_or(text).trim();
    let parts = bare.strip_suffix(',').unwrap_or(bare).split(['x', 'X', '×', '*', ',']);
    // An empty part is a typing mistake. It is kept so that it fails to parse.
    let words =
        parts.flat_map(|part| if part.trim().is_empty() { vec![part] } else { part.split_whitespace().collect() });
    let sizes = words.map(str::parse).collect::<Result<_, _>>();
    sizes.map_err(|_| "write a whole number for every axis, as in 1x3x112x112 or 1,3,112,112".to_owned())
}

fn parse_dtype(text: &str) -> Result<DType, String> {
    let lower = text.trim().to_ascii_lowercase();
    let short = match lower.as_str() {
        "float" => "f32".to_owned(),
        "double" => "f64".to_owned(),
        "half" => "f16".to_owned(),
        "long" => "i64".to_owned(),
        other => other.replace("float", "f").replace("fp", "f").replace("uint", "u").replace("int", "i"),
    };
    let found = DType::ALL.into_iter().find(|dtype| dtype.name() == short);
    found.ok_or_else(|| format!("{text:?} is not an element type. Use {}", DType::ALL.map(DType::name).join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_shapes_as_people_type_them() {
        let spellings = [
            "1x3x8",
            "1,3,8",
            "(1, 3, 8)",
            "[1 3 8]",
            "1×3×8",
            " 1 X 3 X 8 ",
            "1*3*8",
            "torch.Size([1, 3, 8])",
            "1,3,8,",
        ];
        for text in spellings {
            assert_eq!(parse_sizes(text), Ok(vec![1, 3, 8]), "{text}");
        }
        assert_eq!(parse_sizes("()"), Ok(vec![]));
        for text in ["", "x", "1xx3", "1x3x", "-1x3", "Nx3", "1.5", "(1,3", "99999999999999999999", "1x3:"] {
            assert!(text.parse::<ShapeFlag>().is_err(), "{text}");
        }
    }

    #[test]
    fn reads_a_name_and_an_element_type() {
        let expected = ShapeFlag { name: Some("ids:0".into()), shape: vec![5], dtype: Some(DType::I64) };
        for text in ["ids:0=5:i64", "ids:0=(5,):int64", "ids:0 = 5:long"] {
            assert_eq!(text.parse(), Ok(expected.clone()), "{text}");
        }
        assert_eq!(parse_dtype("bfloat16"), Ok(DType::BF16));
        assert_eq!(parse_dtype("uint8"), Ok(DType::U8));
    }
}
