# Prometheus rules for a scrape job named "shardkeep". docs/operations.md says what to do about each.
groups:
  - name: shardkeep
    rules:
      - alert: ShardkeepDown
        expr: up{job="shardkeep"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Saves fail when their timeout passes."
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
      - alert: ShardkeepDiskFillingUp
        expr: predict_linear(shardkeep_free_bytes[6h], 24 * 3600) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "At this rate the disk of {{ $labels.instance }} is full within a day."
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
