"""Run a program on a CPU with the rounding of another device, derivatives included."""

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo


def in_pairs_of_float32(function, *arguments):
    """Round every float64 result to 45 bits and to float32's range, as a TPU might."""

    def round_results(operation):
        for result in operation.results:
            if str(result.type).endswith("f64>"):
                with ir.InsertionPoint.after(operation):
                    rounded = stablehlo.ReducePrecisionOp(result, 8, 44)
                result.replace_all_uses_except(rounded.result, rounded.operation)

    return _run_edited(round_results, function, arguments)


def with_bfloat16_products(function, *arguments):
    """Round the operands of each product that asks for bfloat16. A CPU would ignore that."""

    def round_operands(operation):
        if "algorithm" in operation.attributes:
            for index, operand in enumerate(operation.operands):
                with ir.InsertionPoint(operation):
                    operation.operands[index] = stablehlo.ReducePrecisionOp(operand, 8, 7).result

    return _run_edited(round_operands, function, arguments)


def _run_edited(edit, function, arguments):
    def visit(operation):
        with operation.location:
            edit(operation)
        return ir.WalkResult.ADVANCE

    # A new function each time, so that no edited program is taken from JAX's cache.
    lowered = jax.jit(lambda *arguments: function(*arguments)).lower(*arguments)
    with lowered.compiler_ir().context:
        lowered.compiler_ir().operation.walk(visit)
    return jax.device_get(lowered.compile()(*arguments))
