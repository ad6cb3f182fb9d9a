"""Instrumented apps for `onbudget serve`. At /report each says what its SDK has received."""

import asyncio
import os
import time

from opentelemetry import metrics, trace

import onbudget
from tests.telemetry.sdk import Sdk

sdk = Sdk()
urlpatterns = []


def set_up():
    os.environ["OTEL_PYTHON_EXCLUDED_URLS"] = "report"
    trace.set_tracer_provider(sdk.tracing)
    metrics.set_meter_provider(sdk.metering)


def answer(name):
    if name == "slow":
        time.sleep(onbudget.remaining() + 0.1)
    parents = [f"{span.parent.span_id:016x}" for span in sdk.spans("SERVER")]
    return {"counts": {str(status): n for status, n in sdk.counts().items()}, "parents": parents}


def flask_app():
    set_up()
    from flask import Flask
    from opentelemetry.instrumentation.flask import FlaskInstrumentor

    app = Flask(__name__)
    app.get("/<name>")(answer)
    FlaskInstrumentor().instrument_app(app)
    return app


def set_up_django(view):
    set_up()
    from django.conf import settings
    from django.urls import path
    from opentelemetry.instrumentation.django import DjangoInstrumentor

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
    urlpatterns.append(path("<name>", view))
    DjangoInstrumentor().instrument()


def django_wsgi():
    from django.core.wsgi import get_wsgi_application
    from django.http import JsonResponse

    set_up_django(lambda request, name: JsonResponse(answer(name)))
    return get_wsgi_application()


def django_asgi():
    from django.core.asgi import get_asgi_application
    from django.http import JsonResponse

    async def view(request, name):
        if name in ("slow", "endless"):
            print("The view of", name, "has started", flush=True)
            await asyncio.sleep(30)
        return JsonResponse(answer(name))

    set_up_django(view)
    return get_asgi_application()
