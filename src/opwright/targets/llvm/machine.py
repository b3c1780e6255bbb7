"""The host CPU, and LLVM as the means of running text on it."""

import itertools
import os
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

_ANY_DISTANCE = {"reloc": "static", "codemodel": "jitdefault", "jit": True}
"""For Windows, which lacks JITLink. The older linker may put code far from its constants."""


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @cached_property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512vl" in features else 32 if "+avx" in features else 16

    @cached_property
    def converts_float16(self) -> bool:
        return "+f16c" in self.features.split(",") or self.triple.startswith(("aarch64", "arm64"))

    @cached_property
    def multiplies_pairs(self) -> bool:
        """Of bfloat16, at twice the rate of float32. Intel's AVX-512 has that op, but no faster."""
        return self.cpu.startswith("znver") and "+avx512bf16" in self.features.split(",")

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32


@cache
def _llvm() -> Any:
    """Loaded on first use, to keep `import opwright` quick."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def host() -> Machine:
    llvm = _llvm()
    features = llvm.get_host_cpu_features().flatten()
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


class Caches(NamedTuple):
    """Sizes in bytes. Only Linux tells them, and the defaults stand in elsewhere."""

    own: int = 1 << 20
    """A core's second level."""
    shared: int = 1 << 25


@cache
def caches() -> Caches:
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index[23]/size")
    return Caches(*(int(file.read_text().rstrip("K\n")) << 10 for file in sorted(files)))


def llvm_version() -> str:
    return ".".join(map(str, _llvm().llvm_version_info))


@cache
def _target(machine: Machine) -> Any:
    target = _llvm().Target.from_triple(machine.triple)
    model = _ANY_DISTANCE if os.name == "nt" else {"reloc": "pic", "codemodel": "small"}
    return target.create_target_machine(machine.cpu, machine.features, opt=2, **model)


def _prepare(text: str, machine: Machine) -> Any:
    """Our IR is already vectorised and hoisted. It only needs its variables put in registers."""
    llvm = _llvm()
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple = machine.triple
    module.data_layout = str(_target(machine).target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()  # A short row of known length then needs no loop.
    passes.add_simplify_cfg_pass()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    passes.run(module, llvm.create_pass_builder(_target(machine), options))
    return module


def object_code(text: str, machine: Machine) -> bytes:
    return bytes(_target(machine).emit_object(_prepare(text, machine)))


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """One keeps 9 KB for each library that it ever held, and is freed with the last of them."""
    return _llvm().create_lljit_compiler(use_jit_link=os.name != "nt")


_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 256


def load(code: bytes, symbols: tuple[str, ...]) -> Any:
    """Links object code into this process, for as long as the map of its symbols is kept."""
    builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    number = next(_library_numbers)
    return builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"opwright{number}")
