// Topics.

#include "harness.h"

static tidelog_node *node;
static tidelog_log *cluster;

static tidelog_topic *start_with_orders(void) {
  char url[64];
  tidelog_config *config;
  OK(tidelog_config_new("node", &config));
  OK(tidelog_config_set(config, "listen", "127.0.0.1:0"));
  OK(tidelog_node_start(config, NULL, &node));
  tidelog_config_free(config);
  snprintf(url, sizeof url, "tidelog://%s", tidelog_node_address(node));
  OK(tidelog_connect(url, NULL, &cluster));

  tidelog_topic *orders;
  tidelog_topic_options *options = tidelog_topic_options_new();
  OK(tidelog_topic_options_set_partitions(options, 3));
  OK(tidelog_topic_options_set(options, "segment_bytes", "1MiB"));
  OK(tidelog_create_topic(cluster, "orders", options, &orders));
  tidelog_topic_options_free(options);
  return orders;
}

static tidelog_record keyed(const char *key, const char *value) {
  return (tidelog_record){.size = sizeof(tidelog_record), .key = {key, strlen(key)}, .value = {value, strlen(value)}};
}

static void note_offset(void *slot, tidelog_status status, uint64_t offset) {
  OK(status);
  *(uint64_t *)slot = offset;
}

TEST(entries_of_a_topic_are_read_where_their_submits_said) {
  enum { ENTRIES = 300, KEYS = 10 };
  tidelog_topic *orders = start_with_orders();
  char key[16], value[16];
  uint32_t partitions[ENTRIES], partition;
  uint64_t offsets[ENTRIES], next[3];
  for (int i = 0; i < ENTRIES; i++) {
    snprintf(key, sizeof key, "%d", i % KEYS);
    snprintf(value, sizeof value, "%d", i);
    tidelog_record record = keyed(key, value);
    OK(tidelog_topic_submit(orders, &record, note_offset, &offsets[i], &partitions[i]));
  }
  tidelog_topic_free(orders);  // It waits for the callbacks.
  for (int i = KEYS; i < ENTRIES; i++) CHECK(partitions[i] == partitions[i - KEYS] && offsets[i] > offsets[i - KEYS]);

  tidelog_topic_reader *reader;
  const tidelog_entry *entry;
  size_t count;
  OK(tidelog_open_topic(cluster, "orders", &orders));
  OK(tidelog_topic_read(orders, NULL, 0, &reader));
  for (int i = 0; i < ENTRIES; i++) {
    if (i == ENTRIES / 2) {
      CHECK(!tidelog_topic_reader_next_offsets(reader, next, 3, &count) && count == 3);
      tidelog_topic_reader_free(reader);
      OK(tidelog_topic_read(orders, next, count, &reader));
    }
    OK(tidelog_topic_reader_next(reader, &partition, &entry));
    snprintf(value, sizeof value, "%.*s", (int)entry->value.length, (const char *)entry->value.data);
    CHECK(partitions[atoi(value)] == partition && offsets[atoi(value)] == entry->offset);
    offsets[atoi(value)] = END;
  }
  GIVES(NONE, tidelog_topic_reader_next(reader, NULL, &entry));
  GIVES(TIMED_OUT, tidelog_topic_reader_wait(reader, 1));

  tidelog_log *log;
  tidelog_record record = keyed("0", "last");
  OK(tidelog_topic_append(orders, &record, &partition, next));
  OK(tidelog_topic_partition(orders, partition, &log));
  CHECK(partition == partitions[0] && holds(log, next[0], "last"));
  tidelog_free(log);
  OK(tidelog_topic_reader_wait(reader, TIDELOG_FOREVER));
  CHECK(!tidelog_topic_reader_next(reader, NULL, &entry) && is(entry->value, "last"));

  OK(tidelog_topic_partition(orders, 0, &log));
  tidelog_free(cluster);
  CHECK(is(entry->value, "last"));
  GIVES(CLOSED, tidelog_topic_append(orders, &record, NULL, NULL));
  GIVES(CLOSED, tidelog_topic_reader_wait(reader, TIDELOG_FOREVER));
  GIVES(CLOSED, tidelog_append(log, "late", 4, NULL));
  tidelog_node_free(node);
  tidelog_topic_free(orders);
  tidelog_topic_reader_free(reader);
  tidelog_free(log);
}

TEST(a_description_has_the_settings_and_each_partition_and_outlives_its_topic) {
  tidelog_topic *orders = start_with_orders();
  tidelog_topic_description *description, *other;
  tidelog_log *log;
  OK(tidelog_topic_partition(orders, 1, &log));
  append(log, "a");
  append(log, "b");
  tidelog_free(log);
  OK(tidelog_topic_describe(orders, &description));
  GIVES(INVALID_INPUT, tidelog_topic_describe(orders, NULL));
  GIVES(INVALID_INPUT, tidelog_topic_describe(NULL, &other));
  OK(tidelog_delete_topic(cluster, "orders"));
  other = description;
  GIVES(NOT_A_LOG, tidelog_topic_describe(orders, &other));
  CHECK(!other);
  tidelog_topic_free(orders);
  tidelog_free(cluster);
  tidelog_node_free(node);

  const char *name;
  uint32_t replicas;
  const tidelog_topic_setting *setting;
  const tidelog_partition_status *rows[4];
  CHECK(!tidelog_topic_description_name(description, &name) && !strcmp(name, "orders"));
  CHECK(!tidelog_topic_description_replicas(description, &replicas) && replicas == 1);
  OK(tidelog_topic_description_next_setting(description, &setting));
  CHECK(!strcmp(setting->name, "segment_bytes") && !strcmp(setting->value, "1048576"));
  GIVES(NONE, tidelog_topic_description_next_setting(description, &setting));
  for (int i = 0; i < 3; i++) OK(tidelog_topic_description_next(description, &rows[i]));
  GIVES(NONE, tidelog_topic_description_next(description, &rows[3]));
  for (uint32_t i = 0; i < 3; i++) {
    const tidelog_partition_status *row = rows[i];
    CHECK(row->partition == i && row->has_leader && row->leader == 1);
    CHECK(row->replica_count == 1 && row->replicas[0] == 1 && row->in_sync_count == 1 && row->in_sync[0] == 1);
    CHECK(row->first_offset == 0 && row->high_watermark == (i == 1 ? 2u : 0u));
  }
  GIVES(INVALID_INPUT, tidelog_topic_description_name(NULL, &name));
  GIVES(INVALID_INPUT, tidelog_topic_description_replicas(NULL, &replicas));
  GIVES(INVALID_INPUT, tidelog_topic_description_next(NULL, &rows[0]));
  GIVES(INVALID_INPUT, tidelog_topic_description_next_setting(description, NULL));
  tidelog_topic_description_free(description);
  tidelog_topic_description_free(NULL);
}

TEST(calls_on_topics_refuse_what_makes_no_sense) {
  tidelog_topic *orders = start_with_orders(), *other = orders;
  tidelog_topic_options *options = tidelog_topic_options_new();
  tidelog_topic_reader *reader;
  tidelog_log *log = open_with(0, 0);
  const tidelog_entry *entry;
  GIVES(INVALID_INPUT, tidelog_open_topic(log, "orders", &other));
  CHECK(!other);
  tidelog_free(log);
  GIVES(NOT_A_LOG, tidelog_open_topic(cluster, "missing", &other));
  SAYS("missing");
  GIVES(CONFLICT, tidelog_create_topic(cluster, "orders", NULL, &other));
  GIVES(INVALID_INPUT, tidelog_create_topic(cluster, "a b", NULL, &other));
  GIVES(INVALID_INPUT, tidelog_create_topic(cluster, NULL, NULL, &other));
  GIVES(INVALID_INPUT, tidelog_create_topic(cluster, "new", NULL, NULL));
  GIVES(INVALID_INPUT, tidelog_alter_topic(cluster, "orders", NULL));
  GIVES(INVALID_INPUT, tidelog_topic_options_set(options, NULL, ""));
  OK(tidelog_topic_options_set_replicas(options, 2));
  GIVES(INVALID_INPUT, tidelog_create_topic(cluster, "new", options, &other));
  SAYS("replicas");
  tidelog_topic_options_free(options);

  tidelog_record unsized = {0};
  uint64_t offsets[4] = {0};
  GIVES(INVALID_INPUT, tidelog_topic_append(orders, &unsized, NULL, NULL));
  GIVES(INVALID_INPUT, tidelog_topic_submit(orders, NULL, note_offset, NULL, NULL));
  GIVES(INVALID_INPUT, tidelog_topic_sync(NULL));
  CHECK(tidelog_topic_partition(orders, 3, &log) > TIDELOG_OK && !log);
  GIVES(INVALID_INPUT, tidelog_topic_read(orders, NULL, 1, &reader));
  GIVES(INVALID_INPUT, tidelog_topic_read(orders, offsets, 4, &reader));
  GIVES(INVALID_INPUT, tidelog_topic_reader_next(NULL, NULL, &entry));
  tidelog_topic_free(NULL);

  tidelog_topic_list *list;
  const tidelog_topic_summary *summary;
  OK(tidelog_topics(cluster, &list));
  OK(tidelog_topic_list_next(list, &summary));
  CHECK(!strcmp(summary->name, "orders") && summary->partitions == 3 && summary->replicas == 1);
  GIVES(NONE, tidelog_topic_list_next(list, &summary));
  tidelog_topic_list_free(list);
  OK(tidelog_delete_topic(cluster, "orders"));
  GIVES(NOT_A_LOG, tidelog_topic_read_from_end(orders, &reader));
  tidelog_topic_free(orders);
  tidelog_free(cluster);
  tidelog_node_free(node);
}

TEST(a_forked_child_can_free_its_parents_topic) {
  tidelog_topic *orders = start_with_orders();
  tidelog_record record = keyed("k", "v");
  uint64_t offset;
  OK(tidelog_topic_submit(orders, &record, note_offset, &offset, NULL));
  pid_t child = spawn();
  if (child == 0) {
    GIVES(FORKED, tidelog_topic_append(orders, &record, NULL, NULL));
    tidelog_topic_free(orders);
    _exit(0);
  }
  expect_success(child);
  uint64_t second;
  CHECK(!tidelog_topic_append(orders, &record, NULL, &second) && second == 1);
  tidelog_topic_free(orders);
  tidelog_free(cluster);
  tidelog_node_free(node);
}
