// History in a bucket.

#include "harness.h"

static char url[4200];

static void name_the_bucket(const char *below) {
  char here[4096];
  CHECK(getcwd(here, sizeof here));
  snprintf(url, sizeof url, "file://%s/bucket%s", here, below);
}

TEST(evicted_entries_are_read_through_the_log_and_from_the_bucket_alone) {
  tidelog_log *log;
  tidelog_options *options = tidelog_options_new();
  OK(tidelog_options_set(options, TIDELOG_OPTION_LOCAL_AGE_MS, 0));
  GIVES(INVALID_INPUT, tidelog_open("log", options, &log));
  SAYS("need a bucket");
  name_the_bucket("");
  OK(tidelog_options_set_bucket(options, url));
  OK(tidelog_open("log", options, &log));
  tidelog_options_free(options);
  append(log, "old");
  OK(tidelog_publish(log));
  append(log, "new");
  CHECK(holds(log, 0, "old") && holds(log, 1, "new"));
  tidelog_free(log);

  OK(tidelog_open(url, NULL, &log));
  CHECK(holds(log, 0, "old") && holds(log, 1, "new"));
  GIVES(READ_ONLY, tidelog_append(log, "no", 2, NULL));
  tidelog_free(log);
}

static tidelog_node *start_node(const char *dir) {
  tidelog_node *node;
  tidelog_config *config;
  name_the_bucket("");
  OK(tidelog_config_new(dir, &config));
  OK(tidelog_config_set(config, "listen", "127.0.0.1:0"));
  OK(tidelog_config_set(config, "timeout", "5m"));
  OK(tidelog_config_set(config, "bucket", url));
  OK(tidelog_node_start(config, NULL, &node));
  tidelog_config_free(config);
  return node;
}

static uint64_t published(void) {
  tidelog_log *log;
  uint64_t end = 0;
  name_the_bucket("/orders/0");
  if (tidelog_open(url, NULL, &log) == TIDELOG_OK) OK(tidelog_high_watermark(log, &end));
  tidelog_free(log);
  return end;
}

TEST(a_new_node_restores_the_topics_of_a_lost_one) {
  tidelog_node *node = start_node("old");
  tidelog_topic *orders;
  tidelog_topic_options *options = tidelog_topic_options_new();
  OK(tidelog_topic_options_set(options, "local_bytes", "0"));
  OK(tidelog_topic_options_set(options, "upload_interval", "10ms"));
  OK(tidelog_create_topic(tidelog_node_log(node), "orders", options, &orders));
  tidelog_topic_options_free(options);
  tidelog_record record = {.size = sizeof record, .value = {"kept", 4}};
  OK(tidelog_topic_append(orders, &record, NULL, NULL));
  UNTIL(published() == 1);
  tidelog_topic_free(orders);
  tidelog_node_free(node);

  uint64_t offset;
  tidelog_restored_list *list;
  const tidelog_restored_partition *restored;
  node = start_node("new");
  OK(tidelog_restore(tidelog_node_log(node), url, &list));
  OK(tidelog_restored_list_next(list, &restored));
  CHECK(!strcmp(restored->topic, "orders") && restored->first_offset == 0 && restored->next_offset == 1);
  GIVES(NONE, tidelog_restored_list_next(list, &restored));
  tidelog_restored_list_free(list);
  OK(tidelog_open_topic(tidelog_node_log(node), "orders", &orders));
  OK(tidelog_topic_append(orders, &record, NULL, &offset));
  CHECK(offset == 1);
  tidelog_topic_free(orders);
  tidelog_node_free(node);
}
