"""Runs the container of docker.py on Podman."""

from collections.abc import Mapping

from refold.sandbox.exec.backends import docker
from refold.sandbox.exec.policy import LaunchSpec, Policy


def launch(policy: Policy, environment: Mapping[str, str]) -> LaunchSpec:
    return docker.launch(policy, environment, "podman")
