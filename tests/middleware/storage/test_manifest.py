"""The Kubernetes manifest in the docs."""

import re

import httpx2
import yaml

from onbudget.config.loading import parse
from tests.conftest import ROOT

KUBERNETES = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}


def test_the_manifest_starts_answers_its_probes_and_leaves_time_to_stop(
    serve, shared_redis, tmp_path, monkeypatch
):
    page = (ROOT / "docs" / "deployment.md").read_text()
    pod = yaml.safe_load(re.search(r"```yaml.*?\n(.*?)```", page, re.S)[1])["spec"]["template"][
        "spec"
    ]
    [container] = pod["containers"]
    env = {variable["name"]: variable["value"] for variable in container["env"]} | KUBERNETES
    env["ONBUDGET_STORE"] = env["ONBUDGET_STORE"].replace("redis://redis:6379", shared_redis.url)
    (tmp_path / "orders.py").write_text("import fastapi\napp = fastapi.FastAPI()")
    app = container["command"][2]

    unset = serve(app, env=KUBERNETES, wait=False)
    server = serve(app, env=env)
    for probe in ("readinessProbe", "livenessProbe"):
        assert httpx2.get(server.url + container[probe]["httpGet"]["path"]).text == "ok\n"
    assert httpx2.post(server.url, headers={"Idempotency-Key": "k"}).status_code == 404
    assert shared_redis.client.keys("onbudget:orders:key:*")
    assert unset.wait() == 2
    assert "store has no default" in unset.log

    monkeypatch.setenv(*next(iter(KUBERNETES.items())))
    defaults = parse({}, "defaults").server
    assert pod["terminationGracePeriodSeconds"] > defaults.drain_delay + defaults.shutdown_grace
