//! Nodes that apply the log to an application's state.

use std::io::Read;
use std::sync::{Arc, Mutex, OnceLock, mpsc};

use log_replica::blocking::Node;
use log_replica::{ApplyError, Config, Entry, ErrorKind, Offset, Snapshot, StateMachine};
use tidelog_testkit::{flip_byte, wait_until};

use crate::harness::{Cluster, files, with};

type Hook = Arc<dyn Fn() + Send + Sync>;

/// Takes signed amounts, and turns down an overdraft.
#[derive(Default)]
struct Ledger {
    balance: i64,
    /// How many entries this very value has applied.
    applied_here: u64,
    on_apply: Option<Hook>,
    on_write: Option<Hook>,
}

impl StateMachine for Ledger {
    type Output = Option<i64>;

    fn apply(&mut self, entry: &Entry) -> Result<Option<i64>, ApplyError> {
        self.on_apply.iter().for_each(|hook| hook());
        let text = str::from_utf8(entry.value().unwrap())?;
        assert_ne!(text, "panic");
        let balance = Some(self.balance + text.parse::<i64>()?).filter(|balance| *balance >= 0);
        self.balance = balance.unwrap_or(self.balance);
        self.applied_here += 1;
        Ok(balance)
    }

    fn save(&self) -> Result<Snapshot, ApplyError> {
        let (balance, hook) = (self.balance, self.on_write.clone());
        Ok(Snapshot::new(move |out| {
            hook.iter().for_each(|hook| hook());
            write!(out, "{balance}")
        }))
    }

    fn restore(&mut self, saved: &mut dyn Read) -> Result<(), ApplyError> {
        self.balance = std::io::read_to_string(saved)?.parse()?;
        Ok(())
    }
}

fn bank(size: u64, settings: &'static [(&str, &str)]) -> Cluster<Ledger> {
    Cluster::custom(size, move |_, config| Node::start(with(config, settings), Ledger::default()))
        .started()
}

fn balance(node: &Node<Ledger>) -> i64 {
    node.catch_up().unwrap();
    node.inspect(|ledger| ledger.balance).unwrap()
}

#[test]
fn deposits_and_withdrawals_on_three_replicas_give_one_balance() {
    let cluster = bank(3, &[("checkpoint_entries", "64")]);
    let accepted: i64 = std::thread::scope(|scope| {
        let teller = |node: &Node<Ledger>| -> i64 {
            let amounts = (0..200).map(|n: i64| if n % 2 == 0 { n } else { -2 * n });
            let calls: Vec<_> =
                amounts.map(|sum| (sum, node.submit(&sum.to_string()).unwrap())).collect();
            calls.into_iter().filter_map(|(sum, call)| call.wait().unwrap().map(|_| sum)).sum()
        };
        let tellers: Vec<_> =
            cluster.nodes.values().map(|node| scope.spawn(move || teller(node))).collect();
        tellers.into_iter().map(|teller| teller.join().unwrap()).sum()
    });
    assert_eq!(cluster.nodes.values().map(balance).collect::<Vec<_>>(), [accepted; 3]);
    assert_eq!(cluster.nodes[&cluster.follower()].propose("5").unwrap(), Some(accepted + 5));
}

#[test]
fn a_restart_applies_only_what_follows_the_checkpoint() {
    let mut cluster = bank(1, &[]);
    (0..10).for_each(|_| assert!(cluster.nodes[&1].propose("1").unwrap().is_some()));
    assert_eq!(cluster.nodes[&1].checkpoint().unwrap(), Offset(10));
    cluster.nodes[&1].propose("5").unwrap();
    cluster.kill(1);
    cluster.start(1);
    cluster.nodes[&1].wait_applied(11).unwrap();
    assert_eq!(
        cluster.nodes[&1].inspect(|ledger| (ledger.balance, ledger.applied_here)).unwrap(),
        (15, 1)
    );
}

#[test]
fn a_replica_below_the_low_water_mark_gets_the_state_from_a_checkpoint() {
    let mut cluster = bank(3, &[]);
    cluster.nodes[&3].propose("1").unwrap();
    cluster.kill(3);
    (0..99).for_each(|_| assert!(cluster.nodes[&1].propose("1").unwrap().is_some()));
    for node in cluster.nodes.values() {
        node.wait_applied(100).unwrap();
        node.checkpoint().unwrap();
    }
    cluster.client().trim_before(100).unwrap();
    for node in cluster.nodes.values() {
        wait_until("it has trimmed", || node.status().unwrap().first_offset == Offset(100));
    }
    cluster.nodes[&1].propose("7").unwrap();
    cluster.start(3);
    assert_eq!(balance(&cluster.nodes[&3]), 107);
    assert!(cluster.nodes[&3].inspect(|ledger| ledger.applied_here).unwrap() <= 2);
}

#[test]
fn applying_goes_on_while_a_checkpoint_is_written() {
    let ((began, has_begun), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = Mutex::new(released);
    let hook: Hook = Arc::new(move || {
        let _ = began.send(());
        let _ = released.lock().unwrap().recv();
    });
    let launch = move |_, config: Config| {
        let ledger = Ledger { on_write: Some(hook.clone()), ..Ledger::default() };
        Node::start(config.checkpoint_every(1, u64::MAX), ledger)
    };
    let cluster = Cluster::custom(1, launch).started();
    cluster.nodes[&1].propose("1").unwrap();
    has_begun.recv().unwrap();
    assert_eq!(cluster.nodes[&1].propose("2").unwrap(), Some(3));
    drop(release);
}

#[test]
fn a_failed_apply_stops_the_applying_skips_nothing_and_is_reported() {
    for (poison, cause) in [("not a number", "invalid digit"), ("panic", "panicked")] {
        let cluster = bank(1, &[]);
        let node = &cluster.nodes[&1];
        node.propose("1").unwrap();
        let error = node.propose(poison).unwrap_err().to_string();
        assert!(error.contains("offset 1") && error.contains(cause), "{error}");

        // The node still replicates.
        assert_eq!(node.client().append("2").unwrap(), Offset(2));
        assert!(
            node.wait_applied(3).is_err() && node.applied().is_err() && node.propose("3").is_err()
        );
        assert!(node.inspect(|_| ()).is_err() && node.checkpoint().is_err());
        let status = node.status().unwrap();
        assert!(!status.ready && status.problem.unwrap().contains(cause));
    }
}

#[test]
fn a_state_machine_that_calls_back_into_its_node_does_not_deadlock() {
    let own = Arc::new(Mutex::new(None::<Node<Ledger>>));
    let outcomes = Arc::new(OnceLock::new());
    let (node, noted) = (own.clone(), outcomes.clone());
    let hook: Hook = Arc::new(move || {
        if let Some(node) = node.lock().unwrap().take() {
            let errors = [
                node.propose("1").err(),
                node.inspect(|_| ()).err(),
                node.catch_up().err(),
                node.wait_applied(9).err(),
                node.checkpoint().err(),
                node.shutdown().err(),
                node.stopped().err(),
            ];
            let _ = noted
                .set((errors.map(|e| e.map(|e| e.kind())), node.client().append("10").is_ok()));
        }
    });
    let launch = move |_, config| {
        Node::start(config, Ledger { on_apply: Some(hook.clone()), ..Ledger::default() })
    };
    let cluster = Cluster::custom(1, launch).started();
    *own.lock().unwrap() = Some(cluster.nodes[&1].clone());
    cluster.nodes[&1].propose("1").unwrap();
    assert_eq!(outcomes.get(), Some(&([Some(ErrorKind::InvalidInput); 7], true)));
    assert_eq!(balance(&cluster.nodes[&1]), 11);
}

#[test]
fn a_damaged_checkpoint_is_fetched_again_by_a_follower_and_by_the_leader() {
    let mut cluster = bank(3, &[]);
    (0..10).for_each(|_| _ = cluster.nodes[&1].propose("1").unwrap());
    for node in cluster.nodes.values() {
        assert_eq!((balance(node), node.checkpoint().unwrap()), (10, Offset(10)));
    }
    cluster.client().trim_before(10).unwrap();
    let has_trimmed = |node: &Node<Ledger>| node.status().unwrap().first_offset == Offset(10);
    wait_until("all have trimmed", || cluster.nodes.values().all(has_trimmed));
    // Among equal logs the lowest id is elected, so node 1 leads when it finds its damage.
    for damaged in [3, 1] {
        cluster.nodes.clear();
        let names = files(&cluster.dir(damaged)).into_keys();
        let mut names = names.filter(|name| name.to_string_lossy().contains("checkpoint"));
        let file = cluster.dir(damaged).join(names.next().unwrap());
        flip_byte(&file, file.metadata().unwrap().len() - 1).unwrap();
        cluster = cluster.started();
        assert_eq!(balance(&cluster.nodes[&damaged]), 10);
        assert_eq!(cluster.nodes[&damaged].status().unwrap().counters.installs, 1);
    }
}
