"""find_package(tbe), pointed at the folder of the imported package as the manual says.

tools/check_cpp_example.sh builds the example that trains, which takes longer.
"""

import subprocess

import pytest

import torch_tbe

PROJECT = """
cmake_minimum_required(VERSION 3.24)
project(program LANGUAGES CXX)
find_package(tbe REQUIRED {components})
add_executable(program program.cpp)
target_link_libraries(program PRIVATE tbe::serving)
"""
PROGRAM = """
#include <iostream>
#include <stdexcept>
#include <tbe/detail/library.h>

int main() {
  std::cout << tbe::detail::declaration_of("adam").states.size() << "\\n";
  try {
    tbe::detail::declaration_of("adamax");
  } catch (const std::invalid_argument& error) {
    std::cout << error.what();
  }
}
"""


def configure_without_libtorch(folder, components):
    (folder / "CMakeLists.txt").write_text(PROJECT.format(components=components))
    (folder / "program.cpp").write_text(PROGRAM)
    settings = [f"-DCMAKE_PREFIX_PATH={torch_tbe.__path__[0]}", f"-DTBE_TORCH_ROOT={folder}"]
    command = ["cmake", "-S", folder, "-B", folder / "build", *settings]
    return subprocess.run(command, capture_output=True, text=True)


def test_serving_needs_neither_libtorch_nor_python(tmp_path):
    result = configure_without_libtorch(tmp_path, "COMPONENTS serving")
    assert result.returncode == 0, result.stderr
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)
    program = tmp_path / "build/program"

    assert subprocess.check_output(program, text=True).startswith("2\nunknown optimizer 'adamax'")
    lines = subprocess.check_output(["ldd", program], text=True).splitlines()
    names = [line.split()[0] for line in lines]
    assert "libtbe_kernels.so" in names
    assert not [name for name in names if name.startswith(("libtorch", "libc10", "libpython"))]


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ("", "LibTorch was not found"),
        ("COMPONENTS serving training", "LibTorch was not found"),
        ("COMPONENTS cooking", "no component 'cooking'"),
    ],
)
def test_what_is_missing_is_named(tmp_path, components, message):
    result = configure_without_libtorch(tmp_path, components)
    assert result.returncode == 1
    assert message in " ".join(result.stderr.split())
