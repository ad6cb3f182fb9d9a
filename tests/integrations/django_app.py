"""A Django app for `onbudget serve`. `DRIVER` and `DATABASE` choose its database."""

import os
import sys

import django
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import OperationalError, connection, models, transaction
from django.db.backends.signals import connection_created
from django.http import JsonResponse
from django.urls import path

import onbudget
from tests.integrations.case import SLOW
from tests.integrations.cases.sqlite import pause, slow_query

DRIVER = os.environ["DRIVER"]
if DRIVER == "psycopg2":
    sys.modules["psycopg"] = None  # Django would prefer it.
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["DATABASE"]}
if DRIVER != "sqlite3":
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "postgres"}
    database |= {"HOST": "127.0.0.1", "PORT": os.environ["DATABASE"]}
if DRIVER == "psycopg":
    database["OPTIONS"] = {"pool": {"min_size": 1, "max_size": 1}}
else:
    database["CONN_MAX_AGE"] = None
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    SECRET_KEY="not a secret",
    DATABASES={"default": database | {"CONN_HEALTH_CHECKS": True}},
)
django.setup()
errors, runs = [], []


class Order(models.Model):
    class Meta:
        app_label = "shop"


def on_connect(connection, **_):
    if DRIVER == "sqlite3":
        connection.connection.create_function("pause", 0, pause)


connection_created.connect(on_connect)


def wait(seconds=SLOW):
    try:
        with connection.cursor() as cursor:
            cursor.execute(
                slow_query(seconds) if DRIVER == "sqlite3" else f"SELECT pg_sleep({seconds})"
            )
    except OperationalError as error:
        errors.append(isinstance(error, onbudget.DeadlineExceeded))
        raise


def create(request):
    with onbudget.detached():
        connection.cursor().execute("DROP TABLE IF EXISTS shop_order")
        with connection.schema_editor() as editor:
            editor.create_model(Order)


def uncaught(request):
    with onbudget.deadline(0.05):
        wait()


def cut_once(request):
    runs.append(request.path)
    with transaction.atomic():
        Order.objects.create()
        with transaction.atomic():
            Order.objects.create()
            wait(SLOW if len(runs) == 1 else 0)


def slow_after_commit(request):
    with transaction.atomic():
        order = Order.objects.create()
    with transaction.atomic():
        wait(onbudget.remaining() + 0.05)
        order.refresh_from_db()


def empty_pool(request):
    connection.pool.open()
    with connection.pool.connection(), onbudget.deadline(0.05):
        wait()


def state(request):
    with onbudget.detached():
        return {"orders": Order.objects.count(), "errors": errors}


def as_path(view):
    return path(view.__name__, lambda request: JsonResponse(view(request) or {}))


VIEWS = create, uncaught, cut_once, slow_after_commit, empty_pool, state
urlpatterns = [as_path(view) for view in VIEWS]
asgi, wsgi = get_asgi_application(), get_wsgi_application()
