# Prometheus alert rules for nodes that serve `metrics`. Name this file under `rule_files`.

groups:
  - name: tidelog
    rules:
      - alert: TidelogNoLeader
        expr: tidelog_has_leader == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} knows no leader. Run `tidelog status`."

      # A replica that is down has no lag while nothing is appended.
      - alert: TidelogReplicaLagging
        expr: >
          tidelog_replica_lag_seconds > 30
          or tidelog_replica_in_sync == 0
          or tidelog_replica_reachable == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Node {{ $labels.replica }} is behind its leader, or down. Run `tidelog status`."

      # A node serves these two series once the cluster has topics.
      - alert: TidelogPartitionsWithoutLeader
        expr: tidelog_partitions_without_leader > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} holds partitions that have no leader. Run `tidelog status`."

      - alert: TidelogPartitionsUnderReplicated
        expr: tidelog_partitions_under_replicated > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} leads partitions that lack a replica. Run `tidelog status`."

      - alert: TidelogBucketFailing
        expr: tidelog_bucket_failures > 0 or tidelog_bucket_lag_bytes > 2^33
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot use its bucket, or is 8 GiB ahead of it. Run `tidelog status`."

      - alert: TidelogDiskFilling
        expr: >
          tidelog_disk_free_bytes < 2^30
          or predict_linear(tidelog_disk_free_bytes[1h], 6 * 3600) < 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full, or will be in six hours. Run `tidelog stat`."

      # The high-water mark less the lag is the cursor's offset. Every node reports the same
      # cursors, so only the leader's count.
      - alert: TidelogCursorStuck
        expr: >
          tidelog_cursor_lag_entries > 0
          and changes(
            (tidelog_high_watermark - ignoring (cursor) group_right () tidelog_cursor_lag_entries)[5m:1m]
          ) == 0
          and ignoring (cursor) tidelog_is_leader == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The cursor {{ $labels.cursor }} does not move, and holds retention back. Start its consumer, or run `tidelog cursor delete`."

      - alert: TidelogCertificateExpiring
        expr: tidelog_certificate_expiry_seconds < 7 * 86400
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The certificate of {{ $labels.instance }} has less than a week left. Renew its files."
