//! Consumer groups through the command.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};
use tidelog_testkit::{Signal, wait_until};

use crate::cluster::Cluster;
use crate::topics::{letters, with_orders};

fn column(cluster: &Cluster, name: &str) -> Vec<Value> {
    let shown = cluster.json("group show URL mailer --json");
    shown["partitions"].as_array().unwrap().iter().map(|it| it[name].clone()).collect()
}

#[test]
fn cat_goes_on_where_its_group_stands_and_the_group_is_shown_reset_and_deleted() {
    let cluster = with_orders();
    assert_eq!(cluster.json("group list URL --json"), json!([]));
    cluster.refuses("group show URL mailer", 2, "no group \"mailer\"");
    assert_eq!(cluster.ok("cat URL/orders --group mailer"), "");
    cluster.feed("append URL/orders --format json", &letters());
    assert_eq!(column(&cluster, "lag").iter().flat_map(Value::as_u64).sum::<u64>(), 8);
    assert_eq!(cluster.sorted("cat URL/orders --group mailer"), "a b c d e f g h");
    cluster.feed("append URL/orders", "i\n");
    assert_eq!(cluster.ok("cat URL/orders --group mailer"), "i\n");
    assert_eq!(
        (column(&cluster, "lag"), column(&cluster, "member")),
        (vec![json!(0); 3], vec![json!(null); 3])
    );
    assert!(cluster.ok("group show URL mailer").starts_with("mailer: 0 members, and a lag of 0\n"));

    cluster.ok("group reset URL mailer --topic orders --since 7000");
    assert_eq!(cluster.sorted("cat URL/orders --group mailer"), "g h i");
    cluster.ok("group reset URL mailer --topic orders --to START");
    assert_eq!(cluster.sorted("cat URL/orders --group mailer --key c"), "c");
    assert_eq!(cluster.ok("cat URL/orders --group mailer"), "");
    cluster.refuses("group reset URL mailer --topic orders --to 99", 2, "beyond the end");
    cluster.refuses("cat URL/orders/0 --group mailer", 2, "needs a whole topic");
    cluster.refuses("cat URL/orders --group mailer --last 1", 2, "cannot be used with");
    assert_eq!(
        cluster.json("group list URL --json"),
        json!([{"name": "mailer", "members": 0, "topics": ["orders"]}])
    );
    cluster.ok("group delete URL mailer");
    cluster.refuses("group delete URL mailer", 2, "no group");
}

#[test]
fn a_member_that_is_ended_hands_over_at_once_and_a_frozen_one_after_its_timeout() {
    let cluster = with_orders();
    cluster.ok("group reset URL mailer --topic orders --to end");
    let owners = || column(&cluster, "member");
    let is_all = |pid: u32| {
        owners()
            .iter()
            .all(|it| it.as_str().is_some_and(|id| id.starts_with(&format!("pid-{pid}-"))))
    };
    for (signal, timeout) in [(Signal::TERM, "1h"), (Signal::KILL, "1h"), (Signal::STOP, "2s")] {
        let mut member = cluster
            .spawn(&format!("cat URL/orders --group mailer --follow --session-timeout {timeout}"));
        wait_until("it owns all", || is_all(member.0.id()));
        cluster.refuses(
            "group reset URL mailer --topic orders --to start",
            1,
            "while it has members",
        );
        cluster.feed("append URL/orders", "one\n");
        let mut lines = BufReader::new(member.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "one");
        if signal != Signal::TERM {
            wait_until("it has committed", || column(&cluster, "lag") == [0, 0, 0]);
        }
        member.signal(signal);
        wait_until("it has lost all", || owners().iter().all(Value::is_null));
        assert_eq!(cluster.ok("cat URL/orders --group mailer"), "");
        match signal {
            Signal::TERM => assert!(member.wait().success()),
            Signal::STOP => {
                cluster.feed("append URL/orders", "two\n");
                assert_eq!(cluster.ok("cat URL/orders --group mailer"), "two\n");
                member.signal(Signal::CONT);
                cluster.feed("append URL/orders", "three\n");
                assert_eq!(lines.next().unwrap(), "three");
            }
            _ => {}
        }
    }
    assert!(cluster.messages(1).contains("its heartbeats have stopped"));
}
