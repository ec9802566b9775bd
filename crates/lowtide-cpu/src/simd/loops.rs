//! x

use super::{Vector, unroll};

/// `map!(V, [a, b] = sources, target, len => a + b)`: a loop over vectors, in the calling function.
macro_rules! map {
    ($vector:ty, [$($name:ident),*] = $sources:expr, $target:expr, $len:expr => $value:expr) => {{
        let ([$($name),*], target, len): ([*const f32; _], *mut f32, usize) = ($sources, $target, $len);
        let whole = len - len % <$vector>::LANES;
        let mut at = 0;
        while at < whole {
            $(let $name = <$vector>::load($name.add(at));)*
            $value.store(target.add(at));
            at += <$vector>::LANES;
        }
        if whole < len {
            $(let $name = <$vector>::load_first($name.add(whole), len - whole);)*
            $value.store_first(target.add(whole), len - whole);
        }
    }};
}
pub(crate) use map;

/// Combines `term(index, lanes)` over `0..len`, a vector at a time. `term` may ignore lanes beyond `lanes`.
#[inline(always)]
pub fn fold<V: Vector>(len: usize, neutral: f32, term: impl Fn(usize, usize) -> V, combine: impl Fn(V, V) -> V) -> f32 {
    let mut totals = [V::splat(neutral); 4];
    let mut at = 0;
    while at + 4 * V::LANES <= len {
        unroll!(vector < 4 => { totals[vector] = combine(totals[vector], term(at + vector * V::LANES, V::LANES)) });
        at += 4 * V::LANES;
    }
    let mut total = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]));
    while at < len {
        total = combine(total, term(at, len - at).keep_first(len - at, V::splat(neutral)));
        at += V::LANES;
    }
    total.fold(combine)
}
