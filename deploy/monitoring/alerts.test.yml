# promtool test rules alerts.test.yml
rule_files:
  - alerts.yml

tests:
  - name: a healthy store with a standby raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="kvferry", instance="leader"}', values: 1x20}
      - {series: 'up{job="kvferry", instance="standby"}', values: 1x20}
      - {series: 'master_is_leader{job="kvferry", instance="leader"}', values: 1x20}
      - {series: 'master_is_leader{job="kvferry", instance="standby"}', values: 0x20}
      - {series: 'master_total_capacity_bytes{job="kvferry", instance="leader"}', values: 100x20}
      - {series: 'master_total_capacity_bytes{job="kvferry", instance="standby"}', values: 0x20}
      - {series: 'master_put_start_alloc_failures_total{job="kvferry"}', values: 7x20}
      - {series: 'mooncake_tenant_quota_reject_total{job="kvferry"}', values: 7x20}
      - {series: 'master_blocks_served_total{job="kvferry"}', values: 0+100x20}
      - {series: 'master_blocks_missed_total{job="kvferry", cause="never_stored"}', values: 0+20000x20}
      - {series: 'master_blocks_missed_total{job="kvferry", cause="lost"}', values: 0+100x20}
      - {series: 'master_disk_failures_total{job="kvferry"}', values: 0x10 1x10}
      - {series: 'te_transfer_requests_total{job="kvferry"}', values: 0+1000x20}
      - {series: 'te_transfer_errors_total{job="kvferry"}', values: 0+1x20}
      - {series: 'te_rdma_path_failures_total{job="kvferry"}', values: 0x10 1x10}
      - {series: 'te_rdma_device_losses_total{job="kvferry"}', values: 0x5 1x15}
      - {series: 'te_rdma_devices_lost{job="kvferry"}', values: 0x5 1 0x14}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: a sick store raises each alert
    interval: 1m
    input_series:
      - {series: 'up{job="kvferry", instance="leader"}', values: 1x20}
      - {series: 'up{job="kvferry", instance="client"}', values: 0x20}
      - {series: 'master_is_leader{job="kvferry", instance="leader"}', values: 1x20}
      - {series: 'master_total_capacity_bytes{job="kvferry", instance="leader"}', values: 100x5 0x15}
      - {series: 'master_put_start_alloc_failures_total{job="kvferry"}', values: 0+1x20}
      - {series: 'mooncake_tenant_quota_reject_total{job="kvferry"}', values: 0+1x20}
      - {series: 'master_blocks_served_total{job="kvferry"}', values: 50x20}
      - {series: 'master_blocks_missed_total{job="kvferry", cause="never_stored"}', values: 0+900x20}
      - {series: 'master_blocks_missed_total{job="kvferry", cause="lost"}', values: 0+100x20}
      - {series: 'master_disk_failures_total{job="kvferry"}', values: 0+1x20}
      - {series: 'te_transfer_requests_total{job="kvferry"}', values: 0+1000x20}
      - {series: 'te_transfer_errors_total{job="kvferry"}', values: 0+20x20}
      - {series: 'te_rdma_path_failures_total{job="kvferry"}', values: 0+1x20}
      - {series: 'te_rdma_device_losses_total{job="kvferry", nic="reset"}', values: 0x15 1x5}
      - {series: 'te_rdma_devices_lost{job="kvferry", nic="gone"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryNoMemory"}', value: 1}
          - {labels: '{alertname="KvferryCapacityLost"}', value: 1}
          - {labels: '{alertname="KvferryTargetDown"}', value: 1}
          - {labels: '{alertname="KvferryPutsRefused"}', value: 1}
          - {labels: '{alertname="KvferryTenantRefused"}', value: 1}
          - {labels: '{alertname="KvferryBlocksLost"}', value: 1}
          - {labels: '{alertname="KvferryNothingServed"}', value: 1}
          - {labels: '{alertname="KvferryDiskFailing"}', value: 1}
          - {labels: '{alertname="KvferryTransfersFailing"}', value: 1}
          - {labels: '{alertname="KvferryRdmaPathsFailing"}', value: 1}
          - {labels: '{alertname="KvferryRdmaDeviceLost"}', value: 2}

  - name: no target at all, and then only a standby, is no leader
    interval: 1m
    input_series:
      - {series: 'up{job="kvferry"}', values: _x5 1x5}
      - {series: 'master_is_leader{job="kvferry"}', values: _x5 0x5}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{alertname="KvferryNoLeader"}', value: 1}]
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="KvferryNoLeader", job="kvferry"}', value: 1}]
