# Prometheus rules for a scrape job named "shardkeep". docs/deploy.md lists them.
groups:
  - name: shardkeep
    rules:
      - alert: ShardkeepDown
        expr: up{job="shardkeep"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Saves fail when their timeout passes."
      # A pod that cannot be scheduled is no target, so it has no `up` to be 0.
      - alert: ShardkeepNoCatalog
        expr: absent(shardkeep_read_only{job="shardkeep"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No catalog is serving. Saves fail when their timeout passes."
      - alert: ShardkeepReadOnly
        expr: shardkeep_read_only == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stopped writing. `shardkeep status` says why."
      - alert: ShardkeepStorageUnreadable
        expr: shardkeep_scrape_error == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read its disk or its catalog."
      - alert: ShardkeepDamage
        expr: shardkeep_damaged_pieces + shardkeep_damaged_manifests > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} holds damaged data. `shardkeep verify` names it."
      - alert: ShardkeepDiskNearlyFull
        expr: shardkeep_free_bytes / shardkeep_capacity_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its disk free."
      # A cache grows too, but only to its cap.
      - alert: ShardkeepDiskFillingUp
        expr: >-
          predict_linear(shardkeep_free_bytes[6h], 24 * 3600) < 0
          unless shardkeep_object_store_requests_total > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "At this rate the disk of {{ $labels.instance }} is full within a day."
      # Connections get three quarters of the limit.
      - alert: ShardkeepOutOfDescriptors
        expr: >-
          shardkeep_open_descriptors / shardkeep_descriptor_limit > 0.7
          or increase(shardkeep_refused_connections_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses connections, or soon will. Raise its limit on open files."
      - alert: ShardkeepObjectStoreFailing
        expr: increase(shardkeep_object_store_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gave up on requests to the object store. Its log says why."
      - alert: ShardkeepObjectStoreRetrying
        expr: >-
          rate(shardkeep_object_store_retries_total[15m])
          / rate(shardkeep_object_store_requests_total[15m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} retries many of its requests to the object store."
      - alert: ShardkeepNoDataServers
        expr: shardkeep_data_servers == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No data server is registered with {{ $labels.instance }}. Saves and loads wait."
      - alert: ShardkeepSavesFailing
        expr: increase(shardkeep_saves_total{outcome="failed"}[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Saves keep failing on {{ $labels.instance }}. Its log gives each cause."
      # A run that has finished looks the same, so this is only for one that committed recently.
      - alert: ShardkeepRunStoppedSaving
        expr: shardkeep_run_seconds_since_commit > 2 * 3600 < 6 * 3600
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.run }} last committed {{ $value | humanizeDuration }} ago."
