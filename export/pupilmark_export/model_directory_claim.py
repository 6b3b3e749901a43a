"""Decides whether an export may overwrite its output directory."""

from pathlib import Path

from pupilmark.errors import PupilmarkError
from pupilmark.model import Model
from pupilmark.utils.output_policy import OutputPolicy
from pupilmark_export.calibration import FloatGraphs


def claim_model_directory(policy: OutputPolicy, directory: Path, graphs: FloatGraphs) -> None:
    """Claim `directory` in `policy`, allowing a model of the same weights to be replaced at any target or precision.

    A model of other weights requires --overwrite, because it may be the only remaining copy of them.
    """

    def has_same_weights(path: Path) -> bool:
        try:
            networks = Model.open(path.absolute()).manifest.networks
        except PupilmarkError:
            return False
        return all(
            networks[role].origin.get("weights_sha256") == graphs[role].weights.sha256
            for role in networks.keys() & graphs.keys()
        )

    policy.claim_directory(directory, has_same_weights)
