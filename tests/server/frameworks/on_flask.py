from flask import Flask, request

from tests.server.frameworks import work

app = Flask(__name__)


@app.route("/sync/<action>", methods=["GET", "POST"])
def blocking(action):
    return work.blocking(action, request.get_data())
