# Alert rules for Prometheus. They expect the job that scrapes `usnetd run --metrics` to be called usnet.
groups:
  - name: usnet
    rules:
      - alert: UsnetUnreachable
        expr: up{job="usnet"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "usnetd on {{ $labels.instance }} does not answer; see its log."

      - alert: UsnetLinkDown
        expr: usnet_link_carrier == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.link }} on {{ $labels.instance }} is down; check the cable and the module."

      - alert: UsnetBondDegraded
        expr: usnet_member_up == 0 and ignoring(card) usnet_link_carrier == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.link }} on {{ $labels.instance }} has lost its card {{ $labels.card }}; check the cable and the module."

      - alert: UsnetShieldFailing
        expr: usnet_shield_up == 0 or increase(usnet_shield_failures_total[15m]) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The shield on {{ $labels.instance }} is down or keeps failing, which cuts off the kernel's TCP; see usnetd's log."

      - alert: UsnetRestarting
        expr: resets(usnet_uptime_seconds[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "usnetd on {{ $labels.instance }} keeps restarting; see its log."

      - alert: UsnetServiceNotReading
        expr: rate(usnet_drops_total{reason="service_full"}[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A service on {{ $labels.instance }} is stopped or too slow; `usnetd top` shows which."

      - alert: UsnetBacklogFull
        expr: rate(usnet_program_events_total{event="backlog_full"}[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.program }} on {{ $labels.instance }} accepts more slowly than clients come."

      - alert: UsnetShortOfMemory
        expr: rate(usnet_program_events_total{event="out_of_memory"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.program }} on {{ $labels.instance }} drops segments at its memory limit; raise it."
