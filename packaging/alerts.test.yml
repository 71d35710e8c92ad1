# For `promtool test rules`. Each alert fires for its fault, and not for what merely resembles it.
# A value is a minute, and `A+BxN` is A followed by N steps of B.

rule_files: [alerts.yml]

tests:
  - name: a lasting lack of a leader fires, and an election does not
    interval: 1m
    input_series:
      - { series: 'tidelog_has_leader{instance="cut-off"}', values: 1 0 0 1 }
      - { series: 'tidelog_has_leader{instance="electing"}', values: 1 1 0 1 }
    alert_rule_test:
      - alertname: TidelogNoLeader
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, instance: cut-off }
            exp_annotations:
              summary: cut-off knows no leader. Run `tidelog status`.
      - { alertname: TidelogNoLeader, eval_time: 3m, exp_alerts: [] }

  - name: a replica that is slow, out of sync or down fires once, and a restart does not
    interval: 1m
    input_series:
      - { series: 'tidelog_replica_lag_seconds{replica="1"}', values: 0 0 0 0 0 0 0 0 40 100 160 }
      - { series: 'tidelog_replica_lag_seconds{replica="2"}', values: 0+60x10 }
      - { series: 'tidelog_replica_in_sync{replica="2"}', values: 1+0x7 0 0 0 }
      - { series: 'tidelog_replica_in_sync{replica="3"}', values: 0+0x10 }
      - { series: 'tidelog_replica_reachable{replica="4"}', values: 0+0x10 }
    alert_rule_test:
      - alertname: TidelogReplicaLagging
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, replica: "2" }
            exp_annotations:
              summary: Node 2 is behind its leader, or down. Run `tidelog status`.
          - exp_labels: { severity: warning, replica: "3" }
            exp_annotations:
              summary: Node 3 is behind its leader, or down. Run `tidelog status`.
          - exp_labels: { severity: warning, replica: "4" }
            exp_annotations:
              summary: Node 4 is behind its leader, or down. Run `tidelog status`.

  - name: partitions that stay without a leader fire, and those in an election do not
    interval: 1m
    input_series:
      - { series: 'tidelog_partitions_without_leader{instance="cut-off"}', values: 0 4 2 0 }
      - { series: 'tidelog_partitions_without_leader{instance="electing"}', values: 0 0 4 0 }
    alert_rule_test:
      - alertname: TidelogPartitionsWithoutLeader
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, instance: cut-off }
            exp_annotations:
              summary: cut-off holds partitions that have no leader. Run `tidelog status`.
      - { alertname: TidelogPartitionsWithoutLeader, eval_time: 3m, exp_alerts: [] }

  - name: partitions that keep lacking a replica fire, and a restart does not
    interval: 1m
    input_series:
      - { series: 'tidelog_partitions_under_replicated{instance="short"}', values: 4+0x10 }
      - { series: 'tidelog_partitions_under_replicated{instance="restart"}', values: 0+0x7 4 4 1 }
    alert_rule_test:
      - alertname: TidelogPartitionsUnderReplicated
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: short }
            exp_annotations:
              summary: short leads partitions that lack a replica. Run `tidelog status`.

  - name: a disk that fills within hours or is nearly full fires, and one with days left does not
    interval: 1m
    input_series:
      - { series: 'tidelog_disk_free_bytes{instance="fast"}', values: 100000000000-500000000x60 }
      - { series: 'tidelog_disk_free_bytes{instance="full"}', values: 500000000+0x60 }
      - { series: 'tidelog_disk_free_bytes{instance="slow"}', values: 100000000000-10000000x60 }
    alert_rule_test:
      - alertname: TidelogDiskFilling
        eval_time: 1h
        exp_alerts:
          - exp_labels: { severity: warning, instance: fast }
            exp_annotations:
              summary: The disk of fast is nearly full, or will be in six hours. Run `tidelog stat`.
          - exp_labels: { severity: warning, instance: full }
            exp_annotations:
              summary: The disk of full is nearly full, or will be in six hours. Run `tidelog stat`.

  - name: a cursor that stands still behind the end fires once, and a slow or idle one does not
    interval: 1m
    input_series:
      - { series: 'tidelog_is_leader{instance="busy"}', values: 1+0x40 }
      - { series: 'tidelog_high_watermark{instance="busy"}', values: 1000+100x40 }
      - { series: 'tidelog_cursor_lag_entries{instance="busy",cursor="stuck"}', values: 10+100x40 }
      - { series: 'tidelog_cursor_lag_entries{instance="busy",cursor="slow"}', values: 10+90x40 }
      - { series: 'tidelog_cursor_lag_entries{instance="busy",cursor="steady"}', values: 10+0x40 }
      - { series: 'tidelog_is_leader{instance="follower"}', values: 0+0x40 }
      - { series: 'tidelog_high_watermark{instance="follower"}', values: 1000+100x40 }
      - { series: 'tidelog_cursor_lag_entries{instance="follower",cursor="stuck"}', values: 10+100x40 }
      - { series: 'tidelog_is_leader{instance="quiet"}', values: 1+0x40 }
      - { series: 'tidelog_high_watermark{instance="quiet"}', values: 1000+0x40 }
      - { series: 'tidelog_cursor_lag_entries{instance="quiet",cursor="done"}', values: 0+0x40 }
    alert_rule_test:
      - { alertname: TidelogCursorStuck, eval_time: 25m, exp_alerts: [] }
      - alertname: TidelogCursorStuck
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, instance: busy, cursor: stuck }
            exp_annotations:
              summary: The cursor stuck does not move, and holds retention back. Start its consumer, or run `tidelog cursor delete`.

  - name: a certificate with days left fires, and one that has been renewed does not
    interval: 1m
    input_series:
      - { series: 'tidelog_certificate_expiry_seconds{instance="old"}', values: 500000-60x10 }
      - { series: 'tidelog_certificate_expiry_seconds{instance="renewed"}', values: 500000-60x8 7000000-60x1 }
    alert_rule_test:
      - alertname: TidelogCertificateExpiring
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: old }
            exp_annotations:
              summary: The certificate of old has less than a week left. Renew its files.

  - name: an outage of the bucket and a great lag fire, and a single failure does not
    interval: 1m
    input_series:
      - { series: 'tidelog_bucket_failures{instance="down"}', values: 1+0x10 }
      - { series: 'tidelog_bucket_failures{instance="once"}', values: 0+0x8 1 1 }
      - { series: 'tidelog_bucket_lag_bytes{instance="once"}', values: 1e6+0x10 }
      - { series: 'tidelog_bucket_lag_bytes{instance="slow"}', values: 1e10+0x10 }
    alert_rule_test:
      - alertname: TidelogBucketFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: down }
            exp_annotations:
              summary: down cannot use its bucket, or is 8 GiB ahead of it. Run `tidelog status`.
          - exp_labels: { severity: warning, instance: slow }
            exp_annotations:
              summary: slow cannot use its bucket, or is 8 GiB ahead of it. Run `tidelog status`.
