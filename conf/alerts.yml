# Prometheus rules for agents and collectors. Scrape them in a job whose name begins with edge-agent.
groups:
  - name: edge-agent
    rules:
      - alert: EdgeAgentDown
        expr: up{job=~"edge-agent.*"} == 0
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} does not answer; see systemctl status edge-agent there"
      - alert: EdgeAgentHostsSilent
        expr: edge_agent_hosts{state="silent"} > 0
        for: 10m
        annotations:
          summary: "{{ $value }} agents are silent; run edge-agent status --hosts on {{ $labels.instance }}"
      - alert: EdgeAgentBacklog
        expr: >-
          edge_agent_store_up == 0
          or min_over_time(edge_agent_queued_events[10m]) > 100000
          or min_over_time(edge_agent_buffered_events[10m]) > 100000
        for: 5m
        annotations:
          summary: "{{ $labels.store }} is down or behind; run edge-agent status on {{ $labels.instance }}"
      - alert: EdgeAgentLoss
        expr: >-
          increase(edge_agent_lost_events_total[10m]) > 0
          or (edge_agent_lost_events_total > 0 unless edge_agent_lost_events_total offset 10m)
          or increase(edge_agent_file_gaps_total[10m]) > 0
          or (edge_agent_file_gaps_total > 0 unless edge_agent_file_gaps_total offset 10m)
        annotations:
          summary: "{{ $labels.instance }} has lost events; its log says which"
      - alert: EdgeAgentDeadLetters
        expr: edge_agent_dead_letters > 0
        for: 15m
        annotations:
          summary: "{{ $value }} events wait; run edge-agent spool dead-letters on {{ $labels.instance }}"
      - alert: EdgeAgentDisk
        expr: >-
          edge_agent_spool_bytes / edge_agent_spool_limit_bytes > 0.8
          or edge_agent_disk_free_bytes / edge_agent_disk_size_bytes < 0.1
        for: 5m
        annotations:
          summary: "The spool or the disk of {{ $labels.instance }} is nearly full, and sources will pause"
      - alert: EdgeAgentCertificateExpiry
        expr: edge_agent_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        annotations:
          summary: "A certificate ({{ $labels.whose }}) at {{ $labels.instance }} expires within three weeks"
