// Consumer groups.

#include "harness.h"

enum { PATIENCE_MS = 120000 };

static tidelog_node *node;
static const tidelog_log *cluster;
static const char *const JOBS[] = {"jobs"};

// Two partitions, each with "a" and "b".
static void start_with_jobs(void) {
  tidelog_config *config;
  OK(tidelog_config_new("node", &config));
  OK(tidelog_config_set(config, "listen", "127.0.0.1:0"));
  OK(tidelog_node_start(config, NULL, &node));
  tidelog_config_free(config);
  cluster = tidelog_node_log(node);
  tidelog_topic *jobs;
  tidelog_topic_options *options = tidelog_topic_options_new();
  OK(tidelog_topic_options_set_partitions(options, 2));
  OK(tidelog_create_topic(cluster, "jobs", options, &jobs));
  tidelog_topic_options_free(options);
  for (uint32_t index = 0; index < 2; index++) {
    tidelog_log *partition;
    OK(tidelog_topic_partition(jobs, index, &partition));
    CHECK(append(partition, "a") == 0 && append(partition, "b") == 1);
    tidelog_free(partition);
  }
  tidelog_topic_free(jobs);
}

static const tidelog_event *next_of(tidelog_consumer *consumer, tidelog_event_kind kind) {
  const tidelog_event *event;
  OK(tidelog_consumer_next(consumer, PATIENCE_MS, &event));
  CHECK(event->kind == kind && !strcmp(event->topic, "jobs") && !event->entry == (kind != TIDELOG_EVENT_ENTRY));
  return event;
}

TEST(a_revoked_partition_goes_to_the_next_member_with_its_last_commit) {
  start_with_jobs();
  tidelog_consumer *first, *second;
  OK(tidelog_consume(cluster, "workers", JOBS, 1, NULL, &first));
  for (int i = 0; i < 2; i++) CHECK(next_of(first, TIDELOG_EVENT_ASSIGNED)->offset == END);
  for (int i = 0; i < 4; i++) {
    const tidelog_event *event = next_of(first, TIDELOG_EVENT_ENTRY);
    CHECK(is(event->entry->value, event->offset ? "b" : "a"));
  }
  GIVES(INVALID_INPUT, tidelog_consumer_commit(first, "jobs", 0, 3, NULL));

  OK(tidelog_consume(cluster, "workers", JOBS, 1, NULL, &second));
  uint32_t moved = next_of(first, TIDELOG_EVENT_REVOKED)->partition;
  OK(tidelog_consumer_commit(first, "jobs", moved, 1, "half"));
  const tidelog_event *event;
  GIVES(NONE, tidelog_consumer_next(first, 0, &event));
  event = next_of(second, TIDELOG_EVENT_ASSIGNED);
  CHECK(event->partition == moved && event->offset == 1 && !strcmp(event->metadata, "half"));
  event = next_of(second, TIDELOG_EVENT_ENTRY);
  CHECK(is(event->entry->value, "b") && !*event->metadata);
  GIVES(CONFLICT, tidelog_consumer_commit(first, "jobs", moved, 2, NULL));
  OK(tidelog_consumer_commit_all(first));

  tidelog_group_description *group;
  const tidelog_group_partition *row;
  OK(tidelog_describe_group(cluster, "workers", &group));
  for (uint32_t index = 0; index < 2; index++) {
    OK(tidelog_group_description_next(group, &row));
    CHECK(row->partition == index && row->member && row->lag == (index == moved) && row->offset == 2 - row->lag);
  }
  GIVES(NONE, tidelog_group_description_next(group, &row));
  tidelog_group_description_free(group);

  pid_t child = spawn();
  if (child == 0) {
    GIVES(FORKED, tidelog_consumer_next(first, 0, &event));
    tidelog_consumer_free(first);
    _exit(0);
  }
  expect_success(child);
  tidelog_consumer_free(first);
  CHECK(next_of(second, TIDELOG_EVENT_ASSIGNED)->offset == 2);
  tidelog_node_free(node);
  GIVES(CLOSED, tidelog_consumer_next(second, PATIENCE_MS, &event));
  tidelog_consumer_free(second);
}

TEST(a_group_is_reset_listed_and_deleted_and_bad_input_is_named) {
  start_with_jobs();
  tidelog_consumer *consumer;
  tidelog_consumer_options *options = tidelog_consumer_options_new();
  GIVES(INVALID_INPUT, tidelog_consumer_options_set(options, "session", "1s"));
  SAYS("session_timeout");
  GIVES(INVALID_INPUT, tidelog_consumer_options_set_start(options, 9, 0));
  GIVES(INVALID_INPUT, tidelog_consume(cluster, "workers", NULL, 0, options, &consumer));
  GIVES(INVALID_INPUT, tidelog_reset_group(cluster, "workers", "jobs", 0, TIDELOG_START_OFFSET, -1));
  GIVES(NOT_A_LOG, tidelog_delete_group(cluster, "workers"));

  OK(tidelog_reset_group(cluster, "workers", "jobs", TIDELOG_ALL_PARTITIONS, TIDELOG_START_OFFSET, 1));
  OK(tidelog_consumer_options_set_start(options, TIDELOG_START_END, 0));
  OK(tidelog_consume(cluster, "workers", JOBS, 1, options, &consumer));
  tidelog_consumer_options_free(options);
  CHECK(next_of(consumer, TIDELOG_EVENT_ASSIGNED)->offset == 1);
  GIVES(CONFLICT, tidelog_delete_group(cluster, "workers"));

  tidelog_group_list *list;
  const tidelog_group_summary *summary;
  OK(tidelog_groups(cluster, &list));
  OK(tidelog_group_list_next(list, &summary));
  CHECK(!strcmp(summary->name, "workers") && summary->members == 1);
  GIVES(NONE, tidelog_group_list_next(list, &summary));
  tidelog_group_list_free(list);
  tidelog_consumer_free(consumer);
  OK(tidelog_delete_group(cluster, "workers"));
  tidelog_node_free(node);
}
