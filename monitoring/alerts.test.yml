rule_files: [alerts.yml]
tests:
  - name: a standby, a blip and an old dead letter fire nothing
    interval: 1m
    input_series:
      - { series: 'outbox_relay_leading{instance="a"}', values: 1x60 }
      - { series: 'outbox_relay_leading{instance="b"}', values: 0x60 }
      - { series: 'outbox_health{check="outbox_relay_lease"}', values: 1x60 }
      - { series: 'outbox_health{check="outbox_relay_publish"}', values: 0x55 1x2 0x2 }
      - { series: 'outbox_oldest_pending_seconds', values: 2x60 }
      - { series: 'outbox_waiting_topics', values: 0x60 }
      - { series: 'outbox_dead_entries', values: 0x60 }
      - { series: 'outbox_consumer_rejected_total', values: 4x60 }
      - { series: 'messaging_process_duration_seconds_count', values: 0+100x60 }
      - { series: 'messaging_process_duration_seconds_count{error_type="_OTHER"}', values: 0+1x60 }
      - { series: 'projection_event_replay_lag_seconds', values: 1x60 }
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 59m
        exp_samples: []

  - name: each trouble fires its alert, the first dead letter of a series too
    interval: 1m
    input_series:
      - { series: 'outbox_relay_leading', values: 1x30 0x30 }
      - { series: 'outbox_health{check="outbox_relay_poll"}', values: 2x60 }
      - { series: 'outbox_health{check="outbox_relay_publish"}', values: 1x60 }
      - { series: 'outbox_oldest_pending_seconds', values: 0+60x60 }
      - { series: 'outbox_waiting_topics', values: 1x60 }
      - { series: 'outbox_dead_entries', values: 1x60 }
      - { series: 'outbox_consumer_rejected_total', values: _x55 1x5 }
      - { series: 'messaging_process_duration_seconds_count{error_type="_OTHER"}', values: 0+60x60 }
      - { series: 'projection_event_replay_lag_seconds', values: 0+60x60 }
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 59m
        exp_samples:
          - { labels: '{alertname="SendoffRelayAbsent"}', value: 1 }
          - { labels: '{alertname="SendoffRelayFailing"}', value: 1 }
          - { labels: '{alertname="SendoffBrokerUnavailable"}', value: 1 }
          - { labels: '{alertname="SendoffBacklogOld"}', value: 1 }
          - { labels: '{alertname="SendoffTopicWaiting"}', value: 1 }
          - { labels: '{alertname="SendoffDeadEntries"}', value: 1 }
          - { labels: '{alertname="SendoffDeadLetters"}', value: 1 }
          - { labels: '{alertname="SendoffHandlerFailing"}', value: 1 }
          - { labels: '{alertname="SendoffProjectionBehind"}', value: 1 }
