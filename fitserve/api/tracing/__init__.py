"""OpenTelemetry traces. Only `spans.py` imports the SDK, and it is imported only when tracing is on."""
