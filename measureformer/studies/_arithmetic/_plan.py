"""Which models the arithmetic study trains at each scale."""

import dataclasses
from typing import Any

from measureformer.studies._arithmetic._trial import Trial
from measureformer.tasks import Arithmetic

MODULI = (50, 51, 150, 151, 200, 201)
PRODUCT_STEPS = {100: 7000, 150: 21_000}  # by modulus
EXAMPLES = (100, 400, 1600)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A row of the report: one trial, trained from `repeats` seeds."""

    group: str  # "grid", "moduli", "longer" or "ablation"
    name: str
    trial: Trial
    repeats: int


def plan(*, dim: int, layers: int, effort: float) -> dict[str, list[Entry]]:
    """List the rows of each scale. The full scale starts with the default one."""

    def trial(task: Arithmetic, encoding: str, digits: int, steps: int, decay: float) -> Trial:
        return Trial(task, encoding, digits, max(1, round(effort * steps)), decay, layers, dim)

    def plain_sum(encoding: str) -> Entry:
        if encoding == "relative":
            # It learns that the top few columns hold only padding: leave four past 2n.
            recipe = trial(Arithmetic("sum", width=10), encoding, 3, 600, 0.1)
            recipe = dataclasses.replace(recipe, dropout=0.1, local=True)
        elif encoding == "rotary":
            # At the usual rate, some seeds never learn the sum.
            recipe = trial(Arithmetic("sum", width=5), encoding, 3, 2400, 0.3)
            recipe = dataclasses.replace(recipe, rate=0.008)
        else:
            recipe = trial(Arithmetic("sum", width=5), encoding, 3, 1200, 0.3)
        return Entry("grid", "sum", recipe, 3)

    def modular(modulus: int, encoding: str) -> Entry:
        recipe = trial(Arithmetic("sum", width=4, modulus=modulus), encoding, 2, 1400, 0.3)
        return Entry("grid", f"sum mod {modulus}", recipe, 3)

    def swept(modulus: int) -> Entry:
        # These are judged at n + 2 digits, which needs a cleaner truncation.
        recipe = trial(Arithmetic("sum", width=4, modulus=modulus), "absolute", 2, 1800, 0.3)
        return Entry("moduli", f"sum mod {modulus}", dataclasses.replace(recipe, dropout=0.1), 3)

    def swept_product(modulus: int, steps: int) -> Entry:
        recipe = trial(Arithmetic("product", width=4, modulus=modulus), "absolute", 2, steps, 0.1)
        recipe = dataclasses.replace(recipe, rate=0.008, gated=True, dropout=0.1)
        return Entry("moduli", f"product mod {modulus}", recipe, 1)

    def product(encoding: str) -> Entry:
        # The middle digits are learned late, and sooner with a gate and a lower rate.
        recipe = trial(Arithmetic("product", width=3), encoding, 2, 7000, 0.05)
        return Entry("grid", "product", dataclasses.replace(recipe, rate=0.008, gated=True), 3)

    def longer_product(encoding: str) -> Entry:
        # The published remedy for failing downward is a third digit. So small a model can fit it
        # in base 5, where three digits make a table as large as two decimal ones.
        task = Arithmetic("product", width=4, base=5)
        recipe = dataclasses.replace(product(encoding).trial, task=task, digits=3, dim=2 * dim)
        return Entry("longer", "product in base 5", recipe, 3)

    def ablation(name: str, **changes: Any) -> Entry:
        return Entry(
            "ablation", name, dataclasses.replace(plain_sum("absolute").trial, **changes), 1
        )

    tiny = trial(Arithmetic("sum", width=2), "absolute", 1, 200, 0.3)
    smoke = [Entry("grid", "sum", dataclasses.replace(tiny, layers=1, problems=100), 1)]
    default = [plain_sum("absolute"), plain_sum("relative")]
    default += [modular(100, "absolute"), modular(101, "absolute")]
    long_sum = trial(Arithmetic("sum", width=4, modulus=101), "relative", 3, 6000, 0.1)
    long_sum = dataclasses.replace(long_sum, rate=0.008, gated=True)
    full = [
        *default,
        plain_sum("rotary"),
        modular(100, "relative"),
        Entry("grid", "sum mod 101", long_sum, 3),
        product("absolute"),
        product("relative"),
        *(swept(modulus) for modulus in MODULI),
        *(swept_product(modulus, steps) for modulus, steps in PRODUCT_STEPS.items()),
        longer_product("absolute"),
        longer_product("relative"),
        *(ablation(f"width {size}", dim=size) for size in (dim // 2, 2 * dim)),
        *(ablation(f"{count} examples", examples=count) for count in EXAMPLES),
        ablation("both operands of n digits", both=True),
    ]
    return {"smoke": smoke, "default": default, "full": full}
