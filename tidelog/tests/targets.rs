//! The same assertions on a directory and on a cluster, through blocking and async calls.

use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use tidelog::{Batch, ErrorKind, Offset, Options, Producer, Record, Result, Retention, local};

/// A new, empty log to open, and what keeps it in being.
struct Target {
    name: PathBuf,
    #[cfg(feature = "replication")]
    _node: Option<tidelog::cluster::blocking::Node>,
    _dir: tempfile::TempDir,
}

fn directory() -> Target {
    let dir = tempfile::tempdir().unwrap();
    Target {
        name: dir.path().join("log"),
        #[cfg(feature = "replication")]
        _node: None,
        _dir: dir,
    }
}

#[cfg(feature = "replication")]
fn cluster() -> Target {
    let target = directory();
    let config = tidelog::cluster::Config::new(&target.name).listen("127.0.0.1:0");
    let node = tidelog::cluster::blocking::Node::serve(config).unwrap();
    Target { name: format!("tidelog://{}", node.address()).into(), _node: Some(node), ..target }
}

/// The least that an executor can be. It takes only what a threaded one could spawn.
///
/// It sleeps on a channel, since a blocking call within a poll could use up a thread's `unpark`.
fn block_on<F: Future + Send>(future: F) -> F::Output {
    struct Notify(mpsc::Sender<()>);
    impl Wake for Notify {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (notify, woken) = mpsc::channel();
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Notify(notify))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => woken.recv().unwrap(),
        }
    }
}

/// A runtime with neither sockets nor timers, on which a client could not run.
fn on_tokio<F: Future>(future: F) -> F::Output {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

fn batch(values: &[&str]) -> Batch {
    let mut batch = Batch::new();
    for value in values {
        batch.push(Record::new(value.as_bytes()));
    }
    batch
}

/// The tests of one kind of target. `$open` opens it, and `$done` gives the outcome of a call.
macro_rules! suite {
    ($name:ident, $target:expr, $open:path, $done:path) => {
        mod $name {
            use super::*;

            #[test]
            fn what_is_appended_is_read_in_order() -> Result<()> {
                let target = $target;
                let log = $done($open(&target.name))?;
                assert_eq!($done(log.append("a"))?, Offset(0));
                assert_eq!($done(log.append_batch(&batch(&["b", "c"])))?, Offset(1)..Offset(3));
                let first = $done(log.submit(Record::new(b"d").timestamp(i64::MAX)))?;
                let second = $done(log.submit_batch(&batch(&["e"])))?;
                assert_eq!(first.offsets(), log.local().map(|_| Offset(3)..Offset(4)));
                $done(log.sync())?;
                assert_eq!(first.wait()?, Offset(3)..Offset(4));
                assert_eq!(block_on(second)?, Offset(4)..Offset(5));

                let (mut reader, mut values) = ($done(log.read(1..4))?, Vec::new());
                while let Some(entry) = $done(reader.next()) {
                    values.extend_from_slice(entry?.value().unwrap());
                }
                assert_eq!((&values[..], reader.next_offset()), (&b"bcd"[..], Offset(4)));
                assert_eq!($done(log.get(4))?.unwrap().value(), Some(&b"e"[..]));
                assert!($done(log.get(5))?.is_none());
                assert_eq!($done(log.offset_at(i64::MAX))?, Offset(3));
                assert_eq!($done(log.high_watermark())?, Offset(5));
                assert_eq!($done(log.next_offset())?, Offset(5));
                assert_eq!($done(log.stats())?.next_offset, Offset(5));
                Ok(())
            }

            #[test]
            fn a_retry_is_stored_once_and_a_refused_append_never() -> Result<()> {
                let target = $target;
                let log = $done($open(&target.name))?;
                let (mut numbered, mut late) = (batch(&["a"]), batch(&["b"]));
                numbered.set_producer(Producer { id: 7, sequence: 0 });
                for _ in 0..2 {
                    assert_eq!($done(log.append_batch(&numbered))?, Offset(0)..Offset(1));
                }
                assert_eq!($done(log.last_sequence(7))?, Some(0));
                late.set_if_next_offset(Offset(0));
                assert_eq!(kind($done(log.append_batch(&late))), Some(ErrorKind::Conflict));
                let key = vec![0; log.limits().key_bytes + 1];
                let large = Record::new(b"c").key(&key);
                assert_eq!(kind($done(log.append(large))), Some(ErrorKind::TooLarge));
                assert_eq!($done(log.next_offset())?, Offset(1));
                Ok(())
            }

            #[test]
            fn a_cursor_holds_retention_back_but_not_a_trim() -> Result<()> {
                let target = $target;
                let log = $done($open(&target.name))?;
                $done(log.append_batch(&batch(&["a", "b", "c"])))?;
                assert_eq!(kind(log.cursor("")), Some(ErrorKind::InvalidInput));
                let cursor = log.cursor("mailer")?;
                assert_eq!($done(cursor.offset())?, None);
                $done(cursor.commit(0))?;
                assert_eq!(kind($done(cursor.commit_if(None, 2))), Some(ErrorKind::Conflict));
                $done(cursor.commit_if(Some(Offset(0)), 1))?;
                assert_eq!($done(log.cursors())?, [(cursor.name().to_owned(), Offset(1))]);

                $done(log.retain(&Retention::new().max_bytes(1)))?;
                assert!($done(log.get(1))?.is_some());
                $done(log.trim_before(2))?;
                assert_eq!($done(log.first_offset())?, Offset(2));
                assert_eq!(kind($done(log.read(1..))), Some(ErrorKind::Gone));
                $done(cursor.delete())?;
                assert_eq!($done(log.cursors())?, []);
                Ok(())
            }

            #[test]
            fn a_closed_log_refuses_calls_and_opens_again() -> Result<()> {
                let target = $target;
                let log = $done($open(&target.name))?;
                $done(log.append("a"))?;
                let mut reader = $done(log.read(..))?;
                $done(log.clone().close())?;
                $done(log.close())?;
                assert_eq!(kind($done(log.append("b"))), Some(ErrorKind::Closed));
                assert_eq!(kind($done(log.high_watermark())), Some(ErrorKind::Closed));
                assert_eq!(kind($done(log.cursors())), Some(ErrorKind::Closed));
                assert_eq!($done(reader.next()).and_then(kind), Some(ErrorKind::Closed));
                let again = $done($open(&target.name))?;
                assert_eq!($done(again.append("b"))?, Offset(1));
                Ok(())
            }
        }
    };
}

macro_rules! suites {
    ($name:ident, $target:expr) => {
        mod $name {
            use super::*;

            suite!(blocking, $target, tidelog::open, std::convert::identity);
            suite!(without_a_runtime, $target, tidelog::aio::open, block_on);
            suite!(with_tokio, $target, tidelog::aio::open, on_tokio);

            #[test]
            fn a_waiting_reader_gets_what_comes_and_stops_at_its_end() -> Result<()> {
                let target = $target;
                let log = tidelog::open(&target.name)?;
                log.append("a")?;
                let mut reader = log.read(1..3)?;
                assert!(!reader.wait(Duration::ZERO)?);
                log.append("b")?;
                assert!(reader.wait(Duration::MAX)?);
                assert_eq!(reader.next_ref().unwrap()?.value(), Some(&b"b"[..]));

                // The append is made only once the wait has begun, so it must wake the reader.
                let (mut append, reader) = (Some(|| log.append("c")), reader.as_async());
                let mut wait = Box::pin(reader.wait());
                assert!(block_on(std::future::poll_fn(|context| {
                    let has_more = wait.as_mut().poll(context);
                    if let Some(append) = append.take() {
                        assert!(has_more.is_pending());
                        append()?;
                    }
                    has_more
                }))?);
                drop(wait);
                assert_eq!(block_on(reader.next()).unwrap()?.value(), Some(&b"c"[..]));
                assert!(!block_on(reader.wait())?);
                Ok(())
            }

            #[test]
            fn after_an_error_an_iterator_ends_once_and_an_async_reader_never() -> Result<()> {
                let target = $target;
                let log = tidelog::open(&target.name)?;
                log.append("a")?;
                let (reader, mut other) = (log.read(..)?, log.read(..)?);
                log.close()?;
                assert_eq!(reader.take(3).map(kind).collect::<Vec<_>>(), [Some(ErrorKind::Closed)]);
                for _ in 0..3 {
                    let next = block_on(other.as_async().next());
                    assert_eq!(next.and_then(kind), Some(ErrorKind::Closed));
                }
                Ok(())
            }

            #[test]
            fn it_is_the_source_of_a_backup() -> Result<()> {
                let (target, copy) = ($target, directory());
                let log = tidelog::open(&target.name)?;
                log.append("a")?;
                local::backup(log.as_source(), &copy.name, &local::Options::new())?;
                let options = Options::new().local(local::Options::new().read_only(true));
                assert_eq!(options.open(&copy.name)?.get(0)?.unwrap().value(), Some(&b"a"[..]));
                Ok(())
            }
        }
    };
}

suites!(in_a_directory, directory());
#[cfg(feature = "replication")]
suites!(on_a_cluster, cluster());

#[test]
fn many_async_calls_at_once_all_end_and_leave_the_directory_free() -> Result<()> {
    let target = directory();
    let log = block_on(tidelog::aio::open(&target.name))?;
    let cursors: Vec<_> = (0..20).map(|name| log.cursor(&name.to_string()).unwrap()).collect();
    thread::scope(|scope| {
        for cursor in &cursors {
            scope.spawn(|| block_on(cursor.commit(0)).unwrap());
        }
    });
    assert_eq!(block_on(log.cursors())?.len(), 20);
    let mut reader = block_on(log.read(..))?;
    assert!(pin!(reader.wait()).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    drop((log, cursors, reader));
    tidelog::open(&target.name).map(drop)
}

#[test]
fn an_address_without_its_scheme_does_not_become_a_directory() {
    for name in ["127.0.0.1:7001", "tcp://127.0.0.1:7001"] {
        for error in [tidelog::open(name).err(), block_on(tidelog::aio::open(name)).err()] {
            assert!(error.unwrap().to_string().contains("looks like a network address"));
        }
        assert!(!PathBuf::from(name).exists());
    }
}

#[cfg(not(any(feature = "replication", feature = "zstd")))]
#[test]
fn without_a_codec_its_feature_is_named_and_nothing_is_taken_for_damage() {
    let packed = concat!(env!("CARGO_MANIFEST_DIR"), "/../log-segment/tests/frozen/v2/packed");
    let reader = local::Options::new().read_only(true).open(packed).unwrap();
    let (target, zstd) = (directory(), local::Options::new().compression(local::Compression::Zstd));
    for error in [
        reader.read(..).and_then(|entries| entries.collect::<Result<Vec<_>>>()).err(),
        reader.verify().err(),
        zstd.open(&target.name).err(),
        local::Log::open(&target.name).unwrap().pack().err(),
    ] {
        let error = error.unwrap();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert!(error.to_string().contains("feature `zstd`"), "{error}");
    }
}

#[cfg(not(feature = "replication"))]
#[test]
fn without_replication_a_url_is_refused_with_the_features_name() {
    let url = "tidelog://127.0.0.1:7001";
    for error in [tidelog::open(url).err(), block_on(tidelog::aio::open(url)).err()] {
        assert!(error.unwrap().to_string().contains("feature `replication`"));
    }
}

#[cfg(feature = "replication")]
#[test]
fn a_partition_opens_as_a_log_and_a_whole_topic_does_not() {
    use tidelog::{TopicOptions, TopicStart};

    let target = cluster();
    let default_log = tidelog::open(&target.name).unwrap();
    let options = TopicOptions::new().partitions(2);
    let topic = default_log.cluster().unwrap().create_topic("orders", &options).unwrap();
    let name = target.name.join("orders/1");
    assert_eq!(tidelog::open(&name).unwrap().append("one").unwrap(), Offset(0));
    let appended = on_tokio(async { tidelog::aio::open(&name).await?.append("two").await });
    assert_eq!(appended.unwrap(), Offset(1));
    let entries = topic.read(TopicStart::First).unwrap().map(Result::unwrap);
    assert!(entries.map(|entry| (entry.partition, entry.offset().0)).eq([(1, 0), (1, 1)]));
    assert_eq!(default_log.next_offset().unwrap(), Offset(0));

    let refusal = |name| tidelog::open(target.name.join(name)).unwrap_err().kind();
    assert_eq!(["orders", "missing/0"].map(refusal), [ErrorKind::InvalidInput, ErrorKind::NotALog]);
}
