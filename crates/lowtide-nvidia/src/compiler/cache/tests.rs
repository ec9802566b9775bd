//! Tests the kernel cache against damaged files, concurrent writers, eviction and other users' folders.

use std::os::unix::fs::PermissionsExt;

use super::*;

/// Opens a cache in an environment whose variables are the given paths below `root`.
fn cache_in(root: &Path, variables: &[(&str, &str)]) -> Cache {
    let variable = |name: &str| Some(root.join(variables.iter().find(|pair| pair.0 == name)?.1).into());
    Cache::new(&variable, fs::metadata(root).unwrap().uid())
}

fn cache() -> (tempfile::TempDir, Cache) {
    let root = tempfile::tempdir().unwrap();
    let cache = cache_in(root.path(), &[("LOWTIDE_CACHE_DIR", "new")]);
    (root, cache)
}

#[test]
fn damaged_and_misplaced_files_are_misses_and_are_replaced() {
    let (_root, cache) = cache();
    assert_eq!(cache.read(1), None);
    cache.write(1, b"some code");
    cache.write(2, b"other code");
    let [path, other] = [1, 2].map(|key| file(&cache.folders[0].path, key));
    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    flipped[20] ^= 1;
    for damaged in [Vec::new(), whole[..whole.len() - 1].to_vec(), flipped, fs::read(other).unwrap()] {
        fs::write(&path, damaged).unwrap();
        assert_eq!(cache.read(1), None);
        cache.write(1, b"some code");
        assert_eq!(cache.read(1).as_deref(), Some(&b"some code"[..]));
    }
}

#[test]
fn a_cache_that_cannot_be_written_stays_empty() {
    let (root, cache) = cache();
    // Permissions would not stop root, but a file in the folder's place does.
    fs::write(root.path().join("new"), "").unwrap();
    cache.write(1, b"code");
    assert_eq!(cache.read(1), None);

    fs::remove_file(root.path().join("new")).unwrap();
    let folder = &cache.folders[0].path;
    fs::create_dir_all(file(folder, 1)).unwrap();
    cache.write(1, b"code");
    assert_eq!(cache.read(1), None);
    assert_eq!(fs::read_dir(folder).unwrap().count(), 1, "a draft was left behind");
}

#[test]
fn readers_see_whole_files_while_others_write() {
    let (_root, cache) = cache();
    std::thread::scope(|scope| {
        for writer in 0..4u8 {
            let cache = &cache;
            scope.spawn(move || {
                for _ in 0..50 {
                    cache.write(1, &[writer; 50_000]);
                    assert_eq!(cache.read(1).map(|code| code.len()), Some(50_000));
                }
            });
        }
    });
}

fn age(path: &Path, days: u64) {
    File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(days * 86_400)).unwrap();
}

#[test]
fn the_least_recently_used_files_go_and_nothing_else_does() {
    let (_root, mut cache) = cache();
    cache.max_bytes = 3 * 4096;
    let folder = &cache.folders[0].path;
    for key in 1..=5 {
        cache.write(key, &[0; 4000]);
        age(&file(folder, key), 10 - key as u64);
    }
    let (draft, notes) = (file(folder, 9).with_extension("draft"), folder.join("notes.kernel"));
    for path in [&draft, &notes] {
        fs::write(path, [0; 100]).unwrap();
        age(path, 30);
    }
    assert!(cache.read(1).is_some());
    cache.evict();
    assert_eq!((1..=5).filter(|&key| cache.read(key).is_some()).collect::<Vec<_>>(), [1, 4, 5]);
    assert_eq!([draft.exists(), notes.exists()], [false, true]);
}

#[test]
fn writers_that_evict_side_by_side_keep_the_bound() {
    let (_root, mut cache) = cache();
    cache.max_bytes = 10 * 4096;
    std::thread::scope(|scope| {
        for writer in 0..4u8 {
            let cache = &cache;
            scope.spawn(move || {
                for key in (0..30).map(|count| 100 * u128::from(writer) + count) {
                    cache.write(key, &[writer; 4000]);
                    cache.evict();
                    assert!(cache.read(key).is_none_or(|code| code == [writer; 4000]));
                }
            });
        }
    });
    assert!((1..=10).contains(&fs::read_dir(&cache.folders[0].path).unwrap().count()));
}

#[test]
fn a_process_without_a_usable_home_gets_a_private_folder() {
    for home in [None, Some("absent"), Some("blocked")] {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("blocked")).unwrap();
        fs::write(root.path().join("blocked/.cache"), "").unwrap();
        let variables: Vec<_> = home.map(|home| ("HOME", home)).into_iter().chain([("TMPDIR", "")]).collect();
        let cache = cache_in(root.path(), &variables);
        cache.write(1, b"code");
        assert_eq!(cache_in(root.path(), &variables).read(1).as_deref(), Some(&b"code"[..]));
        let folder = root.path().join(format!("lowtide-kernels-{}", cache.user));
        assert_eq!(fs::metadata(folder).unwrap().mode() & 0o777, 0o700);
        assert!(!root.path().join("absent").exists());
    }
}

#[test]
fn a_temporary_folder_that_someone_else_made_is_not_used() {
    let root = tempfile::tempdir().unwrap();
    let planter = cache_in(root.path(), &[("TMPDIR", "")]);
    planter.write(1, b"planted");
    let victim = Cache { user: planter.user + 1, ..cache_in(root.path(), &[("TMPDIR", "")]) };
    victim.write(2, b"code");
    assert_eq!([victim.read(1), planter.read(2)], [None, None]);

    let (folder, elsewhere) = (&planter.folders[0].path, root.path().join("elsewhere"));
    fs::rename(folder, &elsewhere).unwrap();
    std::os::unix::fs::symlink(&elsewhere, folder).unwrap();
    planter.write(3, b"code");
    assert!(!file(&elsewhere, 3).exists());
}

#[test]
fn another_users_file_counts_only_in_a_folder_that_not_everyone_can_write() {
    let (_root, mut cache) = cache();
    cache.write(1, b"code");
    if cache.user == 0 {
        std::os::unix::fs::chown(file(&cache.folders[0].path, 1), Some(1000), None).unwrap();
    }
    cache.user += 1;
    assert!(cache.read(1).is_some());
    fs::set_permissions(&cache.folders[0].path, fs::Permissions::from_mode(0o1777)).unwrap();
    assert_eq!(cache.read(1), None);
}
