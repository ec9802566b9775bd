//! Tests the classification on synthetic programs, each sampled at uneven times for runs of several lengths.

use super::*;

const MIB: f64 = (1 << 20) as f64;
const SEEDS: u64 = 25;

/// Gives a program's memory in MiB, from the fraction of the run that has passed and a random number from 0 to 1.
type Shape = fn(f64, f64) -> f64;

fn patterns(shape: Shape) -> impl Iterator<Item = (f64, Pattern)> {
    let runs = [(4.0, 80), (30.0, 600), (3600.0, 4000)].into_iter();
    runs.flat_map(|run| (1..=SEEDS).map(move |seed| (run, seed))).map(move |((seconds, samples), seed)| {
        let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut random = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 11) as f64 / (1u64 << 53) as f64
        };
        let mut series = Series::default();
        series.push(0.0, MIB / 2.0);
        for sample in 1..samples {
            let share = (sample as f64 + random() / 2.0) / samples as f64;
            series.push(share * seconds, shape(share, random()) * MIB);
        }
        (seconds, Trend::of(&series, Measure::Resident, true).pattern)
    })
}

/// Allows one run in thirty to differ, since some shapes are random.
fn check(cases: &[(&str, Shape)], is_right: impl Fn(f64, Pattern) -> bool) {
    let failures = cases.iter().filter_map(|&(name, shape)| {
        let wrong: Vec<_> = patterns(shape).filter(|&(seconds, pattern)| !is_right(seconds, pattern)).collect();
        (wrong.len() > SEEDS as usize / 10).then(|| format!("{name}: {} wrong, as {:?}", wrong.len(), wrong[0]))
    });
    assert_eq!(failures.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn flat_programs_are_flat() {
    let cases: [(_, Shape); _] = [
        ("constant", |_, _| 50.0),
        ("noisy", |_, noise| 50.0 + 2.0 * noise),
        ("frees at exit", |at, _| if at < 0.93 { 50.0 } else { 3.0 }),
        ("one spike", |at, _| if (0.5..0.55).contains(&at) { 400.0 } else { 50.0 }),
        ("creeps by a few pages", |at, _| 50.0 + 0.1 * at),
    ];
    check(&cases, |_, pattern| pattern == Pattern::Flat);
}

#[test]
fn warming_up_levels_off() {
    let cases: [(_, Shape); _] = [
        ("short ramp", |at, _| 10.0 + 100.0 * (at / 0.2).min(1.0)),
        ("long ramp", |at, _| 10.0 + 100.0 * (at / 0.8).min(1.0)),
        ("noisy ramp", |at, noise| 10.0 + 100.0 * (at / 0.5).min(1.0) + 4.0 * noise),
        ("filling cache", |at, _| 110.0 - 100.0 * (-6.0 * at).exp()),
        ("one step", |at, _| if at < 0.5 { 50.0 } else { 150.0 }),
        ("late step", |at, noise| noise + if at < 0.8 { 50.0 } else { 150.0 }),
        ("two steps", |at, _| 50.0 + 50.0 * (at / 0.4).floor()),
        ("early stairs", |at, _| 10.0 + 20.0 * (at.min(0.55) * 10.0).floor()),
        ("peak while loading", |at, _| if at < 0.3 { 1000.0 * at } else { 200.0 }),
    ];
    check(&cases, |_, pattern| matches!(pattern, Pattern::LevelsOff { .. }));
}

#[test]
fn a_sawtooth_does_not_grow() {
    let cases: [(_, Shape); _] = [
        ("two teeth", |at, _| 20.0 + 60.0 * (at * 1.99).fract()),
        ("three teeth", |at, _| 20.0 + 60.0 * (at * 2.9).fract()),
        ("five teeth", |at, noise| 20.0 + 60.0 * (at * 5.5).fract() + noise),
        ("as many as blocks", |at, _| 20.0 + 60.0 * (at * 16.5).fract()),
        ("curved teeth", |at, _| 20.0 + 60.0 * (at * 2.95).fract().sqrt()),
        ("waves", |at, _| 50.0 + 30.0 * (at * 20.0).sin()),
        ("children come and go", |_, noise| 20.0 + 30.0 * (noise * 3.0).floor()),
        ("after a warm-up", |at, _| 20.0 + 200.0 * (at / 0.2).min(1.0) + 40.0 * (at * 7.7).fract()),
    ];
    check(&cases, |_, pattern| matches!(pattern, Pattern::Sawtooth { .. }));
}

#[test]
fn a_leak_is_found_with_its_rate() {
    // Each leaks 40 MiB in the time of a whole run.
    let cases: [(_, Shape); _] = [
        ("plain", |at, _| 5.0 + 40.0 * at),
        ("noisy", |at, noise| 50.0 + 40.0 * at + 4.0 * noise),
        ("after a large start", |at, _| 900.0 * (at / 0.4).min(1.0) + 40.0 * at),
        ("after a quicker leak", |at, _| 5.0 + 40.0 * at + 60.0 * at.min(0.5)),
        ("after a peak", |at, _| if at < 0.3 { 2000.0 * at } else { 200.0 + 40.0 * at }),
        ("starts late", |at, _| 50.0 + 40.0 * (at - 0.6).max(0.0)),
        ("frees at exit", |at, _| if at < 0.9 { 5.0 + 40.0 * at } else { 2.0 }),
        ("exits slowly", |at, _| if at < 0.75 { 5.0 + 40.0 * at } else { 2.0 }),
        ("jumps at exit", |at, _| if at < 0.85 { 5.0 + 40.0 * at } else { 2.0 + 90.0 * (at / 0.98).floor() }),
        ("in six steps", |at, _| 5.0 + 40.0 * (at * 6.3).floor() / 6.3),
        ("in twenty steps", |at, _| 5.0 + 2.0 * (at * 20.0).floor()),
        ("with a step", |at, _| 40.0 * at + if at < 0.5 { 50.0 } else { 300.0 }),
        ("with a late step", |at, _| 40.0 * at + if at < 0.84 { 50.0 } else { 130.0 }),
        ("with a later step", |at, _| 40.0 * at + if at < 0.88 { 50.0 } else { 300.0 }),
        ("under rare spikes", |at, noise| 40.0 * at + if noise < 0.2 { 300.0 } else { 50.0 }),
        ("over rare dips", |at, noise| 40.0 * at + if noise < 0.1 { 50.0 } else { 300.0 }),
        ("under long teeth", |at, _| 20.0 + 40.0 * at + 20.0 * (at * 4.5).fract()),
        ("under short teeth", |at, _| 20.0 + 40.0 * at + 10.0 * (at * 13.0).fract()),
    ];
    check(&cases, |seconds, pattern| pattern.growth().is_some_and(|rate| (rate * seconds / MIB - 40.0).abs() < 4.0));

    let uneven: [(_, Shape); _] = [
        ("ever faster", |at, _| 5.0 + 100.0 * at * at),
        ("ever slower", |at, _| 5.0 + 100.0 * at.sqrt()),
        ("slight", |at, _| 20.0 + 0.5 * at),
    ];
    check(&uneven, |_, pattern| pattern.growth().is_some());
}

#[test]
fn a_sudden_rise_at_the_end_is_not_flat() {
    let cases: [(_, Shape); _] = [
        ("in the last tenth", |at, _| 20.0 + 1000.0 * (at - 0.9).max(0.0)),
        ("in the last moment", |at, _| 20.0 + 4000.0 * (at - 0.965).max(0.0)),
        ("after a warm-up", |at, _| 20.0 + 100.0 * (at / 0.3).min(1.0) + 4000.0 * (at - 0.93).max(0.0)),
    ];
    check(&cases, |_, pattern| matches!(pattern, Pattern::Surges { .. }));
}

#[test]
fn a_fall_is_no_exit_while_the_program_lives() {
    let mut series = Series::default();
    (0..100).map(f64::from).for_each(|time| series.push(time, if time < 75.0 { 10.0 + time } else { 10.0 } * MIB));
    let [ended, alive] = [true, false].map(|has_ended| Trend::of(&series, Measure::Resident, has_ended));
    assert!(ended.pattern.growth().is_some() && alive.pattern.growth().is_none());
    assert_eq!(alive.level, 10.0 * MIB);
}

#[test]
fn a_few_samples_get_no_verdict() {
    let mut series = Series::default();
    for sample in 0..MIN_POINTS {
        assert_eq!(Trend::of(&series, Measure::Resident, true).pattern, Pattern::TooShort);
        series.push(sample as f64, sample as f64 * 100.0 * MIB);
    }
    assert!(Trend::of(&series, Measure::Resident, true).pattern.growth().is_some());
}
