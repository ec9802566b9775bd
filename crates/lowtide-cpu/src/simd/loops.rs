//! The two loops over a run of floats that many kernels share: an elementwise map and a reduction.
//!
//! Both take whole vectors first, and finish with one partial vector, so they touch nothing beyond the run.

use super::{Vector, unroll};

/// `map!(V, [a, b] = sources, target, len => a + b)` evaluates an expression on `len` elements, a vector at a time.
///
/// # Safety
/// It must be used in an `unsafe` block. Each source must be readable, and the target writable, for `len` floats. The
/// target may equal a source, but must not overlap one in any other way.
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

/// Reduces `term(index, remaining)` over `0..len`, a vector at a time, using four accumulators to hide latency.
///
/// `index + remaining` never exceeds `len`, so `term` may load that many lanes. Any further lanes that it returns are
/// replaced by `neutral`.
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
