"""The same three requests in each format: answers in 12 ms and 250 ms (a 404), and a timeout."""

import json

REQUESTS = [("/items/1", 200, 12), ("/items/22?x=1", 404, 250), ("/items/333", 504, 1500)]
ISO = "2026-03-01T10:00:00.250Z"
START = 1_772_359_200


def lines(template, head=""):
    return head + "".join(
        template.format(path=path, status=status, ms=ms, s=f"{ms / 1000:.3f}", ns=ms * 10**6) + "\n"
        for path, status, ms in REQUESTS
    )


def json_lines(record):
    return "".join(json.dumps(record(*request)) + "\n" for request in REQUESTS)


def otlp_span(path, status, ms, kind=2):
    attributes = {"http.request.method": "GET", "url.path": path}
    return {
        "name": "GET",
        "kind": kind,
        "startTimeUnixNano": str(START * 10**9 + 1),
        "endTimeUnixNano": str(START * 10**9 + 1 + ms * 10**6),
        "attributes": [
            *({"key": key, "value": {"stringValue": value}} for key, value in attributes.items()),
            {"key": "http.response.status_code", "value": {"intValue": str(status)}},
        ],
    }


def jaeger_span(path, status, ms, kind="server"):
    tags = {"span.kind": kind, "http.method": "GET", "http.url": path, "http.status_code": status}
    return {
        "operationName": "HTTP GET",
        "startTime": START * 10**6,
        "duration": ms * 1000,
        "tags": [{"key": key, "type": "string", "value": value} for key, value in tags.items()],
    }


def k6_point(path, status, ms, metric="http_req_duration"):
    tags = {"method": "GET", "status": str(status), "url": f"http://shop{path}"}
    return {"metric": metric, "type": "Point", "data": {"time": ISO, "value": ms, "tags": tags}}


def har_entry(path, status, ms):
    request = {"method": "GET", "url": f"https://shop{path}"}
    return {"startedDateTime": ISO, "time": ms, "request": request, "response": {"status": status}}


COMBINED = (
    '2001:db8::1 - - [01/Mar/2026:10:00:00 +0100] "GET {path} HTTP/1.1" {status} 90 "-" "a \\"b\\""'
)
ENVOY = f'[{ISO}] "GET {{path}} HTTP/1.1" {{status}} - '
ENVOY_END = '0 90 {ms} - "-" "curl" "id" "shop" "10.0.0.2:80"'
ALB = (
    f"https {ISO} app/lb/1 10.0.0.1:5 10.0.0.2:80 TIMES {{status}} - 1 2 "
    '"GET https://shop:443{path} HTTP/1.1" "curl" - - arn "Root=1" "-" "-" 0 '
    '2026-03-01T09:59:30.250Z "forward" "-" "-"'
)
HAPROXY = (
    "Mar  1 10:00:00 lb haproxy[7]: 10.0.0.1:5 [01/Mar/2026:10:00:00.250] web~ shop/a "
    '0/0/1/5/{ms} {status} 90 - - ---- 1/1/0/0/0 0/0 {{shop|}} "GET {path} HTTP/1.1"'
)
JMETER = "timeStamp,elapsed,label,responseCode,responseMessage,success,URL,Latency\n"
JMETER_ROW = '1772359200000,{ms},item,{status},"so, so",true,http://shop{path},1'
TEMPO_SPANS = [otlp_span(*request, kind="SPAN_KIND_SERVER") for request in REQUESTS]

SAMPLES = {
    "JMeter": lines(JMETER_ROW, JMETER),
    "JMeter, tabs": lines("1\t{ms}\titem\t{status}", "timeStamp\telapsed\tlabel\tresponseCode\n"),
    "JMeter, no header": lines("1772359200000,{ms},item,{status},OK,Users 1-1,text,true,90,1"),
    "k6": '{"type":"Metric","data":{"name":"http_req_duration","contains":"time"},'
    '"metric":"http_req_duration"}\n'
    + json_lines(k6_point)
    + json_lines(lambda *request: k6_point(*request, metric="http_req_waiting")),
    "k6, CSV": lines(
        "http_reqs,1,1,GET,{status},http://shop{path}\n"
        "http_req_duration,1,{ms},GET,{status},http://shop{path}",
        "metric_name,timestamp,metric_value,method,status,url\n",
    ),
    "vegeta": lines("1772359200000000000,{status},{ns},0,90,,Ym9keQ==,,0,GET,http://shop{path},"),
    "vegeta, JSON": json_lines(
        lambda path, status, ms: {
            "code": status,
            "timestamp": ISO,
            "latency": ms * 10**6,
            "bytes_out": 0,
            "bytes_in": 90,
            "url": f"http://shop{path}",
        }
    ),
    "hey": lines("{s},0.001,{status},0.5", "response-time,DNS+dialup,status-code,offset\n"),
    "HAR": json.dumps({"log": {"entries": [har_entry(*each) for each in REQUESTS]}}, indent=2),
    "nginx": lines(COMBINED + " {s}"),
    "nginx, after X-Forwarded-For": lines(COMBINED + ' "10.0.0.9, 10.0.0.8" {s}'),
    "nginx, named": lines(COMBINED + ' uct="0.001" rt={s} urt="0.002"'),
    "nginx, ingress": lines(
        COMBINED + " 80 {s} [shop-80] [] a:80, b:80 0, 9 0.001, 0.002 502, 200 f"
    ),
    "Envoy": lines(ENVOY + ENVOY_END),
    "Envoy, Istio": lines(f"{ISO} " + ENVOY + 'via_upstream - "TLS 1 2 3 4 " ' + ENVOY_END + " x"),
    "Envoy, JSON": "info\tEnvoy proxy is ready\n"
    + json_lines(
        lambda path, status, ms: {
            "path": path,
            "response_code": status,
            "response_flags": "-",
            "duration": ms,
            "upstream_service_time": "1",
        }
    ),
    "AWS ALB": lines(ALB.replace("TIMES", "0.000 {s} 0.000")),
    "HAProxy": lines(HAPROXY),
    "OTLP": '{"resourceMetrics":[]}\n'
    + json_lines(
        lambda *request: {
            "resourceSpans": [
                {"scopeSpans": [{"spans": [otlp_span(*request), otlp_span(*request, kind=3)]}]}
            ]
        }
    ),
    "OTLP, Tempo": json.dumps({"batches": [{"scopeSpans": [{"spans": TEMPO_SPANS}]}]}),
    "OTLP, Tempo v2": json.dumps(
        {"trace": {"resourceSpans": [{"scopeSpans": [{"spans": TEMPO_SPANS}]}]}}
    ),
    "OTLP, old": json.dumps(
        {"batches": [{"instrumentationLibrarySpans": [{"spans": TEMPO_SPANS}]}]}
    ),
    "Jaeger": json.dumps(
        {"data": [{"spans": [jaeger_span(*r), jaeger_span(*r, kind="client")]} for r in REQUESTS]}
    ),
    "Jaeger, clients only": json.dumps({"spans": [jaeger_span(*r, "client") for r in REQUESTS]}),
    "CSV or JSON records": lines("{path},{status},{ms},5000", "url,status,latency_ms,timeout_ms\n"),
    "CSV or JSON records, from a spreadsheet": lines(
        '"{path}";{status};{ms},0;', "Latency report;;;\n;;;\nURL;Status Code;Response time (ms);\n"
    )
    + "Total;;1762;\n;;;\n",
    "CSV or JSON records, units in cells": lines("{status}, {s} s", "status, duration\n"),
    "CSV or JSON records, JSON Lines": json_lines(
        lambda path, status, ms: {"res": {"statusCode": status, "durationMicros": ms * 1000}}
    ),
    "CSV or JSON records, JSON array": json.dumps(
        [{"status": status, "elapsed_s": ms / 1000} for _, status, ms in REQUESTS], indent=1
    ),
}
