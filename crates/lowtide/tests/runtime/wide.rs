//! Writes an ONNX model of any size, whose answer is known: each of its layers rotates a vector by one place.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use lowtide::{Model, Result, Tensor};

pub struct Wide {
    pub path: PathBuf,
    pub weights_path: PathBuf,
    pub weights_bytes: usize,
    layers: usize,
    width: usize,
}

fn varint(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

fn number(field: usize, value: usize) -> Vec<u8> {
    [varint(field << 3), varint(value)].concat()
}

fn text(field: usize, content: impl AsRef<[u8]>) -> Vec<u8> {
    [&varint(field << 3 | 2), &varint(content.as_ref().len()), content.as_ref()].concat()
}

fn message(field: usize, fields: &[Vec<u8>]) -> Vec<u8> {
    text(field, fields.concat())
}

impl Wide {
    /// The weights are a sparse file, so that gigabytes cost little disk.
    pub fn write(folder: &Path, layers: usize, width: usize) -> Self {
        let (path, weights_path, layer_bytes) = (folder.join("wide.onnx"), folder.join("wide.data"), width * width * 4);
        let weights = File::create(&weights_path).unwrap();
        weights.set_len((layers * layer_bytes) as u64).unwrap();
        let shape = message(2, &[message(1, &[text(2, "batch")]), message(1, &[number(1, width)])]);
        let port = |field, layer: usize| {
            message(field, &[text(1, format!("x{layer}")), message(2, &[message(1, &[number(1, 1), shape.clone()])])])
        };
        let mut graph = vec![port(11, 0), port(12, layers)];
        for layer in 0..layers {
            for row in 0..width {
                let at = layer * layer_bytes + (row * width + (row + 1) % width) * 4;
                weights.write_all_at(&1f32.to_le_bytes(), at as u64).unwrap();
            }
            let [input, output, weight] = [format!("x{layer}"), format!("x{}", layer + 1), format!("w{layer}")];
            let transposed = message(5, &[text(1, "transB"), number(3, 1), number(20, 2)]);
            graph.push(message(1, &[text(1, input), text(1, &weight), text(2, output), text(4, "Gemm"), transposed]));
            let entries = [
                ("location", "wide.data".into()),
                ("offset", (layer * layer_bytes).to_string()),
                ("length", layer_bytes.to_string()),
            ];
            let external = entries.map(|(key, value)| message(13, &[text(1, key), text(2, value)])).concat();
            graph.push(message(
                5,
                &[number(1, width), number(1, width), number(2, 1), text(8, weight), external, number(14, 1)],
            ));
        }
        std::fs::write(&path, [number(1, 8), message(7, &graph), message(8, &[number(2, 17)])].concat()).unwrap();
        Self { path, weights_path, weights_bytes: layers * layer_bytes, layers, width }
    }

    pub fn input(&self, batch: usize) -> Tensor<'static> {
        Tensor::from_vec(
            (0..batch * self.width).map(|at| (at % self.width % 1000) as f32).collect(),
            &[batch, self.width],
        )
        .unwrap()
    }

    /// Runs `model`, and panics if it gives a wrong answer.
    pub fn run(&self, model: &Model, batch: usize) -> Result<()> {
        let output = model.run_one(&self.input(batch))?;
        let expected = (0..batch * self.width).map(|at| ((at + self.layers) % self.width % 1000) as f32);
        assert!(output.as_slice::<f32>()?.iter().copied().eq(expected), "the answer is wrong");
        Ok(())
    }
}
