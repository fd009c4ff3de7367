# Prometheus rules for Onceward. Each alert has a section of its name in docs/runbooks.md.
#
# Severity `page` fires at once and means that a guarantee is in doubt. `critical` means that work
# has stopped, and `warning` that it needs a person in working hours.
#
# `increase` sees nothing in a counter that was already above zero when first scraped. So an alert
# also fires for a value that differs from the last one of 15 minutes ago, and a ratio takes the
# whole value of a series that began within its window.
#
# A failed scrape makes every series of that sidecar vanish. Ranges and `keep_firing_for` bridge
# the gap, so that an alert neither ends nor begins because of it.
groups:
  - name: onceward.ratios
    rules:
      - record: onceward:duplicates_per_million_actions:rate1d
        expr: |
          1e6 * sum by (namespace, job, type, consequence) (
            max_over_time(onceward_duplicates_total[1d])
              unless last_over_time(onceward_duplicates_total[1d] offset 1d)
              unless increase(onceward_duplicates_total[1d]) > max_over_time(onceward_duplicates_total[1d])
            or increase(onceward_duplicates_total[1d])
          )
          / sum by (namespace, job, type, consequence) (
            max_over_time(onceward_deliveries_total{answer="accepted"}[1d])
              unless last_over_time(onceward_deliveries_total[1d] offset 1d)
              unless increase(onceward_deliveries_total[1d]) > max_over_time(onceward_deliveries_total[1d])
            or increase(onceward_deliveries_total{answer="accepted"}[1d])
          )
      - record: onceward:unknowns_per_action:rate1h
        expr: |
          sum by (namespace, job, type, consequence) (
            max_over_time(onceward_unknowns_total[1h])
              unless last_over_time(onceward_unknowns_total[1h] offset 1h)
              unless increase(onceward_unknowns_total[1h]) > max_over_time(onceward_unknowns_total[1h])
            or increase(onceward_unknowns_total[1h])
          )
          / sum by (namespace, job, type, consequence) (
            max_over_time(onceward_deliveries_total{answer="accepted"}[1h])
              unless last_over_time(onceward_deliveries_total[1h] offset 1h)
              unless increase(onceward_deliveries_total[1h]) > max_over_time(onceward_deliveries_total[1h])
            or increase(onceward_deliveries_total{answer="accepted"}[1h])
          )
      - record: onceward:reconciliation_success:rate1h
        expr: |
          sum by (namespace, job, provider) (
            max_over_time(onceward_reconciliations_total{outcome!="unknown"}[1h])
              unless last_over_time(onceward_reconciliations_total[1h] offset 1h)
              unless increase(onceward_reconciliations_total[1h]) > max_over_time(onceward_reconciliations_total[1h])
            or increase(onceward_reconciliations_total{outcome!="unknown"}[1h])
          )
          / sum by (namespace, job, provider) (
            max_over_time(onceward_reconciliations_total[1h])
              unless last_over_time(onceward_reconciliations_total[1h] offset 1h)
              unless increase(onceward_reconciliations_total[1h]) > max_over_time(onceward_reconciliations_total[1h])
            or increase(onceward_reconciliations_total[1h])
          )

  - name: onceward.guarantees
    rules:
      - alert: OncewardTwoActiveReleases
        expr: |
          sum by (namespace, job) (
            increase(onceward_refused_writes_total{constraint="second_release"}[15m]) > 0
            or last_over_time(onceward_refused_writes_total{constraint="second_release"}[15m]) > 0
              unless last_over_time(onceward_refused_writes_total[15m]) == last_over_time(onceward_refused_writes_total[1d] offset 15m)
            or increase(onceward_releases_consumed_twice_total[15m]) > 0
            or last_over_time(onceward_releases_consumed_twice_total[15m]) > 0
              unless last_over_time(onceward_releases_consumed_twice_total[15m]) == last_over_time(onceward_releases_consumed_twice_total[1d] offset 15m)
          )
        labels: {severity: page}
        annotations:
          summary: An action was given a second active release, or used one twice.
          runbook: docs/runbooks.md#oncewardtwoactivereleases
      - alert: OncewardDuplicateEffect
        expr: |
          sum by (namespace, job, type, provider) (
            increase(onceward_duplicates_total[15m]) > 0
            or last_over_time(onceward_duplicates_total[15m]) > 0
              unless last_over_time(onceward_duplicates_total[15m]) == last_over_time(onceward_duplicates_total[1d] offset 15m)
          )
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.provider }} holds several objects under one key of {{ $labels.type }}."
          runbook: docs/runbooks.md#oncewardduplicateeffect
      - alert: OncewardTerminalActionRunnable
        expr: |
          sum by (namespace, job) (
            increase(onceward_refused_writes_total{constraint=~"terminal|second_receipt"}[15m]) > 0
            or last_over_time(onceward_refused_writes_total{constraint=~"terminal|second_receipt"}[15m]) > 0
              unless last_over_time(onceward_refused_writes_total[15m]) == last_over_time(onceward_refused_writes_total[1d] offset 15m)
          )
        labels: {severity: page}
        annotations:
          summary: A sidecar tried to reopen an ended action, or to end it again.
          runbook: docs/runbooks.md#oncewardterminalactionrunnable

  - name: onceward.infrastructure
    rules:
      - alert: OncewardDataLost
        expr: |
          sum by (namespace, job, code) (
            increase(onceward_alarms_total{code=~"store_lost|offsets_lost|unreadable_record|tampered"}[15m]) > 0
            or last_over_time(onceward_alarms_total{code=~"store_lost|offsets_lost|unreadable_record|tampered"}[15m]) > 0
              unless last_over_time(onceward_alarms_total[15m]) == last_over_time(onceward_alarms_total[1d] offset 15m)
          )
        labels: {severity: critical}
        annotations:
          summary: "Redis or Kafka lost or damaged data: {{ $labels.code }}."
          runbook: docs/runbooks.md#oncewarddatalost
      - alert: OncewardJournalGrowing
        expr: sum by (namespace, job) (increase(onceward_alarms_total{code="checkpoint_failed"}[15m])) >= 5
        labels: {severity: warning}
        annotations:
          summary: Checkpoints of the journal keep failing.
          runbook: docs/runbooks.md#oncewardjournalgrowing
      - alert: OncewardNoticesFailing
        expr: |
          sum by (namespace, job) (
            increase(onceward_alarms_total{code="notice_failed"}[15m]) > 0
            or last_over_time(onceward_alarms_total{code="notice_failed"}[15m]) > 0
              unless last_over_time(onceward_alarms_total[15m]) == last_over_time(onceward_alarms_total[1d] offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: A receiver does not take its notices, so people may not know that they are needed.
          runbook: docs/runbooks.md#oncewardnoticesfailing
      - alert: OncewardStoreDown
        expr: count by (namespace, job) (onceward_store_up == 0)
        for: 2m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The store is down or closed for {{ $value }} sidecars, which send nothing."
          runbook: docs/runbooks.md#oncewardstoredown
      - alert: OncewardKafkaUnreadable
        expr: |
          sum by (namespace, job, code) (
            increase(onceward_alarms_total{code=~"partition_unreadable|kafka_refused"}[15m]) > 0
            or last_over_time(onceward_alarms_total{code=~"partition_unreadable|kafka_refused"}[15m]) > 0
              unless last_over_time(onceward_alarms_total[15m]) == last_over_time(onceward_alarms_total[1d] offset 15m)
          )
        labels: {severity: critical}
        annotations:
          summary: "Events cannot be read from Kafka: {{ $labels.code }}."
          runbook: docs/runbooks.md#oncewardkafkaunreadable
      - alert: OncewardOutboxStuck
        expr: max by (namespace, job) (onceward_outbox_age_seconds) > 120
        for: 2m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: Receipts have waited for over two minutes to be published.
          runbook: docs/runbooks.md#oncewardoutboxstuck
      - alert: OncewardClockSkew
        expr: sum by (namespace, job, instance) (onceward_clock_skew_exceeded) > 0
        for: 2m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The clock of {{ $labels.instance }} disagrees with the store's, so it sends nothing."
          runbook: docs/runbooks.md#oncewardclockskew
      - alert: OncewardFallingBehind
        expr: |
          sum by (namespace, job) (onceward_consumer_lag) > 10000
          or sum by (namespace, job) (onceward_intake_paused) > 0
        for: 10m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: Events arrive faster than they are worked off.
          runbook: docs/runbooks.md#oncewardfallingbehind
      - alert: OncewardStuckWork
        expr: |
          sum by (namespace, job) (
            increase(onceward_alarms_total{code="stuck_work"}[15m]) > 0
            or last_over_time(onceward_alarms_total{code="stuck_work"}[15m]) > 0
              unless last_over_time(onceward_alarms_total[15m]) == last_over_time(onceward_alarms_total[1d] offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: A handler's code runs past its timeout, and cannot be stopped.
          runbook: docs/runbooks.md#oncewardstuckwork
      - alert: OncewardEventLoopBlocked
        expr: |
          sum by (namespace, job, type) (
            increase(onceward_event_loop_blocks_total[15m]) > 0
            or last_over_time(onceward_event_loop_blocks_total[15m]) > 0
              unless last_over_time(onceward_event_loop_blocks_total[15m]) == last_over_time(onceward_event_loop_blocks_total[1d] offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: Code blocks a sidecar's event loop. Its log names the handler.
          runbook: docs/runbooks.md#oncewardeventloopblocked

  # These gauges come from one sidecar at a time. `max_over_time` bridges the change to another.
  - name: onceward.actions
    rules:
      - alert: OncewardUnknownOutcome
        expr: |
          max by (namespace, job, type) (
            max_over_time(onceward_oldest_action_age_seconds{state="unknown",consequence="high"}[3m])
          ) > 300
        labels: {severity: critical}
        annotations:
          summary: "An action of {{ $labels.type }} has been unknown for over five minutes."
          runbook: docs/runbooks.md#oncewardunknownoutcome
      - alert: OncewardActionStalled
        expr: max by (namespace, job, type) (max_over_time(onceward_actions{state="stalled"}[3m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Stalled actions, repairs or compensations of {{ $labels.type }}: {{ $value }}."
          runbook: docs/runbooks.md#oncewardactionstalled
      - alert: OncewardActionWaiting
        expr: |
          max by (namespace, job, type, state) (
            max_over_time(
              onceward_oldest_action_age_seconds{state=~"quarantined|awaiting_approval|reconciling|running"}[3m]
            )
            or max_over_time(onceward_oldest_action_age_seconds{state="unknown",consequence="low"}[3m])
            or label_replace(min_over_time(onceward_overdue_seconds[3m]), "state", "pending", "", "")
          ) > 3600
        labels: {severity: warning}
        annotations:
          summary: "An action of {{ $labels.type }} has been {{ $labels.state }} for over an hour."
          runbook: docs/runbooks.md#oncewardactionwaiting
      - alert: OncewardUnacknowledgedAlarm
        expr: max by (namespace, job) (max_over_time(onceward_unacknowledged_alarms[3m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Actions with an alarm that nobody has acknowledged: {{ $value }}."
          runbook: docs/runbooks.md#oncewardunacknowledgedalarm
      - alert: OncewardLookupLags
        expr: max by (namespace, job, type, provider, effect) (max_over_time(onceward_lookup_lagging[3m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The lookup of {{ $labels.effect }} in {{ $labels.type }} misses effects that {{ $labels.provider }} has confirmed."
          runbook: docs/runbooks.md#oncewardlookuplags
      - alert: OncewardBreakerOpen
        expr: max by (namespace, job, provider) (max_over_time(onceward_breaker_open[3m])) > 0
        for: 10m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Sends to {{ $labels.provider }} keep failing, and are held back."
          runbook: docs/runbooks.md#oncewardbreakeropen
      - alert: OncewardScopeBreakerOpen
        expr: |
          max by (namespace, job, provider) (max_over_time(onceward_scope_breakers_open[3m])) > 0
        for: 10m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Scopes whose sends to {{ $labels.provider }} keep failing: {{ $value }}."
          runbook: docs/runbooks.md#oncewardscopebreakeropen
      - alert: OncewardDeadLetters
        expr: |
          sum by (namespace, job, code) (
            increase(onceward_dead_letters_total[15m]) > 0
            or last_over_time(onceward_dead_letters_total[15m]) > 0
              unless last_over_time(onceward_dead_letters_total[15m]) == last_over_time(onceward_dead_letters_total[1d] offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: "Events were refused as {{ $labels.code }}."
          runbook: docs/runbooks.md#oncewarddeadletters
