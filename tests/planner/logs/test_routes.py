import random

from onbudget.http.paths import fold_ids
from onbudget.planner.logs.routes import RouteIndex


def test_a_log_has_the_same_routes_as_the_client_and_the_server():
    rng = random.Random(1)
    parts = ["s3", "v1", "beta", "42", "7", "2026", "ab", "F", "-", "_", ".", ";", "items", "/"]
    for _ in range(2000):
        path = "/api/" + "".join(rng.choices(parts, k=rng.randint(1, 6)))
        index = RouteIndex()
        (found,) = index.look_up(["GET"], [f"{path}?page=2"])
        assert index.final_names()[found.route] == f"GET {fold_ids(path)}", path
