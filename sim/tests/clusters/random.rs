//! Random histories, and the proof that they can find a bug.

use tidelog_sim::{BUGS, Run, Tally, run_seed};

#[test]
fn random_histories_keep_every_guarantee_and_reach_the_rare_paths() {
    let mut tally = Tally::default();
    for seed in 0..300 {
        let reached = run_seed(Run { seed, ..Run::default() });
        tally.merge(&reached.unwrap_or_else(|violation| panic!("{violation}")));
    }
    let paths = ["truncations", "repairs", "installs", "in_sync_changes", "member_changes"];
    for path in paths.into_iter().chain(["packings", "compressed batches"]) {
        assert!(tally.get(path) > 0, "no seed reached {path}");
    }
}

#[test]
fn seed_replays_the_same_history() {
    let play = |seed| run_seed(Run { seed, ..Run::default() }).unwrap();
    for seed in 0..10 {
        assert_eq!(play(seed), play(seed));
        assert_ne!(play(seed), play(seed + 1));
    }
}

#[test]
fn every_planted_bug_is_caught_breaking_a_guarantee() {
    let breaks_a_guarantee = |message: &str| {
        ["Durable", "Ordered", "Stable", "Once", "Isolated"]
            .iter()
            .any(|name| message.starts_with(name))
    };
    for (name, bug) in BUGS {
        let play = |seed| run_seed(Run { seed, bug: Some(bug), trace: false }).err();
        let caught = (0..1000).filter_map(play).find(|found| breaks_a_guarantee(&found.message));
        println!("{name}: {}", caught.unwrap_or_else(|| panic!("{name} went unnoticed")));
    }
}
