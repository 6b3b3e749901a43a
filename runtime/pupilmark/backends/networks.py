"""A model's networks, loaded on one backend."""

from functools import cached_property

from pupilmark.backends.base import Backend, Runner
from pupilmark.geometry.network_kinds import NetworkRole
from pupilmark.model import Model


class LoadedNetworks:
    def __init__(self, model: Model, backend: Backend, threads: int) -> None:
        self.model, self.backend, self._threads = model, backend, threads
        self._runners: list[Runner] = []
        self.landmarks = self._load("landmarks")
        self.search = self._load("search") if model.has_network("search") else None

    @cached_property
    def eye(self) -> Runner:
        """The eye network's runner. It is loaded at first use, since tracking without `pupils` does not need it."""
        return self._load("eye")

    def get_runners(self) -> list[Runner]:
        return list(self._runners)

    def _load(self, role: NetworkRole) -> Runner:
        self._runners.append(self.backend.load(self.model.load_graph(role, self.backend.variant), self._threads))
        return self._runners[-1]

    def close(self) -> None:
        for runner in self.get_runners():
            runner.close()
