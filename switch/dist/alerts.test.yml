# For `promtool test rules`: each alert is silent while all is well, and fires once it is not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="usnet", instance="a"}'
        values: 1x9 0x20
    alert_rule_test:
      - {eval_time: 9m, alertname: UsnetUnreachable, exp_alerts: []}
      - eval_time: 25m
        alertname: UsnetUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, job: usnet}
            exp_annotations: {summary: "usnetd on a does not answer; see its log."}
  - interval: 1m
    input_series:
      - series: 'usnet_link_carrier{instance="a", link="usnet0"}'
        values: 1 0 1x7 0x20
    alert_rule_test:
      - {eval_time: 9m, alertname: UsnetLinkDown, exp_alerts: []}
      - eval_time: 25m
        alertname: UsnetLinkDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, link: usnet0}
            exp_annotations: {summary: "usnet0 on a is down; check the cable and the module."}
  - interval: 1m
    input_series:
      - series: 'usnet_uptime_seconds{instance="a"}'
        values: 0+60x8 5+60x9 5 65 5 65 5+60x9
    alert_rule_test:
      - {eval_time: 9m, alertname: UsnetRestarting, exp_alerts: []}
      - eval_time: 25m
        alertname: UsnetRestarting
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "usnetd on a keeps restarting; see its log."}
  - interval: 1m
    input_series:
      - series: 'usnet_drops_total{instance="a", reason="service_full"}'
        values: 0+1x9 10+6000x20
    alert_rule_test:
      - {eval_time: 9m, alertname: UsnetServiceNotReading, exp_alerts: []}
      - eval_time: 25m
        alertname: UsnetServiceNotReading
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: service_full}
            exp_annotations: {summary: "A service on a is stopped or too slow; `usnetd top` shows which."}
  - interval: 1m
    input_series:
      - series: 'usnet_program_events_total{instance="a", program="web", event="backlog_full"}'
        values: 0+1x9 10+6000x20
    alert_rule_test:
      - {eval_time: 9m, alertname: UsnetBacklogFull, exp_alerts: []}
      - eval_time: 25m
        alertname: UsnetBacklogFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, program: web, event: backlog_full}
            exp_annotations: {summary: "web on a accepts more slowly than clients come."}
  - interval: 1m
    input_series:
      - series: 'usnet_program_events_total{instance="a", program="web", event="out_of_memory"}'
        values: 0x9 1+1x20
    alert_rule_test:
      - {eval_time: 9m, alertname: UsnetShortOfMemory, exp_alerts: []}
      - eval_time: 25m
        alertname: UsnetShortOfMemory
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, program: web, event: out_of_memory}
            exp_annotations: {summary: "web on a drops segments at its memory limit; raise it."}
  - interval: 1m
    input_series:
      - series: 'usnet_shield_up{instance="a"}'
        values: 1x9 0x20
      - series: 'usnet_shield_failures_total{instance="b"}'
        values: 0 1x9 2+1x20
    alert_rule_test:
      - {eval_time: 9m, alertname: UsnetShieldFailing, exp_alerts: []}
      - eval_time: 25m
        alertname: UsnetShieldFailing
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The shield on a is down or keeps failing, which cuts off the kernel's TCP; see usnetd's log."}
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: "The shield on b is down or keeps failing, which cuts off the kernel's TCP; see usnetd's log."}
  - interval: 1m
    input_series:
      - series: 'usnet_link_carrier{instance="a", link="usnet0"}'
        values: 1x30
      - series: 'usnet_member_up{instance="a", link="usnet0", card="b"}'
        values: 1x9 0x20
    alert_rule_test:
      - {eval_time: 9m, alertname: UsnetBondDegraded, exp_alerts: []}
      - eval_time: 25m
        alertname: UsnetBondDegraded
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, link: usnet0, card: b}
            exp_annotations: {summary: "usnet0 on a has lost its card b; check the cable and the module."}
