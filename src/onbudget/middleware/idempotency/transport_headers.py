"""The headers and cookies that may change between two tries of a request, and name no caller.

If a name is missing here, a repeat gets 422. A wrong name could give one caller another's response.
So do not add any header that an app might use to identify its callers or tenants.
"""

import re

from onbudget.deadlines.headers import INBOUND_DEADLINES
from onbudget.http.semantics import KEY_NAME

_NAMES_BY_SOURCE = {
    "the connection": """
        accept-encoding alt-used cache-control connection date early-data expect http2-settings
        keep-alive max-forwards pragma priority proxy-connection te trailer transfer-encoding
        upgrade via cdn-loop""",
    "the body, which is compared itself": """
        content-length content-digest content-md5 digest repr-digest x-amz-content-sha256
        x-ms-content-sha256""",
    "clients and SDKs": """
        user-agent postman-token sec-fetch-user amz-sdk-invocation-id amz-sdk-request amz-sdk-retry
        x-amz-date x-amz-user-agent x-goog-api-client x-ms-date x-ms-useragent retry-attempt
        x-retry-attempt x-attempt x-attempt-count grpc-previous-rpc-attempts x-request-timeout
        request-timeout x-server-timeout x-stripe-client-telemetry x-stripe-client-user-agent""",
    "queues and webhooks": """
        upstash-retried x-slack-retry-num x-slack-retry-reason x-cloudtasks-taskretrycount
        x-cloudtasks-taskexecutioncount x-cloudtasks-tasketa x-cloudtasks-taskpreviousresponse
        x-cloudtasks-taskretryreason x-aws-sqsd-receive-count aeg-delivery-count""",
    "tracing": """
        traceparent tracestate b3 grpc-trace-bin request-id correlation-id x-requestid
        x-correlationid x-span-id x-ot-span-context sentry-trace newrelic x-newrelic-id
        x-newrelic-transaction elastic-apm-traceparent x-dynatrace sw8 sw8-x x-honeycomb-trace""",
    "any proxy": """
        x-forwarded-for x-forwarded-port x-forwarded-proto x-forwarded-protocol x-forwarded-scheme
        x-forwarded-server x-forwarded-ssl x-forwarded-tlsversion x-original-forwarded-for x-scheme
        x-real-ip x-real-port client-ip x-client-ip x-client-port x-cluster-client-ip true-client-ip
        x-request-start x-queue-start x-unique-id x-varnish x-ssl-session-id ssl-session-id""",
    "Envoy, Istio and Linkerd": """
        x-envoy-attempt-count x-envoy-decorator-operation x-envoy-downstream-service-node
        x-envoy-external-address x-envoy-force-trace x-envoy-hedge-on-per-try-timeout
        x-envoy-internal x-envoy-is-timeout-retry x-envoy-max-retries x-envoy-peer-metadata
        x-envoy-peer-metadata-id x-envoy-retry-on x-envoy-retry-grpc-on l5d-ctx-deadline
        l5d-ctx-trace l5d-remote-ip l5d-reqid""",
    "AWS": """
        x-amz-cf-id x-amzn-requestid x-amzn-lambda-context x-amzn-tls-cipher-suite
        x-amzn-tls-version cloudfront-forwarded-proto""",
    "Cloudflare": """
        cf-ray cf-connecting-ip cf-connecting-ipv6 cf-pseudo-ipv4 cf-visitor cf-ew-via cf-region
        cf-region-code cf-metro-code cf-postal-code cf-timezone cf-bot-score cf-ja3-hash cf-ja4""",
    "Fastly and Akamai": """
        fastly-client fastly-client-ip fastly-ff fastly-orig-accept-encoding fastly-ssl x-timer
        akamai-origin-hop x-akamai-edgescape""",
    "Azure": """
        x-azure-ref x-azure-clientip x-azure-socketip x-azure-requestchain x-azure-requestchainv2
        x-azure-ja4-fingerprint x-arr-log-id x-arr-ssl x-appservice-proto x-site-deployment-id
        x-ms-request-root-id""",
    "Google": """
        x-cloud-trace-context function-execution-id x-appengine-api-ticket x-appengine-city
        x-appengine-citylatlong x-appengine-country x-appengine-region x-appengine-https
        x-appengine-request-log-id x-appengine-timeout-ms x-appengine-user-ip
        x-appengine-taskretrycount x-appengine-taskexecutioncount x-appengine-tasketa
        x-appengine-taskpreviousresponse x-appengine-taskretryreason""",
    "Heroku, Fly, Render and Railway": """
        connect-time total-route-time fly-client-ip fly-region fly-replay-src fly-traceparent
        fly-tracestate rndr-id x-railway-edge""",
    "Vercel": """
        x-vercel-id x-vercel-deployment-url x-vercel-forwarded-for x-vercel-proxied-for
        x-vercel-proxy-signature x-vercel-proxy-signature-ts x-vercel-ja4-digest x-vercel-oidc-token
        x-vercel-sc-headers x-vercel-sc-host""",
}
NAMES = frozenset(
    {KEY_NAME, *INBOUND_DEADLINES, *" ".join(_NAMES_BY_SOURCE.values()).encode().split()}
)
PREFIXES = (
    *(b"x-stainless-", b"sec-ch-", b"sec-fetch-"),
    *(b"x-b3-", b"x-datadog-", b"x-instana-", b"ot-tracer-"),
    *(b"x-envoy-upstream-", b"x-envoy-retriable-", b"x-heroku-queue-", b"fly-forwarded-"),
    *(b"cloudfront-viewer-", b"cloudfront-is-", b"cf-ip", b"x-vercel-ip-", b"x-vercel-internal-"),
)
SUFFIXES = (
    *(b"-request-id", b"-correlation-id", b"-trace-id", b"-span-id", b"-retry-count"),
    *(b"-timestamp", b"-user-agent", b"-client-ip", b"-user-ip"),
)

COOKIES = re.compile(
    # A balancer's choice of replica.
    rb"AWSALB(TG)?(CORS)?|AWSALBAPP-\d+|AWSELB(CORS)?|GCI?LB|GAESA|ARRAffinity(SameSite)?"
    rb"|ApplicationGatewayAffinity(CORS)?|ASLBSA(CORS)?|INGRESSCOOKIE|SERVERID|BIGipServer.*"
    rb"|heroku-session-affinity|akaalb_.*|__cflb"
    # Bot detection and analytics, which rewrite theirs all the time.
    rb"|__cf_bm|__cfruid|_cfuvid|ak_bmsc|bm_sv|_abck|_ga_\w+|_gat\w*|_dd_s"
)
