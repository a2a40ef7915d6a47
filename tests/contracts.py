"""A contract for import-linter, which has no wildcard for "another package than my own"."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """A module whose name starts with `_` may be imported only inside its own package."""

    def check(self, graph, verbose):
        trespasses = [
            f"{importer} -> {module}"
            for module in graph.modules
            if any(part.startswith("_") for part in module.split(".")[2:])
            for importer in graph.find_modules_that_directly_import(module)
            if importer.split(".")[:2] != module.split(".")[:2]
        ]
        return ContractCheck(kept=not trespasses, metadata={"trespasses": sorted(trespasses)})

    def render_broken_contract(self, check):
        for trespass in check.metadata["trespasses"]:
            output.print_error(trespass)
        output.print_error("Export the name from its package's __init__.py, or move it to _base.")
