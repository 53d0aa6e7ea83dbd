# Written by `make monitoring` from k8s/monitoring/alerts.py. Edit that file, not this one.
groups:
- name: ddp-sentinel
  interval: 30s
  rules:
  - alert: DdpSentinelHalted
    expr: |-
      group by (cluster, namespace, job, textfile, rank, host, pod) (
      sum by (cluster, namespace, job, textfile, instance, rank) (max_over_time(ddp_sentinel_halt_blamed[15m]) == 1)
      * on (cluster, namespace, job, textfile, instance, rank) group_right ()
      group by (cluster, namespace, job, textfile, instance, rank, host, pod) (last_over_time(ddp_sentinel_rank_info[15m]))
      )
      or on (cluster, namespace, job, textfile)
      group by (cluster, namespace, job, textfile) (
      max_over_time(ddp_sentinel_halted[10m] offset 1m) == 1
      )
    for: 0s
    labels:
      severity: critical
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} halted: {{ if .Labels.rank }}rank {{ .Labels.rank }} on {{ .Labels.host }} is to blame{{ else }}no rank is named{{ end }}'
      description: The sentinel stopped this job. Its newest incident gives the step, the samples, the line and the verdict. After exit 78 there is no incident, and the job's output gives the reason.
      runbook_url: docs/alerts.md#ddpsentinelhalted
  - alert: DdpSentinelNonFiniteStep
    expr: |-
      (group by (cluster, namespace, job, textfile, rank, host, pod) (
      sum by (cluster, namespace, job, textfile, instance, rank) (((last_over_time(ddp_sentinel_blamed_total{kind=~"non_finite|overflow"}[15m]) unless last_over_time(ddp_sentinel_blamed_total{kind=~"non_finite|overflow"}[1h] offset 15m) unless resets(ddp_sentinel_blamed_total{kind=~"non_finite|overflow"}[15m]) > 0) or increase(ddp_sentinel_blamed_total{kind=~"non_finite|overflow"}[15m])) > 0)
      * on (cluster, namespace, job, textfile, instance, rank) group_right ()
      group by (cluster, namespace, job, textfile, instance, rank, host, pod) (last_over_time(ddp_sentinel_rank_info[15m]))
      )
      or on (cluster, namespace, job, textfile)
      group by (cluster, namespace, job, textfile) (
      ((last_over_time(ddp_sentinel_incidents_total{kind=~"non_finite|overflow"}[10m]) unless last_over_time(ddp_sentinel_incidents_total{kind=~"non_finite|overflow"}[1h] offset 10m) unless resets(ddp_sentinel_incidents_total{kind=~"non_finite|overflow"}[10m]) > 0) or increase(ddp_sentinel_incidents_total{kind=~"non_finite|overflow"}[10m])) > 0
      ))
      unless on (cluster, namespace, job, textfile) (
      ((last_over_time(ddp_sentinel_dropped_steps_total[15m]) unless last_over_time(ddp_sentinel_dropped_steps_total[1h] offset 15m) unless resets(ddp_sentinel_dropped_steps_total[15m]) > 0) or increase(ddp_sentinel_dropped_steps_total[15m])) > 0
      unless on (cluster, namespace, job, textfile) ((last_over_time(ddp_sentinel_skipped_steps_total[15m]) unless last_over_time(ddp_sentinel_skipped_steps_total[1h] offset 15m) unless resets(ddp_sentinel_skipped_steps_total[15m]) > 0) or increase(ddp_sentinel_skipped_steps_total[15m])) - ((last_over_time(ddp_sentinel_scaler_backoffs_total[15m]) unless last_over_time(ddp_sentinel_scaler_backoffs_total[1h] offset 15m) unless resets(ddp_sentinel_scaler_backoffs_total[15m]) > 0) or increase(ddp_sentinel_scaler_backoffs_total[15m])) > 0.5
      unless on (cluster, namespace, job, textfile) ((last_over_time(ddp_sentinel_non_finite_evaluations_total[15m]) unless last_over_time(ddp_sentinel_non_finite_evaluations_total[1h] offset 15m) unless resets(ddp_sentinel_non_finite_evaluations_total[15m]) > 0) or increase(ddp_sentinel_non_finite_evaluations_total[15m])) > 0
      unless on (cluster, namespace, job, textfile) max_over_time(ddp_sentinel_halted[15m]) == 1
      )
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} had a non-finite step: {{ if .Labels.rank }}rank {{ .Labels.rank }} on {{ .Labels.host }} is to blame{{ else }}no rank is named{{ end }}'
      description: A loss, gradient or weight was NaN or infinite, or a gradient norm overflowed, in the last 15 minutes.
      runbook_url: docs/alerts.md#ddpsentinelnonfinitestep
  - alert: DdpSentinelUnprotected
    expr: |-
      group by (cluster, namespace, job, textfile) (
      ((last_over_time(ddp_sentinel_unprotected_total[15m]) unless last_over_time(ddp_sentinel_unprotected_total[1h] offset 15m) unless resets(ddp_sentinel_unprotected_total[15m]) > 0) or increase(ddp_sentinel_unprotected_total[15m])) > 0
      )
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} is not fully protected'
      description: 'In the last 15 minutes a NaN could have reached the weights unseen. The job''s output gives the reason, after ''warning: not protected''.'
      runbook_url: docs/alerts.md#ddpsentinelunprotected
  - alert: DdpSentinelNothingWatched
    expr: |-
      group by (cluster, namespace, job, textfile) (
      (ddp_sentinel_watched == 0 and on (cluster, namespace, job, textfile, instance) ddp_sentinel_unprotected_total > 0
      or count_over_time((ddp_sentinel_watched == 0)[1h:1m]) >= 60)
      and on (cluster, namespace, job, textfile, instance) changes(ddp_sentinel_host_available_memory_bytes[3m]) > 0
      unless on (cluster, namespace, job, textfile) ddp_sentinel_watched == 1
      )
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} runs with nothing watched'
      description: No backward pass has reached a watched model, although the job has updated weights or has been up for an hour. A NaN would go unseen.
      runbook_url: docs/alerts.md#ddpsentinelnothingwatched
  - alert: DdpSentinelSkippingOften
    expr: |-
      group by (cluster, namespace, job, textfile) (
      (increase(ddp_sentinel_skipped_steps_total[10m]) >= 3)
      / increase(ddp_sentinel_steps_total[10m]) > 0.05
      )
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} skips over 5% of its steps'
      description: The sentinel or GradScaler has been leaving out more than one update in twenty for 15 minutes.
      runbook_url: docs/alerts.md#ddpsentinelskippingoften
  - alert: DdpSentinelDroppingOften
    expr: |-
      group by (cluster, namespace, job, textfile) (
      (increase(ddp_sentinel_dropped_micro_batches_total[10m]) >= 3)
      / increase(ddp_sentinel_steps_total[10m]) > 0.25
      )
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} drops many micro-batches'
      description: For 15 minutes a rank has been losing more than one micro-batch in four steps. The job halts if it drops 90% of one rank's micro-batches, or 45% of all.
      runbook_url: docs/alerts.md#ddpsentineldroppingoften
  - alert: DdpSentinelRolledBack
    expr: |-
      group by (cluster, namespace, job, textfile) (
      ((last_over_time(ddp_sentinel_rollbacks_total[30m]) unless last_over_time(ddp_sentinel_rollbacks_total[1h] offset 30m) unless resets(ddp_sentinel_rollbacks_total[30m]) > 0) or increase(ddp_sentinel_rollbacks_total[30m])) > 0
      )
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} was rolled back'
      description: In the last 30 minutes the weights and the optimizer's state went back to a good copy, and the job went on. The cause may still be there. The job's output gives it, after 'rolled back to step'.
      runbook_url: docs/alerts.md#ddpsentinelrolledback
  - alert: DdpSentinelNoRollbackCopy
    expr: |-
      group by (cluster, namespace, job, textfile) (
      (ddp_sentinel_rollback_copy_bytes == 0)
      and on (cluster, namespace, job, textfile, instance, rank) changes(ddp_sentinel_steps_total[15m]) > 0
      )
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} has no copy to roll back to'
      description: rollback_every is set, but the job has kept no good copy for 15 minutes. Bad weights would halt it.
      runbook_url: docs/alerts.md#ddpsentinelnorollbackcopy
  - alert: DdpSentinelWeightsNotUpdating
    expr: |-
      group by (cluster, namespace, job, textfile) (
      (ddp_sentinel_steps_since_update >= 20)
      and on (cluster, namespace, job, textfile, instance, rank) changes(ddp_sentinel_steps_total[15m]) > 0
      )
    for: 0s
    labels:
      severity: critical
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} has not updated its weights for 20 steps'
      description: The job is running, but every one of its latest steps was skipped. It learns nothing.
      runbook_url: docs/alerts.md#ddpsentinelweightsnotupdating
  - alert: DdpSentinelLossScaleCollapsing
    expr: |-
      group by (cluster, namespace, job, textfile) (
      (min_over_time(ddp_sentinel_loss_scale[5m]) < 1)
      and on (cluster, namespace, job, textfile, instance, rank) changes(ddp_sentinel_steps_total[15m]) > 0
      )
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} has a loss scale under 1'
      description: Gradients overflow even unscaled, so GradScaler keeps backing off. The job halts when it reaches min_scale.
      runbook_url: docs/alerts.md#ddpsentinellossscalecollapsing
  - alert: DdpSentinelDiverging
    expr: |-
      group by (cluster, namespace, job, textfile) (
      avg by (cluster, namespace, job, textfile) (
      (ddp_sentinel_diverging)
      and on (cluster, namespace, job, textfile, instance, rank) changes(ddp_sentinel_steps_total[15m]) > 0
      ) > 0.5
      )
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} is diverging'
      description: The loss, the gradients or the weights have run away and have not come back. The job's output gives the last good step, after 'the run is diverging'.
      runbook_url: docs/alerts.md#ddpsentineldiverging
  - alert: DdpSentinelSpikingOften
    expr: |-
      group by (cluster, namespace, job, textfile) (
      (increase(ddp_sentinel_spikes_total[1h]) >= 5)
      / increase(ddp_sentinel_steps_total[1h]) > 0.01
      )
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} spikes in over 1% of its steps'
      description: In the last hour the loss or the gradient norm stood far over its mean at least 5 times, and in more than one step in a hundred.
      runbook_url: docs/alerts.md#ddpsentinelspikingoften
  - alert: DdpSentinelDrifting
    expr: |-
      group by (cluster, namespace, job, textfile) (
      (ddp_sentinel_drifting == 1)
      and on (cluster, namespace, job, textfile, instance, rank) changes(ddp_sentinel_steps_total[15m]) > 0
      unless on (cluster, namespace, job, textfile) max_over_time(ddp_sentinel_halted[15m]) == 1
      )
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} trains replicas that differ'
      description: The ranks no longer hold the same weights, and the job is going on. Its drift incident names the odd ranks, the parameters and the cause.
      runbook_url: docs/alerts.md#ddpsentineldrifting
  - alert: DdpSentinelStalled
    expr: |-
      group by (cluster, namespace, job, textfile) (
      (ddp_sentinel_stalled == 1)
      and on (cluster, namespace, job, textfile, instance, rank) changes(ddp_sentinel_steps_total[15m]) > 0
      )
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} has weights that do not learn'
      description: 'Gradients vanish in fp16, or 16-bit weights round their updates away. The job''s output names the parameters and the cure: search it for ''underflow in fp16'' or ''did not move''.'
      runbook_url: docs/alerts.md#ddpsentinelstalled
  - alert: DdpSentinelHeadroomLow
    expr: |-
      group by (cluster, namespace, job, textfile, rank, host, pod) (
      sum by (cluster, namespace, job, textfile, instance, rank) ((ddp_sentinel_overflow_headroom_bits < 3 unless ddp_sentinel_loss_scale > 1)
      and on (cluster, namespace, job, textfile, instance, rank) changes(ddp_sentinel_steps_total[15m]) > 0)
      * on (cluster, namespace, job, textfile, instance, rank) group_right ()
      group by (cluster, namespace, job, textfile, instance, rank, host, pod) (last_over_time(ddp_sentinel_rank_info[5m]))
      )
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }}: rank {{ .Labels.rank }} on {{ .Labels.host }} is under 3 bits from overflow'
      description: Values 8 times larger than this rank's largest would be infinite, and no loss scale is left to back off.
      runbook_url: docs/alerts.md#ddpsentinelheadroomlow
  - alert: DdpSentinelRankBlamedRepeatedly
    expr: |-
      group by (cluster, namespace, job, textfile, rank) (
      ((sum by (cluster, namespace, job, textfile, rank) (((last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[6h]) unless last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[1h] offset 6h) unless resets(ddp_sentinel_blamed_total{kind!="drift"}[6h]) > 0) or increase(ddp_sentinel_blamed_total{kind!="drift"}[6h])))) >= 20
      or (sum by (cluster, namespace, job, textfile, rank) (((last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[6h]) unless last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[1h] offset 6h) unless resets(ddp_sentinel_blamed_total{kind!="drift"}[6h]) > 0) or increase(ddp_sentinel_blamed_total{kind!="drift"}[6h])))) >= 3
      unless on (cluster, namespace, job, textfile) ((last_over_time(ddp_sentinel_dropped_steps_total[6h]) unless last_over_time(ddp_sentinel_dropped_steps_total[1h] offset 6h) unless resets(ddp_sentinel_dropped_steps_total[6h]) > 0) or increase(ddp_sentinel_dropped_steps_total[6h])) > 0)
      / on (cluster, namespace, job, textfile) group_left () sum by (cluster, namespace, job, textfile) (((last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[6h]) unless last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[1h] offset 6h) unless resets(ddp_sentinel_blamed_total{kind!="drift"}[6h]) > 0) or increase(ddp_sentinel_blamed_total{kind!="drift"}[6h]))) >= 0.75
      and on (cluster, namespace, job, textfile) count by (cluster, namespace, job, textfile) (group by (cluster, namespace, job, textfile, rank) (last_over_time(ddp_sentinel_rank_info[6h]))) > 1
      )
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }}: rank {{ .Labels.rank }} is blamed again and again'
      description: In 6 hours this rank was blamed at least 3 times, and got at least three quarters of the job's blame.
      runbook_url: docs/alerts.md#ddpsentinelrankblamedrepeatedly
  - alert: DdpSentinelHostBlamedRepeatedly
    expr: |-
      group by (cluster, host) (
      ((sum by (cluster, namespace, job, textfile, host) (
      sum by (cluster, namespace, job, textfile, instance, rank) (((last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[6h]) unless last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[1h] offset 6h) unless resets(ddp_sentinel_blamed_total{kind!="drift"}[6h]) > 0) or increase(ddp_sentinel_blamed_total{kind!="drift"}[6h])))
      * on (cluster, namespace, job, textfile, instance, rank) group_right ()
      group by (cluster, namespace, job, textfile, instance, rank, host, pod) (last_over_time(ddp_sentinel_rank_info[6h]))
      )) >= 20
      or (sum by (cluster, namespace, job, textfile, host) (
      sum by (cluster, namespace, job, textfile, instance, rank) (((last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[6h]) unless last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[1h] offset 6h) unless resets(ddp_sentinel_blamed_total{kind!="drift"}[6h]) > 0) or increase(ddp_sentinel_blamed_total{kind!="drift"}[6h])))
      * on (cluster, namespace, job, textfile, instance, rank) group_right ()
      group by (cluster, namespace, job, textfile, instance, rank, host, pod) (last_over_time(ddp_sentinel_rank_info[6h]))
      )) >= 3
      unless on (cluster, namespace, job, textfile) ((last_over_time(ddp_sentinel_dropped_steps_total[6h]) unless last_over_time(ddp_sentinel_dropped_steps_total[1h] offset 6h) unless resets(ddp_sentinel_dropped_steps_total[6h]) > 0) or increase(ddp_sentinel_dropped_steps_total[6h])) > 0)
      / on (cluster, namespace, job, textfile) group_left () sum by (cluster, namespace, job, textfile) (((last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[6h]) unless last_over_time(ddp_sentinel_blamed_total{kind!="drift"}[1h] offset 6h) unless resets(ddp_sentinel_blamed_total{kind!="drift"}[6h]) > 0) or increase(ddp_sentinel_blamed_total{kind!="drift"}[6h]))) >= 0.75
      and on (cluster, namespace, job, textfile) count by (cluster, namespace, job, textfile) (group by (cluster, namespace, job, textfile, host) (last_over_time(ddp_sentinel_rank_info[6h]))) > 1
      or
      sum by (cluster, host) (
      sum by (cluster, namespace, job, textfile, instance) (((last_over_time(ddp_sentinel_verdicts_total{verdict=~"unreproducible|device"}[24h]) unless last_over_time(ddp_sentinel_verdicts_total{verdict=~"unreproducible|device"}[1h] offset 24h) unless resets(ddp_sentinel_verdicts_total{verdict=~"unreproducible|device"}[24h]) > 0) or increase(ddp_sentinel_verdicts_total{verdict=~"unreproducible|device"}[24h])))
      * on (cluster, namespace, job, textfile, instance) group_right () group by (cluster, namespace, job, textfile, instance, host) (last_over_time(ddp_sentinel_rank_info[24h]))
      ) >= 2
      )
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: Host {{ .Labels.host }} is blamed again and again
      description: It got at least 3 blames and three quarters of one job's blame in 6 hours, or 2 verdicts of unreproducible or device in a day, in any jobs.
      runbook_url: docs/alerts.md#ddpsentinelhostblamedrepeatedly
  - alert: DdpSentinelRankSilent
    expr: |-
      group by (cluster, namespace, job, textfile) (
      (ddp_sentinel_heartbeat_timestamp_seconds > 0) < time() - 300
      unless on (cluster, namespace, job, textfile, instance) ddp_sentinel_halted == 1
      and on (cluster, namespace, job, textfile, instance) changes(ddp_sentinel_host_available_memory_bytes[3m]) > 0
      )
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }} has ranks that have been silent for 5 minutes'
      description: Their launcher is up, but they have finished no forward pass and no step. A rank that waits for a hung one is silent too, so compare the stacks of all ranks.
      runbook_url: docs/alerts.md#ddpsentinelranksilent
