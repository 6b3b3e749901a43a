"""Backend selection: by name, or by measured latency for "auto"."""

from contextlib import closing

import numpy as np

from pupilmark.backends.base import Backend
from pupilmark.backends.cache import CacheEntry
from pupilmark.backends.networks import LoadedNetworks
from pupilmark.backends.ort.cpu import CpuBackend
from pupilmark.backends.ort.gpu import OrtCudaBackend, OrtTensorRtBackend
from pupilmark.backends.timing import measure_run_seconds
from pupilmark.backends.trt.backend import TensorRtBackend, TensorRtRtxBackend
from pupilmark.errors import PupilmarkError
from pupilmark.log import log
from pupilmark.model import Model

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (CpuBackend(), TensorRtBackend(), TensorRtRtxBackend(), OrtTensorRtBackend(), OrtCudaBackend())
}


def get_unusable_reason(backend: Backend, model: Model) -> str | None:
    """Return why `backend` cannot run `model` on this machine, and the fix; None if it can."""
    if reason := backend.get_unavailable_reason():
        return reason
    if not model.has_variant(backend.variant):
        return "this model has only CPU graphs; export it with --target jetson or rtx"
    return None


def list_usable_backends(model: Model) -> list[Backend]:
    # The variant is checked first, so that a CPU-only model imports no GPU library.
    candidates = [backend for backend in BACKENDS.values() if model.has_variant(backend.variant)]
    return [backend for backend in candidates if not get_unusable_reason(backend, model)]


def load_networks(model: Model, name: str, threads: int) -> LoadedNetworks:
    """Load `model` on the backend `name`, which is a key of `BACKENDS` or "auto".

    Raises:
        PupilmarkError: `name` is unknown, or the backend cannot run `model` on this machine.
    """
    if name == "auto":
        backend, reason = _select_fastest_backend(model, threads)
    elif name in BACKENDS:
        backend, reason = BACKENDS[name], "as requested"
    else:
        raise PupilmarkError(f"unknown backend {name!r}; choose auto, {', '.join(BACKENDS)}")
    networks = LoadedNetworks(model, backend, threads)
    precision = model.manifest.networks["landmarks"].variants[backend.variant].precision
    log.info(f"backend: {backend.name} ({backend.get_version_string()}), {precision}, {reason}")
    return networks


def _select_fastest_backend(model: Model, threads: int) -> tuple[Backend, str]:
    """Return the usable backend with the lowest latency, and the reason to log. The selection is cached."""
    usable_backends = list_usable_backends(model)
    if not usable_backends:
        raise PupilmarkError(
            f"no backend is usable (see `pupilmark doctor`); cpu: {BACKENDS['cpu'].get_unavailable_reason()}"
        )
    if len(usable_backends) == 1:
        return usable_backends[0], "the only one usable here (see `pupilmark doctor`)"
    checksums = [variant.crc32 for network in model.manifest.networks.values() for variant in network.variants.values()]
    entry = CacheEntry("choice", checksums, threads, [backend.get_version_string() for backend in usable_backends])
    if cached_name := entry.read():
        return BACKENDS[cached_name.decode()], "the fastest when last timed"

    milliseconds = {}
    for backend in usable_backends:
        try:
            with closing(LoadedNetworks(model, backend, threads)) as networks:
                milliseconds[backend.name] = 1000 * float(np.median(list(measure_run_seconds(networks.landmarks, 200))))
        except PupilmarkError as error:
            if backend.name == "cpu":
                raise
            log.warning(f"not using {backend.name}: {error}")
    if not milliseconds:
        raise PupilmarkError(
            f"every GPU backend failed (see `pupilmark doctor`); cpu: {BACKENDS['cpu'].get_unavailable_reason()}"
        )
    fastest_name = min(milliseconds, key=milliseconds.__getitem__)
    if len(milliseconds) == len(usable_backends):  # a failure may be transient, so cache only a full comparison
        entry.write(fastest_name.encode())
    return BACKENDS[fastest_name], "the fastest of " + ", ".join(
        f"{name} {ms:.2f} ms" for name, ms in milliseconds.items()
    )
