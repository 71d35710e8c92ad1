//! Random histories of a consumer group.

use tidelog_sim::groups::{BUGS, run_seed};
use tidelog_sim::{Run, Tally};

#[test]
fn random_histories_keep_every_guarantee_and_reach_every_path() {
    let mut tally = Tally::default();
    for seed in 0..200 {
        tally.merge(&run_seed(Run { seed, bug: None, trace: false }).unwrap());
    }
    for path in ["commits refused", "partitions lost", "partitions revoked", "rounds cut short"] {
        assert!(tally.get(path) > 0, "{path}");
    }
}

#[test]
fn every_planted_bug_is_caught_breaking_a_guarantee() {
    for (name, bug) in BUGS {
        let caught =
            (0..500).find_map(|seed| run_seed(Run { seed, bug: Some(bug), trace: false }).err());
        let message = caught.unwrap_or_else(|| panic!("{name} was not caught")).message;
        let guarantees = ["Fenced:", "Exclusive:", "Complete:", "Once:"];
        assert!(guarantees.iter().any(|it| message.starts_with(it)), "{name}: {message}");
    }
}
