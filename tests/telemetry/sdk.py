"""The real SDK, exporting to memory."""

from collections import Counter

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

TRACE_ID, CALLERS_SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE_ID}-{CALLERS_SPAN}-01"}


class Sdk:
    def __init__(self):
        self._spans, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracing = TracerProvider(shutdown_on_exit=False)
        self.tracing.add_span_processor(SimpleSpanProcessor(self._spans))
        self.metering = MeterProvider([self._reader], shutdown_on_exit=False)

    def spans(self, kind=None):
        return [span for span in self._spans.get_finished_spans() if kind in (None, span.kind.name)]

    def points(self):
        found, data = {}, self._reader.get_metrics_data()
        for scope in data.resource_metrics[0].scope_metrics if data else ():
            for metric in scope.metrics:
                found.setdefault(metric.name, []).extend(metric.data.data_points)
        return found

    def counts(self, metric="http.server.request.duration", by="http.response.status_code"):
        counts = Counter()
        for point in self.points().get(metric, ()):
            counts[point.attributes.get(by)] += point.count
        return counts
