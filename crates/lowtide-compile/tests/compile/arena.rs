//! Tests the memory planner on its own, with generated live ranges.

use lowtide_compile::ALIGNMENT;
use lowtide_compile::arena::{Request, lower_bound, place};
use proptest::prelude::*;

fn requests(longest_life: usize, most: usize) -> impl Strategy<Value = Vec<Request>> {
    let bytes = prop_oneof![0..600usize, 0..1usize << 22];
    let request = (bytes, 0..80usize, 0..longest_life)
        .prop_map(|(bytes, first, life)| Request { bytes, alive: first..=first + life });
    prop::collection::vec(request, 0..most)
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn buffers_alive_together_share_no_byte(requests in prop_oneof![10 => requests(3, 120), 10 => requests(100, 120), 1 => requests(60, 1200)]) {
        let (offsets, size) = place(&requests);
        for (index, (request, &offset)) in requests.iter().zip(&offsets).enumerate() {
            prop_assert!(offset % ALIGNMENT == 0 && offset + request.bytes <= size);
            for (other, &start) in requests.iter().zip(&offsets).take(index) {
                let meet = request.alive.start() <= other.alive.end() && other.alive.start() <= request.alive.end();
                let overlap = offset.max(start) < (offset + request.bytes).min(start + other.bytes);
                prop_assert!(!(meet && overlap), "{request:?} at {offset} and {other:?} at {start}");
            }
        }
    }

    #[test]
    fn the_arena_stays_near_its_lower_bound(requests in requests(20, 120)) {
        let alive_at = |step| -> usize {
            let alive = requests.iter().filter(|request| request.alive.contains(&step));
            alive.map(|request| request.bytes.next_multiple_of(ALIGNMENT)).sum()
        };
        let (bound, size) = (lower_bound(&requests), place(&requests).1);
        prop_assert_eq!(bound, (0..100).map(alive_at).max().unwrap());
        prop_assert!((bound..=2 * bound).contains(&size));
    }
}

#[test]
fn a_long_chain_needs_two_buffers() {
    let chain: Vec<_> = (0..50_000).map(|step| Request { bytes: 4096, alive: step..=step + 1 }).collect();
    assert_eq!(place(&chain).1, 2 * 4096);
}

/// First fit would take hours on this many overlapping buffers, so this exercises the single-pass placement.
#[test]
fn a_very_wide_graph_reuses_what_its_first_half_gave_back() {
    const WIDTH: usize = 50_000;
    let half = |start: usize, bytes: usize| {
        (0..WIDTH)
            .map(move |n| Request { bytes: bytes * (1 + n % 3), alive: start + n..=start + WIDTH + n * 7 % WIDTH })
    };
    let requests: Vec<_> = half(0, ALIGNMENT).chain(half(2 * WIDTH, 2 * ALIGNMENT)).collect();
    assert_eq!(place(&requests).1, lower_bound(&requests));
}
