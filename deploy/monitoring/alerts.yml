# Each store is one scrape job, whose name starts with "kvferry".
groups:
  - name: kvferry
    rules:
      - alert: KvferryNoLeader
        # A Prometheus that starts while every master is down has no target at all.
        expr: |
          count by (job) (up{job=~"kvferry.*"}) unless on (job) master_is_leader == 1
            or absent(up{job=~"kvferry.*"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No master leads, so every get and put fails.
          description: Start a master, or check the etcd or redis that elects one.

      - alert: KvferryNoMemory
        expr: master_total_capacity_bytes == 0 and master_is_leader == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No donor lends memory, so nothing can be stored.
          description: Start a node, or look in the nodes' logs for why they cannot join.

      - alert: KvferryCapacityLost
        # A dead node leaves service discovery, so it shows here and not as a target that is down.
        expr: |
          max by (job) (master_total_capacity_bytes)
            < 0.9 * max by (job) (max_over_time(master_total_capacity_bytes[30m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The store has lost over a tenth of its memory in half an hour.
          description: "`kvferry status` lists the donors that are left."

      - alert: KvferryTargetDown
        expr: up{job=~"kvferry.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} at {{ $labels.instance }} cannot be scraped."
          description: Check that it runs, and that Prometheus can reach its --metrics_host.

      - alert: KvferryPutsRefused
        expr: rate(master_put_start_alloc_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Puts find no room, since what the store holds is leased or pinned.
          description: Add memory, or shorten --default_kv_lease_ttl.

      - alert: KvferryTenantRefused
        expr: rate(mooncake_tenant_quota_reject_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Puts of the tenant {{ $labels.tenant_id }} are refused for its quota."
          description: Give it a quota, or raise the one that its leased and pinned objects fill.

      - alert: KvferryBlocksLost
        expr: |
          sum by (job) (rate(master_blocks_missed_total{cause="lost"}[5m])) > 0.05 * (
            sum by (job) (rate(master_blocks_served_total[5m]))
              + sum by (job) (rate(master_blocks_missed_total[5m])))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of all blocks are computed again because their donor or its disk is gone.
          description: Find out why nodes stop, or store more than one copy.

      - alert: KvferryNothingServed
        # A new store misses too, but only what it never had.
        expr: |
          sum by (job) (rate(master_blocks_served_total[5m]))
            < 0.01 * sum by (job) (rate(master_blocks_missed_total{cause!="never_stored"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests come back for blocks that were stored, and under 1% of those are served.
          description: "`kvferry status` gives the causes, and what more memory would buy."

      - alert: KvferryDiskFailing
        # One damaged object is over before this fires.
        expr: rate(master_disk_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Objects keep getting lost on their way to a disk or back.
          description: Look in the nodes' logs for a disk that is full, failing or too slow.

      - alert: KvferryTransfersFailing
        expr: |
          sum by (job, instance, transport) (rate(te_transfer_errors_total[5m]))
            > 0.01 * sum by (job, instance, transport) (rate(te_transfer_requests_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the {{ $labels.transport }} requests of {{ $labels.instance }} fail."
          description: Run `kvferry doctor PEER` on that host.

      - alert: KvferryRdmaPathsFailing
        # Paths that never worked are left out: between separate rails that is normal.
        expr: sum by (job, instance, nic) (increase(te_rdma_path_failures_total[10m])) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Live paths from {{ $labels.nic }} of {{ $labels.instance }} keep failing."
          description: Check that port's link and cable, and run `kvferry doctor PEER` on that host.

      - alert: KvferryRdmaDeviceLost
        # A reset that is over between two scrapes shows only in the counter.
        expr: te_rdma_devices_lost > 0 or increase(te_rdma_device_losses_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.nic }} of {{ $labels.instance }} is lost, or was in the last 10 minutes."
          description: Look in `dmesg` for the cause. The process opens the device again once it is back.
