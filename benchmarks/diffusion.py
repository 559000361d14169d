"""The worked example's figures: profiles of the 3D U-Net, and the error of a whole sampling run."""

from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from examples.diffusion3d.study import study
from kernelwright.base.errors import KernelwrightError
from kernelwright.base.files import home
from kernelwright.base.settings import Settings

SIDE, STEPS = 64, 250


def measure(request: Request) -> Result:
    Settings(cudnn_benchmark=True).apply()
    found = study(home() / "bench" / "diffusion", SIDE, STEPS, request.budget, request.device)
    if found["fallbacks"]:
        raise KernelwrightError(f"the plan was not run: {next(iter(found['fallbacks']))}")
    *_, eager, ours = found["sampling"]
    return {
        "value": ours["last_step"] / eager["last_step"],
        "side": SIDE,
        "steps": STEPS,
        "plan": found["plan"],
        "rows": found["profiles"],
        "sampling": found["sampling"],
    }


def headline(result: Result) -> str:
    return (
        f"after {result['steps']} steps at {result['side']}³, the optimized model has "
        f"{result['value']:.2f} times the error of eager in TF32"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    profiles = [
        {
            "Setting": row["setting"],
            "A step, ms": f"{row['ms']:.2f}",
            "Kernel time on tensor cores": f"{row['tensor_core_share'] or 0:.0%}",
            "Products, ms": f"{row['groups'].get('product', 0):.2f}",
            "Changes of layout, ms": f"{row['groups'].get('layout', 0):.2f}",
            "Norms, ms": f"{row['groups'].get('norm', 0):.2f}",
            "Kernels over device time": f"{row['coverage']:.3f}",
        }
        for row in result["rows"]
    ]
    errors = [
        {
            "Relative error against float64": row["setting"],
            "First step": f"{row['first_step']:.1e}",
            "Worst step": f"{row['worst_step']:.1e}",
            "Last step": f"{row['last_step']:.1e}",
            "Worst voxel at the end, absolute": f"{row['largest']:.1e}",
        }
        for row in result["sampling"]
    ]
    text = f"`diffusion`: {headline(result)}. {provenance(result)}; it runs {result['plan']}."
    return ["## The 3D diffusion study", "", text, "", *table(profiles), *table(errors)]
