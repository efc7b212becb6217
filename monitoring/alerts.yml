# Prometheus rules for sendoff. docs/runbook.md has a section for each.
groups:
  - name: sendoff
    rules:
      # One exporter appends `_total` to a name that has it.
      - record: sendoff:rejected
        expr: outbox_consumer_rejected_total or outbox_consumer_rejected_total_total

      - alert: SendoffRelayAbsent
        expr: absent(outbox_relay_leading == 1) or max by (job, owner) (outbox_relay_leading) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "No replica of a relay holds its lease, so nothing is published"

      - alert: SendoffRelayFailing
        expr: max by (job, check) (outbox_health) == 2
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "A relay keeps failing its check {{ $labels.check }}"

      - alert: SendoffBrokerUnavailable
        expr: max by (job) (outbox_health{check="outbox_relay_publish"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The broker takes nothing, and entries are piling up"

      - alert: SendoffBacklogOld
        expr: max by (job, owner) (outbox_oldest_pending_seconds) > 300
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "An entry has waited {{ $value | humanizeDuration }} for the relay {{ $labels.owner }}"

      - alert: SendoffTopicWaiting
        expr: max by (job, owner) (outbox_waiting_topics) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "No queue takes a topic of the relay {{ $labels.owner }}"

      - alert: SendoffDeadEntries
        expr: max by (job, owner) (outbox_dead_entries) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The relay {{ $labels.owner }} has given up on {{ $value }} entries"

      - alert: SendoffDeadLetters
        expr: sum by (job, owner) (increase(sendoff:rejected[15m]) > 0 or sendoff:rejected unless sendoff:rejected offset 15m)
        labels: { severity: warning }
        annotations:
          summary: "The group {{ $labels.owner }} has new dead letters"

      - alert: SendoffHandlerFailing
        expr: sum by (job, messaging_consumer_group_name) (rate(messaging_process_duration_seconds_count{error_type!=""}[5m])) / sum by (job, messaging_consumer_group_name) (rate(messaging_process_duration_seconds_count[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Most calls of the group {{ $labels.messaging_consumer_group_name }} fail"

      - alert: SendoffProjectionBehind
        expr: min by (job, projection) (projection_event_replay_lag_seconds) > 300
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The projection {{ $labels.projection }} is {{ $value | humanizeDuration }} behind"
