//! Failures of the system, and files that change, give errors or right answers.

use std::path::Path;
use std::time::Duration;

use lowtide::{ErrorKind, Runtime};

use crate::hooks::with_failing_mapping;
use crate::returned::wait_until_asleep;
use crate::setup::{MIB, Setup, assert_fails, assert_grew_at_most, assert_works, fixture, handles, picture};
use crate::wide::Wide;

scenarios!(cpu: any_mapping_may_fail);
scenarios!(a_loaded_model_does_not_need_its_file, a_sleeping_model_notices_a_changed_file);

fn any_mapping_may_fail(setup: &Setup) {
    let (start, large) = (setup.baseline(), picture(300, 300));
    let expected = setup.load("segmenter.pt").run_one(&large).unwrap();
    let (before, mut failures) = (handles(), 0);
    let mut attempt = || {
        let runtime = Runtime::new(&setup.options()).unwrap();
        let mut retrying = |work: &mut dyn FnMut() -> lowtide::Result<()>| {
            if let Err(error) = work() {
                assert!(error.message().contains("Cannot allocate memory"), "{error}");
                failures += 1;
                work().unwrap();
            }
        };
        let mut model = None;
        retrying(&mut || runtime.load(fixture("segmenter.pt"), &setup.exact()).map(|loaded| model = Some(loaded)));
        let model = model.unwrap();
        retrying(&mut || model.run_one(&picture(20, 26)).map(drop));
        retrying(&mut || model.run_one(&large).map(|result| assert_eq!(result.as_bytes(), expected.as_bytes())));
        drop(model);
        assert_eq!(runtime.memory().entries.len(), 1, "only the threads' entry may remain");
    };
    let mappings = (0..).take_while(|&index| with_failing_mapping(index, &mut attempt)).count();
    assert!(mappings >= 5 && failures == mappings, "{failures} errors from {mappings} failed mappings");
    assert_eq!(handles()[..2], before[..2]);
    assert_grew_at_most("left by failed mappings", start, setup.used(), 6 * MIB);
}

fn delete(path: &Path) {
    std::fs::remove_file(path).unwrap();
}

fn replace(path: &Path) {
    std::fs::write(path.with_extension("new"), b"another model").unwrap();
    std::fs::rename(path.with_extension("new"), path).unwrap();
}

fn truncate(path: &Path) {
    std::fs::write(path, b"").unwrap();
}

fn overwrite(path: &Path) {
    std::fs::write(path, vec![0x3f; path.metadata().unwrap().len() as usize]).unwrap();
}

fn a_loaded_model_does_not_need_its_file(setup: &Setup) {
    let (folder, runtime) = (tempfile::tempdir().unwrap(), Runtime::new(&setup.options()).unwrap());
    for change in [delete, replace, truncate, overwrite] {
        let path = folder.path().join("model.pt");
        std::fs::write(&path, std::fs::read(fixture("segmenter.pt")).unwrap()).unwrap();
        let model = runtime.load(&path, &setup.exact()).unwrap();
        change(&path);
        model.run_one(&picture(33, 9)).unwrap();
        runtime.trim().unwrap();
        assert_works(&model);
    }
}

fn a_sleeping_model_notices_a_changed_file(setup: &Setup) {
    let runtime = Runtime::new(&setup.options().with_idle_timeout(Duration::from_millis(50))).unwrap();
    let changes = [delete, replace, truncate, overwrite].into_iter().zip([true, true, false, false]);
    for (change, survives) in changes {
        let folder = tempfile::tempdir().unwrap();
        let wide = Wide::write(folder.path(), 2, 200);
        let model = runtime.load(&wide.path, &setup.exact()).unwrap();
        wide.run(&model, 1).unwrap();
        wait_until_asleep(&runtime);
        change(&wide.weights_path);
        match wide.run(&model, 1) {
            result if survives => result.unwrap(),
            result => assert_fails(result, ErrorKind::Model, &["wide.data was overwritten", "Load it again"]),
        }
    }
}
