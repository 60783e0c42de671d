"""Finds set-up mistakes from the installed packages and the hardware, without importing JAX."""

import importlib.metadata
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_SHOWN = re.compile(
    r"jaxshard|jax|jaxlib|flax|optax|tensorstore|transformers|libtpu"
    r"|jax-cuda\d+-(plugin|pjrt)|nvidia-cudnn-cu\d+"
)
_CUDA_13_DRIVER, _CUDA_13_CAPABILITY, _CUDA_12_DRIVER = 580, 7.5, 525
_PCI = Path("/sys/bus/pci/devices")
# Google's network cards and disks have its vendor id too. These are the TPUs from v3 to TPU7x.
_GOOGLE, _TPUS = "0x1ae0", ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


class Driver(NamedTuple):
    """The first GPU, as NVIDIA's driver reports it."""

    gpu: str
    version: str
    capability: float

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    @property
    def supports_cuda_13(self) -> bool:
        return self.major >= _CUDA_13_DRIVER and self.capability >= _CUDA_13_CAPABILITY


def versions() -> dict[str, str]:
    """The version of each installed package that matters to jaxshard."""
    names = {canonicalize_name(dist.name or "") for dist in importlib.metadata.distributions()}
    return {n: importlib.metadata.version(n) for n in sorted(names) if _SHOWN.fullmatch(n)}


def driver() -> Driver | None:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.match(r"(.+), (\d[\d.]*), (\d+\.\d)", answer)
    return found and Driver(found[1], found[2], float(found[3]))


def has_tpu() -> bool:
    return any(
        (slot / "vendor").read_text().strip() == _GOOGLE
        and (slot / "device").read_text().strip() in _TPUS
        for slot in _PCI.glob("*")
    )


def mistakes(installed: dict[str, str], driver: Driver | None, platform: str | None) -> list[str]:
    """Each mistake and how to fix it. `platform` is JAX's, or None if JAX does not start."""
    found = []
    for required in _unmet("jaxshard", "", installed):
        version, fix = (
            installed[required.name],
            f"pip install '{required.name}{required.specifier}'",
        )
        found.append(f"jaxshard does not support {required.name} {version}: {fix}")
    for required in _unmet("jax", "tpu", installed):
        if required.name == "libtpu":
            found.append(
                f"libtpu is {installed['libtpu']}, but JAX {installed['jax']} is released with "
                f"another: pip install 'libtpu{required.specifier}'"
            )
    for name, version in installed.items():
        if name.startswith("jax-cuda") and version != (jaxlib := installed.get("jaxlib", version)):
            found.append(
                f"{name} is {version}, but jaxlib is {jaxlib}, and JAX uses no plugin of another "
                f"version: pip install {name}=={jaxlib}"
            )
    plugins = [name for name in installed if name.endswith("-plugin")]
    if len(plugins) > 1:
        found.append(f"Both {' and '.join(plugins)} are installed. Uninstall one, with its pjrt.")
    if driver and platform == "cpu":
        found.append(
            f"There is a {driver.gpu}, but JAX runs on the CPU. {_why_cpu(plugins, driver)}"
        )
    if platform != "tpu" and has_tpu():
        what = "There is a TPU, but JAX does not use it." if platform else "If the TPU is at fault:"
        found.append(f"{what} {_why_no_tpu(installed)}")
    return found


def _unmet(package: str, extra: str, installed: dict[str, str]) -> Iterator[Requirement]:
    """The requirements of a package, with an extra, that are installed in another version."""
    for text in importlib.metadata.requires(package) or () if package in installed else ():
        required = Requirement(text)
        version = installed.get(required.name)
        applies = required.marker is None or required.marker.evaluate({"extra": extra})
        if version and applies and not required.specifier.contains(version, True):
            yield required


def _why_no_tpu(installed: dict[str, str]) -> str:
    if (asked := os.environ.get("JAX_PLATFORMS")) and not asked.startswith("tpu"):
        return f"JAX_PLATFORMS={asked} asks for that; unset it."
    if "libtpu" not in installed:
        return "It has no libtpu: pip install '.[tpu]' in jaxshard's clone."
    return (
        "Only one process can hold a TPU, so stop any other. On a slice of several hosts JAX waits "
        "for all of them, so run this on each at the same time."
    )


def _why_cpu(plugins: list[str], driver: Driver) -> str:
    extra = "cuda" if driver.supports_cuda_13 else "cuda12"
    install = f"pip install '.[{extra}]' in jaxshard's clone"
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return "JAX_PLATFORMS=cpu asks for that; unset it."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU; unset it."
    if driver.major < _CUDA_12_DRIVER:
        return f"JAX needs driver {_CUDA_12_DRIVER} or newer, and this is {driver.version}."
    if not plugins:
        return f"It has no CUDA plugin: {install}."
    if "jax-cuda13-plugin" in plugins and not driver.supports_cuda_13:
        return (
            f"CUDA 13 needs driver {_CUDA_13_DRIVER} and compute capability {_CUDA_13_CAPABILITY}, "
            f"and these are {driver.version} and {driver.capability}. Uninstall jax-cuda13-plugin "
            f"and jax-cuda13-pjrt, then {install}."
        )
    return f"Its CUDA libraries may be missing ({install}), or hidden by others on LD_LIBRARY_PATH."
