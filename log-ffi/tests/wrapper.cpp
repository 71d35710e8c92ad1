// What tidelog.hpp adds: ownership, iteration, typed errors, and exceptions in callbacks.

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <thread>
#include <tidelog.hpp>

using namespace std::chrono_literals;
using namespace tidelog;

#define CHECK(condition) ((condition) ? void() : fail(__LINE__, #condition))

[[noreturn]] static void fail(int line, const char *what) {
  std::cerr << "wrapper.cpp:" << line << ": " << what << std::endl;
  std::abort();
}

template <class Expected, class Call>
static Expected thrown(Call call) {
  try {
    call();
  } catch (const Expected &error) {
    return error;
  }
  fail(__LINE__, typeid(Expected).name());
}

template <class... T>
constexpr bool move_only = ((std::is_nothrow_move_constructible_v<T> && !std::is_copy_constructible_v<T>) && ...);
static_assert(move_only<Log, Reader, Entry, Batch, Options, Checkpoint, CheckpointWriter, Config, Node>);
static_assert(move_only<Topic, TopicReader, TopicOptions>);

static void a_range_for_gives_entries_that_can_be_kept() {
  std::vector<Entry> kept;
  {
    auto log = Log::open("range", Options().set(TIDELOG_OPTION_COMPRESSION, TIDELOG_COMPRESSION_ZSTD));
    log.append_batch(Batch().push("a").push_record({"k", "b", {{"h", "1"}}, 7}).push_record({std::string_view()}));
    auto reader = log.read();
    for (auto entry : reader) kept.push_back(entry.clone());
    CHECK(!reader.wait(1ms) && log.append("c") == 3 && reader.wait());
    for (auto entry : reader) kept.push_back(entry.clone());
    log.pack();
    CHECK(!log.get(4) && log.get(0)->value() == "a" && log.verify() == 4);
    std::vector<std::optional<std::string_view>> values;
    auto bulk = log.read(1, 3);
    CHECK(bulk.next_values(values) == 1u && values == (decltype(values){"b", std::nullopt}));
    CHECK(!bulk.next_values(values) && values.empty());
  }
  CHECK(kept.size() == 4 && !kept[0].key() && kept[3].value() == "c");
  CHECK(kept[1].key() == "k" && kept[1].timestamp() == 7 && kept[1].headers() == (Headers{{"h", "1"}}));
  CHECK(kept[2].key() == "" && !kept[2].value());
}

static void errors_have_types() {
  auto log = Log::open("errors", Options().set(TIDELOG_OPTION_ENTRY_BYTES, 4));
  log.append("a");
  log.trim_before(1);
  CHECK(thrown<GoneError>([&] { log.read(0); }).first_offset == 1);
  CHECK(thrown<IoError>([] { Log::open(std::string(400, 'x')); }).os_error == ENAMETOOLONG);
  thrown<LockedError>([] { Log::open("errors"); });
  thrown<InvalidInputError>([] { Log::open(std::string("a\0b", 3)); });
  thrown<TooLargeError>([&] { log.submit("too long"); });
  thrown<ConflictError>([&] { log.append_batch(Batch().push("b").set_if_next_offset(0)); });
  thrown<ConflictError>([&] { log.cursor_commit_if("c", 1, 1); });
  log.close();
  thrown<ClosedError>([&] { log.append("b"); });
}

static void a_handle_is_freed_once_wherever_it_is_moved() {
  auto first = Log::open("first"), second = Log::open("second");
  first.append("a");
  second = std::move(first);
  CHECK(second.next_offset() == 1 && Log::open("second").next_offset() == 0);
  thrown<InvalidInputError>([&] { first.append("b"); });
  second.checkpoint(1).write("dropped");
  CHECK(!second.latest_checkpoint());
  second.checkpoint(1).write("sta").write("te").commit();
  CHECK(second.latest_checkpoint()->read() == "state" && second.latest_checkpoint()->read(1, 2) == "ta");
}

static void eight_threads_get_their_own_offsets_from_tickets() {
  auto log = Log::open("threads");
  std::vector<std::thread> threads;
  for (int id = 0; id < 8; id++)
    threads.emplace_back([&log, value = std::to_string(id)] {
      for (int i = 0; i < 20; i++) {
        auto ticket = log.submit(value);
        CHECK(ticket.done.get() == ticket.offset && log.get(*ticket.offset)->value() == value);
      }
    });
  for (auto &thread : threads) thread.join();
  CHECK(log.high_watermark() == 160);
}

struct Picky : StateMachine {
  std::string eaten;
  std::string apply(EntryView entry) override {
    if (entry.value() == "poison") throw std::runtime_error("cannot digest");
    return eaten += *entry.value();
  }
  std::string save() const override { return eaten; }
  void restore(std::string_view state) override { eaten = state; }
};

static void an_exception_in_apply_stops_the_replica_and_is_reported() {
  Picky picky;
  {
    Node node(Config("node").set("listen", "127.0.0.1:0").set("timeout", "5m"), picky);
    CHECK(node.propose("a") == "a" && node.checkpoint() == 1);
    thrown<std::out_of_range>([&] { node.inspect([&] { return picky.eaten.at(9); }); });
    thrown<OutcomeUnknownError>([&] { node.propose("poison"); });
    auto offset = Log::connect("tidelog://" + node.address()).append("b");
    CHECK(offset == 2 && node.log().submit("c").done.get() == 3);
    node.log().cursor_commit("mailer", 3);
    CHECK(node.log().cursors() == (std::map<std::string, Offset>{{"mailer", 3}}));
    node.log().cursor_delete("mailer");
    CHECK(node.log().cursors().empty());
    std::string reason = thrown<Error>([&] { node.applied(); }).what();
    CHECK(reason.find("cannot digest") != std::string::npos);
  }
  CHECK(picky.eaten == "a");
}

static void a_topic_places_entries_and_a_range_for_finds_them() {
  Node node(Config("topics").set("listen", "127.0.0.1:0").set("timeout", "5m"));
  auto cluster = node.log();
  cluster.create_topic("orders", TopicOptions().partitions(2).replicas(1).set("max_age", "7d"));
  thrown<ConflictError>([&] { cluster.create_topic("orders"); });
  cluster.alter_topic("orders", TopicOptions().partitions(3));
  auto orders = cluster.topic("orders");
  CHECK(orders.partitions() == 3 && cluster.topics().at(0).partitions == 3);

  auto placed = orders.append_record({"k", "a", {{"h", "1"}}, 7});
  auto ticket = orders.submit_record({"k", "b", {}, 9});
  CHECK(ticket.partition == placed.partition && ticket.done.get() == placed.offset + 1);
  CHECK(orders.partition(placed.partition).get(placed.offset)->headers() == (Headers{{"h", "1"}}));
  auto status = orders.describe();
  CHECK(status.name == "orders" && status.replicas == 1 && status.partitions.size() == 3);
  CHECK(status.settings.size() == 1 && status.settings.at("max_age") == "7days");
  auto row = status.partitions.at(placed.partition);
  CHECK(row.partition == placed.partition && row.first_offset == 0u && row.high_watermark == 2u);
  CHECK(row.leader == 1u && row.replicas == std::vector<std::uint64_t>{1} && row.in_sync == row.replicas);
  std::string values;
  auto reader = orders.read();
  for (auto entry : reader) {
    CHECK(entry.partition() == placed.partition);
    values += *entry.value();
  }
  CHECK(values == "ab" && !reader.wait(1ms) && orders.read_since(8).next()->value() == "b");

  auto late = orders.read_from_end();
  orders.submit("c");
  orders.sync();
  CHECK(late.wait() && late.next()->value() == "c" && orders.read(reader.next_offsets()).next()->value() == "c");
  cluster.delete_topic("orders");
  CHECK(thrown<Error>([&] { orders.read(); }).status() == TIDELOG_NOT_A_LOG && cluster.topics().empty());
}

static void a_consumer_goes_on_where_its_group_has_committed() {
  Node node(Config("groups").set("listen", "127.0.0.1:0").set("timeout", "5m"));
  auto cluster = node.log();
  auto jobs = cluster.create_topic("jobs");
  for (auto value : {"a", "b", "c"}) jobs.append(value);
  {
    auto consumer = cluster.consume("workers", {"jobs"}, ConsumerOptions().start(GroupStart::offset(1)).set("name", "w"));
    auto entry = consumer.next();
    CHECK(entry->topic() == "jobs" && entry->value() == "b");
    consumer.commit(*entry, "note");
    auto row = cluster.describe_group("workers").partitions.at(0);
    CHECK(row.offset == 2u && row.lag == 1u && row.member->find("w-") == 0 && cluster.groups().at(0).members == 1);
    thrown<ConflictError>([&] { cluster.reset_group("workers", "jobs", GroupStart::first()); });
  }
  {
    auto consumer = cluster.consume("workers", {"jobs"});
    auto event = consumer.next_event();
    CHECK(event->kind() == TIDELOG_EVENT_ASSIGNED && event->offset() == 2u && event->metadata() == "note");
    CHECK(consumer.next_event()->entry()->value() == "c" && !consumer.next(1ms));
    consumer.commit_all();
  }
  CHECK(cluster.describe_group("workers").partitions.at(0).lag == 0u);
  cluster.delete_group("workers");
  CHECK(cluster.groups().empty());
}

static void a_bucket_is_read_without_its_log() {
  auto url = "file://" + std::filesystem::absolute("history").string();
  Log log = Log::open("published", Options().set_bucket(url).set(TIDELOG_OPTION_LOCAL_BYTES, 0));
  log.append("kept");
  log.publish();
  CHECK(Log::open(url).get(0)->value() == "kept");
  Node node(Config("restored").set("listen", "127.0.0.1:0").set("timeout", "5m"));
  CHECK(thrown<Error>([&] { node.log().restore(url); }).status() == TIDELOG_INVALID_INPUT);
}

#define RUN(test) (test(), std::cout << "test " #test " ... ok" << std::endl)

int main() {
  RUN(a_range_for_gives_entries_that_can_be_kept);
  RUN(errors_have_types);
  RUN(a_handle_is_freed_once_wherever_it_is_moved);
  RUN(eight_threads_get_their_own_offsets_from_tickets);
  RUN(an_exception_in_apply_stops_the_replica_and_is_reported);
  RUN(a_topic_places_entries_and_a_range_for_finds_them);
  RUN(a_bucket_is_read_without_its_log);
  RUN(a_consumer_goes_on_where_its_group_has_committed);
}
