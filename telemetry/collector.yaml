# An example for the OpenTelemetry Collector's contrib build. IT HAS NOT BEEN RUN.
#
# Pages send delta metrics. The collector adds them up into one series for each set of attributes, and Prometheus
# scrapes that. Put a proxy in front for TLS and rate limits, since any visitor can post here.

receivers:
  otlp:
    protocols:
      http:
        endpoint: 127.0.0.1:4318
        cors:
          allowed_origins: [https://app.example]

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 512
  # Devices' clocks differ, and the next step drops a point that is older than the last of its series.
  transform/arrival:
    metric_statements:
      - context: datapoint
        statements:
          - set(start_time, Now())
          - set(time, Now())
  deltatocumulative:
    max_stale: 1h
    max_streams: 100000

exporters:
  prometheus:
    endpoint: 127.0.0.1:8889
    metric_expiration: 1h
  # Replace this with the exporter for your trace store.
  debug:

service:
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, transform/arrival, deltatocumulative]
      exporters: [prometheus]
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [debug]
