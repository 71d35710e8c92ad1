// tidelog for C++17, header only. Handles are move-only and free themselves, and failures are
// exceptions. Each method does what the function of the same name in tidelog.h says, and const
// methods may be called from any number of threads at once.
//
//     auto log = tidelog::Log::open("orders");
//     log.append("deposit 100");  // durable on return
//     for (auto entry : log.read()) std::cout << entry.value().value_or("") << '\n';

#ifndef TIDELOG_HPP
#define TIDELOG_HPP

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <exception>
#include <future>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "tidelog.h"

namespace tidelog {

using Offset = std::uint64_t;
using Headers = std::vector<std::pair<std::string_view, std::string_view>>;

// The base of every failure, and the type of those without one of their own.
class Error : public std::runtime_error {
 public:
  explicit Error(tidelog_status status, const char *message = tidelog_error_message())
      : std::runtime_error(message), status_(status) {}
  tidelog_status status() const noexcept { return status_; }

 private:
  tidelog_status status_;
};

struct InvalidInputError : Error { using Error::Error; };
struct DamagedError : Error { using Error::Error; };
struct LockedError : Error { using Error::Error; };
struct ClosedError : Error { using Error::Error; };
struct ConflictError : Error { using Error::Error; };
struct ProducerExpiredError : Error { using Error::Error; };
struct TooLargeError : Error { using Error::Error; };
// Nothing was stored, so a retry is safe.
struct UnavailableError : Error { using Error::Error; };
// The append may or may not have been stored.
struct OutcomeUnknownError : Error { using Error::Error; };
struct GoneError : Error {
  using Error::Error;
  Offset first_offset = tidelog_error_first_offset();
};
// TIDELOG_IO or TIDELOG_FULL.
struct IoError : Error {
  using Error::Error;
  int os_error = tidelog_error_errno();
};

// Throws for a failure. Otherwise false for TIDELOG_NONE.
inline bool check(tidelog_status status) {
  if (status <= TIDELOG_OK) return status == TIDELOG_OK;
  switch (status) {
    case TIDELOG_IO: case TIDELOG_FULL: throw IoError(status);
    case TIDELOG_INVALID_INPUT: throw InvalidInputError(status);
    case TIDELOG_GONE: throw GoneError(status);
    case TIDELOG_DAMAGED: throw DamagedError(status);
    case TIDELOG_LOCKED: throw LockedError(status);
    case TIDELOG_UNAVAILABLE: throw UnavailableError(status);
    case TIDELOG_OUTCOME_UNKNOWN: throw OutcomeUnknownError(status);
    case TIDELOG_CLOSED: throw ClosedError(status);
    case TIDELOG_CONFLICT: throw ConflictError(status);
    case TIDELOG_PRODUCER_EXPIRED: throw ProducerExpiredError(status);
    case TIDELOG_TOO_LARGE: throw TooLargeError(status);
    default: throw Error(status);
  }
}

inline std::string_view version() noexcept { return tidelog_version(); }

namespace detail {

template <auto free>
struct Free {
  template <class T>
  void operator()(T *handle) const noexcept { free(handle); }
};
template <class T, auto free>
using Owned = std::unique_ptr<T, Free<free>>;

// Calls a function whose last parameter is an output.
template <class T, class Function, class... Arguments>
T get(Function function, Arguments... arguments) {
  T out{};
  check(function(arguments..., &out));
  return out;
}

template <class Function, class... Arguments>
std::optional<std::uint64_t> find(Function function, Arguments... arguments) {
  std::uint64_t out = 0;
  if (check(function(arguments..., &out))) return out;
  return std::nullopt;
}

// C would take the part before a NUL for the whole, and so open some other path.
inline const char *text(const std::string &string) {
  if (string.find('\0') == std::string::npos) return string.c_str();
  throw InvalidInputError(TIDELOG_INVALID_INPUT, "a path or name cannot contain a NUL");
}

inline tidelog_bytes bytes(std::string_view view) { return {view.data() ? view.data() : "", view.size()}; }
inline std::string_view view(tidelog_bytes bytes) { return {static_cast<const char *>(bytes.data), bytes.length}; }
inline std::optional<std::string_view> optional_view(tidelog_bytes bytes) {
  if (bytes.data) return view(bytes);
  return std::nullopt;
}

inline std::optional<Offset> optional_offset(Offset offset) {
  if (offset != TIDELOG_NO_OFFSET) return offset;
  return std::nullopt;
}

inline std::uint64_t count(std::chrono::milliseconds time) {
  return time.count() > 0 ? static_cast<std::uint64_t>(time.count()) : 0;
}

// A completion callback, whose context is a promise that it then frees.
inline void settle(void *context, tidelog_status status, Offset offset) noexcept {
  std::unique_ptr<std::promise<Offset>> promise(static_cast<std::promise<Offset> *>(context));
  try {
    check(status);
    promise->set_value(offset);
  } catch (...) {
    promise->set_exception(std::current_exception());
  }
}

template <class Reader, class View>
class Iterator {
 public:
  using iterator_category = std::input_iterator_tag;
  using value_type = View;
  using difference_type = std::ptrdiff_t;
  using pointer = const View *;
  using reference = const View &;

  Iterator() = default;
  explicit Iterator(Reader *reader) : reader_(reader), entry_(reader->next()) {}
  reference operator*() const { return *entry_; }
  pointer operator->() const { return &*entry_; }
  Iterator &operator++() {
    entry_ = reader_->next();
    return *this;
  }
  void operator++(int) { ++*this; }
  bool operator==(const Iterator &other) const { return !entry_ == !other.entry_; }
  bool operator!=(const Iterator &other) const { return !(*this == other); }

 private:
  Reader *reader_ = nullptr;
  std::optional<View> entry_;
};

}  // namespace detail

class Entry;

// An entry that belongs to someone else: a reader's lives until that moves on.
class EntryView {
 public:
  explicit EntryView(const tidelog_entry *entry) noexcept : entry_(entry) {}
  Offset offset() const noexcept { return entry_->offset; }
  std::int64_t timestamp() const noexcept { return entry_->timestamp; }
  std::optional<std::string_view> key() const noexcept { return detail::optional_view(entry_->key); }
  // Empty for a tombstone.
  std::optional<std::string_view> value() const noexcept { return detail::optional_view(entry_->value); }
  Headers headers() const {
    Headers all;
    for (std::size_t i = 0; i < entry_->header_count; i++)
      all.emplace_back(detail::view(entry_->headers[i].name), detail::view(entry_->headers[i].value));
    return all;
  }
  // Keeps it, without copying its bytes.
  Entry clone() const;

 private:
  const tidelog_entry *entry_;
};

// An entry that stays valid whatever happens to the log.
class Entry : public EntryView {
 public:
  explicit Entry(tidelog_entry *owned) noexcept : EntryView(owned), owned_(owned) {}

 private:
  detail::Owned<tidelog_entry, tidelog_entry_free> owned_;
};

inline Entry EntryView::clone() const { return Entry(detail::get<tidelog_entry *>(tidelog_entry_clone, entry_)); }

// An entry to append. Without a value it is a tombstone.
struct Record {
  std::optional<std::string_view> key{};
  std::optional<std::string_view> value{};
  Headers headers{};
  std::optional<std::int64_t> timestamp{};
};

namespace detail {

// A record as C takes it. It borrows the record's bytes.
class RawRecord {
 public:
  explicit RawRecord(const Record &record) {
    for (const auto &[name, value] : record.headers) headers_.push_back({bytes(name), bytes(value)});
    raw_.size = sizeof raw_;
    raw_.flags = (record.value ? 0 : TIDELOG_RECORD_TOMBSTONE) | (record.timestamp ? TIDELOG_RECORD_TIMESTAMP : 0);
    raw_.timestamp = record.timestamp.value_or(0);
    if (record.key) raw_.key = bytes(*record.key);
    if (record.value) raw_.value = bytes(*record.value);
    raw_.headers = headers_.data();
    raw_.header_count = headers_.size();
  }
  RawRecord(const RawRecord &) = delete;
  const tidelog_record *get() const noexcept { return &raw_; }

 private:
  std::vector<tidelog_header> headers_;
  tidelog_record raw_{};
};

}  // namespace detail

class Batch {
 public:
  Batch &push(std::string_view value) { return done(tidelog_batch_push(raw_.get(), value.data(), value.size())); }
  Batch &push_record(const Record &record) {
    return done(tidelog_batch_push_record(raw_.get(), detail::RawRecord(record).get()));
  }
  Batch &set_producer(std::uint64_t producer, std::uint64_t sequence) {
    return done(tidelog_batch_set_producer(raw_.get(), producer, sequence));
  }
  Batch &set_if_next_offset(Offset offset) { return done(tidelog_batch_set_if_next_offset(raw_.get(), offset)); }
  Batch &clear() { return done(tidelog_batch_clear(raw_.get())); }
  const tidelog_batch *raw() const noexcept { return raw_.get(); }

 private:
  Batch &done(tidelog_status status) {
    check(status);
    return *this;
  }
  detail::Owned<tidelog_batch, tidelog_batch_free> raw_{tidelog_batch_new()};
};

class Options {
 public:
  Options &set(tidelog_option option, std::uint64_t value) {
    check(tidelog_options_set(raw_.get(), option, value));
    return *this;
  }
  Options &set_tls(const std::string &tls_ca, const std::string &tls_cert, const std::string &tls_key) {
    check(tidelog_options_set_tls(raw_.get(), detail::text(tls_ca), detail::text(tls_cert), detail::text(tls_key)));
    return *this;
  }
  Options &set_bucket(const std::string &url) {
    check(tidelog_options_set_bucket(raw_.get(), detail::text(url)));
    return *this;
  }
  const tidelog_options *raw() const noexcept { return raw_.get(); }

 private:
  detail::Owned<tidelog_options, tidelog_options_free> raw_{tidelog_options_new()};
};

// A range-for gives the entries that are there. After wait(), another gives those that came since.
class Reader {
 public:
  using iterator = detail::Iterator<Reader, EntryView>;

  explicit Reader(tidelog_reader *owned) noexcept : raw_(owned) {}
  std::optional<EntryView> next() {
    const tidelog_entry *entry = nullptr;
    if (check(tidelog_reader_next(raw_.get(), &entry))) return EntryView(entry);
    return std::nullopt;
  }
  // Puts the next values into `values`, and gives the offset of the first. Empty at the end.
  std::optional<Offset> next_values(std::vector<std::optional<std::string_view>> &values) {
    tidelog_bytes found[256];
    std::size_t count = 0;
    Offset first = 0;
    values.clear();
    if (!check(tidelog_reader_next_values(raw_.get(), found, std::size(found), &count, &first))) return std::nullopt;
    std::transform(found, found + count, std::back_inserter(values), detail::optional_view);
    return first;
  }
  // Whether there is more to read. False after `timeout`, or at the end of the range.
  bool wait(std::chrono::milliseconds timeout = std::chrono::milliseconds::max()) {
    auto status = tidelog_reader_wait(raw_.get(), detail::count(timeout));
    return status != TIDELOG_TIMED_OUT && check(status);
  }
  Offset next_offset() const noexcept { return tidelog_reader_next_offset(raw_.get()); }
  iterator begin() { return iterator(this); }
  iterator end() { return {}; }

 private:
  detail::Owned<tidelog_reader, tidelog_reader_free> raw_;
};

// Nothing is installed unless commit() is called.
class CheckpointWriter {
 public:
  explicit CheckpointWriter(tidelog_checkpoint_writer *owned) noexcept : raw_(owned) {}
  CheckpointWriter &write(std::string_view bytes) {
    check(tidelog_checkpoint_write(raw_.get(), bytes.data(), bytes.size()));
    return *this;
  }
  void commit() { check(tidelog_checkpoint_commit(raw_.release())); }

 private:
  detail::Owned<tidelog_checkpoint_writer, tidelog_checkpoint_abort> raw_;
};

class Checkpoint {
 public:
  explicit Checkpoint(tidelog_checkpoint *owned) noexcept : raw_(owned) {}
  Offset offset() const noexcept { return tidelog_checkpoint_offset(raw_.get()); }
  std::uint64_t size() const noexcept { return tidelog_checkpoint_size(raw_.get()); }
  // The state, or up to `max_bytes` of it from `position` on.
  std::string read(std::uint64_t position = 0, std::size_t max_bytes = SIZE_MAX) const {
    std::string state(std::min<std::uint64_t>(max_bytes, size() - std::min(position, size())), '\0');
    for (std::size_t at = 0; at < state.size();) {
      auto piece = std::min<std::size_t>(state.size() - at, 1 << 20);
      at += detail::get<std::size_t>(tidelog_checkpoint_read, raw_.get(), position + at, &state[at], piece);
    }
    return state;
  }

 private:
  detail::Owned<tidelog_checkpoint, tidelog_checkpoint_free> raw_;
};

// A submitted append. `done` gives its offset once it is durable, or throws.
struct Ticket {
  // Known at once for a local log, and never for a cluster.
  std::optional<Offset> offset;
  std::future<Offset> done;
};

class TopicOptions {
 public:
  TopicOptions &partitions(std::uint32_t count) { return done(tidelog_topic_options_set_partitions(raw_.get(), count)); }
  TopicOptions &replicas(std::uint32_t count) { return done(tidelog_topic_options_set_replicas(raw_.get(), count)); }
  TopicOptions &set(const std::string &name, const std::string &value) {
    return done(tidelog_topic_options_set(raw_.get(), detail::text(name), detail::text(value)));
  }
  const tidelog_topic_options *raw() const noexcept { return raw_.get(); }

 private:
  TopicOptions &done(tidelog_status status) {
    check(status);
    return *this;
  }
  detail::Owned<tidelog_topic_options, tidelog_topic_options_free> raw_{tidelog_topic_options_new()};
};

struct TopicSummary {
  std::string name;
  std::uint32_t partitions;
  std::uint32_t replicas;
};

// One partition, as its replicas see it. The offsets are missing if none has answered.
struct PartitionStatus {
  std::uint32_t partition;
  std::optional<std::uint64_t> leader;
  std::vector<std::uint64_t> replicas;
  std::vector<std::uint64_t> in_sync;
  std::optional<Offset> first_offset;
  std::optional<Offset> high_watermark;
};

struct TopicStatus {
  std::string name;
  std::uint32_t replicas;
  // Those that are not at their default.
  std::map<std::string, std::string> settings;
  std::vector<PartitionStatus> partitions;
};

// Where an entry of a topic was stored.
struct Placed {
  std::uint32_t partition;
  Offset offset;
};

// A submitted append to a topic. `done` gives its offset in `partition`, or throws.
struct TopicTicket {
  std::uint32_t partition;
  std::future<Offset> done;
};

// An entry and its partition. It lives until its reader moves on.
class TopicEntry : public EntryView {
 public:
  TopicEntry(std::uint32_t partition, const tidelog_entry *entry) noexcept : EntryView(entry), partition_(partition) {}
  std::uint32_t partition() const noexcept { return partition_; }

 private:
  std::uint32_t partition_;
};

// As Reader, for every partition of a topic.
class TopicReader {
 public:
  using iterator = detail::Iterator<TopicReader, TopicEntry>;

  explicit TopicReader(tidelog_topic_reader *owned) noexcept : raw_(owned) {}
  std::optional<TopicEntry> next() {
    std::uint32_t partition = 0;
    const tidelog_entry *entry = nullptr;
    if (check(tidelog_topic_reader_next(raw_.get(), &partition, &entry))) return TopicEntry(partition, entry);
    return std::nullopt;
  }
  // Whether there is more to read. False after `timeout`.
  bool wait(std::chrono::milliseconds timeout = std::chrono::milliseconds::max()) {
    auto status = tidelog_topic_reader_wait(raw_.get(), detail::count(timeout));
    return status != TIDELOG_TIMED_OUT && check(status);
  }
  std::vector<Offset> next_offsets() const {
    std::vector<Offset> offsets(detail::get<std::size_t>(tidelog_topic_reader_next_offsets, raw_.get(), nullptr, 0u));
    check(tidelog_topic_reader_next_offsets(raw_.get(), offsets.data(), offsets.size(), nullptr));
    return offsets;
  }
  iterator begin() { return iterator(this); }
  iterator end() { return {}; }

 private:
  detail::Owned<tidelog_topic_reader, tidelog_topic_reader_free> raw_;
};

class Log;

// A named set of logs. It is closed with the log that it came from, so keep that.
class Topic {
 public:
  explicit Topic(tidelog_topic *owned) noexcept : raw_(owned) {}
  std::uint32_t partitions() const { return detail::get<std::uint32_t>(tidelog_topic_partitions, raw()); }
  Log partition(std::uint32_t index) const;
  TopicStatus describe() const {
    detail::Owned<tidelog_topic_description, tidelog_topic_description_free> topic(
        detail::get<tidelog_topic_description *>(tidelog_topic_describe, raw()));
    TopicStatus status{};
    status.name = detail::get<const char *>(tidelog_topic_description_name, topic.get());
    status.replicas = detail::get<std::uint32_t>(tidelog_topic_description_replicas, topic.get());
    while (auto *it = detail::get<const tidelog_topic_setting *>(tidelog_topic_description_next_setting, topic.get()))
      status.settings.emplace(it->name, it->value);
    while (auto *it = detail::get<const tidelog_partition_status *>(tidelog_topic_description_next, topic.get())) {
      status.partitions.push_back({it->partition, std::nullopt, {it->replicas, it->replicas + it->replica_count},
                                   {it->in_sync, it->in_sync + it->in_sync_count},
                                   detail::optional_offset(it->first_offset), detail::optional_offset(it->high_watermark)});
      if (it->has_leader) status.partitions.back().leader = it->leader;
    }
    return status;
  }

  Placed append(std::string_view value) const { return append_record({std::nullopt, value}); }
  Placed append_record(const Record &record) const {
    Placed placed{};
    check(tidelog_topic_append(raw(), detail::RawRecord(record).get(), &placed.partition, &placed.offset));
    return placed;
  }
  TopicTicket submit(std::string_view value) const { return submit_record({std::nullopt, value}); }
  TopicTicket submit_record(const Record &record) const {
    auto promise = std::make_unique<std::promise<Offset>>();
    TopicTicket ticket{0, promise->get_future()};
    check(tidelog_topic_submit(raw(), detail::RawRecord(record).get(), &detail::settle, promise.get(), &ticket.partition));
    static_cast<void>(promise.release());  // It is now the callback's.
    return ticket;
  }
  void sync() const { check(tidelog_topic_sync(raw())); }

  TopicReader read(const std::vector<Offset> &offsets = {}) const {
    return reader(tidelog_topic_read, offsets.data(), offsets.size());
  }
  TopicReader read_since(std::int64_t time) const { return reader(tidelog_topic_read_since, time); }
  TopicReader read_from_end() const { return reader(tidelog_topic_read_from_end); }
  const tidelog_topic *raw() const noexcept { return raw_.get(); }

 private:
  template <class Function, class... Arguments>
  TopicReader reader(Function function, Arguments... arguments) const {
    return TopicReader(detail::get<tidelog_topic_reader *>(function, raw(), arguments...));
  }

  detail::Owned<tidelog_topic, tidelog_topic_free> raw_;
};

// Where in each partition a group begins, or is reset to.
struct GroupStart {
  static GroupStart first() { return {TIDELOG_START_FIRST, 0}; }
  static GroupStart end() { return {TIDELOG_START_END, 0}; }
  static GroupStart time(std::int64_t time) { return {TIDELOG_START_TIME, time}; }
  static GroupStart offset(Offset offset) { return {TIDELOG_START_OFFSET, static_cast<std::int64_t>(offset)}; }
  tidelog_start kind;
  std::int64_t value;
};

class ConsumerOptions {
 public:
  ConsumerOptions &start(GroupStart start) {
    check(tidelog_consumer_options_set_start(raw_.get(), start.kind, start.value));
    return *this;
  }
  ConsumerOptions &set(const std::string &name, const std::string &value) {
    check(tidelog_consumer_options_set(raw_.get(), detail::text(name), detail::text(value)));
    return *this;
  }
  const tidelog_consumer_options *raw() const noexcept { return raw_.get(); }

 private:
  detail::Owned<tidelog_consumer_options, tidelog_consumer_options_free> raw_{tidelog_consumer_options_new()};
};

// An entry, or a change of a partition's owner. It lives until its consumer moves on.
class ConsumerEvent {
 public:
  explicit ConsumerEvent(const tidelog_event *event) noexcept : event_(event) {}
  tidelog_event_kind kind() const noexcept { return event_->kind; }
  std::string_view topic() const noexcept { return event_->topic; }
  std::uint32_t partition() const noexcept { return event_->partition; }
  std::optional<EntryView> entry() const noexcept {
    if (event_->entry) return EntryView(event_->entry);
    return std::nullopt;
  }
  std::optional<Offset> offset() const noexcept { return detail::optional_offset(event_->offset); }
  std::string_view metadata() const noexcept { return event_->metadata; }

 private:
  const tidelog_event *event_;
};

// An entry that a consumer was given. It lives until that moves on.
class ConsumedEntry : public TopicEntry {
 public:
  ConsumedEntry(std::string_view topic, std::uint32_t partition, const tidelog_entry *entry) noexcept
      : TopicEntry(partition, entry), topic_(topic) {}
  std::string_view topic() const noexcept { return topic_; }

 private:
  std::string_view topic_;
};

// A member of a consumer group. It leaves the group when it is destroyed.
class Consumer {
 public:
  explicit Consumer(tidelog_consumer *owned) noexcept : raw_(owned) {}
  // Empty after `timeout`.
  std::optional<ConsumerEvent> next_event(std::chrono::milliseconds timeout = std::chrono::milliseconds::max()) {
    if (auto *event = raw_next(timeout)) return ConsumerEvent(event);
    return std::nullopt;
  }
  // The next entry. It passes over other events, so commit each entry before asking for the next.
  std::optional<ConsumedEntry> next(std::chrono::milliseconds timeout = std::chrono::milliseconds::max()) {
    while (auto *event = raw_next(timeout))
      if (event->entry) return ConsumedEntry(event->topic, event->partition, event->entry);
    return std::nullopt;
  }
  void commit(const ConsumedEntry &entry, const std::string &metadata = {}) const {
    commit_offset(std::string(entry.topic()), entry.partition(), entry.offset() + 1, metadata);
  }
  void commit_offset(const std::string &topic, std::uint32_t partition, Offset offset,
                     const std::string &metadata = {}) const {
    check(tidelog_consumer_commit(raw_.get(), detail::text(topic), partition, offset, detail::text(metadata)));
  }
  void commit_all() const { check(tidelog_consumer_commit_all(raw_.get())); }

 private:
  const tidelog_event *raw_next(std::chrono::milliseconds timeout) {
    return detail::get<const tidelog_event *>(tidelog_consumer_next, raw_.get(), detail::count(timeout));
  }

  detail::Owned<tidelog_consumer, tidelog_consumer_free> raw_;
};

struct GroupSummary {
  std::string name;
  std::size_t members;
};

// Where a group stands in one partition.
struct GroupPartition {
  std::string topic;
  std::uint32_t partition;
  std::optional<Offset> offset;
  std::optional<std::uint64_t> lag;
  std::optional<std::string> member;
  std::string metadata;
};

struct GroupDescription {
  std::string name;
  std::vector<GroupPartition> partitions;
};

// A partition that has come back from a bucket. Entries that were acknowledged from `next_offset` on are lost.
struct RestoredPartition {
  std::string topic;
  std::uint32_t partition;
  std::uint32_t replicas;
  Offset first_offset;
  Offset next_offset;
};

// A log that belongs to someone else, and must outlive this.
class LogView {
 public:
  explicit LogView(const tidelog_log *log) noexcept : log_(log) {}

  Offset append(std::string_view value) const { return offset(tidelog_append, value.data(), value.size()); }
  Offset append_batch(const Batch &batch) const { return offset(tidelog_append_batch, batch.raw()); }
  Ticket submit(std::string_view value) const { return ticket(tidelog_submit, value.data(), value.size()); }
  Ticket submit_batch(const Batch &batch) const { return ticket(tidelog_submit_batch, batch.raw()); }
  void sync() const { check(tidelog_sync(log_)); }
  void sync_to(Offset offset) const { check(tidelog_sync_to(log_, offset)); }

  Reader read(Offset from = TIDELOG_NO_OFFSET, Offset to = TIDELOG_NO_OFFSET) const {
    return Reader(detail::get<tidelog_reader *>(tidelog_read, log_, from, to));
  }
  std::optional<Entry> get(Offset offset) const {
    if (auto *entry = detail::get<tidelog_entry *>(tidelog_get, log_, offset)) return Entry(entry);
    return std::nullopt;
  }
  Offset first_offset() const { return offset(tidelog_first_offset); }
  Offset high_watermark() const { return offset(tidelog_high_watermark); }
  Offset next_offset() const { return offset(tidelog_next_offset); }
  Offset offset_at(std::int64_t time) const { return offset(tidelog_offset_at, time); }
  std::optional<std::uint64_t> last_sequence(std::uint64_t producer) const {
    return detail::find(tidelog_last_sequence, log_, producer);
  }

  std::optional<Offset> cursor_offset(const std::string &name) const {
    return detail::find(tidelog_cursor_offset, log_, detail::text(name));
  }
  void cursor_commit(const std::string &name, Offset offset) const {
    check(tidelog_cursor_commit(log_, detail::text(name), offset));
  }
  void cursor_commit_if(const std::string &name, std::optional<Offset> expected, Offset offset) const {
    check(tidelog_cursor_commit_if(log_, detail::text(name), expected.value_or(TIDELOG_NO_OFFSET), offset));
  }
  void cursor_delete(const std::string &name) const { check(tidelog_cursor_delete(log_, detail::text(name))); }
  std::map<std::string, Offset> cursors() const {
    detail::Owned<tidelog_cursor_list, tidelog_cursor_list_free> list(
        detail::get<tidelog_cursor_list *>(tidelog_cursors, log_));
    std::map<std::string, Offset> all;
    const char *name;
    std::size_t length;
    Offset offset;
    while (check(tidelog_cursor_list_next(list.get(), &name, &length, &offset)))
      all.emplace(std::string(name, length), offset);
    return all;
  }

  CheckpointWriter checkpoint(Offset offset) const {
    return CheckpointWriter(detail::get<tidelog_checkpoint_writer *>(tidelog_checkpoint_begin, log_, offset));
  }
  std::optional<Checkpoint> latest_checkpoint() const {
    if (auto *latest = detail::get<tidelog_checkpoint *>(tidelog_latest_checkpoint, log_)) return Checkpoint(latest);
    return std::nullopt;
  }

  Topic topic(const std::string &name) const {
    return Topic(detail::get<tidelog_topic *>(tidelog_open_topic, log_, detail::text(name)));
  }
  Topic create_topic(const std::string &name, const TopicOptions &options = {}) const {
    return Topic(detail::get<tidelog_topic *>(tidelog_create_topic, log_, detail::text(name), options.raw()));
  }
  void alter_topic(const std::string &name, const TopicOptions &options) const {
    check(tidelog_alter_topic(log_, detail::text(name), options.raw()));
  }
  void delete_topic(const std::string &name) const { check(tidelog_delete_topic(log_, detail::text(name))); }
  // Brings back the topics in the cluster's bucket.
  std::vector<RestoredPartition> restore(const std::string &bucket) const {
    detail::Owned<tidelog_restored_list, tidelog_restored_list_free> list(
        detail::get<tidelog_restored_list *>(tidelog_restore, log_, detail::text(bucket)));
    std::vector<RestoredPartition> all;
    while (auto *it = detail::get<const tidelog_restored_partition *>(tidelog_restored_list_next, list.get()))
      all.push_back({it->topic, it->partition, it->replicas, it->first_offset, it->next_offset});
    return all;
  }
  std::vector<TopicSummary> topics() const {
    detail::Owned<tidelog_topic_list, tidelog_topic_list_free> list(
        detail::get<tidelog_topic_list *>(tidelog_topics, log_));
    std::vector<TopicSummary> all;
    while (auto *it = detail::get<const tidelog_topic_summary *>(tidelog_topic_list_next, list.get()))
      all.push_back({it->name, it->partitions, it->replicas});
    return all;
  }

  Consumer consume(const std::string &group, const std::vector<std::string> &topics,
                   const ConsumerOptions &options = {}) const {
    std::vector<const char *> names;
    for (const auto &topic : topics) names.push_back(detail::text(topic));
    return Consumer(detail::get<tidelog_consumer *>(tidelog_consume, log_, detail::text(group), names.data(),
                                                    names.size(), options.raw()));
  }
  std::vector<GroupSummary> groups() const {
    detail::Owned<tidelog_group_list, tidelog_group_list_free> list(
        detail::get<tidelog_group_list *>(tidelog_groups, log_));
    std::vector<GroupSummary> all;
    while (auto *it = detail::get<const tidelog_group_summary *>(tidelog_group_list_next, list.get()))
      all.push_back({it->name, it->members});
    return all;
  }
  GroupDescription describe_group(const std::string &name) const {
    detail::Owned<tidelog_group_description, tidelog_group_description_free> group(
        detail::get<tidelog_group_description *>(tidelog_describe_group, log_, detail::text(name)));
    std::vector<GroupPartition> all;
    while (auto *it = detail::get<const tidelog_group_partition *>(tidelog_group_description_next, group.get())) {
      all.push_back({it->topic, it->partition, detail::optional_offset(it->offset), detail::optional_offset(it->lag),
                     std::nullopt, it->metadata});
      if (it->member) all.back().member = it->member;
    }
    return {name, std::move(all)};
  }
  void reset_group(const std::string &name, const std::string &topic, GroupStart to,
                   std::uint32_t partition = TIDELOG_ALL_PARTITIONS) const {
    check(tidelog_reset_group(log_, detail::text(name), detail::text(topic), partition, to.kind, to.value));
  }
  void delete_group(const std::string &name) const { check(tidelog_delete_group(log_, detail::text(name))); }

  void trim_before(Offset offset) const { check(tidelog_trim_before(log_, offset)); }
  void truncate_from(Offset offset) const { check(tidelog_truncate_from(log_, offset)); }
  void compact() const { check(tidelog_compact(log_)); }
  void pack() const { check(tidelog_pack(log_)); }
  void publish() const { check(tidelog_publish(log_)); }
  // The number of entries, or DamagedError.
  std::uint64_t verify() const { return offset(tidelog_verify); }
  const tidelog_log *raw() const noexcept { return log_; }

 protected:
  const tidelog_log *log_;

 private:
  template <class Function, class... Arguments>
  Offset offset(Function function, Arguments... arguments) const {
    return detail::get<Offset>(function, log_, arguments...);
  }

  template <class Function, class... Arguments>
  Ticket ticket(Function function, Arguments... arguments) const {
    auto promise = std::make_unique<std::promise<Offset>>();
    Ticket result{std::nullopt, promise->get_future()};
    auto first = offset(function, arguments..., &detail::settle, promise.get());
    static_cast<void>(promise.release());  // It is now the callback's.
    if (first != TIDELOG_NO_OFFSET) result.offset = first;
    return result;
  }
};

// A log in a directory, or a client of a cluster.
class Log : public LogView {
 public:
  static Log open(const std::string &dir, const Options &options = {}) {
    return Log(detail::get<tidelog_log *>(tidelog_open, detail::text(dir), options.raw()));
  }
  static Log connect(const std::string &url, const Options &options = {}) {
    return Log(detail::get<tidelog_log *>(tidelog_connect, detail::text(url), options.raw()));
  }
  explicit Log(tidelog_log *owned) noexcept : LogView(owned) {}
  Log(Log &&other) noexcept : LogView(std::exchange(other.log_, nullptr)) {}
  Log &operator=(Log other) noexcept {
    std::swap(log_, other.log_);
    return *this;
  }
  ~Log() { tidelog_free(const_cast<tidelog_log *>(log_)); }
  // The destructor closes too, but cannot report a failure.
  void close() const { check(tidelog_close(log_)); }
};

inline Log Topic::partition(std::uint32_t index) const {
  return Log(detail::get<tidelog_log *>(tidelog_topic_partition, raw(), index));
}

class Config {
 public:
  explicit Config(const std::string &dir) : raw_(detail::get<tidelog_config *>(tidelog_config_new, detail::text(dir))) {}
  Config &set(const std::string &name, const std::string &value) {
    check(tidelog_config_set(raw_.get(), detail::text(name), detail::text(value)));
    return *this;
  }
  Config &load(const std::string &file) {
    check(tidelog_config_load(raw_.get(), detail::text(file)));
    return *this;
  }
  const tidelog_config *raw() const noexcept { return raw_.get(); }

 private:
  detail::Owned<tidelog_config, tidelog_config_free> raw_;
};

// See tidelog_state_machine. An exception is a failure, and its what() the reason.
class StateMachine {
 public:
  virtual ~StateMachine() = default;
  virtual std::string apply(EntryView entry) = 0;
  virtual std::string save() const = 0;
  virtual void restore(std::string_view state) = 0;
};

class Node {
 public:
  // A node that only keeps and serves the log.
  explicit Node(const Config &config) : raw_(detail::get<tidelog_node *>(tidelog_node_start, config.raw(), nullptr)) {}

  // `machine` must outlive the node.
  Node(const Config &config, StateMachine &machine) {
    tidelog_state_machine raw{};
    raw.size = sizeof raw;
    raw.context = &machine;
    raw.apply = [](void *self, const tidelog_entry *entry, tidelog_buffer *out) {
      return call(self, out, [&](StateMachine &it) { return it.apply(EntryView(entry)); });
    };
    raw.save = [](void *self, tidelog_buffer *out) {
      return call(self, out, [](StateMachine &it) { return it.save(); });
    };
    raw.restore = [](void *self, const void *state, std::size_t length, tidelog_buffer *out) {
      return call(self, out, [&](StateMachine &it) {
        it.restore(detail::view({state, length}));
        return std::string();
      });
    };
    raw_.reset(detail::get<tidelog_node *>(tidelog_node_start, config.raw(), &raw));
  }

  LogView log() const noexcept { return LogView(tidelog_node_log(raw_.get())); }
  std::string address() const { return tidelog_node_address(raw_.get()); }
  /// Empty without the setting "kafka".
  std::string kafka_address() const { return tidelog_node_kafka_address(raw_.get()); }
  // What this node's apply() made of the entry.
  std::string propose(std::string_view value) const {
    detail::Owned<tidelog_buffer, tidelog_buffer_free> output(tidelog_buffer_new());
    check(tidelog_node_propose(raw_.get(), value.data(), value.size(), output.get()));
    return std::string(detail::view(tidelog_buffer_bytes(output.get())));
  }
  Offset applied() const { return detail::get<Offset>(tidelog_node_applied, raw_.get()); }
  void catch_up() const { check(tidelog_node_catch_up(raw_.get())); }
  // Calls `look` while the state machine rests, and returns or throws what it does.
  template <class Look>
  auto inspect(Look look) const {
    using Task = std::packaged_task<std::invoke_result_t<Look &>()>;
    Task task(std::move(look));
    check(tidelog_node_inspect(raw_.get(), [](void *it) { (*static_cast<Task *>(it))(); }, &task));
    return task.get_future().get();
  }
  Offset checkpoint() const { return detail::get<Offset>(tidelog_node_checkpoint, raw_.get()); }
  std::optional<std::uint64_t> leader() const {
    std::uint64_t id = 0;
    if (check(tidelog_node_leader(raw_.get(), &id, nullptr))) return id;
    return std::nullopt;
  }
  void shutdown() const { check(tidelog_node_shutdown(raw_.get())); }
  const tidelog_node *raw() const noexcept { return raw_.get(); }

 private:
  template <class Method>
  static int call(void *self, tidelog_buffer *out, Method method) noexcept {
    auto put = [&](std::string_view bytes) {
      for (; !bytes.empty(); bytes.remove_prefix(std::min<std::size_t>(bytes.size(), 1 << 30)))
        tidelog_buffer_append(out, bytes.data(), std::min<std::size_t>(bytes.size(), 1 << 30));
    };
    try {
      put(method(*static_cast<StateMachine *>(self)));
      return 0;
    } catch (const std::exception &error) {
      put(error.what());
    } catch (...) {
      put("it threw an exception");
    }
    return 1;
  }

  detail::Owned<tidelog_node, tidelog_node_free> raw_;
};

}  // namespace tidelog

#endif  // TIDELOG_HPP
