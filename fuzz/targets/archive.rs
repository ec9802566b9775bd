//! Bare files: telling formats apart, the ZIP layer, and pickles.

#![no_main]

use libfuzzer_sys::{Corpus, fuzz_target};
use lowtide_fuzz::case::{CALL, Case};
use lowtide_fuzz::{model, watch};

const ONE_TENSOR: &[u8] = br#"{"arguments": [{"dtype": "f32", "shape": [2]}]}"#;
/// Reads every kind of attribute that the seeds' pickles hold.
const CODE: &[u8] = b"class M(Module):
  def forward(self, x: Tensor):
    return (self.a, torch.add(x, self.b), CONSTANTS.c0)
class E(Enum):
  A = 1
class S(Module):
  def __setstate__(self, state):
    self.a = state
";

fuzz_target!(|data: &[u8]| -> Corpus {
    let case = |members: &[(&str, &[u8])]| Case {
        members: members.iter().map(|&(name, content)| (name.to_owned(), content.to_vec())).collect(),
    };
    watch(data, || {
        model::exercise(&case(&[(CALL, ONE_TENSOR), ("model", data)]));
        if data.starts_with(&[0x80]) {
            let archive = case(&[
                (CALL, ONE_TENSOR),
                ("data.pkl", data),
                ("constants.pkl", b"K\x01\x85."),
                ("code/__torch__.py", CODE),
                ("version", b"3"),
                ("data/0", &[1; 256]),
                ("data/1", &[]),
            ]);
            model::exercise(&archive.zipped());
        }
    })
});
