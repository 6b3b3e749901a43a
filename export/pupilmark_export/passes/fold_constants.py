"""Evaluate at export time every node that does not depend on the input."""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

# The optimizer's default size limits would leave the priors' Softplus to run on every frame.
_MAX_FOLDED_ELEMENTS = 1 << 26


class FoldConstantsPass(ir.passes.InPlacePass):
    """Fold constant subgraphs, and store every constant as an initializer."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        common.InlinePass()(model)
        folded = optimizer.fold_constants(
            model,
            onnx_shape_inference=True,
            input_size_limit=_MAX_FOLDED_ELEMENTS,
            output_size_limit=_MAX_FOLDED_ELEMENTS,
        )
        ir.passes.Sequential(
            common.RemoveUnusedNodesPass(),
            common.IdentityEliminationPass(),
            common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            common.RemoveUnusedOpsetsPass(),
        )(model)
        return ir.passes.PassResult(model, folded.modified)
