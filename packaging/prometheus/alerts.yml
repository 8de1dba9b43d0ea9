# Alerts for `quench watch --metrics`. They expect its scrape job to be named quench.
groups:
  - name: quench
    rules:
      - alert: QuenchWatchDown
        expr: up{job="quench"} == 0
        for: 5m
        annotations: {summary: "No watch answers on {{ $labels.instance }}, so cancelled jobs run on there."}
      - alert: QuenchStopFailed
        expr: increase(quench_stops_total{outcome=~"survivors|gpu-held|unverified"}[15m]) > 0
        annotations: {summary: "A stop on {{ $labels.instance }} ended as {{ $labels.outcome }}; run quench doctor there."}
      - alert: QuenchLeftoverHoldsGPU
        expr: quench_gpu_leftover_bytes > 0
        for: 10m
        annotations: {summary: "An ended job of {{ $labels.user }} holds GPU {{ $labels.gpu }}; run quench free."}
      - alert: QuenchIdleHoldsGPU
        expr: quench_gpu_idle_bytes > 0
        for: 2h
        annotations: {summary: "An idle job of {{ $labels.user }} holds GPU {{ $labels.gpu }}."}
      - alert: QuenchRowLost
        expr: increase(quench_lost_total[15m]) > 0
        annotations: {summary: "A row is still live, though its processes on {{ $labels.instance }} have ended."}
      - alert: QuenchAuthorityFailing
        expr: increase(quench_pass_failures_total[2m]) > 0
        for: 5m
        annotations: {summary: "{{ $labels.authority }} does not answer, so its jobs are left alone."}
      - alert: QuenchPaused
        expr: quench_paused == 1
        annotations: {summary: "Too many jobs of {{ $labels.authority }} have ended at once, so none is being stopped."}
      - alert: QuenchDriverFailing
        expr: quench_gpu_driver_failing == 1
        for: 5m
        annotations: {summary: "The GPU driver on {{ $labels.instance }} does not answer."}
