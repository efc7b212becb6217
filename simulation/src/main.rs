//! Runs relays and consumers on the memory adapters, under paused time, with a fault possible around
//! each call and a death at any await. A seed decides all of it: `./dev simulate [SEED...]`.

mod adapters;
mod fate;
mod ledger;
mod scenario;

use std::{cell::Cell, process::ExitCode, thread, time::Instant};

use crate::ledger::Summary;

const SEEDS: u64 = 3000;
/// One seed in this many runs twice, to show that it repeats exactly.
const REPEATED: u64 = 20;

thread_local! {
    /// Also in a task, whose panic tokio would keep to itself.
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

fn main() -> ExitCode {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.set(true);
        report(panic);
    }));
    let Ok(mut seeds) =
        std::env::args().skip(1).map(|it| it.parse()).collect::<Result<Vec<u64>, _>>()
    else {
        eprintln!("usage: ./dev simulate [SEED...]");
        return ExitCode::from(2);
    };
    let is_traced = seeds.len() == 1;
    if seeds.is_empty() {
        seeds.extend(0..SEEDS);
    }
    let (began, cores) = (Instant::now(), thread::available_parallelism().map_or(1, usize::from));
    let results: Vec<_> = thread::scope(|scope| {
        let share =
            |seeds: &[u64]| Vec::from_iter(seeds.iter().map(|&it| (it, check(it, is_traced))));
        let shares = seeds.chunks(seeds.len().div_ceil(cores));
        let threads = Vec::from_iter(shares.map(|seeds| scope.spawn(move || share(seeds))));
        threads
            .into_iter()
            .flat_map(|thread| thread.join().expect("`check` catches panics"))
            .collect()
    });
    let (mut faults, mut failed) = (0, 0);
    for (seed, result) in results {
        match result {
            Ok(summary) => faults += summary.faults,
            Err(breach) => {
                failed += 1;
                println!("{breach}; see it with ./dev simulate {seed}");
            }
        }
    }
    let (schedules, seconds) = (seeds.len(), began.elapsed().as_secs_f64());
    println!("schedules={schedules} faults={faults} failed={failed} seconds={seconds:.1}");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn check(seed: u64, is_traced: bool) -> Result<Summary, String> {
    let run = |is_traced| {
        let result = std::panic::catch_unwind(|| simulate(seed, is_traced));
        result.ok().filter(|_| !HAS_PANICKED.take()).unwrap_or(Err("a panic".into()))
    };
    let summary = run(is_traced)?;
    if seed.is_multiple_of(REPEATED) && run(false)? != summary {
        return Err("a second run went differently".to_owned());
    }
    Ok(summary)
}

fn simulate(seed: u64, is_traced: bool) -> Result<Summary, String> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    // The library's jitter comes from this thread's generator too.
    fastrand::seed(seed);
    #[cfg(tokio_unstable)]
    runtime.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()));
    let runtime = runtime.enable_time().start_paused(true).build().map_err(|it| it.to_string())?;
    runtime.block_on(scenario::run(is_traced))
}
