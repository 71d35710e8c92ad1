//! The same contract for a directory and for S3.

use log_bucket::{Archive, Bucket, Publisher};
use log_segment::bucket::Owner;
use log_segment::{Bytes, ErrorKind, Offset};
use tidelog_testkit::S3Server;

use crate::fixture::{Fixture, append, assert_fails, publish_all, read_all};

fn keeps_the_contract(root: &Bucket) {
    writes_are_conditional(&root.below("conditions").unwrap());
    one_of_several_writers_wins(&root.below("race").unwrap());
    o6_every_page_of_a_listing_is_read(&root.below("pages").unwrap());
    a_log_is_published_trimmed_and_taken_over(&root.below("log").unwrap());
}

fn writes_are_conditional(bucket: &Bucket) {
    let (objects, key) = (bucket.objects(), bucket.key("a"));
    let put = |text: &'static str, old| objects.put_if(&key, text.into(), old).unwrap();
    assert_eq!((objects.get(&key).unwrap(), objects.get_range(&key, 0..1).unwrap()), (None, None));
    let first = put("first", None).unwrap();
    assert_eq!(put("again", None), None);
    let second = put("second", Some(&first)).unwrap();
    assert_eq!(put("stale", Some(&first)), None);
    assert_eq!(objects.get(&key).unwrap(), Some(("second".into(), second.clone())));
    let parts = [1..3, 4..99, 50..99].map(|range| objects.get_range(&key, range).unwrap().unwrap());
    assert_eq!(parts, ["ec", "nd", ""]);
    for _ in 0..2 {
        objects.delete(&key).unwrap();
    }
    assert_eq!(put("after its deletion", Some(&second)), None);
}

fn one_of_several_writers_wins(bucket: &Bucket) {
    let (objects, key) = (bucket.objects(), bucket.key("a"));
    let mut version = None;
    for round in 0..20 {
        let put = |n| objects.put_if(&key, format!("{round} {n}").into(), version.as_ref());
        let won = std::thread::scope(|scope| {
            let writers = [0, 1, 2, 3].map(|n| scope.spawn(move || put(n).unwrap()));
            Vec::from_iter(writers.into_iter().flat_map(|it| it.join().unwrap()))
        });
        assert_eq!(won, [objects.get(&key).unwrap().unwrap().1]);
        version = won.into_iter().next();
    }
}

fn o6_every_page_of_a_listing_is_read(bucket: &Bucket) {
    // A page of S3's has a thousand.
    let names = Vec::from_iter((0..1010).map(|n| format!("{n:04}")));
    let others = ["folder/deeper/a".into(), "folder2/a".into()];
    for name in names.iter().map(|name| format!("folder/{name}")).chain(others) {
        bucket.objects().put_if(&bucket.key(&name), Bytes::from("x"), None).unwrap().unwrap();
    }
    let mut listed = bucket.objects().list(&bucket.key("folder")).unwrap();
    listed.sort();
    assert_eq!(listed, names);
    assert!(bucket.objects().list(&bucket.key("missing")).unwrap().is_empty());
}

fn a_log_is_published_trimmed_and_taken_over(bucket: &Bucket) {
    let Fixture { log, dir: _dir } = Fixture::new();
    let claim = || Publisher::claim(bucket, &log, Owner::default()).unwrap().pack_bytes(26 << 20);
    assert_fails(Archive::open(bucket), ErrorKind::NotALog, "no log has been published");
    // A pack of two chunks, and a small one.
    (0..28).for_each(|_| append(&log, 2, 1 << 19));
    let mut first = claim();
    publish_all(&mut first, &log).unwrap();
    assert_eq!(read_all(bucket).unwrap(), 0..56);
    let mut second = claim();
    assert_fails(first.trim_before(&log, Offset(55)), ErrorKind::Conflict, "another writer");
    second.trim_before(&log, Offset(53)).unwrap();
    assert_eq!((second.collect().unwrap(), read_all(bucket).unwrap()), (0, 53..56));
}

#[test]
fn a_directory_keeps_the_contract() {
    let it = Fixture::new();
    keeps_the_contract(&it.bucket());
}

#[test]
fn s3_keeps_the_contract() {
    let Some(server) = S3Server::start() else { return };
    let url = format!("s3://{}/some/prefix", S3Server::BUCKET);
    keeps_the_contract(&Bucket::open_with(&url, server.settings()).unwrap());
}

#[test]
fn an_endpoint_without_tls_is_refused_with_the_setting_that_allows_it() {
    let settings =
        [("AWS_ENDPOINT".to_owned(), format!("http://{}", tidelog_testkit::free_address()))];
    assert_fails(
        Bucket::open_with("s3://logs", settings),
        ErrorKind::InvalidInput,
        "AWS_ALLOW_HTTP",
    );
}

#[test]
fn a_missing_bucket_wrong_keys_and_an_outage_are_told_apart_and_show_no_secret() {
    let Some(mut server) = S3Server::start() else { return };
    let (it, url) = (Fixture::new(), format!("s3://{}", S3Server::BUCKET));
    let claim = |bucket: &Bucket| {
        let claimed = Publisher::claim(bucket, &it.log, Owner::default());
        assert!(!format!("{bucket} {bucket:?} {claimed:?}").contains(S3Server::SECRET));
        claimed
    };
    let missing = Bucket::open_with("s3://missing", server.settings()).unwrap();
    assert_fails(Archive::open(&missing), ErrorKind::InvalidInput, "no such bucket");
    let wrong = ("AWS_SECRET_ACCESS_KEY".into(), format!("{}-not", S3Server::SECRET));
    let denied = Bucket::open_with(&url, server.settings().into_iter().chain([wrong])).unwrap();
    assert_fails(claim(&denied), ErrorKind::InvalidInput, "credentials");
    assert_fails(denied.objects().list("packs"), ErrorKind::InvalidInput, "credentials");

    let bucket = Bucket::open_with(&url, server.settings()).unwrap();
    let mut publisher = claim(&bucket).unwrap();
    server.kill();
    append(&it.log, 3, 10);
    assert_fails(publisher.publish(&it.log), ErrorKind::Unavailable, "cannot write s3://");
    assert!(publisher.offsets().is_empty());
    server.restart();
    publish_all(&mut publisher, &it.log).unwrap();
    assert_eq!(read_all(&bucket).unwrap(), 0..3);
}

#[test]
fn a_directory_that_is_not_mounted_does_not_pass_for_an_empty_bucket() {
    let it = Fixture::new();
    let url = format!("file://{}/not/mounted", it.dir.path().display());
    let claimed = Publisher::claim(&Bucket::open(&url).unwrap(), &it.log, Owner::default());
    assert_fails(claimed, ErrorKind::Io, "use the bucket");
    assert!(!it.dir.path().join("not").exists());
}

#[test]
fn a_wrong_url_is_refused_without_being_shown() {
    let wrong = ["", "/data", "gs://b", "file://host/a", "s3://me:hunter2@b", "s3://b?k=hunter2"];
    for url in wrong {
        let error = Bucket::open_with(url, []).unwrap_err();
        assert!(!error.to_string().contains("hunter2"));
        assert_fails(Err::<(), _>(error), ErrorKind::InvalidInput, "s3://BUCKET/PREFIX");
    }
    for name in ["", "..", "a/b", "a b", "\u{1b}[0m"] {
        assert_fails(Fixture::new().bucket().below(name), ErrorKind::InvalidInput, "prefix");
    }
}
