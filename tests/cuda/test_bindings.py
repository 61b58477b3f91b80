"""The constants and signatures that ddpl declares are those of NVIDIA's headers."""

import re
import subprocess
from pathlib import Path

SOURCE = "".join(
    path.read_text() for path in (Path(__file__).parents[2] / "crates/trainer/src/gpu").rglob("*.rs")
)
CONSTANT = r"const ((?:CU|NCCL_|nccl|MAJOR_V|MINOR_V)\w+): \w+ = (-?\d+);"
FUNCTION = r"fn ((?:cu|nccl|nvrtc)[a-z]*[A-Z]\w+)\(([^)]*)\) -> ([^;]+);"

PRELUDE = """
#include <cublas_v2.h>
#include <cuda.h>
#include <cudnn.h>
#include <nccl.h>
#include <nvrtc.h>
#include <type_traits>

// How a value is passed: its size, which is negative for a pointer.
template <class T> constexpr int passed = std::is_pointer_v<T> ? -8 : int(sizeof(T));
template <> constexpr int passed<void> = 0;
template <int...> struct Shape {};
template <class R, class... A> Shape<passed<R>, passed<A>...> shape(R (*)(A...));

using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
    const void *, const void *, cudaDataType, int, const void *, cudaDataType, int,
    const void *, void *, cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t);
"""
# C++ has a second function of this name, for older code.
IN_C = {"cublasGemmEx": "static_cast<GemmEx *>(cublasGemmEx)"}
# Drivers before CUDA 12.8 lack its successor.
KEPT_OLD = {"cuEventElapsedTime"}
SIZES = {"()": 0, "u8": 1, "c_int": 4, "c_uint": 4, "i64": 8, "u64": 8, "usize": 8, "UniqueId": 128}


def passed(rust_type):
    return -8 if rust_type == "Handle" or rust_type.startswith("*") else SIZES[rust_type]


def test_declarations_agree_with_the_headers(wheels):
    constants, functions = re.findall(CONSTANT, SOURCE), re.findall(FUNCTION, SOURCE)
    assert len(constants) > 90
    assert len(functions) > 60
    checks = [f"static_assert({name} == {value});" for name, value in constants]
    for name, arguments, result in functions:
        types = [each.strip() for each in [result, *arguments.split(",")] if each.strip()]
        expected = f"Shape<{', '.join(str(passed(each)) for each in types)}>"
        checks.append(f"static_assert(std::is_same_v<decltype(shape({IN_C.get(name, name)})), {expected}>);")
        # A header may redirect a name to a newer version of the function.
        if name not in KEPT_OLD:
            checks.append(f'#ifdef {name}\n#error "{name} is out of date"\n#endif')
    includes = [f"-isystem{wheels / wheel / 'include'}" for wheel in ["cu13", "cudnn", "nccl"]]
    compiler = ["g++", "-std=c++20", "-fsyntax-only", *includes, "-xc++", "-"]
    subprocess.run(compiler, input=PRELUDE + "\n".join(checks), text=True, check=True, timeout=100)
