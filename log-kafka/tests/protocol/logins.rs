//! TLS, passwords, and rights by topic.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use kafka_protocol::messages::*;
use log_kafka::users;
use rsasl::prelude::{Mechname, SASLClient, SASLConfig};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;
use tidelog_testkit::{Authority, Files};

use crate::batches::batch;
use crate::harness::{Cluster, Connection, new_topic, text};

struct Guarded {
    cluster: Cluster,
    authority: Authority,
    node: Files,
    users: PathBuf,
    _dir: TempDir,
}

impl Guarded {
    /// Its users are `root` and `ann`, who has some rights only.
    fn start(takes_passwords: bool) -> Self {
        let (authority, dir) = (Authority::default(), TempDir::new().unwrap());
        let (node, users) = (
            authority.issue("node", "127.0.0.1:1", Some("tidelog:peer")),
            dir.path().join("users"),
        );
        users::set(&users, "root", "sésame", &["admin".into()]).unwrap();
        users::set(&users, "ann", "secret", &["write:in*".into(), "read:out".into()]).unwrap();
        let files = [
            ("tls_ca", &node.ca),
            ("tls_cert", &node.cert),
            ("tls_key", &node.key),
            ("users", &users),
        ];
        let settings = files.map(|(name, path)| (name, path.to_str().unwrap()));
        let mut cluster = Cluster::plan(1, &settings[..3 + usize::from(takes_passwords)]);
        cluster.start(1);
        Self { cluster, authority, node, users, _dir: dir }
    }

    fn connect(&self, identity: Option<&Files>) -> Connection {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(&self.node.ca).unwrap()).unwrap();
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = config.unwrap().with_root_certificates(roots);
        let config = match identity {
            None => config.with_no_client_auth(),
            Some(Files { cert, key, .. }) => {
                let chain = vec![CertificateDer::from_pem_file(cert).unwrap()];
                config
                    .with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(key).unwrap())
                    .unwrap()
            }
        };
        let tls = ClientConnection::new(Arc::new(config), "127.0.0.1".try_into().unwrap()).unwrap();
        Connection::over(StreamOwned::new(tls, self.cluster.socket(1)))
    }

    /// `version` is that of `SaslAuthenticate`, or `None` for bare tokens.
    fn log_in(
        &self,
        mechanism: &str,
        version: Option<i16>,
        name: &str,
        password: &str,
    ) -> Option<Connection> {
        let mut connection = self.connect(None);
        assert_eq!(connection.versions::<SaslAuthenticateRequest>(), 0..=2);
        let handshake = SaslHandshakeRequest::default().with_mechanism(text(mechanism));
        assert_eq!(connection.call(version.is_some().into(), &handshake).error_code, 0);
        let config = SASLConfig::with_credentials(None, name.into(), password.into()).unwrap();
        let mut session = SASLClient::new(config)
            .start_suggested(&[Mechname::parse(mechanism.as_bytes()).unwrap()])
            .unwrap();
        let mut challenge = None;
        loop {
            let mut token = Vec::new();
            let state = session.step(challenge.as_deref(), &mut token).unwrap();
            if state.has_sent_message() {
                challenge = Some(match version {
                    None => (connection.send_frame(&token), connection.receive_frame()?).1,
                    Some(version) => {
                        let request =
                            SaslAuthenticateRequest::default().with_auth_bytes(token.into());
                        let answer = connection.call(version, &request);
                        if answer.error_code != 0 {
                            assert_eq!((answer.error_code, connection.receive_frame()), (58, None));
                            return None;
                        }
                        answer.auth_bytes
                    }
                });
            }
            if state.is_finished() {
                return Some(connection);
            }
        }
    }
}

#[test]
fn every_mechanism_takes_the_right_password_and_no_other() {
    let guarded = Guarded::start(true);
    for (version, mechanism) in (0..).zip(["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]) {
        for version in [None, Some(version)] {
            assert_eq!(
                guarded.log_in(mechanism, version, "root", "sésame").unwrap().brokers(),
                [1]
            );
            assert!(guarded.log_in(mechanism, version, "root", "secret").is_none());
        }
        assert!(guarded.log_in(mechanism, Some(version), "nobody", "secret").is_none());
    }
}

#[test]
fn nothing_is_served_before_a_login_and_odd_ones_are_refused() {
    let guarded = Guarded::start(true);
    let mut connection = guarded.connect(None);
    connection.send(12, &MetadataRequest::default());
    assert_eq!(connection.receive_frame(), None);

    let handshake = |mechanism| SaslHandshakeRequest::default().with_mechanism(text(mechanism));
    let refused = guarded.connect(None).call(1, &handshake("OAUTHBEARER"));
    assert_eq!((refused.error_code, refused.mechanisms.len()), (33, 3));
    for (mechanism, token) in [
        ("SCRAM-SHA-256", "n,,"),
        ("SCRAM-SHA-512", "n,a,n=ann,r=x"),
        ("PLAIN", "root\0ann\0secret"),
    ] {
        let mut connection = guarded.connect(None);
        connection.call(1, &handshake(mechanism));
        assert_eq!(
            connection
                .call(2, &SaslAuthenticateRequest::default().with_auth_bytes(token.into()))
                .error_code,
            58
        );
    }
}

#[test]
fn without_users_a_client_needs_a_certificate() {
    let guarded = Guarded::start(false);
    assert_eq!(guarded.connect(None).receive_frame(), None);
    let mut connection = guarded.connect(Some(&guarded.authority.issue("client", "client", None)));
    assert_eq!(connection.brokers(), [1]);
    assert_eq!(
        connection
            .call(1, &SaslHandshakeRequest::default().with_mechanism(text("PLAIN")))
            .error_code,
        34
    );
}

#[test]
fn a_user_has_the_same_rights_as_a_certificate_that_names_them() {
    let guarded = Guarded::start(true);
    let mut root = guarded.log_in("PLAIN", Some(2), "root", "sésame").unwrap();
    ["in1", "out", "other"].into_iter().for_each(|topic| root.create(topic, 1, &[]));
    let other = root.topic("other").topic_id;
    let certificate =
        guarded.authority.issue("ann", "ann", Some("tidelog:write:in* tidelog:read:out"));
    for mut ann in [
        guarded.log_in("SCRAM-SHA-256", Some(2), "ann", "secret").unwrap(),
        guarded.connect(Some(&certificate)),
    ] {
        let topics = ["in1", "out", "other", "missing"];
        assert_eq!(topics.map(|it| ann.produce(it, batch(&["v"])).0), [0, 29, 29, 29]);
        assert_eq!(topics.map(|it| ann.fetch(it, 0).error_code), [29, 0, 29, 29]);
        assert_eq!(topics.map(|it| ann.topic(it).error_code), [0, 0, 29, 29]);
        assert_eq!(topics.map(|it| ann.offset(it, -1).error_code), [0, 0, 29, 29]);
        assert_eq!(ann.call(12, &MetadataRequest::default().with_topics(None)).topics.len(), 2);
        let mut by_id = crate::batches::fetch("", 0, 1);
        by_id.topics[0].topic_id = other;
        assert_eq!(crate::batches::fetched(ann.call(13, &by_id)).error_code, 29);

        assert_eq!(ann.alter(1, "in1", ("retention.ms", 0, "1")).0, 29);
        let create = CreateTopicsRequest::default().with_topics(vec![new_topic("in2", 1, 1, &[])]);
        assert_eq!(ann.call(7, &create).topics[0].error_code, 29);
        let delete =
            DeleteTopicsRequest::default().with_topic_names(vec![crate::harness::name("in1")]);
        assert_eq!(ann.call(5, &delete).responses[0].error_code, 29);
    }
}

#[test]
fn the_file_is_read_again_at_each_login_and_a_broken_one_changes_nothing() {
    let guarded = Guarded::start(true);
    let gets_in = |name, password| guarded.log_in("PLAIN", Some(2), name, password).is_some();
    users::set(&guarded.users, "ann", "another", &[]).unwrap();
    users::delete(&guarded.users, "root").unwrap();
    assert_eq!(users::list(&guarded.users).unwrap()[0].1, ["write:in*", "read:out"]);
    assert!(gets_in("ann", "another") && !gets_in("ann", "secret") && !gets_in("root", "sésame"));
    std::fs::write(&guarded.users, "ann hunter2").unwrap();
    assert!(gets_in("ann", "another"));
    let error = users::list(&guarded.users).unwrap_err().to_string();
    assert!(error.contains("line 1") && !error.contains("hunter2"), "{error}");
}

#[test]
fn the_file_reads_the_same_however_it_is_saved_and_edits_keep_what_they_do_not_change() {
    let dir = TempDir::new().unwrap();
    let (file, link) = (dir.path().join("users"), dir.path().join("link"));
    users::set(&file, "ann", "secret", &["read:a*".into()]).unwrap();
    let (clean, mode) = (users::list(&file).unwrap(), || file.metadata().unwrap().mode() & 0o777);
    assert_eq!(mode(), 0o600);
    let line =
        std::fs::read_to_string(&file).unwrap().replace("read:", "\tREAD:").replace('\n', " \r\n");
    std::fs::write(&file, format!("\u{feff}# staff\r\n\r\n  {line}")).unwrap();
    assert_eq!(users::list(&file).unwrap(), clean);

    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    std::os::unix::fs::symlink(&file, &link).unwrap();
    std::thread::scope(|threads| {
        for name in ["b", "c", "d", "e"] {
            let link = &link;
            threads.spawn(move || users::set(link, name, "secret", &[]).unwrap());
        }
    });
    assert_eq!((users::list(&file).unwrap().len(), mode(), link.is_symlink()), (5, 0o640, true));
    assert!(std::fs::read_to_string(&file).unwrap().contains("# staff"));
    for (name, password, right) in [
        ("a b", "p", "admin"),
        ("a", "", "admin"),
        ("a", "\u{fb01}", "admin"),
        ("a", "p", "read:x admin"),
    ] {
        assert!(users::set(&file, name, password, &[right.into()]).is_err());
    }
}
