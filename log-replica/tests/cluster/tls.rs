//! Mutual TLS and the rights that certificates give.

use std::time::{Duration, SystemTime};

use log_replica::blocking::{Client, Node};
use log_replica::{Config, ErrorKind, Result, Security};
use tidelog_testkit::{Authority, Files, free_address};

use crate::harness::{Cluster, fill, options, values};

const PEER: Option<&str> = Some("tidelog:peer");

fn security(files: &Files) -> Security {
    Security::tls(&files.ca, &files.cert, &files.key)
}

fn connect(url: &str, files: &Files) -> Result<Client> {
    Client::connect(url, options().security(security(files)))
}

fn secured(size: u64, files: &Files) -> Cluster {
    let ours = security(files);
    Cluster::custom(size, move |_, config| Node::serve(config.security(ours.clone()))).started()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn a_cluster_replicates_over_tls_and_only_an_admin_may_change_it() {
    let authority = Authority::default();
    let mut cluster = secured(3, &authority.issue("node", &free_address(), PEER));
    let client = connect(&cluster.url(), &authority.issue("app", "app.test", None)).unwrap();
    let expected = fill(&client, 0..10, 50_000);
    cluster.kill(cluster.leader());
    assert_eq!(values(&client), expected);
    client.cursor("mailer").unwrap().commit(1).unwrap();

    for refused in [
        client.trim_before(1),
        client.retain(&log_replica::Retention::new().max_bytes(0)),
        client.add_member(4, &free_address()),
        client.move_member(1, &free_address()),
        client.remove_member(1),
        client.transfer_leader(1),
    ] {
        assert_refused(refused, "tidelog:admin");
    }
    let admin = authority.issue("admin", "admin.test", Some("tidelog:admin"));
    connect(&cluster.url(), &admin).unwrap().trim_before(1).unwrap();
}

#[test]
fn strangers_plain_text_and_wrong_host_names_are_refused() {
    let (ours, theirs) = (Authority::default(), Authority::default());
    let cluster = secured(1, &ours.issue("node", &free_address(), PEER));
    let app = ours.issue("app", "app.test", None);
    let stranger = theirs.issue("app", "app.test", PEER);
    assert_refused(connect(&cluster.url(), &stranger), "certificate");
    assert_refused(connect(&cluster.url(), &Files { ca: app.ca.clone(), ..stranger }), "authority");
    assert_refused(Client::connect(&cluster.url(), options()), "needs TLS");
    let plain = Cluster::running(1, &[]);
    assert_refused(connect(&plain.url(), &app), "both sides use TLS");

    let misnamed = secured(1, &ours.issue("other", "elsewhere.test", PEER));
    assert_refused(connect(&misnamed.url(), &app), "not valid for name");
    connect(&cluster.url(), &app).unwrap().append("still served").unwrap();
}

#[test]
fn a_certificate_without_the_peer_right_cannot_run_a_node() {
    let (authority, address) = (Authority::default(), free_address());
    let admin = authority.issue("admin", &address, Some("tidelog:admin"));
    let dir = tempfile::tempdir().unwrap();
    let config = Config::new(dir.path()).listen(&address).security(security(&admin));
    assert_refused(Node::serve(config), "tidelog:peer");
}

#[test]
fn a_renewed_certificate_that_others_would_refuse_leaves_the_good_one_in_use() {
    let (authority, stranger, address) =
        (Authority::default(), Authority::default(), free_address());
    let files = authority.issue("node", &address, PEER);
    let cluster = secured(1, &files);
    let app = authority.issue("app", "app.test", None);
    let yesterday = SystemTime::now() - Duration::from_secs(86_400);
    for (renewed, cause) in [
        (authority.issue_until("a", &address, PEER, yesterday), "it expired at"),
        (authority.issue("b", &address, Some("tidelog:admin")), "URI:tidelog:peer"),
        (authority.issue("c", "elsewhere.test", PEER), "not valid for name"),
        (stranger.issue("d", &address, PEER), "not signed by an authority"),
    ] {
        std::fs::copy(renewed.cert, &files.cert).unwrap();
        std::fs::copy(renewed.key, &files.key).unwrap();
        assert_refused(cluster.nodes[&1].as_async().reload_certificates().wait(), cause);
        connect(&cluster.url(), &app).unwrap().append(cause).unwrap();
    }
    let expired = authority.issue_until("late", "app.test", None, yesterday);
    assert_refused(connect(&cluster.url(), &expired), "it expired at");
}

#[test]
fn new_certificates_take_effect_without_a_restart_and_broken_ones_do_not() {
    let (old, new) = (Authority::default(), Authority::default());
    let files = old.issue("node", &free_address(), PEER);
    let cluster = secured(1, &files);
    let (old_app, new_app) =
        (old.issue("app", "app.test", None), new.issue("app", "app.test", None));
    let renewed = new.issue("node", &free_address(), PEER);

    std::fs::copy(&renewed.cert, &files.cert).unwrap();
    connect(&cluster.url(), &old_app).unwrap().append("the key does not fit yet").unwrap();
    std::fs::copy(&renewed.key, &files.key).unwrap();
    std::fs::copy(&renewed.ca, &files.ca).unwrap();
    connect(&cluster.url(), &new_app).unwrap().append("renewed").unwrap();
    assert_refused(connect(&cluster.url(), &old_app), "certificate");
}

#[test]
fn unusable_tls_files_are_named() {
    let authority = Authority::default();
    let (files, other) =
        (authority.issue("a", "a.test", None), authority.issue("b", "b.test", None));
    let url = format!("tidelog://{}", free_address());
    assert_refused(
        connect(&url, &Files { ca: "missing.pem".into(), ..files.clone() }),
        "missing.pem",
    );
    assert_refused(
        connect(&url, &Files { cert: other.key.clone(), ..files.clone() }),
        "no certificate",
    );
    assert_refused(connect(&url, &Files { key: other.key, ..files.clone() }), "does not fit");
    assert_refused(Security::from_settings(Some(files.ca), None, None, false), "all three");
}

#[test]
fn a_node_refuses_to_listen_beyond_loopback_without_tls() {
    let dir = tempfile::tempdir().unwrap();
    assert_refused(
        Node::serve(Config::new(dir.path().join("log")).listen("0.0.0.0:0")),
        "--insecure",
    );
    assert!(!dir.path().join("log").exists());
}
