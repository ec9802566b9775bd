"""The engines that the benchmark can time. An engine is a runtime with one choice of settings."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Engine:
    # The name that --engines selects. "baseline" is another build of lowtide, and --baseline selects it.
    runtime: str
    # The precision whose error bound the engine must meet.
    precision: str
    # How the heading of a comparison refers to the engine.
    short_title: str = ""

    @property
    def is_lowtide(self) -> bool:
        return self.runtime in ("lowtide", "baseline")

    def environment(self, baseline: Path | None) -> dict[str, str]:
        """Returns the variables of a process that runs this engine."""
        variables = os.environ | {"PYTHONWARNINGS": "ignore"}
        if self.runtime == "baseline":
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(baseline), os.environ.get("PYTHONPATH")]))
        return variables


# The keys are the titles that the results and the tables use.
CPU_ENGINES = {
    "lowtide": Engine("lowtide", "f32"),
    "baseline": Engine("baseline", "f32"),
    "ONNX Runtime": Engine("onnxruntime", "f32"),
    "OpenVINO": Engine("openvino", "f32"),
    "PyTorch": Engine("pytorch", "f32"),
}

GPU_ENGINES = {
    "lowtide tf32": Engine("lowtide", "tf32"),
    "baseline tf32": Engine("baseline", "tf32", "the baseline"),
    # By default PyTorch computes convolutions in tf32.
    "PyTorch as loaded": Engine("pytorch", "tf32", "as loaded"),
    "lowtide f16": Engine("lowtide", "f16"),
    "baseline f16": Engine("baseline", "f16", "the baseline"),
    "PyTorch at its best": Engine("pytorch", "f16", "its best"),
    "torch.compile": Engine("torch-compile", "f16", "torch.compile"),
}
