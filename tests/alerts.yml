# Cases for deploy/alerts.yml: `promtool test rules tests/alerts.yml`.
rule_files: [../deploy/alerts.yml]
tests:
  - name: an outage, throttling, and a sound server
    interval: 1m
    input_series:
      - {series: 'shardkeep_read_only{job="shardkeep"}', values: 0x90}
      - {series: 'shardkeep_object_store_failures_total{instance="outage"}', values: 0x37 1+6x3}
      - {series: 'shardkeep_object_store_failures_total{instance="sound"}', values: 4x40}
      - {series: 'shardkeep_object_store_requests_total{instance="throttled"}', values: 0+100x40}
      - {series: 'shardkeep_object_store_retries_total{instance="throttled"}', values: 0+30x40}
      - {series: 'shardkeep_object_store_requests_total{instance="sound"}', values: 0+100x40}
      - {series: 'shardkeep_object_store_retries_total{instance="sound"}', values: 0+1x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="ShardkeepObjectStoreFailing", instance="outage"}', value: 1}
          - {labels: '{alertname="ShardkeepObjectStoreRetrying", instance="throttled"}', value: 1}

  - name: data servers that are gone, and ones that restart
    interval: 1m
    input_series:
      - {series: 'shardkeep_read_only{job="shardkeep"}', values: 0x90}
      - {series: 'shardkeep_data_servers{instance="gone"}', values: 3 3 0 0 0 0}
      - {series: 'shardkeep_data_servers{instance="restarting"}', values: 3 3 3 3 0 0}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ShardkeepNoDataServers", instance="gone"}', value: 1}

  - name: a disk that fills with checkpoints, and one that fills with a cache
    interval: 1m
    input_series:
      - {series: 'shardkeep_read_only{job="shardkeep"}', values: 0x90}
      - {series: 'shardkeep_free_bytes{instance="volume"}', values: 1000-1x90}
      - {series: 'shardkeep_object_store_requests_total{instance="volume"}', values: 0x90}
      - {series: 'shardkeep_free_bytes{instance="cache"}', values: 1000-1x90}
      - {series: 'shardkeep_object_store_requests_total{instance="cache"}', values: 5+1x90}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="ShardkeepDiskFillingUp", instance="volume"}', value: 1}

  - name: a catalog that vanishes while its data servers stay up
    interval: 1m
    input_series:
      - {series: 'shardkeep_read_only{job="shardkeep"}', values: 0 0 stale}
      - {series: 'up{job="shardkeep", instance="data"}', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="ShardkeepNoCatalog"}', value: 1}

  - name: servers near their limit on descriptors, past it a moment ago, and far from it
    interval: 1m
    input_series:
      - {series: 'shardkeep_read_only{job="shardkeep"}', values: 0x10}
      - {series: 'shardkeep_open_descriptors{instance="near"}', values: 730x10}
      - {series: 'shardkeep_descriptor_limit{instance="near"}', values: 1024x10}
      - {series: 'shardkeep_refused_connections_total{instance="past"}', values: 0x7 40x2}
      - {series: 'shardkeep_open_descriptors{instance="far"}', values: 300x10}
      - {series: 'shardkeep_descriptor_limit{instance="far"}', values: 1024x10}
      - {series: 'shardkeep_refused_connections_total{instance="far"}', values: 40x10}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="ShardkeepOutOfDescriptors", instance="near"}', value: 1}
          - {labels: '{alertname="ShardkeepOutOfDescriptors", instance="past"}', value: 1}
