//! What a certificate lets its holder do with topics.

use log_replica::blocking::{Client, Node};
use log_replica::{
    ConsumerOptions, ErrorKind, GroupStart, Result, Security, TopicOptions, TopicStart,
};
use tidelog_testkit::{Authority, PATIENCE, free_address};

use super::create;
use crate::harness::{Cluster, options};

#[track_caller]
fn assert_denied<T: std::fmt::Debug>(result: Result<T>) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains("not permitted"),
        "{error}"
    );
}

#[test]
fn a_certificate_with_grants_may_do_only_what_they_say() {
    let authority = Authority::default();
    let security = |address: &str, rights| {
        let files = authority.issue("any", address, rights);
        let keep = |file: &std::path::Path| {
            let copy = file.with_extension(format!("{}", fastrand::u64(..)));
            std::fs::copy(file, &copy).map(|_| copy).unwrap()
        };
        Security::tls(&files.ca, keep(&files.cert), keep(&files.key))
    };
    let ours = security(&free_address(), Some("tidelog:peer"));
    let cluster =
        Cluster::custom(3, move |_, config| Node::serve(config.security(ours.clone()))).started();
    let connect = |rights| {
        Client::connect(&cluster.url(), options().security(security("app.test", rights))).unwrap()
    };

    let (admin, plain) = (connect(Some("tidelog:admin")), connect(None));
    for name in ["orders", "orders-eu", "secrets"] {
        create(&admin, name, 2).append("first").unwrap();
    }
    plain.topic("secrets").unwrap().append("allowed").unwrap();
    assert_denied(plain.create_topic("mine", &TopicOptions::new()));
    assert_denied(plain.delete_topic("orders"));

    for mistyped in ["tidelog:raed:orders", "Tidelog:READ:orders", "tidelog:read"] {
        let client = connect(Some(mistyped));
        assert_denied(client.topic("orders"));
        assert_denied(client.append("to the default log"));
    }

    let app = connect(Some("tidelog:write:orders tidelog:read:orders-* tidelog:manage:app.*"));
    assert!(app.topics().unwrap().iter().map(|it| &it.name).eq(["orders", "orders-eu"]));
    let [written, read] = ["orders", "orders-eu"].map(|name| app.topic(name).unwrap());
    written.append("second").unwrap();
    assert_denied(written.partition(0).unwrap().read(..));
    assert_denied(written.partition(0).unwrap().trim_before(0));
    assert_eq!(read.read(TopicStart::First).unwrap().count(), 1);
    read.partition(0).unwrap().cursor("mine").unwrap().commit(0).unwrap();
    assert_denied(read.append("no"));
    for name in ["secrets", "unknown"] {
        assert_denied(app.topic(name));
    }
    create(&app, "app.jobs", 1);
    app.delete_topic("app.jobs").unwrap();
    assert_denied(app.delete_topic("orders"));

    let options = ConsumerOptions::new();
    let consumer = read.consume("mine", &options).unwrap();
    consumer.commit(&consumer.next(PATIENCE).unwrap().unwrap()).unwrap();
    assert_denied(written.consume("mine", &options));
    plain.consume("theirs", &["secrets"], &options).unwrap().close().unwrap();
    assert!(app.groups().unwrap().iter().map(|it| &it.name).eq(["mine"]));
    assert_denied(read.consume("theirs", &options));
    assert_denied(app.describe_group("theirs"));
    assert_denied(app.reset_group("theirs", "orders-eu", None, GroupStart::End));
    assert_denied(app.delete_group("theirs"));
    for error in [read.consume("theirs", &options).err(), app.describe_group("theirs").err()] {
        assert!(!error.unwrap().to_string().contains("secrets"));
    }
    for client in [&app, &plain] {
        assert_denied(client.topic("__groups").unwrap().partition(0).unwrap().read(..));
    }

    assert_denied(app.append("to the default log"));
    assert_denied(app.read(..));
    assert_denied(app.status());
    assert_denied(app.add_topics_only_member(4, &free_address()));
    assert_denied(app.recover_partitions(None, None));
}
