import time

from flask import Flask, request

from tests.middleware.frameworks import work

app = Flask(__name__)


@app.route("/sync/<action>", methods=["GET", "POST"])
def blocking(action):
    return work.blocking(action, request.get_data())


@app.get("/endless")
def endless():
    try:
        while True:
            yield "tick"
            time.sleep(0.02)
    finally:
        print("app: stream closed", flush=True)
