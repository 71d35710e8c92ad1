//! A ledger on three replicas. Each is stopped in turn, with no warning to the others, while money
//! moves; in the end all three hold the same balance.
//!
//!     cargo run --release --example bank

use std::io::Read;
use std::net::TcpListener;

use log_replica::{ApplyError, Config, Entry, Node, Snapshot, StateMachine};

#[derive(Default)]
struct Ledger {
    balance: u64,
}

impl StateMachine for Ledger {
    /// The new balance, or why the command was turned down.
    type Output = Result<u64, &'static str>;

    fn apply(&mut self, entry: &Entry) -> Result<Self::Output, ApplyError> {
        let command = String::from_utf8_lossy(entry.value().unwrap_or_default());
        let outcome = match command.split_once(' ').map(|(verb, amount)| (verb, amount.parse())) {
            Some(("deposit", Ok(amount))) => {
                self.balance.checked_add(amount).ok_or("too much money")
            }
            Some(("withdraw", Ok(amount))) => {
                self.balance.checked_sub(amount).ok_or("not enough money")
            }
            _ => Err("not a command"),
        };
        self.balance = outcome.unwrap_or(self.balance);
        Ok(outcome)
    }

    fn save(&self) -> Result<Snapshot, ApplyError> {
        Ok(self.balance.to_le_bytes().to_vec().into())
    }

    fn restore(&mut self, saved: &mut dyn Read) -> Result<(), ApplyError> {
        let mut bytes = [0; 8];
        saved.read_exact(&mut bytes)?;
        self.balance = u64::from_le_bytes(bytes);
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = tempfile::tempdir()?;
    // Free ports below those that the system gives to outgoing connections.
    let first = 10_000 + (std::process::id() % 3_000 * 3) as u16;
    let free = (first..20_000).map(|port| format!("127.0.0.1:{port}"));
    let peers: Vec<_> =
        (1..=3).zip(free.filter(|address| TcpListener::bind(address).is_ok())).collect();
    let start = |id: u64| {
        let config = Config::new(root.path().join(id.to_string())).id(id).peers(peers.clone());
        Node::start(config.checkpoint_every(50, 1 << 20), Ledger::default())
    };
    let mut nodes = vec![start(1).await?, start(2).await?, start(3).await?];

    let mut expected = 0;
    for id in 1..=3 {
        nodes[0].client().wait_healthy().await?;
        // Dropping a node hands nothing over, and its ledger is gone with it.
        drop(nodes.remove(0));
        println!("stopped node {id}");
        for node in nodes.iter().cycle().take(40) {
            node.propose("deposit 100").await??;
            node.propose("withdraw 30").await??;
            expected += 70;
        }
        let refused = nodes[0].propose("withdraw 1000000").await?;
        println!("  the other two moved the balance to {expected}; an overdraft gave {refused:?}");
        nodes.push(start(id).await?);
    }

    for node in &nodes {
        node.catch_up().await?;
        let balance = node.inspect(|ledger| ledger.balance)?;
        println!("node {}: balance {balance}", node.id());
        if balance != expected {
            return Err(format!("expected a balance of {expected}").into());
        }
    }
    println!("verdict: one balance on all three replicas");
    Ok(())
}
