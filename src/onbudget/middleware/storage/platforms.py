"""Platforms that run many replicas of an app, or give it no lasting disk."""

import os
import re

from onbudget.errors import ConfigError

# Each variable is set in a running instance. Those that a platform's command-line tool or its
# builds also set, such as FLY_APP_NAME and VERCEL, would stop a laptop or a CI job.
PLATFORMS = (
    ("Google Cloud Run", "K_SERVICE", ".+"),
    ("Google App Engine", "GAE_INSTANCE", ".+"),
    ("Vercel", "VERCEL_REGION", "(?!dev1$).+"),  # `vercel dev` says dev1.
    ("AWS Lambda", "AWS_LAMBDA_FUNCTION_NAME", ".+"),
    ("Amazon ECS or App Runner", "AWS_EXECUTION_ENV", "AWS_ECS_.+"),
    ("Amazon ECS", "ECS_CONTAINER_METADATA_URI_V4", ".+"),
    ("Azure App Service or Functions", "WEBSITE_INSTANCE_ID", ".+"),
    ("Azure Functions", "LEGION_SERVICE_HOST", ".+"),
    ("Azure Container Apps", "CONTAINER_APP_REPLICA_NAME", ".+"),
    ("Heroku", "DYNO", ".+"),
    ("Fly.io", "FLY_MACHINE_ID", ".+"),
    ("Render", "RENDER_INSTANCE_ID", ".+"),
    ("Railway", "RAILWAY_REPLICA_ID", ".+"),
    ("Koyeb", "KOYEB_INSTANCE_ID", ".+"),
    ("Cloud Foundry", "CF_INSTANCE_GUID", ".+"),
    ("Nomad", "NOMAD_ALLOC_ID", ".+"),
    ("Kubernetes", "KUBERNETES_SERVICE_HOST", ".*"),  # Last, since some of the others run on it.
)
# CI services that run their jobs on one of the platforms.
CI_JOBS = ("CODEBUILD_BUILD_ID", "HEROKU_TEST_RUN_ID")


def refuse_default_store() -> None:
    """Raise if a server with a store of its own would be one of many here."""
    if any(variable in os.environ for variable in CI_JOBS):
        return
    for platform, variable, pattern in PLATFORMS:
        if variable in os.environ and re.fullmatch(pattern, os.environ[variable]):
            raise ConfigError(
                f"On {platform} ({variable} is set), store has no default: replicas with a store "
                "each would repeat each other's writes and multiply the limits. Set store = "
                '"redis://HOST:6379" and a name, or store = "embedded" if there is only ever one '
                "replica and its disk is kept."
            )
