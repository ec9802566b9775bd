//! What goes into a call, and what comes out.

use lowtide::ErrorKind::{Closed, Input};
use lowtide::{Argument, Blob, DType, Device, Runtime, RuntimeOptions, Tensor, Tree};

use crate::setup::{Setup, assert_fails, assert_matches_pytorch, assert_works, fixture, floats, picture, tokens};

scenarios!(arguments_go_by_position_or_name, any_layout_goes_in, wrong_arguments_are_explained, outputs_are_checked);
scenarios!(results_outlive_their_runtime);

fn arguments_go_by_position_or_name(setup: &Setup) {
    let (model, tokens) = (setup.load("encoder.pt"), tokens(9));
    let by_position = model.run(&[(&tokens).into(), Tree::Float(2.5).into()]).unwrap();
    let by_name = model.run(&[Argument::named("gain", Tree::Float(2.5)), Argument::named("tokens", &tokens)]).unwrap();
    for result in [&by_position, &by_name] {
        assert_eq!(result.get("states").unwrap().tensor().unwrap().shape(), [1, 9, 32]);
        assert_matches_pytorch(result.get("mean").unwrap().tensor().unwrap(), "encoder-mean.f32");
    }
    let by_default = model.run(&[(&tokens).into()]).unwrap();
    let [scaled, plain] = [&by_name, &by_default].map(|result| floats(result.tensors()[0])[0]);
    assert!((scaled - 2.5 * plain).abs() < 1e-5 && plain != 0.0);
}

fn any_layout_goes_in(setup: &Setup) {
    let (model, values) = (setup.load("segmenter.pt"), floats(&picture(20, 26)));
    let doubles = Tensor::from_vec(values.iter().map(|&value| f64::from(value)).collect(), &[1, 3, 20, 26]).unwrap();
    assert_matches_pytorch(&model.run_one(&doubles).unwrap(), "segmenter-20x26.f32");

    // Interleaved, bottom row first, with a pitch of 100.
    let mut frame = vec![f32::NAN; 20 * 100];
    for (at, value) in values.iter().enumerate() {
        frame[(19 - at / 26 % 20) * 100 + at % 26 * 3 + at / 520] = *value;
    }
    let frame = Tensor::from_vec(frame, &[2000]).unwrap();
    for frame in [&frame, &model.runtime().copy_to_device(&frame).unwrap()] {
        let blob = Blob::new(frame.address() + 19 * 400, DType::F32, &[1, 3, 20, 26]);
        // SAFETY: the strides stay inside `frame`, which outlives the view.
        let view =
            unsafe { Tensor::from_blob(Blob { strides: Some(&[0, 1, -100, 3]), device: frame.device(), ..blob }) }
                .unwrap();
        assert_eq!(floats(&view), values);
        let result = model.run_one(&view).unwrap();
        assert_eq!(result.device(), frame.device());
        assert_matches_pytorch(&result, "segmenter-20x26.f32");
    }
}

fn wrong_arguments_are_explained(setup: &Setup) {
    let (model, sound) = (setup.load("segmenter.pt"), picture(20, 26));
    assert_fails(
        model.run_one(&Tensor::zeros(DType::F32, &[1, 20, 26, 3]).unwrap()),
        Input,
        &["top.0", "Nx3xHxW", "1x20x26x3"],
    );
    assert_fails(model.run_one(&Tensor::zeros(DType::U8, &[1, 3, 20, 26]).unwrap()), Input, &["f32", "u8"]);
    assert_fails(model.run_one(&Tensor::placeholder(DType::F32, &[1, 3, 20, 26]).unwrap()), Input, &["placeholder"]);
    assert_fails(model.run(&[]), Input, &["\"picture\" is missing"]);
    assert_fails(model.run(&[Argument::named("image", &sound)]), Input, &["\"image\"", "takes \"picture\""]);
    assert_fails(model.run(&[(&sound).into(), (&sound).into()]), Input, &["2 arguments"]);
    assert_fails(model.run(&[(&sound).into(), Argument::named("picture", &sound)]), Input, &["twice"]);
    assert_works(&model);

    let encoder = setup.load("encoder.pt");
    for index in [100, -1, i64::MAX] {
        let outside = Tensor::from_vec(vec![5, index], &[1, 2]).unwrap();
        assert_fails(encoder.run(&[outside.into()]), Input, &["words", "out of range", "100"]);
        encoder.run(&[tokens(2).into()]).unwrap();
    }
}

fn outputs_are_checked(setup: &Setup) {
    let (model, input) = (setup.load("segmenter.pt"), picture(20, 26));
    let (arguments, mut output) = ([(&input).into()], Tensor::zeros(DType::F32, &[1, 2, 20, 26]).unwrap());
    assert_eq!(*model.output_types(&arguments).unwrap(), Tree::Tensor(output.ty()));
    assert_fails(model.run_into(&arguments, &mut []), Input, &["gives 1"]);
    assert_fails(model.run_into(&arguments, &mut [picture(20, 26)]), Input, &["must be 1x2x20x26:f32"]);
    assert_fails(model.run_into(&arguments, &mut [output.view()]), Input, &["writable"]);
    // SAFETY: the bytes are allocated, and the call is refused before it touches them.
    let aliased =
        unsafe { Tensor::from_blob(Blob { writable: true, ..Blob::new(input.address(), DType::F32, output.shape()) }) };
    assert_fails(model.run_into(&arguments, &mut [aliased.unwrap()]), Input, &["shares memory"]);
    model.run_into(&arguments, &mut [output.view_mut()]).unwrap();
    assert_matches_pytorch(&output, "segmenter-20x26.f32");
}

fn results_outlive_their_runtime(setup: &Setup) {
    let runtime = Runtime::new(&setup.options()).unwrap();
    let model = runtime.load(fixture("segmenter.pt"), &setup.exact()).unwrap();
    let first = model.run_one(&runtime.copy_to_device(&picture(20, 26)).unwrap()).unwrap();
    model.run_one(&picture(31, 17)).unwrap();
    runtime.close();
    runtime.close();
    assert!(model.is_closed() && runtime.is_closed() && runtime.memory().entries.is_empty());
    assert_fails(model.run_one(&picture(20, 26)), Closed, &["segmenter.pt is closed"]);
    assert_fails(runtime.load(fixture("segmenter.pt"), &setup.exact()), Closed, &["runtime is closed"]);
    assert_matches_pytorch(&first, "segmenter-20x26.f32");
}

#[test]
fn bad_tensors_and_options_are_refused() {
    assert_fails(Tensor::from_vec(vec![0f32; 5], &[2, 3]), Input, &["24 bytes", "20"]);
    assert_fails(Tensor::zeros(DType::F32, &[usize::MAX, 2]), Input, &["larger than any memory"]);
    assert_fails(Tensor::zeros(DType::F32, &[1; 13]), Input, &["13 axes"]);
    assert_fails(picture(2, 2).as_slice::<i32>(), Input, &["f32, not i32"]);
    for (address, word) in [(0, "null"), (4098, "aligned")] {
        // SAFETY: both are refused, so nothing is read.
        assert_fails(unsafe { Tensor::from_blob(Blob::new(address, DType::F32, &[1])) }, Input, &[word]);
    }
    assert_fails(Runtime::new(&RuntimeOptions::default().with_threads(0)), Input, &["threads"]);
    assert_fails(Runtime::new(&RuntimeOptions::default().with_concurrency(0)), Input, &["concurrency"]);
    assert_eq!(
        ["CPU", "cuda", "gpu:1"].map(|text| text.parse().ok()),
        [Device::Cpu, Device::Cuda(0), Device::Cuda(1)].map(Some)
    );
    assert_fails("cuda:x".parse::<Device>(), Input, &["not a device"]);
}
