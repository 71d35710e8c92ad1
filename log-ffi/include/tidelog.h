// tidelog: a durable, replicated commit log.
//
//     tidelog_log *log;
//     uint64_t offset;
//     if (tidelog_open("orders", NULL, &log) != TIDELOG_OK ||
//         tidelog_append(log, "deposit 100", 11, &offset) != TIDELOG_OK)  // durable on return
//         fprintf(stderr, "%s\n", tidelog_error_message());
//     tidelog_free(log);
//
// Build with: cc app.c $(pkg-config --cflags --libs tidelog)
//
// These rules hold for every function that does not say otherwise.
//
// Errors    A call returns TIDELOG_OK, TIDELOG_NONE where it says so, or a positive status that
//           tidelog_error_message() explains. A failed append was not stored, unless its status
//           is TIDELOG_OUTCOME_UNKNOWN, TIDELOG_PRODUCER_EXPIRED or TIDELOG_INTERNAL.
// Threads   A handle passed as `const` may be in any number of calls at once. A call that takes a
//           handle without `const` needs it alone. Handles may move between threads.
// Inputs    Bytes and strings are borrowed for the call only. Strings end in NUL. Paths are any
//           bytes, and other strings are UTF-8. Bytes may be NULL if their length is zero. A
//           length above 1 GiB is TIDELOG_TOO_LARGE.
// Outputs   A handle that comes through `**` is yours to free, in any order, with the function
//           that its type names; after a failure it is NULL. Pass NULL for a number that you do
//           not need.
// NULL      Freeing NULL does nothing. Any other NULL handle is TIDELOG_INVALID_INPUT.
// Callbacks must return: no longjmp and no C++ exception may leave them.
// fork()    In the child, a log or node of the parent gives TIDELOG_FORKED, and may be freed.
//
// The library prints nothing, installs no signal handler and raises no SIGPIPE. Its threads block
// your signals. If it was built without replication, it lacks tidelog_connect, tidelog_restore*,
// tidelog_config_*, tidelog_node_*, tidelog_buffer_* and every function with "topic", "consume" or
// "group" in its name, and it refuses buckets.

#ifndef TIDELOG_H
#define TIDELOG_H

// Generated from log-ffi/src by `make header`. Edit the sources, not this file.

#include <stddef.h>
#include <stdint.h>

// The version of this header: major * 1000000 + minor * 1000 + patch.
#define TIDELOG_VERSION_NUMBER 1001

// In place of an offset: none, or an open end of a range.
#define TIDELOG_NO_OFFSET UINT64_MAX

// A flag of a record: it has no value, and says that its key is deleted.
#define TIDELOG_RECORD_TOMBSTONE 1

// A flag of a record: its `timestamp` is set.
#define TIDELOG_RECORD_TIMESTAMP 2

// No compression.
#define TIDELOG_COMPRESSION_NONE 0

// The fastest compression.
#define TIDELOG_COMPRESSION_LZ4 3

// The compression that makes the least bytes.
#define TIDELOG_COMPRESSION_ZSTD 4

// In place of a time in milliseconds: no limit.
#define TIDELOG_FOREVER UINT64_MAX

// In place of a partition's number: all of them.
#define TIDELOG_ALL_PARTITIONS 4294967295

// What a consumer has for its program. Pass over any kind that a later version adds.
typedef enum tidelog_event_kind {
  // The next entry of one of its partitions.
  TIDELOG_EVENT_ENTRY = 0,
  // It owns this partition from now on.
  TIDELOG_EVENT_ASSIGNED = 1,
  // This partition is going to another member. Commit what has been handled of it now: the next
  // tidelog_consumer_next lets it go.
  TIDELOG_EVENT_REVOKED = 2,
  // This partition may be another member's already, and commits for it are refused.
  TIDELOG_EVENT_LOST = 3,
} tidelog_event_kind;

// Where in each partition a group begins, or is reset to. The last two come with a value.
typedef enum tidelog_start {
  // At the first entry that is kept.
  TIDELOG_START_FIRST = 0,
  // After the last committed entry.
  TIDELOG_START_END = 1,
  // So as to skip no entry of this time, in Unix milliseconds, or later.
  TIDELOG_START_TIME = 2,
  // At this offset.
  TIDELOG_START_OFFSET = 3,
} tidelog_start;

// Entries that survive a crash together or not at all. Free it with tidelog_batch_free.
typedef struct tidelog_batch tidelog_batch;

// Bytes that can grow. Free one from tidelog_buffer_new with tidelog_buffer_free; one that a
// callback is given is the library's, and lives until the callback returns.
typedef struct tidelog_buffer tidelog_buffer;

// An installed checkpoint, readable even after newer ones have replaced it. Free it with
// tidelog_checkpoint_free.
typedef struct tidelog_checkpoint tidelog_checkpoint;

// A checkpoint that is being written. tidelog_checkpoint_commit or tidelog_checkpoint_abort
// frees it.
typedef struct tidelog_checkpoint_writer tidelog_checkpoint_writer;

// How to start a node. Free it with tidelog_config_free, as soon as you like.
typedef struct tidelog_config tidelog_config;

// A member of a consumer group. It is given the entries of the partitions that it owns, each
// partition's in order, and sends its heartbeats by itself. Whoever owns a partition next goes on
// after the last commit, so every entry is handled at least once.
//
// It uses the connections of the log that it came from. Free it with tidelog_consumer_free.
typedef struct tidelog_consumer tidelog_consumer;

// How a consumer takes part in its group. Free it with tidelog_consumer_options_free, as soon as
// you like.
typedef struct tidelog_consumer_options tidelog_consumer_options;

// A log's cursors at one moment, in order of name. Free it with tidelog_cursor_list_free.
typedef struct tidelog_cursor_list tidelog_cursor_list;

// A group's partitions at one moment. Free it with tidelog_group_description_free.
typedef struct tidelog_group_description tidelog_group_description;

// A cluster's groups at one moment, in order of name. Free it with tidelog_group_list_free.
typedef struct tidelog_group_list tidelog_group_list;

// A log in a directory, or a client of a cluster. Free it with tidelog_free.
typedef struct tidelog_log tidelog_log;

// A replica that runs on threads of its own. Free it with tidelog_node_free.
typedef struct tidelog_node tidelog_node;

// How to open a log or connect to one. Free it with tidelog_options_free, as soon as you like.
typedef struct tidelog_options tidelog_options;

// Committed entries in order. Free it with tidelog_reader_free.
typedef struct tidelog_reader tidelog_reader;

// What a restore has brought back. Free it with tidelog_restored_list_free.
typedef struct tidelog_restored_list tidelog_restored_list;

// A named set of logs, its partitions. Entries of one key go to one partition, and are stored there
// once each, in the order of their submits. There is no order across partitions.
//
// It uses the connections of the log that it came from. Once that is closed or freed, it and its
// readers and partitions give TIDELOG_CLOSED. Free it with tidelog_topic_free.
typedef struct tidelog_topic tidelog_topic;

// A topic's settings and partitions at one moment. Free it with tidelog_topic_description_free.
typedef struct tidelog_topic_description tidelog_topic_description;

// A cluster's topics at one moment, in order of name. Free it with tidelog_topic_list_free.
typedef struct tidelog_topic_list tidelog_topic_list;

// What to make a topic with, or to change about one. Free it with tidelog_topic_options_free, as
// soon as you like. The cluster checks it when it is used.
typedef struct tidelog_topic_options tidelog_topic_options;

// The committed entries of a topic: each partition's in order, and in no order across partitions.
// Free it with tidelog_topic_reader_free.
typedef struct tidelog_topic_reader tidelog_topic_reader;

// How a call ended. 1 to 7 are also the exit codes of the `tidelog` command. Later versions may
// add failures.
typedef int tidelog_status;

// Told how a submit ended: TIDELOG_OK once it is durable, with the offset of its first entry; or
// a failure that tidelog_error_message explains, with TIDELOG_NO_OFFSET.
//
// A log's callbacks run one at a time on a thread of its own, each thread's in the order of its
// submits, perhaps before the submit has returned. They may use the log; a slow one delays only
// later callbacks.
typedef void (*tidelog_completion)(void *context, tidelog_status status, uint64_t offset);

// Bytes that belong to someone else. They do not end in NUL, and have no alignment.
typedef struct tidelog_bytes {
  const void *data;
  size_t length;
} tidelog_bytes;

// One of an entry's headers.
typedef struct tidelog_header {
  struct tidelog_bytes name;
  // In a stored entry, `data` is NULL if a Kafka producer has sent a null.
  struct tidelog_bytes value;
} tidelog_header;

// A stored entry, whose bytes have not been copied. Only the library makes these, and later
// versions may add fields at the end.
typedef struct tidelog_entry {
  uint64_t offset;
  // Unix milliseconds: the timestamp that it was given, or else the time of its append.
  int64_t timestamp;
  // `data` is NULL if it has no key.
  struct tidelog_bytes key;
  // `data` is NULL for a tombstone.
  struct tidelog_bytes value;
  const struct tidelog_header *headers;
  size_t header_count;
} tidelog_entry;

// An entry to append, with more than a value. Zero it, then set `size` and what you need.
typedef struct tidelog_record {
  // sizeof(tidelog_record), which lets later versions add fields.
  size_t size;
  // Any of TIDELOG_RECORD_*.
  uint64_t flags;
  // Unix milliseconds.
  int64_t timestamp;
  // With `data` NULL it has no key. Compaction keeps the newest entry of each key.
  struct tidelog_bytes key;
  struct tidelog_bytes value;
  const struct tidelog_header *headers;
  size_t header_count;
} tidelog_record;

// Names an option. Switches take 0 or 1. Those below 100 are for tidelog_open, and the others
// for tidelog_connect; each refuses the other's.
typedef uint32_t tidelog_option;

// How much a message matters.
typedef uint32_t tidelog_level;

// Takes one message, which lives until it returns. It runs on any thread, on several at once, and
// perhaps under the library's locks: so calls into tidelog from it are refused, and frees leak.
typedef void (*tidelog_logger)(void *context, tidelog_level level, const char *message);

// State that every replica builds by applying the same entries in the same order. Zero it, then
// set every field.
//
// The functions run one at a time, on threads of the node's, from tidelog_node_start until
// tidelog_node_free returns. What they are given lives until they return. Each returns 0, or
// else fails, with any text in its buffer as the reason. A failed `apply` or `restore` stops this
// replica's applying, skips no entry, and is reported by tidelog_node_applied. They may use
// tidelog_node_log; a call that would wait for them is TIDELOG_INVALID_INPUT.
typedef struct tidelog_state_machine {
  // sizeof(tidelog_state_machine), which lets later versions add fields.
  size_t size;
  // Yours, and passed to each function.
  void *context;
  // Applies one committed entry, in order of offset. What it puts in `output` is what
  // tidelog_node_propose gives. The result must depend only on the state and the entry. A
  // command that you turn down is an output, not a failure.
  int (*apply)(void *context, const struct tidelog_entry *entry, struct tidelog_buffer *output);
  // Puts the whole state in `state`.
  int (*save)(void *context, struct tidelog_buffer *state);
  // Replaces the whole state with one that was saved, here or on another replica.
  int (*restore)(void *context, const void *state, size_t length, struct tidelog_buffer *reason);
} tidelog_state_machine;

// A partition that has come back from a bucket. Only the library makes these, and later versions may add
// fields at the end.
typedef struct tidelog_restored_partition {
  const char *topic;
  uint32_t partition;
  // As many as before, or all nodes if there are fewer now.
  uint32_t replicas;
  uint64_t first_offset;
  // Where the bucket ended. Entries that were acknowledged from here on are lost.
  uint64_t next_offset;
} tidelog_restored_partition;

// A topic in a list. Only the library makes these, and later versions may add
// fields at the end.
typedef struct tidelog_topic_summary {
  const char *name;
  uint32_t partitions;
  uint32_t replicas;
} tidelog_topic_summary;

// One partition, as its replicas see it. Only the library makes these, and later versions may add
// fields at the end.
typedef struct tidelog_partition_status {
  uint32_t partition;
  // 1 if a node takes its appends, or else 0.
  uint8_t has_leader;
  // That node's id, if there is one.
  uint64_t leader;
  // The ids of the nodes that hold it. While it moves, both the old and the new.
  const uint64_t *replicas;
  size_t replica_count;
  // Those that vote and keep up, as far as the leader knows.
  const uint64_t *in_sync;
  size_t in_sync_count;
  // The first offset that can be read, or TIDELOG_NO_OFFSET if no replica has answered.
  uint64_t first_offset;
  // The offset after the last committed entry, or TIDELOG_NO_OFFSET if no replica has answered.
  uint64_t high_watermark;
} tidelog_partition_status;

// A setting, as tidelog_topic_options_set takes it. Only the library makes these, and later
// versions may add fields at the end.
typedef struct tidelog_topic_setting {
  const char *name;
  const char *value;
} tidelog_topic_setting;

// Only the library makes these, and later versions may add fields at the end.
typedef struct tidelog_event {
  enum tidelog_event_kind kind;
  uint32_t partition;
  const char *topic;
  // NULL unless it is an entry.
  const struct tidelog_entry *entry;
  // An entry's offset. For a partition that is assigned, the group's offset there, if it has
  // one. Otherwise TIDELOG_NO_OFFSET.
  uint64_t offset;
  // For a partition that is assigned, the text that was committed with that offset. Never NULL.
  const char *metadata;
} tidelog_event;

// A group in a list. Only the library makes these, and later versions may add
// fields at the end.
typedef struct tidelog_group_summary {
  const char *name;
  size_t members;
} tidelog_group_summary;

// Where a group stands in one partition. Only the library makes these, and later versions may add
// fields at the end.
typedef struct tidelog_group_partition {
  const char *topic;
  uint32_t partition;
  // The next offset to handle, or TIDELOG_NO_OFFSET if the group starts at the first entry.
  uint64_t offset;
  // How far that is below the high-water mark, or TIDELOG_NO_OFFSET if no replica has answered.
  uint64_t lag;
  // The id of the member that owns it, or NULL.
  const char *member;
  // The text that was committed with the offset. Never NULL.
  const char *metadata;
} tidelog_group_partition;

// Done.
#define TIDELOG_OK 0

// No failure, but there is no such entry, checkpoint, cursor or producer.
#define TIDELOG_NONE -1

// A call to the operating system failed.
#define TIDELOG_IO 1

// An argument makes no sense.
#define TIDELOG_INVALID_INPUT 2

// The offset is below the start of the log.
#define TIDELOG_GONE 3

// Stored data is missing or fails its checksum.
#define TIDELOG_DAMAGED 4

// Another writer has the directory.
#define TIDELOG_LOCKED 5

// A cluster had no leader or quorum in time. Nothing was stored.
#define TIDELOG_UNAVAILABLE 6

// The append may or may not have been stored.
#define TIDELOG_OUTCOME_UNKNOWN 7

// The log was closed.
#define TIDELOG_CLOSED 8

// A condition did not hold, or something stands in the way of the change.
#define TIDELOG_CONFLICT 9

// The log no longer knows whether it has stored this numbered batch.
#define TIDELOG_PRODUCER_EXPIRED 10

// An entry, key or batch is past its limit.
#define TIDELOG_TOO_LARGE 11

// The directory holds no log, or the cluster has no such topic.
#define TIDELOG_NOT_A_LOG 12

// The data or the peer is of a newer version.
#define TIDELOG_UNSUPPORTED 13

// The handle may not write.
#define TIDELOG_READ_ONLY 14

// Entries that this reader had seen were truncated.
#define TIDELOG_TRUNCATED 15

// The handle was opened by the parent of this process.
#define TIDELOG_FORKED 16

// The disk is full. Nothing was stored.
#define TIDELOG_FULL 17

// The time given for a wait ran out.
#define TIDELOG_TIMED_OUT 18

// A bug in tidelog. The call may or may not have taken effect. Free the handle.
#define TIDELOG_INTERNAL 255

// Takes no lock, changes nothing but cursors, and follows a writer in any process. Default 0.
#define TIDELOG_OPTION_READ_ONLY 1

// Makes the log and its directory if there is none. Default 1.
#define TIDELOG_OPTION_CREATE 2

// How long to wait for another writer to let go. Default 0.
#define TIDELOG_OPTION_LOCK_TIMEOUT_MS 3

// The size at which a segment is sealed. Default 1 GiB, 64 MiB with COMPRESSION, or a quarter of
// MAX_BYTES.
#define TIDELOG_OPTION_SEGMENT_BYTES 4

// The age at which a segment is sealed. Default a week, or MAX_AGE_MS if that is less.
#define TIDELOG_OPTION_SEGMENT_AGE_MS 5

// With 0, the default, an append is durable on return. Otherwise it returns at once, and a crash
// can lose it until a sync follows within this time; with TIDELOG_FOREVER, until you sync.
#define TIDELOG_OPTION_SYNC_INTERVAL_MS 6

// Reads by copying. By default files are mapped, and a disk error under a map is a SIGBUS.
#define TIDELOG_OPTION_PREAD 7

// Drops the oldest segments while the log is larger than this. Default: no limit.
#define TIDELOG_OPTION_MAX_BYTES 8

// Drops segments that are older than this. Default: no limit.
#define TIDELOG_OPTION_MAX_AGE_MS 9

// Drops segments that are below the newest checkpoint and every cursor. Default 0.
#define TIDELOG_OPTION_DROP_APPLIED 10

// Lets MAX_BYTES and MAX_AGE_MS drop entries that a cursor has not reached. Default 0.
#define TIDELOG_OPTION_PASS_CURSORS 11

// Compacts in the background, keeping the newest entry of each key. Default 0.
#define TIDELOG_OPTION_COMPACT 12

// How long a tombstone stays. Needs COMPACT. Default one day.
#define TIDELOG_OPTION_TOMBSTONE_GRACE_MS 13

// The largest entry. Default 16 MiB.
#define TIDELOG_OPTION_ENTRY_BYTES 14

// The largest batch. Default 64 MiB.
#define TIDELOG_OPTION_BATCH_BYTES 15

// The largest key. Default 64 KiB.
#define TIDELOG_OPTION_KEY_BYTES 16

// How many producers the log remembers. Default 4096.
#define TIDELOG_OPTION_MAX_PRODUCERS 17

// How much may wait to be written before a submit blocks. Default 8 MiB.
#define TIDELOG_OPTION_QUEUE_BYTES 18

// One of the TIDELOG_COMPRESSION values. A log compresses its batches, packs its sealed segments,
// and remembers the setting. Default: what it remembers, and none for a new one.
#define TIDELOG_OPTION_COMPRESSION 19

// With a bucket, drops the oldest segments from the disk while all take more than this. They stay
// part of the log. Default: no limit.
#define TIDELOG_OPTION_LOCAL_BYTES 20

// The same, for segments that are older than this.
#define TIDELOG_OPTION_LOCAL_AGE_MS 21

// With a bucket, how long an entry waits at most before its upload starts. Default 10 s.
#define TIDELOG_OPTION_UPLOAD_INTERVAL_MS 22

// How long one call to a cluster keeps trying, across failovers. Default 30 s.
#define TIDELOG_OPTION_TIMEOUT_MS 100

// Allows a connection without TLS beyond loopback. Default 0, or TIDELOG_INSECURE in the
// environment.
#define TIDELOG_OPTION_INSECURE 101

// Once an append to a cluster has failed, sends no later one. Default 0.
#define TIDELOG_OPTION_STOP_ON_ERROR 102

// One of the TIDELOG_COMPRESSION values, for this client's batches to topics. Default: as each
// topic is set to.
#define TIDELOG_OPTION_CLIENT_COMPRESSION 103

// Something failed.
#define TIDELOG_LEVEL_ERROR 1

// Something is wrong, and is being worked around.
#define TIDELOG_LEVEL_WARN 2

// A change of state, such as a new leader.
#define TIDELOG_LEVEL_INFO 3

// Details.
#define TIDELOG_LEVEL_DEBUG 4

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// What went wrong in this thread's last failed call, or "". The string is the library's, and
// lives until the thread's next failure or its end.
const char *tidelog_error_message(void);

// The errno behind this thread's last failure, or 0.
int tidelog_error_errno(void);

// Where the log starts, if this thread's last failure was TIDELOG_GONE; else TIDELOG_NO_OFFSET.
uint64_t tidelog_error_first_offset(void);

// The version of the library, such as "0.1.0". The string lives for ever.
const char *tidelog_version(void);

// The TIDELOG_VERSION_NUMBER that the library was built with.
uint32_t tidelog_version_number(void);

// Opens the log in `dir`, makes it if there is none, and recovers it after a crash. `options`
// may be NULL. A directory has one writer at a time; another gets TIDELOG_LOCKED. A name that
// looks like a network address is refused, unless it starts with "./".
//
// With "s3://BUCKET/PREFIX" or "file:///PATH" as `dir`, it opens what that bucket holds of one
// log, read-only. A cluster's partitions are at "/TOPIC/N" below its prefix.
tidelog_status tidelog_open(const char *dir,
                            const struct tidelog_options *options,
                            struct tidelog_log **out);

// Connects to the cluster at "tidelog://HOST:PORT[,HOST:PORT...]", where one live member is
// enough. `options` may be NULL. Calls follow the leader and retry across failovers, storing
// nothing twice. Those marked "Local only" are TIDELOG_INVALID_INPUT. The log is the cluster's
// default log; or, with "/TOPIC/N" after the addresses, that partition of a topic.
tidelog_status tidelog_connect(const char *url,
                               const struct tidelog_options *options,
                               struct tidelog_log **out);

// Closes the log, and leaves the handle valid. Calls on it and its readers, waiting ones too,
// then give TIDELOG_CLOSED; entries stay valid. Closing again does nothing.
//
// A local log first makes all that was submitted durable. A client does not wait, so its appends
// in flight end as TIDELOG_OUTCOME_UNKNOWN: call tidelog_sync first.
tidelog_status tidelog_close(const struct tidelog_log *log);

// Closes the log, waits for its completion callbacks, and frees the handle. No other thread of
// yours may be in a call on it: to end such calls, use tidelog_close and then join the threads.
// Its readers, entries and checkpoints may be freed later.
void tidelog_free(struct tidelog_log *log);

// The first offset that can be read.
tidelog_status tidelog_first_offset(const struct tidelog_log *log, uint64_t *offset);

// Every entry below this offset is committed, and only those are read.
tidelog_status tidelog_high_watermark(const struct tidelog_log *log, uint64_t *offset);

// The offset that the next entry gets.
tidelog_status tidelog_next_offset(const struct tidelog_log *log, uint64_t *offset);

// The offset of the first entry whose timestamp is `time` or later, in Unix milliseconds; or else
// the high-water mark.
tidelog_status tidelog_offset_at(const struct tidelog_log *log, int64_t time, uint64_t *offset);

// The sequence number of the last batch from `producer`, or TIDELOG_NONE.
tidelog_status tidelog_last_sequence(const struct tidelog_log *log,
                                     uint64_t producer,
                                     uint64_t *sequence);

// Appends one entry, which is durable on return, and gives its offset. Threads that append at the
// same time share one sync.
tidelog_status tidelog_append(const struct tidelog_log *log,
                              const void *value,
                              size_t length,
                              uint64_t *offset);

// Appends a batch, whole or not at all, and gives the offset of its first entry; the others
// follow without a gap. The batch is unchanged and still yours.
tidelog_status tidelog_append_batch(const struct tidelog_log *log,
                                    const struct tidelog_batch *batch,
                                    uint64_t *offset);

// Copies one entry into the queue, blocking only while that is full. It is durable once
// tidelog_sync_to or `done` says so. `done` may be NULL; otherwise it is called exactly once if
// this returns TIDELOG_OK, and never if not.
//
// A local log gives the offset at once. A cluster gives TIDELOG_NO_OFFSET, and the offset to
// `done`.
tidelog_status tidelog_submit(const struct tidelog_log *log,
                              const void *value,
                              size_t length,
                              tidelog_completion done,
                              void *context,
                              uint64_t *offset);

// As tidelog_submit, for a batch, which may be changed or freed on return.
tidelog_status tidelog_submit_batch(const struct tidelog_log *log,
                                    const struct tidelog_batch *batch,
                                    tidelog_completion done,
                                    void *context,
                                    uint64_t *offset);

// Makes all that has been submitted durable. On a cluster it reports only how the last submit
// ended: learn of the others by callback, or set TIDELOG_OPTION_STOP_ON_ERROR.
tidelog_status tidelog_sync(const struct tidelog_log *log);

// Makes the entry at `offset` and all before it durable, and returns at once if they are. Local
// only.
tidelog_status tidelog_sync_to(const struct tidelog_log *log, uint64_t offset);

// Keeps an entry past the call that would end it, without copying its bytes. The clone stays
// valid whatever happens to the log, until tidelog_entry_free. `entry` must be a pointer that
// the library gave, not a copy of the struct.
tidelog_status tidelog_entry_clone(const struct tidelog_entry *entry, struct tidelog_entry **out);

// Frees an entry from tidelog_get or tidelog_entry_clone.
void tidelog_entry_free(struct tidelog_entry *entry);

// Reads from offset `from` up to, but without, `to`. TIDELOG_NO_OFFSET stands for wherever the log
// starts, and for no end. A `from` below the start of the log is TIDELOG_GONE.
tidelog_status tidelog_read(const struct tidelog_log *log,
                            uint64_t from,
                            uint64_t to,
                            struct tidelog_reader **out);

// Gives the next entry, or TIDELOG_NONE if there is none yet or the range has ended. The entry is
// the reader's: it lives until the reader is asked for more entries or is freed, even if the
// log is closed. After a failure it tries the same offset again, and so never skips damage.
tidelog_status tidelog_reader_next(struct tidelog_reader *reader,
                                   const struct tidelog_entry **entry);

// The fastest way to replay: gives the values of the next 1 to `capacity` entries, which have
// consecutive offsets from `*first_offset` on. A tombstone's `data` is NULL. Fewer than `capacity`
// does not mean the end. In all else, and in how long the bytes live, it is as tidelog_reader_next.
tidelog_status tidelog_reader_next_values(struct tidelog_reader *reader,
                                          struct tidelog_bytes *values,
                                          size_t capacity,
                                          size_t *count,
                                          uint64_t *first_offset);

// Tails the log: blocks until there is more to read. It gives TIDELOG_TIMED_OUT after `timeout_ms`,
// which may be TIDELOG_FOREVER, and TIDELOG_NONE at the end of the range. A signal does not end
// the wait; tidelog_close from another thread does.
tidelog_status tidelog_reader_wait(struct tidelog_reader *reader, uint64_t timeout_ms);

// The offset that it reads next, which is what to commit to a cursor. TIDELOG_NO_OFFSET for NULL.
uint64_t tidelog_reader_next_offset(const struct tidelog_reader *reader);

// Frees the reader and its current entry.
void tidelog_reader_free(struct tidelog_reader *reader);

// The entry at `offset`, or TIDELOG_NONE if that is not committed or was compacted away. Free it
// with tidelog_entry_free.
tidelog_status tidelog_get(const struct tidelog_log *log,
                           uint64_t offset,
                           struct tidelog_entry **out);

// An empty batch. Never NULL.
struct tidelog_batch *tidelog_batch_new(void);

// Copies in an entry that has only a value. The log's limits are checked at the append.
tidelog_status tidelog_batch_push(struct tidelog_batch *batch, const void *value, size_t length);

// Copies in an entry with a key, headers or a timestamp, or a tombstone.
tidelog_status tidelog_batch_push_record(struct tidelog_batch *batch,
                                         const struct tidelog_record *record);

// Makes the append idempotent: a retry is stored once, and gives the first offset. `producer` is
// any number that no other writer uses, and `sequence` rises by one with each of its batches.
tidelog_status tidelog_batch_set_producer(struct tidelog_batch *batch,
                                          uint64_t producer,
                                          uint64_t sequence);

// Makes the append conditional: TIDELOG_CONFLICT unless the batch would start at `offset`.
tidelog_status tidelog_batch_set_if_next_offset(struct tidelog_batch *batch, uint64_t offset);

// Removes the entries, the producer and the condition, and keeps the memory.
tidelog_status tidelog_batch_clear(struct tidelog_batch *batch);

// Frees the batch.
void tidelog_batch_free(struct tidelog_batch *batch);

// The defaults: every append is durable, and nothing is ever deleted. Never NULL.
struct tidelog_options *tidelog_options_new(void);

// Sets one option. An unknown one is TIDELOG_INVALID_INPUT, and changes nothing.
tidelog_status tidelog_options_set(struct tidelog_options *options,
                                   tidelog_option option,
                                   uint64_t value);

// Has tidelog_connect use mutual TLS, with the paths of three PEM files. Without this call it takes
// them from TIDELOG_TLS_CA, TIDELOG_TLS_CERT and TIDELOG_TLS_KEY in the environment, if set.
tidelog_status tidelog_options_set_tls(struct tidelog_options *options,
                                       const char *tls_ca,
                                       const char *tls_cert,
                                       const char *tls_key);

// Has tidelog_open keep the log's history at "s3://BUCKET/PREFIX" or "file:///PATH" too. S3's
// endpoint and credentials come from the AWS_* variables. The log remembers its bucket, with
// LOCAL_BYTES, LOCAL_AGE_MS and UPLOAD_INTERVAL_MS; "" takes it away.
tidelog_status tidelog_options_set_bucket(struct tidelog_options *options, const char *url);

// Frees the options.
void tidelog_options_free(struct tidelog_options *options);

// Where the cursor `name` stands, or TIDELOG_NONE if it was never committed. A cursor is the
// offset of the next entry that a consumer needs. Reading never moves it, and retention keeps
// what it has not reached. A name has 1 to 80 bytes.
tidelog_status tidelog_cursor_offset(const struct tidelog_log *log,
                                     const char *name,
                                     uint64_t *offset);

// Moves the cursor, durably, to any offset up to the high-water mark.
tidelog_status tidelog_cursor_commit(const struct tidelog_log *log,
                                     const char *name,
                                     uint64_t offset);

// Moves the cursor if it stands at `expected`, where TIDELOG_NO_OFFSET means that it does not
// exist. Otherwise TIDELOG_CONFLICT.
tidelog_status tidelog_cursor_commit_if(const struct tidelog_log *log,
                                        const char *name,
                                        uint64_t expected,
                                        uint64_t offset);

// Removes the cursor, so that it no longer holds retention back.
tidelog_status tidelog_cursor_delete(const struct tidelog_log *log, const char *name);

// Lists every cursor.
tidelog_status tidelog_cursors(const struct tidelog_log *log, struct tidelog_cursor_list **out);

// The next cursor, or TIDELOG_NONE after the last. `name` ends in NUL and lives as long as the
// list. Its `length` matters only for a name with a NUL inside, which other languages can give.
tidelog_status tidelog_cursor_list_next(struct tidelog_cursor_list *list,
                                        const char **name,
                                        size_t *length,
                                        uint64_t *offset);

// Frees the list.
void tidelog_cursor_list_free(struct tidelog_cursor_list *list);

// Starts a checkpoint of your state after every entry below `offset`. Local only: a node takes
// its own.
tidelog_status tidelog_checkpoint_begin(const struct tidelog_log *log,
                                        uint64_t offset,
                                        struct tidelog_checkpoint_writer **out);

// Adds bytes to the state. Once this has failed, so does the commit.
tidelog_status tidelog_checkpoint_write(struct tidelog_checkpoint_writer *writer,
                                        const void *data,
                                        size_t length);

// Installs the checkpoint, atomically and durably. It frees the writer, even if it fails.
tidelog_status tidelog_checkpoint_commit(struct tidelog_checkpoint_writer *writer);

// Frees the writer, and installs nothing.
void tidelog_checkpoint_abort(struct tidelog_checkpoint_writer *writer);

// The newest checkpoint that is whole, or TIDELOG_NONE if none was ever taken. Local only.
tidelog_status tidelog_latest_checkpoint(const struct tidelog_log *log,
                                         struct tidelog_checkpoint **out);

// The offset to replay from. TIDELOG_NO_OFFSET for NULL.
uint64_t tidelog_checkpoint_offset(const struct tidelog_checkpoint *checkpoint);

// The size of the state in bytes. 0 for NULL.
uint64_t tidelog_checkpoint_size(const struct tidelog_checkpoint *checkpoint);

// Copies the state from `position` on into `buffer`, and gives the `length` copied. That is less
// than `capacity` only at the end of the state.
tidelog_status tidelog_checkpoint_read(const struct tidelog_checkpoint *checkpoint,
                                       uint64_t position,
                                       void *buffer,
                                       size_t capacity,
                                       size_t *length);

// Frees the handle. The checkpoint stays installed.
void tidelog_checkpoint_free(struct tidelog_checkpoint *checkpoint);

// Makes `offset` the first of the log, and deletes the segments wholly below it. It passes
// cursors, but not the high-water mark or the newest checkpoint.
tidelog_status tidelog_trim_before(const struct tidelog_log *log, uint64_t offset);

// Removes the entries from `offset` on. It refuses to pass a checkpoint or a cursor. Local only.
tidelog_status tidelog_truncate_from(const struct tidelog_log *log, uint64_t offset);

// Keeps only the newest entry of each key, now. Offsets do not change. Local only.
tidelog_status tidelog_compact(const struct tidelog_log *log);

// Seals the last segment and compresses all that the log holds, now, whatever its setting. Local
// only.
tidelog_status tidelog_pack(const struct tidelog_log *log);

// Publishes the cursors and all that is committed to the log's bucket now, and drops from the disk
// what its limits allow. Local only.
tidelog_status tidelog_publish(const struct tidelog_log *log);

// Checks every entry, checkpoint and cursor, and gives the number of `entries` that are whole.
// With TIDELOG_DAMAGED, the message names the first damage. Local only.
tidelog_status tidelog_verify(const struct tidelog_log *log, uint64_t *entries);

// Sends the process's messages up to `max_level` to `logger`, or with NULL nowhere, which is the
// default. Any thread may call it. Once it returns, the former logger is no longer called.
tidelog_status tidelog_set_logger(tidelog_level max_level, tidelog_logger logger, void *context);

// The default settings, for a node that keeps its copy in `dir`. Those of TLS come from
// TIDELOG_TLS_CA, TIDELOG_TLS_CERT, TIDELOG_TLS_KEY and TIDELOG_INSECURE in the environment.
tidelog_status tidelog_config_new(const char *dir, struct tidelog_config **out);

// Changes one setting, named and written as for `tidelog serve`: "id" and "2", "listen" and
// "127.0.0.1:7002", "peers" and "1=HOST:PORT,2=HOST:PORT,3=HOST:PORT", "max_bytes" and "10GiB",
// "tls_ca" and a path, and so on.
tidelog_status tidelog_config_set(struct tidelog_config *config,
                                  const char *name,
                                  const char *value);

// Applies the settings in a TOML file.
tidelog_status tidelog_config_load(struct tidelog_config *config, const char *file);

// Frees the settings.
void tidelog_config_free(struct tidelog_config *config);

// An empty buffer. Never NULL.
struct tidelog_buffer *tidelog_buffer_new(void);

// Copies bytes, which are not its own, to its end. If this fails, so does the callback that was
// given the buffer.
tidelog_status tidelog_buffer_append(struct tidelog_buffer *buffer,
                                     const void *data,
                                     size_t length);

// Its bytes, which live until it is changed or freed. Empty for NULL.
struct tidelog_bytes tidelog_buffer_bytes(const struct tidelog_buffer *buffer);

// Frees the buffer.
void tidelog_buffer_free(struct tidelog_buffer *buffer);

// Starts a node, and returns once it listens. It forms or finds its cluster in the background, and
// calls wait for that. `machine` is copied, and its state must be the initial one. With NULL the
// node only keeps and serves the log.
tidelog_status tidelog_node_start(const struct tidelog_config *config,
                                  const struct tidelog_state_machine *machine,
                                  struct tidelog_node **out);

// A client of the cluster that reads from this node. It is the node's, and lives until
// tidelog_node_free. NULL for NULL.
const struct tidelog_log *tidelog_node_log(const struct tidelog_node *node);

// Where it listens, as "HOST:PORT". The string lives until tidelog_node_free. "" for NULL.
const char *tidelog_node_address(const struct tidelog_node *node);

// Where it serves Kafka's clients, as tidelog_node_address gives it. "" without the setting "kafka".
const char *tidelog_node_kafka_address(const struct tidelog_node *node);

// Appends an entry through whichever node leads, and waits until it is applied here. `output`, if
// not NULL, is then replaced by what `apply` gave.
tidelog_status tidelog_node_propose(const struct tidelog_node *node,
                                    const void *value,
                                    size_t length,
                                    struct tidelog_buffer *output);

// The offset after the last entry applied here, or the failure that stopped the applying.
tidelog_status tidelog_node_applied(const struct tidelog_node *node, uint64_t *offset);

// Waits until all that was committed before this call is applied here. A look at the state
// afterwards is a linearizable read.
tidelog_status tidelog_node_catch_up(const struct tidelog_node *node);

// Calls `look` once, on this thread, while none of the state machine's functions runs.
tidelog_status tidelog_node_inspect(const struct tidelog_node *node,
                                    void (*look)(void *context),
                                    void *context);

// Saves the state now, and gives the offset that it was saved at. The node also does so by itself.
tidelog_status tidelog_node_checkpoint(const struct tidelog_node *node, uint64_t *offset);

// The id of the leader and its epoch, or TIDELOG_NONE while this node knows of none. A leader can
// be replaced before it knows: to shut out a former one's writes, use a conditional append.
tidelog_status tidelog_node_leader(const struct tidelog_node *node, uint64_t *id, uint64_t *epoch);

// Hands leadership over if this node has it, then stops and lets go of its port and directory.
// The handle stays valid; calls on it, waiting ones too, fail. If the node had stopped by itself,
// this gives the cause.
tidelog_status tidelog_node_shutdown(const struct tidelog_node *node);

// Shuts the node down, waits for its callbacks, and frees the handle. No other thread of yours may
// be in a call on it, and it must not be called from one of the node's callbacks.
void tidelog_node_free(struct tidelog_node *node);

// For a new topic: one partition, up to three replicas, and nothing is ever deleted. For a change:
// none. Never NULL.
struct tidelog_topic_options *tidelog_topic_options_new(void);

// How many partitions it has. They can be added, which moves keys, and never removed.
tidelog_status tidelog_topic_options_set_partitions(struct tidelog_topic_options *options,
                                                    uint32_t partitions);

// How many nodes hold each partition.
tidelog_status tidelog_topic_options_set_replicas(struct tidelog_topic_options *options,
                                                  uint32_t replicas);

// A setting, named and written as for `tidelog topic create --set`, such as "max_age" and "7d".
// The value "default" takes one back.
tidelog_status tidelog_topic_options_set(struct tidelog_topic_options *options,
                                         const char *name,
                                         const char *value);

// Frees the options.
void tidelog_topic_options_free(struct tidelog_topic_options *options);

// Makes a topic in the cluster of `log`, and opens it once every partition takes appends.
// `options` may be NULL. If there is a topic of this name, it is TIDELOG_CONFLICT.
tidelog_status tidelog_create_topic(const struct tidelog_log *log,
                                    const char *name,
                                    const struct tidelog_topic_options *options,
                                    struct tidelog_topic **out);

// Opens a topic in the cluster of `log`. If there is none of this name, it is TIDELOG_NOT_A_LOG.
tidelog_status tidelog_open_topic(const struct tidelog_log *log,
                                  const char *name,
                                  struct tidelog_topic **out);

// Changes a topic's settings or replicas, or adds partitions and waits until they take appends.
tidelog_status tidelog_alter_topic(const struct tidelog_log *log,
                                   const char *name,
                                   const struct tidelog_topic_options *options);

// Deletes a topic with all its entries and cursors. Its handles then give TIDELOG_NOT_A_LOG.
tidelog_status tidelog_delete_topic(const struct tidelog_log *log, const char *name);

// Brings back the topics in `bucket`, which the cluster must have been started with, and waits
// until they take appends. Whichever cluster has published there before can do so no more. If it
// fails, call it again.
tidelog_status tidelog_restore(const struct tidelog_log *log,
                               const char *bucket,
                               struct tidelog_restored_list **out);

// The next partition, or TIDELOG_NONE after the last. It lives as long as the list.
tidelog_status tidelog_restored_list_next(struct tidelog_restored_list *list,
                                          const struct tidelog_restored_partition **out);

// Frees the list.
void tidelog_restored_list_free(struct tidelog_restored_list *list);

// Lists every topic that this client may use.
tidelog_status tidelog_topics(const struct tidelog_log *log, struct tidelog_topic_list **out);

// The next topic, or TIDELOG_NONE after the last. It lives as long as the list.
tidelog_status tidelog_topic_list_next(struct tidelog_topic_list *list,
                                       const struct tidelog_topic_summary **out);

// Frees the list.
void tidelog_topic_list_free(struct tidelog_topic_list *list);

// How many partitions it has, as far as this client knows.
tidelog_status tidelog_topic_partitions(const struct tidelog_topic *topic, uint32_t *partitions);

// One partition, with all that a cluster's log can do, such as atomic batches and cursors. Free it
// with tidelog_free. Only closing the log that the topic came from closes it.
tidelog_status tidelog_topic_partition(const struct tidelog_topic *topic,
                                       uint32_t partition,
                                       struct tidelog_log **out);

// Appends one entry, by its key or else to the partition that is being filled. It is committed on
// return, in `partition` at `offset`.
tidelog_status tidelog_topic_append(const struct tidelog_topic *topic,
                                    const struct tidelog_record *record,
                                    uint32_t *partition,
                                    uint64_t *offset);

// As tidelog_submit, for a topic. It gives the partition at once, and the offset to `done`. A
// topic's callbacks run as a log's do, on a thread of its own.
tidelog_status tidelog_topic_submit(const struct tidelog_topic *topic,
                                    const struct tidelog_record *record,
                                    tidelog_completion done,
                                    void *context,
                                    uint32_t *partition);

// As tidelog_sync, for each partition.
tidelog_status tidelog_topic_sync(const struct tidelog_topic *topic);

// Waits for the topic's completion callbacks, and frees the handle. No other thread of yours may
// be in a call on it. Its readers and partitions go on working.
void tidelog_topic_free(struct tidelog_topic *topic);

// Describes a topic. If it has been deleted, it is TIDELOG_NOT_A_LOG.
tidelog_status tidelog_topic_describe(const struct tidelog_topic *topic,
                                      struct tidelog_topic_description **out);

// The topic's name. It lives as long as the description.
tidelog_status tidelog_topic_description_name(const struct tidelog_topic_description *description,
                                              const char **out);

// How many nodes should hold each partition.
tidelog_status tidelog_topic_description_replicas(const struct tidelog_topic_description *description,
                                                  uint32_t *replicas);

// The next partition, or TIDELOG_NONE after the last. It lives as long as the description.
tidelog_status tidelog_topic_description_next(struct tidelog_topic_description *description,
                                              const struct tidelog_partition_status **out);

// The next setting that is not at its default, in order of name, or TIDELOG_NONE after the last.
// It lives as long as the description.
tidelog_status tidelog_topic_description_next_setting(struct tidelog_topic_description *description,
                                                      const struct tidelog_topic_setting **out);

// Frees the description.
void tidelog_topic_description_free(struct tidelog_topic_description *description);

// Reads the first `count` partitions from these offsets, and any others from their start. So with
// NULL and 0 it reads the whole topic.
tidelog_status tidelog_topic_read(const struct tidelog_topic *topic,
                                  const uint64_t *offsets,
                                  size_t count,
                                  struct tidelog_topic_reader **out);

// Reads so as to skip no entry whose timestamp is `time` or later, in Unix milliseconds.
tidelog_status tidelog_topic_read_since(const struct tidelog_topic *topic,
                                        int64_t time,
                                        struct tidelog_topic_reader **out);

// Reads what is committed after this call.
tidelog_status tidelog_topic_read_from_end(const struct tidelog_topic *topic,
                                           struct tidelog_topic_reader **out);

// As tidelog_reader_next, and gives the entry's partition too.
tidelog_status tidelog_topic_reader_next(struct tidelog_topic_reader *reader,
                                         uint32_t *partition,
                                         const struct tidelog_entry **entry);

// As tidelog_reader_wait, for an entry in any partition, also in one that is added meanwhile.
tidelog_status tidelog_topic_reader_wait(struct tidelog_topic_reader *reader, uint64_t timeout_ms);

// For each partition, the offset that it reads next: what to give tidelog_topic_read to go on from
// here. It fills at most `capacity` of them, and `count` is how many there are.
tidelog_status tidelog_topic_reader_next_offsets(const struct tidelog_topic_reader *reader,
                                                 uint64_t *offsets,
                                                 size_t capacity,
                                                 size_t *count);

// Frees the reader and its current entry.
void tidelog_topic_reader_free(struct tidelog_topic_reader *reader);

// The defaults. Never NULL.
struct tidelog_consumer_options *tidelog_consumer_options_new(void);

// Sets an option, written as a node's settings are:
//
//     name             what the member's id starts with
//     skip_gone        "true" to go on at the first entry once retention has passed the offset
//     session_timeout  how long it may be frozen or cut off ("8s")
//     handler_timeout  how long the program may neither ask for an event nor commit ("5m")
//     expire_after     how long the group keeps offsets that no member uses ("30d")
tidelog_status tidelog_consumer_options_set(struct tidelog_consumer_options *options,
                                            const char *name,
                                            const char *value);

// Where the group begins in a topic that is new to it. `start` is a tidelog_start.
tidelog_status tidelog_consumer_options_set_start(struct tidelog_consumer_options *options,
                                                  int32_t start,
                                                  int64_t value);

// Frees the options.
void tidelog_consumer_options_free(struct tidelog_consumer_options *options);

// Joins a consumer group, which is made if there is none of this name. It shares the partitions of
// these `count` topics among its members. `options` may be NULL.
tidelog_status tidelog_consume(const struct tidelog_log *log,
                               const char *group,
                               const char *const *topics,
                               size_t count,
                               const struct tidelog_consumer_options *options,
                               struct tidelog_consumer **out);

// Waits for the next event, across failovers, or gives TIDELOG_NONE after `timeout_ms`. The event
// and all that it points to live until the next such call. It can be called again after a failure.
tidelog_status tidelog_consumer_next(struct tidelog_consumer *consumer,
                                     uint64_t timeout_ms,
                                     const struct tidelog_event **event);

// Stores that the entries of a partition before `offset` have been handled: give an entry's offset
// plus one. `metadata` may be NULL. If the partition is no longer this member's, it is
// TIDELOG_CONFLICT, and nothing moves. A commit never moves an offset back.
tidelog_status tidelog_consumer_commit(const struct tidelog_consumer *consumer,
                                       const char *topic,
                                       uint32_t partition,
                                       uint64_t offset,
                                       const char *metadata);

// Commits every entry that it has been given of the partitions that it still owns.
tidelog_status tidelog_consumer_commit_all(const struct tidelog_consumer *consumer);

// Leaves the group, whose other members take over at once, and frees the consumer. It commits
// nothing.
void tidelog_consumer_free(struct tidelog_consumer *consumer);

// Lists every group whose topics this client may read.
tidelog_status tidelog_groups(const struct tidelog_log *log, struct tidelog_group_list **out);

// The next group, or TIDELOG_NONE after the last. It lives as long as the list.
tidelog_status tidelog_group_list_next(struct tidelog_group_list *list,
                                       const struct tidelog_group_summary **out);

// Frees the list.
void tidelog_group_list_free(struct tidelog_group_list *list);

// Describes a group. If there is none of this name, it is TIDELOG_NOT_A_LOG.
tidelog_status tidelog_describe_group(const struct tidelog_log *log,
                                      const char *name,
                                      struct tidelog_group_description **out);

// The next partition, or TIDELOG_NONE after the last. It lives as long as the description.
tidelog_status tidelog_group_description_next(struct tidelog_group_description *description,
                                              const struct tidelog_group_partition **out);

// Frees the description.
void tidelog_group_description_free(struct tidelog_group_description *description);

// Moves a group's offset in one partition of a topic, or in TIDELOG_ALL_PARTITIONS. `to` is a
// tidelog_start. It makes the group if there is none. While that has members it is TIDELOG_CONFLICT.
tidelog_status tidelog_reset_group(const struct tidelog_log *log,
                                   const char *name,
                                   const char *topic,
                                   uint32_t partition,
                                   int32_t to,
                                   int64_t value);

// Deletes a group with its offsets. While it has members it is TIDELOG_CONFLICT.
tidelog_status tidelog_delete_group(const struct tidelog_log *log, const char *name);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TIDELOG_H */
