use tidelog_testkit::{Authority, Etcd as Server, PATIENCE};

use super::*;
use crate::config::Password;
use crate::coordinator::contract::settle;

async fn eventually<T>(mut call: impl AsyncFnMut() -> Result<T>) -> T {
    let began = std::time::Instant::now();
    loop {
        match call().await {
            Ok(answer) => return answer,
            Err(error) => assert!(began.elapsed() < PATIENCE, "{error}"),
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

async fn connect(server: &Server, access: &EtcdAccess) -> Etcd {
    Etcd::with_access(server.url(), &Security::default(), access).await.unwrap()
}

#[tokio::test]
async fn a_renewed_client_certificate_is_used_without_a_restart() {
    let (trusted, retired) = (Authority::default(), Authority::default());
    let server = Server::start_with_tls(&trusted);
    let [new, old] = [&trusted, &retired].map(|by| by.issue("node", "node.test", None));
    let access = EtcdAccess {
        tls_ca: Some(new.ca),
        tls_cert: Some(old.cert.clone()),
        tls_key: Some(old.key.clone()),
        ..EtcdAccess::default()
    };
    let etcd = connect(&server, &access).await;
    assert_eq!(etcd.read("x").await.unwrap_err().kind(), ErrorKind::Unavailable);

    std::fs::copy(new.cert, old.cert).unwrap();
    std::fs::copy(new.key, old.key).unwrap();
    assert_eq!(eventually(async || etcd.read("x").await).await, Versioned::default());
}

#[tokio::test]
async fn a_user_logs_in_with_the_password_that_its_file_holds_now() {
    let server = Server::start();
    let mut admin = Client::connect([server.url()], None).await.unwrap();
    admin.user_add("root", " right ", None).await.unwrap();
    admin.role_add("root").await.unwrap();
    admin.user_grant_role("root", "root").await.unwrap();
    admin.auth_enable().await.unwrap();

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "hunter2\n").unwrap();
    let password = Some(Password::File(file.path().into()));
    let access = EtcdAccess { user: Some("root".into()), password, ..EtcdAccess::default() };
    let etcd = connect(&server, &access).await;
    let refusal = etcd.read("x").await.unwrap_err().to_string();
    assert!(refusal.contains("authentication failed") && !refusal.contains("hunter2"), "{refusal}");

    std::fs::write(&file, "\u{feff} right \r\n").unwrap();
    assert_eq!(eventually(async || etcd.read("x").await).await, Versioned::default());
}

#[tokio::test]
async fn a_watch_from_a_compacted_revision_reads_the_record_again() {
    let server = Server::start();
    let etcd = connect(&server, &EtcdAccess::default()).await;
    let first = settle(&etcd, "other", 0, b"one").await;
    let last = settle(&etcd, "other", first, b"two").await;
    let mut admin = Client::connect([server.url()], None).await.unwrap();
    admin.compact(last.cast_signed(), None).await.unwrap();
    assert!(etcd.change_from("x", first.cast_signed()).await.is_ok());
}

#[tokio::test]
async fn after_a_restore_a_watch_gives_the_older_record_and_then_follows_it() {
    let mut server = Server::start();
    let etcd = connect(&server, &EtcdAccess::default()).await;
    let saved = settle(&etcd, "x", 0, b"saved").await;
    server.save();
    let mut seen = saved;
    for value in [b"a", b"b", b"c"] {
        seen = settle(&etcd, "x", seen, value).await;
    }
    server.restore();

    let watch = async |seen| {
        let changed = eventually(async || etcd.watch("x", seen).await);
        tokio::time::timeout(PATIENCE, changed).await.expect("the watch ends")
    };
    assert_eq!(watch(seen).await, Versioned::new(saved, "saved".into()));
    let (changed, version) = tokio::join!(watch(saved), settle(&etcd, "x", saved, b"new"));
    assert_eq!(changed, Versioned::new(version, "new".into()));
}
