//! Summarises one output as text or as JSON: its type, its range, its first values, and on request its best classes.

use lowtide::{Result, Scalar};
use lowtide_error::bail;
use serde_json::{Value, json};

use crate::json::scalar;
use crate::outputs::{Elements, Output, Outputs, arrays};
use crate::terminal::escape;

const PRINTED_VALUES: usize = 8;
const JSON_VALUES: usize = 1 << 16;
const PRINTED_ROWS: usize = 16;

/// The user's request, through `--top` or `--labels`, for the highest scores of each row.
pub struct Ranking {
    pub top: usize,
    pub labels: Option<Vec<String>>,
}

struct Class<'a> {
    index: usize,
    label: Option<&'a str>,
    score: Scalar,
}

impl Ranking {
    /// Fails unless some output can be ranked. The number of labels must match exactly, since one too few or too many
    /// would give classes their neighbours' names.
    pub fn check(&self, outputs: &Outputs) -> Result<()> {
        if arrays(outputs).any(|(_, array)| self.classes(array).is_some()) {
            return Ok(());
        }
        let types = arrays(outputs).map(|(_, array)| array.ty().to_string()).collect::<Vec<_>>().join(", ");
        match self.labels.as_ref().map(Vec::len) {
            Some(count) => {
                bail!(Input, "there are {count} labels, but the model gives {types}. Give a line for each class")
            }
            None => bail!(Input, "--top needs a score for each class, but the model gives {types}. Leave it out"),
        }
    }

    /// Returns the number of scores in a row, if the array is a vector of scores or a batch of such vectors.
    fn classes(&self, array: &Elements) -> Option<usize> {
        let shape = &array.ty().shape;
        let row = shape.get(usize::from(shape.len() > 1)..)?;
        let classes = row.iter().product();
        let is_labelled = self.labels.as_ref().is_none_or(|labels| labels.len() == classes);
        (classes > 0 && row.contains(&classes) && is_labelled).then_some(classes)
    }

    /// Returns the best classes of each row. A long row is pruned as it is read, so that it is never held whole.
    fn rank<'a>(&'a self, array: &'a Elements) -> Option<impl Iterator<Item = Vec<Class<'a>>>> {
        let (classes, mut scores) = (self.classes(array)?, array.iter());
        let prune = |best: &mut Vec<Class>| {
            best.sort_by(|a, b| b.score.to_f64().total_cmp(&a.score.to_f64()));
            best.truncate(self.top);
        };
        Some((0..array.ty().elements() / classes).map(move |_| {
            let mut best = Vec::new();
            for (index, score) in scores.by_ref().take(classes).enumerate() {
                best.push(Class { index, label: self.labels.as_ref().map(|labels| labels[index].as_str()), score });
                if best.len() / 2 > self.top {
                    prune(&mut best);
                }
            }
            prune(&mut best);
            best
        }))
    }
}

/// The statistics of an array's finite elements, and the count of the others.
struct Statistics {
    min: f64,
    max: f64,
    mean: f64,
    not_finite: usize,
}

impl Statistics {
    fn of(array: &Elements) -> Self {
        let finite = array.iter().map(Scalar::to_f64).filter(|value| value.is_finite());
        let (min, max, sum, count) = finite.fold((f64::NAN, f64::NAN, 0.0, 0), |(min, max, sum, count), value| {
            (value.min(min), value.max(max), sum + value, count + 1)
        });
        Self { min, max, mean: sum / count as f64, not_finite: array.ty().elements() - count }
    }
}

pub fn text(name: &str, output: &Output, ranking: Option<&Ranking>) -> String {
    let name = escape(name);
    let array = match output {
        Output::Array(array) => array,
        Output::Text(text) => return format!("{name}: {text:?}"),
        Output::None => return format!("{name}: None"),
    };
    let mut lines = vec![format!("{name}: {}", array.ty())];
    let Statistics { min, max, mean, not_finite } = Statistics::of(array);
    if let Some(rows) = ranking.and_then(|ranking| ranking.rank(array)) {
        let rows: Vec<_> = rows.take(PRINTED_ROWS + 1).collect();
        for (row, classes) in rows.iter().enumerate().take(PRINTED_ROWS) {
            lines.extend((rows.len() > 1).then(|| format!("  row {row}")));
            lines.extend(classes.iter().map(|Class { index, label, score }| {
                let class = label.map_or(format!("class {index}"), escape);
                format!("  {:>9.4}  {class}", score.to_f64())
            }));
        }
        lines.extend((rows.len() > PRINTED_ROWS).then(|| "  ... use --json for the other rows".to_owned()));
    } else {
        let mut values: Vec<String> = array.iter().take(PRINTED_VALUES).map(number).collect();
        if array.ty().elements() > PRINTED_VALUES {
            let [min, max, mean] = [min, max, mean].map(|value| number(value.into()));
            lines[0] += &format!(", min {min}, max {max}, mean {mean}");
            values.push("...".to_owned());
        }
        lines.push(format!("  [{}]", values.join(", ")));
    }
    lines.extend((not_finite > 0).then(|| format!("  {not_finite} values are NaN or infinite")));
    lines.join("\n")
}

pub fn json(name: &str, output: &Output, ranking: Option<&Ranking>) -> Value {
    let array = match output {
        Output::Array(array) => array,
        Output::Text(text) => return json!({"name": name, "value": text}),
        Output::None => return json!({"name": name, "value": null}),
    };
    let Statistics { min, max, mean, not_finite } = Statistics::of(array);
    let mut object = json!({
        "name": name, "shape": array.ty().shape, "dtype": array.ty().dtype.name(),
        "min": min, "max": max, "mean": mean, "not_finite": not_finite,
    });
    if array.ty().elements() <= JSON_VALUES {
        object["values"] = array.iter().map(scalar).collect();
    }
    if let Some(rows) = ranking.and_then(|ranking| ranking.rank(array)) {
        let class = |class: &Class| json!({"index": class.index, "label": class.label, "score": scalar(class.score)});
        object["top"] = rows.map(|row| row.iter().map(class).collect::<Value>()).collect();
    }
    object
}

fn number(value: Scalar) -> String {
    match value {
        Scalar::Bool(value) => value.to_string(),
        Scalar::Int(value) => value.to_string(),
        Scalar::Float(value) if value.fract() == 0.0 && value.abs() < 1e7 => value.to_string(),
        Scalar::Float(value) if (1e-2..1e7).contains(&value.abs()) => format!("{value:.4}"),
        Scalar::Float(value) => format!("{value:.3e}"),
    }
}
