//! Tests the PyTorch importers against PyTorch's own results. `scripts/fixtures/torch_fixtures.py` records them.

mod damage;
mod descriptions;
mod refusals;
mod support;

macro_rules! matches_pytorch {
    ($($name:ident),* $(,)?) => {$(
        #[test]
        fn $name() {
            crate::support::assert_matches_pytorch(stringify!($name));
        }
    )*};
}

mod operators {
    matches_pytorch!(
        elementwise,
        promotion,
        views,
        aliasing,
        movement,
        indexing,
        reductions,
        windows,
        resizing,
        layers
    );
}

mod programs {
    matches_pytorch!(residual, sequence, half_precision, language, exported_forms, old_versions);
}
