//! Indices that arrive in an input never reach memory outside their tensor, and a model's own checks run.

use lowtide::ErrorKind::Input;
use lowtide::Tensor;

use crate::hooks::allocations_in;
use crate::setup::{Setup, assert_fails, fixture, floats};

scenarios!(indices_out_of_range_fail_that_call_alone, a_check_that_passes_allocates_nothing);

fn indices_out_of_range_fail_that_call_alone(setup: &Setup) {
    // The table holds 0 to 19 in four rows, and the sound indices are 3 and 1.
    let methods: [(&str, i64, &[f32]); 5] = [
        ("forward", 4, &[15.0, 16.0, 17.0, 18.0, 19.0, 5.0, 6.0, 7.0, 8.0, 9.0]),
        ("columns", 5, &[3.0, 1.0, 8.0, 6.0, 13.0, 11.0, 18.0, 16.0]),
        ("elements", 5, &[3.0, 6.0]),
        ("points", 5, &[3.0, 6.0]),
        ("scatter", 5, &[0.0, 1.0, 2.0, -1.0, 4.0, 5.0, -1.0, 7.0, 8.0, 9.0]),
    ];
    for (method, size, expected) in methods {
        let mut options = setup.exact();
        options.entry = Some(method.into());
        let model = lowtide::load(fixture("indexer.pt"), &setup.options(), &options).unwrap();
        let run = |first: i64| model.run_one(&Tensor::from_vec(vec![first, 1], &[2]).unwrap());
        for index in [size, -size - 1, 1 << 31, (1 << 32) + 1, 1 << 62, i64::MAX, i64::MIN] {
            assert_fails(run(index), Input, &["out of range"]);
            assert_eq!(floats(&run(3).unwrap()), expected, "{method} after {index}");
        }
    }
}

fn a_check_that_passes_allocates_nothing(setup: &Setup) {
    let path = fixture("../../../../../python/tests/fixtures/checks/functions.pb");
    let mut options = setup.exact();
    options.outputs = Some(vec!["guarded_result".into()]);
    let model = lowtide::load(path, &setup.options(), &options).unwrap();
    let [sound, faulty] = [2f32, 11.0].map(|second| Tensor::from_vec(vec![1.0, second], &[2]).unwrap());
    let mut output = model.run_one(&sound).unwrap();
    assert_fails(model.run_one(&faulty), Input, &["AssertGuard", "too large"]);
    assert_eq!(allocations_in(|| model.run_into(&[(&sound).into()], &mut [output.view_mut()]).unwrap()), 0);
    assert_eq!(floats(&output), [2.0, 4.0]);
}
