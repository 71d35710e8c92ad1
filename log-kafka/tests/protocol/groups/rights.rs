use std::sync::Arc;

use log_replica::Security;
use log_replica::blocking::Node;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tidelog_testkit::Authority;

use super::*;

#[allow(deprecated, reason = "the nodes use ring too")]
fn connect(cluster: &Cluster, authority: &Authority, rights: &str) -> Connection {
    let (files, mut roots) =
        (authority.issue("client", "app.test", Some(rights)), RootCertStore::empty());
    roots.add(CertificateDer::from_pem_file(&files.ca).unwrap()).unwrap();
    let chain = vec![CertificateDer::from_pem_file(&files.cert).unwrap()];
    let key = PrivateKeyDer::from_pem_file(&files.key).unwrap();
    let config =
        ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)
            .unwrap();
    let tls = ClientConnection::new(Arc::new(config), "127.0.0.1".try_into().unwrap()).unwrap();
    Connection::over(StreamOwned::new(tls, cluster.socket(1)))
}

#[test]
fn a_client_that_may_read_some_topics_has_groups_of_those_and_cannot_touch_others() {
    let (authority, mut cluster) = (Authority::default(), Cluster::plan(1, &[]));
    let files = authority.issue("node", "127.0.0.1:1", Some("tidelog:peer"));
    let config = cluster.config(1).security(Security::tls(&files.ca, &files.cert, &files.key));
    cluster.nodes.insert(1, Node::serve(config.kafka("127.0.0.1:0")).unwrap());
    let mut admin = connect(&cluster, &authority, "tidelog:admin");
    let mut app = connect(&cluster, &authority, "tidelog:read:orders");
    ["orders", "secrets"].into_iter().for_each(|topic| admin.create(topic, 2, &[]));
    wait_for("there is a coordinator", || {
        app.call(3, &FindCoordinatorRequest::default().with_key(text(GROUP)));
        app.committed(GROUP, "orders").ok()
    });

    let theirs = Member::of("theirs", &admin.call(3, &join("theirs", "secrets")));
    admin.call(5, &theirs.sync(&[]));
    let denied = Some(GroupAuthorizationFailed);
    assert_eq!(error(app.call(3, &join("theirs", "orders")).error_code), denied);
    assert_eq!(error(app.call(1, &subscribe("theirs", "one", &["orders"])).error_code), denied);
    assert_eq!(error(app.call(2, &theirs.leave()).error_code), denied);
    assert_eq!(app.commit(&theirs, "orders", 1), denied);
    assert_eq!(app.committed("theirs", "orders").err(), denied);
    assert_eq!(error(app.describe("theirs").error_code), denied);
    let delete = DeleteGroupsRequest::default().with_groups_names(vec![id("theirs")]);
    assert_eq!(error(app.call(2, &delete).results[0].error_code), denied);
    assert_eq!(admin.beat(&theirs), None);

    let member = app.join_alone(GROUP);
    assert_eq!(app.commit(&member, "orders", 1), None);
    assert_eq!(app.commit(&member, "secrets", 1), Some(TopicAuthorizationFailed));
    assert_eq!(app.committed(GROUP, "secrets"), Err(TopicAuthorizationFailed));
    assert_eq!(error(app.call(3, &join("new", "secrets")).error_code), denied);
    let by_pattern = subscribe("wide", "one", &[]).with_subscribed_topic_regex(Some(text(".*")));
    assert_eq!(partitions_in(&app.call(1, &by_pattern)), Some(vec![0, 1]));
    assert_eq!(app.groups(), [GROUP, "wide"]);
}
